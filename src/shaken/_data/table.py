"""Tables of paths and labels."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, product
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from shaken._data.columns import Cells, names_of_numbers, require_one_image_column
from shaken._data.folder import Files, find_file
from shaken._data.images import Images, Labels, Split
from shaken._data.label_maps import one_value_each, read_label_map
from shaken._data.label_studio import read_tasks
from shaken._data.lists import open_list
from shaken._data.verdicts import labels_by_content
from shaken._errors import ShakenError, listed, warn
from shaken._store.tables import DelimitedText, image_key


class Column(NamedTuple):
    cells: dict[str, str]  # by image
    splits: tuple[str, ...]  # those on offer
    others: set[str]  # the images of the other splits
    companions: frozenset[str] = frozenset()  # files in other columns, such as masks
    classes: Sequence[str] | None = None  # in the order of their numbers
    meanings: Mapping[str, str] = {}  # of numbers, from a second column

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
    return Images(Files(root, ids), np.arange(len(ids)), ids, found, column.splits)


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
    column = without_other_splits(column, images)
    rows = locate(images.ids, list(column.cells), path)
    found = _labels(path, column, split).spread(rows, len(images))
    images = replace(images, labels=found, splits=images.splits or column.splits)
    apart = rows_named(images.ids, column.others | column.companions) - set(rows.tolist())
    if split.keeps_unlabelled and not is_one_split:
        return images.take(np.setdiff1d(np.arange(len(images)), list(apart)))
    unlisted = len(images) - len(rows) - len(apart)
    if unlisted and not column.splits and not is_one_split:
        warn(f"{unlisted} images have no row in {path} and are left out.")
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
    )


def without_other_splits(column: Column, images: Images) -> Column:
    """A table may also cover the splits that `images` were not taken from."""
    others = set(images.splits) - {images.ids[0].partition("/")[0]}
    cells = {name: v for name, v in column.cells.items() if name.partition("/")[0] not in others}
    return column._replace(cells=cells)


def without_strays(column: Column, ids: Sequence[str]) -> Column:
    """Only the rows that name exactly one of these images."""
    found = zip(column.cells.items(), _candidates(ids, column.cells), strict=True)
    return column._replace(cells=dict(cell for cell, rows in found if len(rows) == 1))


def read_labels(
    path: Path, split: Split, required: bool = True, by_split: bool = True, root: Path | None = None
) -> Column:
    """`root` is the folder of the images, if they don't lie with the file."""
    if path.suffix.lower() == ".json":
        cells, classes = read_label_map(path) or (read_tasks(path, split.label_column), None)
        if not any(cells.values()):
            raise ShakenError(f"{path} holds no annotation. Label some tasks, and export again.")
        kept = {name: cell for name, cell in cells.items() if cell or split.keeps_unlabelled}
        return Column(kept, (), set(), classes=classes)
    with open_list(path) as table:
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
        return found._replace(meanings=meanings)


def _candidates(ids: Sequence[str], names: Collection[str]) -> list[set[int]]:
    exact = {name: row for row, name in enumerate(ids)}
    paths: dict[str, set[int]] = {}
    ends: dict[str, set[int]] = {}
    if not exact.keys() >= set(names):
        for row, name in enumerate(ids):
            file = PurePosixPath(name.casefold())
            paths.setdefault(str(file), set()).add(row)
            for start, last in product(range(len(file.parts)), (file.name, file.stem)):
                ends.setdefault("/".join((*file.parts[start:-1], last)), set()).add(row)
    loose = ends | paths
    return [{exact[name]} if name in exact else loose.get(name.casefold(), set()) for name in names]


def rows_named(ids: Sequence[str], names: Collection[str]) -> set[int]:
    """Where any of these names lies in `ids`. They need not all be there."""
    return set(chain(*_candidates(ids, names)))


def locate(ids: Sequence[str], names: Sequence[str], path: Path) -> np.ndarray:
    """Where each name lies in `ids`: by its path, else by an end that only one path has."""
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
        return _cells(table, table.require(names) if names else None, split, path.parent)


def _reader(table: DelimitedText) -> Cells:
    def cells(name: str) -> list[str]:
        rows, at = list(table.rows), table.header.index(name)
        table.rows = iter(rows)
        return [row[at] for _, row in rows]

    return cells


def _cells(table: DelimitedText, column: int | None, split: Split | None, root: Path) -> Column:
    path, image = table.name, table.image_column()
    require_one_image_column(path, table.header, table.header[image], _reader(table), root)
    split_column = table.find(["split"]) if split else None
    by_split: dict[str, dict[str, str]] = {}
    other_files, companions = set(table.file_columns()) - {image}, set[str]()
    for line, row in table.rows:
        if not row[image]:
            raise ShakenError(f"{path}, line {line} names no image. Fix or delete that row.")
        part = "" if split_column is None else row[split_column].casefold()
        value = "" if column is None else row[column]
        earlier = by_split.setdefault(part, {}).setdefault(image_key(row[image]), value)
        companions.update(image_key(row[at]) for at in other_files)
        if column is not None and earlier != value:
            raise ShakenError(
                f"{path}, line {line} gives {row[image]!r} the {table.header[column]} {value!r}, "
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
            f"{path} has no label for {listed(blank)}. Fill them in, delete those rows, "
            "or pass --labels none."
        )
    return column.labels()
