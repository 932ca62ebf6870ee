"""Reads a file of labels: a table, JSON, or an export of Label Studio's."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from shaken._data.folder import Files, find_file
from shaken._data.images import MISSING, UNLABELLED, Images, Labels
from shaken._data.lists import (
    image_names,
    names_of_numbers,
    one_value_each,
    open_list,
    require_one_image_column,
)
from shaken._data.reviews import MODEL, column_of_givers, is_export, read_tasks
from shaken._data.selection import ALL_SPLITS, DataRequest
from shaken._errors import ShakenError, explained, listed, warn
from shaken._store.tables import InputTable, image_key


class LabelFile(NamedTuple):
    path: Path
    cells: dict[str, str]  # by image, with "" for no label
    splits: tuple[str, ...] = ()  # those on offer
    others: Collection[str] = ()  # the images of the other splits
    companions: Collection[str] = ()  # files in other columns, such as masks
    classes: Sequence[str] | None = None  # in the order of their numbers
    meanings: Mapping[str, str] = {}  # of numbers, from a second column
    by_model: Collection[str] = ()  # the images whose labels `annotate`'s model gave

    def labels(self, allows_blanks: bool) -> Labels:
        cells = list(self.cells.values())
        if "" in cells and not allows_blanks:
            blank = listed(name for name, label in self.cells.items() if not label)
            raise ShakenError(
                f"{self.path} has no label for {blank}. Fill them in, write -1 to leave them out, "
                "or pass --labels none."
            )
        # pandas writes whole numbers as 1.0 in a column with gaps.
        if "" in cells and all(re.fullmatch(r"(-?\d+\.0)?", cell) for cell in cells):
            cells = [cell.removesuffix(".0") for cell in cells]
        return replace(Labels.by_name(cells, self.classes), meanings=self.meanings)


def read_table(path: Path, request: DataRequest) -> Images:
    """The images that a table lists, at paths relative to the table."""
    root = path.parent.resolve()
    with open_list(path) as table:
        if request.takes_labels_of(table):
            file = _from_table(path, table, request, root, required=False)
        else:
            file = _from_column(path, table, None, request, root)
    ids = list(file.cells)
    if ids and not any(find_file(root, name).exists() for name in ids):
        raise ShakenError(
            f"None of the images in {path} exists, such as {root / ids[0]}. Paths are relative to "
            f"the table; for images elsewhere, name their folder and pass --labels {path}."
        )
    labels = file.labels(request.keeps_unlabelled) if any(file.cells.values()) else None
    return Images(Files(root, ids), np.arange(len(ids)), ids, labels, file.splits, file.by_model)


def read_labels(path: Path, request: DataRequest, root: Path | None = None) -> LabelFile:
    """`root` is the folder of the images, if they don't lie with the file."""
    if path.suffix.lower() == ".json":
        return _from_json(path, request)
    with open_list(path) as table:
        return _from_table(path, table, request, root or path.parent, required=True)


def read_column(path: Path, names: Sequence[str]) -> LabelFile:
    """Each image's cell in the column with one of these names. Without names, just the images."""
    with open_list(path) as table:
        column = table.require(names) if names else None
        return _from_column(path, table, column, DataRequest(split=ALL_SPLITS), path.parent)


def _from_table(
    path: Path, table: InputTable, request: DataRequest, root: Path, required: bool
) -> LabelFile:
    has_splits = table.find(["split"]) is not None
    if is_export(table) and not has_splits:
        return _of_annotations(path, _by_image(path, request, table), request)
    column = table.label_column(request.label_column, required)
    if column is None and len(table.header) > 1 + has_splits:
        warn(
            f"{path} has no 'label' among its columns {listed(table.header)}. If one of them "
            "holds the labels, name it with --label-column."
        )
    meanings = {} if column is None else names_of_numbers(table, column)
    return _from_column(path, table, column, request, root)._replace(meanings=meanings)


def _from_column(
    path: Path, table: InputTable, column: int | None, request: DataRequest, root: Path
) -> LabelFile:
    image = table.image_column()
    require_one_image_column(table, image, root)
    split_column = None if request.takes_all_splits else table.find(["split"])
    givers = None if column is None else column_of_givers(table, column)
    by_split: dict[str, dict[str, str]] = {}
    other_files, companions, by_model = set(table.file_columns()) - {image}, set[str](), set()
    # Not Path.is_file, which raises on a long text.
    names = image_names(table, lambda name: os.path.isfile(root / name))  # noqa: PTH113
    for name, (line, row) in zip(names, table.rows, strict=True):
        if not name:
            raise ShakenError(f"{table.name}, line {line} names no image. Fix or delete that row.")
        split = "" if split_column is None else row[split_column].casefold()
        value = "" if column is None or row[column] in MISSING else row[column]
        earlier = by_split.setdefault(split, {}).setdefault(name, value)
        if column is not None and earlier != value:
            raise ShakenError(
                f"{table.name}, line {line} gives {name!r} the {table.header[column]} {value!r}, "
                f"and an earlier line {earlier!r}. Keep one."
            )
        companions.update(image_key(row[at]) for at in other_files)
        if givers is not None and row[givers].casefold() == MODEL:
            by_model.add(name)
    if not by_split:
        raise ShakenError(f"{table.name} has a header but no rows. Add one row an image.")
    companions = companions.difference(*by_split.values())
    splits = tuple(filter(None, by_split))
    if splits and "" in by_split:
        warn(f"{len(by_split[''])} rows of {table.name} have a blank split, and are left out.")
    cells = by_split.pop(request.choose(splits) if splits else "")
    others = set(chain(*by_split.values()))
    return LabelFile(path, cells, splits, others, companions, by_model=by_model)


class _Described(Struct):
    label: str | int | None


_Label = str | int | _Described | None


class _LabelsInJson(Struct):
    labels: dict[str, _Label] | list[tuple[str, _Label]]
    classes: list[str] | None = None


def _from_json(path: Path, request: DataRequest) -> LabelFile:
    fix = 'Give {"IMAGE": "LABEL"}, an export of Label Studio\'s, or a table.'
    with explained(f"{path} is missing, or holds no label for each image", fix):
        content: Any = json.loads(path.read_text("utf-8-sig"), object_pairs_hook=one_value_each)
        if isinstance(content, list):
            return _of_annotations(path, _by_image(path, request, None), request)
        wrapped = isinstance(content.get("labels"), dict | list)
        document = msgspec.convert(content if wrapped else {"labels": content}, _LabelsInJson)
        classes = document.classes or []
        pairs = document.labels.items() if isinstance(document.labels, dict) else document.labels
        cells = one_value_each((image_key(image), _name_of(v, classes)) for image, v in pairs)
    file = _of_annotations(path, cells, request)
    return file._replace(classes=classes) if {*cells.values()} <= {*classes, ""} else file


def _name_of(label: _Label, classes: list[str]) -> str:
    label = label.label if isinstance(label, _Described) else label
    if label is None or (classes and label == UNLABELLED):
        return ""
    if classes and str(label).isdecimal() and label not in classes:
        if int(label) >= len(classes):
            raise ValueError(f"the label {label} has no name among its {len(classes)} classes")
        return classes[int(label)]
    return str(label)


def _by_image(path: Path, request: DataRequest, table: InputTable | None) -> dict[str, str]:
    tasks = read_tasks(path, request.label_column, table).items()
    return one_value_each(((image, label) for (image, _), label in tasks), f"The tasks in {path}")


def _of_annotations(path: Path, cells: dict[str, str], request: DataRequest) -> LabelFile:
    if not any(cells.values()):
        raise ShakenError(f"{path} holds no annotation. Label some tasks, and export again.")
    return of_reviews(path, cells, request)


def of_reviews(path: Path, cells: dict[str, str], request: DataRequest) -> LabelFile:
    """Reviewers may skip an image, so a blank is no mistake."""
    return LabelFile(path, {name: v for name, v in cells.items() if v or request.keeps_unlabelled})
