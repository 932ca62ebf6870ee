"""Labels in a file beside the images, as the Hugging Face Hub and labelling tools export them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from shaken._ambiguity import settle
from shaken._data.classes import parse_class_names
from shaken._data.folder import only_images, read_folder, splits_of
from shaken._data.images import Images, Labels, Split, is_split
from shaken._data.lists import TABLE_SUFFIXES, one_value_each, open_list
from shaken._data.names import locate, rows_named
from shaken._data.table import (
    label_from_table,
    made_relative,
    read_column,
    read_labels,
    without_absent_files,
    without_other_splits,
    without_strays,
)
from shaken._errors import ShakenError, as_written, warn
from shaken._store.manifest import MANIFEST
from shaken._store.tables import LABEL_COLUMNS, column_key

_METADATA = "metadata"
_OTHER_NAMES = ("labels", "_classes", "annotations")


def labelled_beside(
    root: Path, names: list[str], pictures: list[str], split: Split
) -> Images | None:
    """Metadata goes before class folders, as in `datasets`. Other files must agree with them."""
    files = [PurePosixPath(name) for name in names]
    tables = [file for file in files if file.suffix.lower() in (*TABLE_SUFFIXES, ".parquet")]
    documents = [file for file in files if file.suffix.lower() == ".json"]
    wanted = [file for file in tables + documents if file.stem.lower() in _OTHER_NAMES]
    metadata = [file for file in tables if file.stem.lower() == _METADATA]
    if metadata := _with_labels(root, pictures, metadata, split):
        rivals = [file for file in wanted if file.stem.lower() == "labels"]
        rivals = [] if split.label_column else _with_labels(root, pictures, rivals, split)
        return _from_files(root, pictures, metadata + rivals, split)
    folders = {PurePosixPath(name).parent.name for name in pictures}
    needs_none = split.needs_all_images and folders == {""}
    if split.label_column is None and (MANIFEST in names or needs_none):
        return None
    wanted = _with_labels(root, pictures, wanted, split)
    if sum(not is_split(name) for name in folders) > 1 and split.label_column is None:
        return _beside_folders(root, pictures, wanted, split)
    images = _from_files(root, pictures, wanted, split)
    lists = {f.stem: root / f for f in tables if is_split(f.stem) and len(f.parts) == 1}
    if images is None and lists and not split.needs_all_images:
        return _from_list(root, pictures, lists, split)
    return images


def _with_labels(
    root: Path, pictures: list[str], files: Sequence[PurePosixPath], split: Split
) -> list[PurePosixPath]:
    return [file for file in files if _has_labels(root / file, split, pictures)]


def _from_files(
    root: Path,
    pictures: list[str],
    files: Sequence[PurePosixPath],
    split: Split,
    skips_strays: bool = False,
) -> Images | None:
    """Each file labels images of its own folder and those below. A stray row names none of them."""
    if not files:
        return None
    images = read_folder(root, pictures, split, "none")
    splits, elsewhere = images.splits, set[int]()
    given: dict[int, dict[str, str]] = {}  # by row, and then by file
    numbering, meanings, by_model = set(), list[tuple[str, str]](), set[str]()
    for file in files:
        prefix = "".join(f"{part}/" for part in file.parent.parts)
        rows = [row for row, name in enumerate(images.ids) if name.startswith(prefix)]
        if not rows:
            continue
        column = read_labels(root / file, split, by_split=not images.splits)
        ids = [images.ids[row].removeprefix(prefix) for row in rows]
        column = made_relative(column, root / file.parent, ids)
        if not prefix:
            column = without_other_splits(column, images)
        if skips_strays:
            column = without_strays(column, ids)
        else:
            column = without_absent_files(column, ids, root / file, split)
        located = locate(ids, list(column.cells), root / file)
        for at, label in zip(located, column.labels().each(), strict=True):
            given.setdefault(rows[at], {})[str(file)] = label
        numbering.add(None if column.classes is None else tuple(column.classes))
        meanings += column.meanings.items()
        by_model |= {images.ids[rows[at]] for at in rows_named(ids, column.by_model)}
        splits = splits or column.splits
        takes_all = split.needs_all_images and split.asked is None
        apart = column.companions | (set() if takes_all else column.others)
        elsewhere |= {rows[at] for at in rows_named(ids, apart) - set(located.tolist())}
    names = [
        settle(
            f"The files beside {images.ids[row]!r} give it different labels, so which one holds?",
            by_file,
            "Name it with --labels FILE.",
            bool,
        )
        for row, by_file in given.items()
    ]
    labels = Labels.by_name(names, numbering.pop() if len(numbering) == 1 else None)
    labels = replace(labels, meanings=one_value_each(meanings))
    labels = labels.spread(np.array(list(given), int), len(images))
    images = replace(images, labels=labels, splits=splits, by_model=by_model)
    return images.take(np.setdiff1d(np.arange(len(images)), list(elsewhere)))


def _beside_folders(
    root: Path, pictures: list[str], files: Sequence[PurePosixPath], split: Split
) -> Images | None:
    """None where the folders are the classes."""
    images = None
    with suppress(ShakenError):  # the files may be about something else, such as boxes
        images = _from_files(root, pictures, files, split, skips_strays=True)
    if images is None or images.labels is None or not any(images.labels.each()):
        return None
    depth = int(bool(splits_of(pictures, split, "none")))
    inside = [PurePosixPath(name).parts[depth:-1] for name in images.ids]
    labelled = zip(inside, images.labels.each(), strict=True)
    pairs = [(parts[0] if parts else "", label) for parts, label in labelled if label]
    folders, labels = [folder for folder, _ in pairs], [label for _, label in pairs]
    if len({parts[:1] for parts in inside}) == 1:  # such as images/part1 and images/part2
        return _from_files(root, pictures, files, split)
    settle(
        f"The folders in {root} and its file of labels differ, so which gives the classes?",
        {"the folders": folders, str(files[0]): labels},
        "Pass --labels folders, or --labels FILE.",
        same=_agree,
    )
    return None


def _agree(folders: list[str], labels: list[str]) -> bool:
    """The file may have other names for the folders' classes, but not swap theirs."""
    pairs = set(zip(folders, labels, strict=True))
    names = set(folders)
    swaps = any(label != folder and label in names for folder, label in pairs)
    one_to_one = len(pairs) == len(names) == len(set(labels))
    return one_to_one and (not swaps or all(map(str.isdecimal, labels)))


def _from_list(
    root: Path, pictures: list[str], lists: dict[str, Path], split: Split
) -> Images | None:
    """With a list for each split, such as train.txt and val.txt."""
    labelled = _with_labels(root, pictures, [PurePosixPath(f.name) for f in lists.values()], split)
    if not labelled or not split:
        return _from_files(root, pictures, labelled, split)
    name = split.choose(lists)
    images = read_folder(root, pictures, None, "none")
    if not _has_labels(lists[name], split, pictures):
        cells = read_column(lists[name], ()).cells
        images = images.take(locate(images.ids, list(cells), lists[name]))
    else:
        own = replace(split, asked=None)
        images = label_from_table(images, lists[name], own, is_one_split=len(lists) > 1)
    return replace(images, splits=tuple(lists))


def _has_labels(path: Path, split: Split, pictures: list[str]) -> bool:
    """A file of such a name may hold captions, boxes or the classes' names."""
    if path.suffix.lower() == ".json":
        return _labels_pictures(path, split, pictures)
    with suppress(ShakenError), open_list(path) as table:
        if split.label_column is not None or {*map(column_key, table.header)} & {*LABEL_COLUMNS}:
            return not split.ignores_labels_of(table)
    if path.stem.lower() == _METADATA:
        warn(
            f"{path} is not used, since it is no table with the columns file_name and label. If "
            "another column holds the labels, name it with --label-column."
        )
    return False


def _labels_pictures(path: Path, split: Split, pictures: list[str]) -> bool:
    with suppress(ShakenError):
        classes = parse_class_names(path)
        if len(set(classes)) == len(classes) and not only_images(classes):
            return False
    try:
        return bool(rows_named(pictures, read_labels(path, split).cells))
    except ShakenError as error:
        if path.stem.lower() == "labels":
            warn(f"{path.name} is not used. {as_written(error)}")
        return False
