"""Labels in a file beside the images, as the Hugging Face Hub and labelling tools export them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from shaken._data.folder import read_folder
from shaken._data.images import Images, Labels, Split, is_split
from shaken._data.lists import TABLE_SUFFIXES, open_list
from shaken._data.table import (
    label_from_table,
    locate,
    read_column,
    read_labels,
    without_other_splits,
)
from shaken._errors import ShakenError, warn
from shaken._store.manifest import MANIFEST
from shaken._store.tables import LABEL_COLUMNS

_METADATA = "metadata"
_OTHER_NAMES = ("labels", "_classes", "annotations")


def labelled_beside(
    root: Path, names: list[str], pictures: list[str], split: Split
) -> Images | None:
    """Metadata goes before class folders, as in `datasets`. Other files count only without them."""
    files = [PurePosixPath(name) for name in names]
    tables = [file for file in files if file.suffix.lower() in (*TABLE_SUFFIXES, ".parquet")]
    wanted = [file for file in tables if file.stem.lower() == _METADATA]
    folders = {PurePosixPath(name).parent.name for name in pictures}
    has_classes = sum(not is_split(name) for name in folders) > 1
    does_without = MANIFEST in names or (split.needs_all_images and folders == {""})
    if not wanted and not has_classes and not does_without:
        wanted = [file for file in tables if file.stem.lower() in _OTHER_NAMES]
        lists = {f.stem: root / f for f in tables if is_split(f.stem) and len(f.parts) == 1}
        if lists and not wanted and not split.needs_all_images:
            return _from_list(root, pictures, lists, split)
    wanted = [file for file in wanted if _has_labels(root / file)]
    if not wanted:
        return None
    images = read_folder(root, pictures, split, "none")
    labels: dict[int, str] = {}
    splits, elsewhere = images.splits, set()
    for file in wanted:
        prefix = "".join(f"{part}/" for part in file.parent.parts)
        rows = [row for row, name in enumerate(images.ids) if name.startswith(prefix)]
        if not rows:
            continue
        cells, offered, others = read_labels(root / file, split, by_split=not images.splits)
        if not prefix:
            cells = without_other_splits(cells, images)
        ids = [images.ids[row].removeprefix(prefix) for row in rows]
        located = np.array(rows)[locate(ids, list(cells), root / file)]
        labels |= zip(located.tolist(), cells.values(), strict=True)
        splits = splits or offered
        if not split.needs_all_images or split.asked is not None:
            elsewhere |= {rows[at] for at in locate(ids, list(others - cells.keys()), root / file)}
    found = Labels.of(list(labels.values())).spread(np.array(list(labels), int), len(images))
    images = replace(images, labels=found, splits=splits)
    return images.take(np.setdiff1d(np.arange(len(images)), list(elsewhere)))


def _from_list(
    root: Path, pictures: list[str], lists: dict[str, Path], split: Split
) -> Images | None:
    """With a list for each split, such as train.txt and val.txt."""
    if not any(map(_has_labels, lists.values())):
        return None
    name = split.choose(lists)
    images = read_folder(root, pictures, None, "none")
    if not _has_labels(lists[name]):
        cells = read_column(lists[name], ()).cells
        images = images.take(locate(images.ids, list(cells), lists[name]))
    else:
        own = replace(split, asked=None)
        images = label_from_table(images, lists[name], own, is_one_split=len(lists) > 1)
    return replace(images, splits=tuple(lists))


def _has_labels(path: Path) -> bool:
    """A file of such a name may hold captions, or the classes' names."""
    with suppress(ShakenError), open_list(path) as table:
        if table.find(LABEL_COLUMNS) is not None:
            return True
    if path.stem.lower() == _METADATA:
        warn(f"{path} is not used, since it is no table with the columns file_name and label.")
    return False
