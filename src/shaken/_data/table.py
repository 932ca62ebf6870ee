"""Tables of paths and labels."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from shaken._data.folder import Files, find_file
from shaken._data.images import MISSING, MOST_LEFT_OPEN, Images, Labels, Split
from shaken._data.label_studio import is_export, read_tasks
from shaken._data.lists import (
    Cells,
    has_image_suffix,
    image_names,
    names_of_numbers,
    one_value_each,
    open_list,
    read_label_map,
    require_one_image_column,
)
from shaken._data.names import candidates, is_address, locate, rows_named
from shaken._data.verdicts import MODEL, labels_by_content
from shaken._errors import ShakenError, listed, warn
from shaken._store.tables import DelimitedText, image_key


class Column(NamedTuple):
    cells: dict[str, str]  # by image
    splits: tuple[str, ...]  # those on offer
    others: set[str]  # the images of the other splits
    companions: frozenset[str] = frozenset()  # files in other columns, such as masks
    classes: Sequence[str] | None = None  # in the order of their numbers
    meanings: Mapping[str, str] = {}  # of numbers, from a second column
    by_model: Collection[str] = ()  # the images whose labels `annotate`'s model gave

    def labels(self) -> Labels:
        cells = list(self.cells.values())
        # pandas writes whole numbers as 1.0 in a column with gaps.
        if "" in cells and all(re.fullmatch(r"(-?\d+\.0)?", cell) for cell in cells):
            cells = [cell.removesuffix(".0") for cell in cells]
        return replace(Labels.by_name(cells, self.classes), meanings=self.meanings)


def read_table(path: Path, split: Split, labelled: bool) -> Images:
    """The images that a table lists, at paths relative to the table."""
    with open_list(path) as table:
        labelled = labelled and not split.ignores_labels_of(table)
    column = read_labels(path, split, required=False) if labelled else read_column(path, (), split)
    ids = list(column.cells)
    root = path.parent.resolve()
    if ids and not any(find_file(root, name).exists() for name in ids):
        raise ShakenError(
            f"None of the images in {path} exists, such as {root / ids[0]}. Paths are relative to "
            f"the table; for images elsewhere, name their folder and pass --labels {path}."
        )
    found = _labels(path, column, split) if any(column.cells.values()) else None
    files = Files(root, ids)
    return Images(files, np.arange(len(ids)), ids, found, column.splits, frozenset(column.by_model))


def label_from_table(
    images: Images, path: Path, split: Split, is_one_split: bool = False
) -> Images:
    """Those of `images` that the table lists, and the unlisted ones if the job keeps them."""
    root = images.pictures.root if isinstance(images.pictures, Files) else None
    if (bound := labels_by_content(images, path, split.label_column)) is None:
        column = read_labels(path, split, root=root)
    else:
        kept = {name: label for name, label in bound.items() if label or split.keeps_unlabelled}
        column = Column(kept, (), set())
    if root is not None:
        column = made_relative(column, root, images.ids)
    column = without_absent_files(without_other_splits(column, images), images.ids, path, split)
    rows = locate(images.ids, list(column.cells), path)
    found = _labels(path, column, split).spread(rows, len(images))
    by_model = {images.ids[row] for row in rows_named(images.ids, column.by_model)}
    images = replace(images, labels=found, splits=images.splits or column.splits, by_model=by_model)
    apart = rows_named(images.ids, column.others | column.companions) - set(rows.tolist())
    if split.keeps_unlabelled and not is_one_split:
        return images.take(np.setdiff1d(np.arange(len(images)), list(apart)))
    unlisted = len(images) - len(rows) - len(apart)
    if unlisted and not column.splits and not is_one_split:
        warn(f"{unlisted} images have no row in {path} and are left out.")
        share = unlisted / (unlisted + len(rows))
        images = replace(images, skipped=share * (share <= MOST_LEFT_OPEN))
    return images.take(np.sort(rows))


def made_relative(column: Column, root: Path, ids: Sequence[str]) -> Column:
    """Absolute paths inside `root` as `ids` spell them, also where they lead through a link."""
    known, resolved = set(ids), cache(Path.resolve)

    def relative(name: str) -> str:
        above = Path(name).parents if name not in known and Path(name).is_absolute() else ()
        top = next((folder for folder in above if resolved(folder) == resolved(root)), None)
        return name if top is None else Path(name).relative_to(top).as_posix()

    cells = ((relative(name), cell) for name, cell in column.cells.items())
    return column._replace(
        cells=one_value_each(cells),
        others=set(map(relative, column.others)),
        companions=frozenset(map(relative, column.companions)),
        by_model=set(map(relative, column.by_model)),
    )


def without_other_splits(column: Column, images: Images) -> Column:
    """A table may also cover the splits that `images` were not taken from."""
    others = set(images.splits) - {images.ids[0].partition("/")[0]}
    cells = {name: v for name, v in column.cells.items() if name.partition("/")[0] not in others}
    return column._replace(cells=cells)


def without_strays(column: Column, ids: Sequence[str]) -> Column:
    """Only the rows that name exactly one of these images."""
    found = zip(column.cells.items(), candidates(ids, column.cells), strict=True)
    return column._replace(cells=dict(cell for cell, rows in found if len(rows) == 1))


def without_absent_files(column: Column, ids: Sequence[str], path: Path, split: Split) -> Column:
    """A table may also list videos, and pictures that were deleted since.

    Rows that may be misspelt stay, for `locate` to refuse.
    """
    found = dict(zip(column.cells, candidates(ids, column.cells), strict=True))
    absent = [name for name, rows in found.items() if not rows]
    if len(absent) in (0, len(found)):
        return column
    unlisted = set(range(len(ids))).difference(*found.values())
    stems = {PurePosixPath(ids[row].casefold()).stem for row in unlisted}

    def may_be_misspelt(name: str) -> bool:
        if name.isdecimal():  # rows that are counted from 1 would shift every label
            return bool(unlisted)
        file = PurePosixPath(name.casefold())
        is_a_path = (has_image_suffix(name) or not file.suffix) and not is_address(name)
        return is_a_path and file.stem in stems and not split.only_looks_up

    dropped = {name for name in absent if not may_be_misspelt(name)}
    if dropped:
        warn(
            f"{len(dropped):,} rows of {path} name no image of the data, and are left out: "
            f"{listed(sorted(dropped), 3)}."
        )
    return column._replace(cells={k: v for k, v in column.cells.items() if k not in dropped})


def read_labels(
    path: Path, split: Split, required: bool = True, by_split: bool = True, root: Path | None = None
) -> Column:
    """`root` is the folder of the images, if they don't lie with the file."""
    if path.suffix.lower() == ".json":
        cells, classes = read_label_map(path) or (read_tasks(path, split.label_column), None)
        return _annotated(path, cells, split)._replace(classes=classes)
    with open_list(path) as table:
        if is_export(table) and table.find(["split"]) is None:
            return _annotated(path, read_tasks(path, split.label_column, table), split)
        column = table.label_column(split.label_column, required)
        if column is None and len(table.header) > 1 + (table.find(["split"]) is not None):
            warn(
                f"{path} has no 'label' among its columns {listed(table.header)}. If one of them "
                "holds the labels, name it with --label-column."
            )
        meanings = (
            {}
            if column is None
            else names_of_numbers(table.header, table.header[column], _reader(table))
        )
        found = _cells(table, column, split if by_split else None, root or path.parent)
        says_who = table.find(["by"]) is not None and column == table.find(["label"])
    givers = read_column(path, ["by"]).cells if says_who else {}
    by_model = {name for name, giver in givers.items() if giver.casefold() == MODEL}
    return found._replace(meanings=meanings, by_model=by_model)


def _annotated(path: Path, cells: dict[str, str], split: Split) -> Column:
    if not any(cells.values()):
        raise ShakenError(f"{path} holds no annotation. Label some tasks, and export again.")
    kept = {name: cell for name, cell in cells.items() if cell or split.keeps_unlabelled}
    return Column(kept, (), set())


def read_column(path: Path, names: Sequence[str], split: Split | None = None) -> Column:
    """Each image's cell in the column with one of these names. Without names, just the images."""
    with open_list(path) as table:
        return _cells(table, table.require(names) if names else None, split, path.parent)


def _reader(table: DelimitedText) -> Cells:
    return lambda name: table.cells(table.header.index(name))


def _cells(table: DelimitedText, column: int | None, split: Split | None, root: Path) -> Column:
    path, image = table.name, table.image_column()
    require_one_image_column(path, table.header, table.header[image], _reader(table), root)
    split_column = table.find(["split"]) if split else None
    by_split: dict[str, dict[str, str]] = {}
    other_files, companions = set(table.file_columns()) - {image}, set[str]()
    # Not Path.is_file, which raises on a long text.
    names = image_names(table, lambda name: os.path.isfile(root / name))  # noqa: PTH113
    for name, (line, row) in zip(names, table.rows, strict=True):
        if not name:
            raise ShakenError(f"{path}, line {line} names no image. Fix or delete that row.")
        part = "" if split_column is None else row[split_column].casefold()
        value = "" if column is None or row[column] in MISSING else row[column]
        earlier = by_split.setdefault(part, {}).setdefault(name, value)
        companions.update(image_key(row[at]) for at in other_files)
        if column is not None and earlier != value:
            raise ShakenError(
                f"{path}, line {line} gives {name!r} the {table.header[column]} {value!r}, "
                f"and an earlier line {earlier!r}. Keep one."
            )
    if not by_split:
        raise ShakenError(f"{path} has a header but no rows. Add one row an image.")
    beside = frozenset(companions.difference(*by_split.values()))
    if split is None or set(by_split) == {""}:
        return Column(by_split[""], (), set(), beside)
    if "" in by_split:
        warn(f"{len(by_split[''])} rows of {path} have a blank split, and are left out.")
    splits = tuple(filter(None, by_split))
    cells = by_split.pop(split.choose(splits))
    return Column(cells, splits, set(chain(*by_split.values())), beside)


def _labels(path: Path, column: Column, split: Split) -> Labels:
    blank = [name for name, label in column.cells.items() if not label]
    if blank and not split.keeps_unlabelled:
        raise ShakenError(
            f"{path} has no label for {listed(blank)}. Fill them in, write -1 to leave them out, "
            "or pass --labels none."
        )
    return column.labels()
