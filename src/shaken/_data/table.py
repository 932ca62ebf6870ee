"""Tables of paths and labels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from shaken._data.folder import Files, find_file
from shaken._data.images import Images, Labels, Split
from shaken._data.label_studio import read_export, read_tasks
from shaken._data.lists import open_list
from shaken._errors import ShakenError, listed, warn
from shaken._store.tables import IMAGE_COLUMNS, DelimitedText, image_key


class Column(NamedTuple):
    cells: dict[str, str]  # by image
    splits: tuple[str, ...]  # those on offer
    others: set[str]  # the images of the other splits


def read_table(path: Path, split: Split, labelled: bool) -> Images:
    """The images that a table lists, at paths relative to the table."""
    if labelled and split.needs_all_images and split.label_column is None:
        with open_list(path) as table:
            labelled = not table.holds_decisions
    labels, splits, _ = (
        read_labels(path, split, required=False) if labelled else read_column(path, (), split)
    )
    ids = list(labels)
    root = path.parent.resolve()
    if ids and not any(find_file(root, name).exists() for name in ids):
        raise ShakenError(
            f"None of the images in {path} exists, such as {root / ids[0]}. Paths are relative to "
            f"the table; for images elsewhere, name their folder and pass --labels {path}."
        )
    found = _labels(path, labels, split) if any(labels.values()) else None
    return Images(Files(root, ids), np.arange(len(ids)), ids, found, splits)


def label_from_table(
    images: Images, path: Path, split: Split, is_one_split: bool = False
) -> Images:
    """Those of `images` that the table lists, and the unlisted ones if the job keeps them."""
    labels, splits, others = read_labels(path, split)
    labels = without_other_splits(labels, images)
    rows = locate(images.ids, list(labels), path)
    found = _labels(path, labels, split).spread(rows, len(images))
    images = replace(images, labels=found, splits=images.splits or splits)
    if split.keeps_unlabelled and not is_one_split:
        elsewhere = set(chain(*_candidates(images.ids, list(others)))) - set(rows.tolist())
        return images.take(np.setdiff1d(np.arange(len(images)), list(elsewhere)))
    if len(rows) < len(images) and not splits and not is_one_split:
        warn(f"{len(images) - len(rows)} images have no row in {path} and are left out.")
    return images.take(np.sort(rows))


def without_other_splits(labels: dict[str, str], images: Images) -> dict[str, str]:
    """A table may also cover the splits that `images` were not taken from."""
    others = set(images.splits) - {images.ids[0].partition("/")[0]}
    return {name: label for name, label in labels.items() if name.partition("/")[0] not in others}


def read_labels(path: Path, split: Split, required: bool = True, by_split: bool = True) -> Column:
    if path.suffix.lower() == ".json":
        labels = read_tasks(path) if split.keeps_unlabelled else read_export(path)
        if not any(labels.values()):
            raise ShakenError(f"{path} holds no annotation. Label some tasks, and export again.")
        return Column(labels, (), set())
    with open_list(path) as table:
        column = table.label_column(split.label_column, required)
        if column is None and len(table.header) > 1 + (table.find(["split"]) is not None):
            warn(f"{path} has no 'label' among its columns {listed(table.header)}.")
        return _cells(table, column, split if by_split else None)


def _candidates(ids: Sequence[str], names: Sequence[str]) -> list[set[int]]:
    exact = {name: row for row, name in enumerate(ids)}
    loose: dict[str, set[int]] = {}
    if not exact.keys() >= set(names):
        for row, name in enumerate(ids):
            file = PurePosixPath(name.casefold())
            for key in (str(file), file.name, file.stem):
                loose.setdefault(key, set()).add(row)
    return [{exact[name]} if name in exact else loose.get(name.casefold(), set()) for name in names]


def locate(ids: Sequence[str], names: Sequence[str], path: Path) -> np.ndarray:
    """Where each name lies in `ids`: by its path, else by a file name that only one image has."""
    found = _candidates(ids, names)
    unmatched = [name for name, rows in zip(names, found, strict=True) if len(rows) != 1]
    if unmatched:
        raise ShakenError(
            f"{path} names images that match no image, or several: {listed(unmatched)}. "
            f"Give paths relative to the data, such as {ids[0]!r}."
        )
    rows = np.array([min(rows) for rows in found], np.int64)
    if len(np.unique(rows)) < len(rows):
        raise ShakenError(f"{path} names one image in two spellings. Keep one row an image.")
    return rows


def read_column(path: Path, names: Sequence[str], split: Split | None = None) -> Column:
    """Each image's cell in the column with one of these names. Without names, just the images."""
    with open_list(path) as table:
        return _cells(table, table.require(names) if names else None, split)


def _cells(table: DelimitedText, column: int | None, split: Split | None) -> Column:
    path, image = table.name, table.require(IMAGE_COLUMNS)
    split_column = table.find(["split"]) if split else None
    by_split: dict[str, dict[str, str]] = {}
    for line, row in table.rows:
        if not row[image]:
            raise ShakenError(f"{path}, line {line} names no image. Mend or delete that row.")
        part = "" if split_column is None else row[split_column].casefold()
        value = "" if column is None else row[column]
        earlier = by_split.setdefault(part, {}).setdefault(image_key(row[image]), value)
        if column is not None and earlier != value:
            raise ShakenError(
                f"{path}, line {line} gives {row[image]!r} the {table.header[column]} {value!r}, "
                f"and an earlier line {earlier!r}. Keep one."
            )
    if not by_split:
        raise ShakenError(f"{path} has a header but no rows. Add one row an image.")
    if split is None or set(by_split) == {""}:
        return Column(by_split[""], (), set())
    if "" in by_split:
        warn(f"{len(by_split[''])} rows of {path} have a blank split, and are left out.")
    splits = tuple(filter(None, by_split))
    return Column(by_split.pop(split.choose(splits)), splits, set(chain(*by_split.values())))


def _labels(path: Path, labels: dict[str, str], split: Split) -> Labels:
    blank = [name for name, label in labels.items() if not label]
    if blank and not split.keeps_unlabelled:
        raise ShakenError(
            f"{path} has no label for {listed(blank)}. Fill them in, delete those rows, "
            "or pass --labels none."
        )
    return Labels.of(list(labels.values()))
