"""Gives images the labels in a file: one that --labels names, or those that lie beside them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path, PurePosixPath

import numpy as np

from shaken._data.classes import parse_class_names
from shaken._data.folder import Files, only_images, read_folder, splits_of
from shaken._data.images import MOST_LEFT_OPEN, UNLABELLED, Images, Labels
from shaken._data.label_files import LabelFile, of_reviews, read_column, read_labels
from shaken._data.lists import (
    TABLE_SUFFIXES,
    ImageNames,
    has_image_suffix,
    is_address,
    one_value_each,
    open_list,
)
from shaken._data.reviews import labels_by_content
from shaken._data.selection import ALL_SPLITS, DataRequest, is_split
from shaken._errors import ShakenError, as_written, listed, settle, warn
from shaken._store.manifest import MANIFEST
from shaken._store.tables import LABEL_COLUMNS, column_key

_METADATA = "metadata"
_OTHER_NAMES = ("labels", "_classes", "annotations")
_Files = list[PurePosixPath]


def label_from_file(
    images: Images, path: Path, request: DataRequest, is_one_split: bool = False
) -> Images:
    """Those of `images` that the file lists, and the unlisted ones if the job keeps them."""
    if (cells := labels_by_content(images, path, request.label_column)) is None:
        file = read_labels(path, request, _folder_of(images))
    else:
        file = of_reviews(path, cells, request)
    images = _labelled(images, [("", file)], request, request.keeps_unlabelled)
    if images.labels is None or (request.keeps_unlabelled and not is_one_split):
        return images
    rows = np.flatnonzero((images.labels.codes != UNLABELLED) | images.labels.skipped)
    if len(rows) < len(images) and not file.splits and not is_one_split:
        warn(f"{len(images) - len(rows)} images have no row in {path} and are left out.")
        share = (len(images) - len(rows)) / len(images)
        images = replace(images, skipped=share * (share <= MOST_LEFT_OPEN))
    return images.take(rows)


def _folder_of(images: Images, prefix: str = "") -> Path | None:
    return images.pictures.root / prefix if isinstance(images.pictures, Files) else None


def _labelled(
    images: Images,
    files: Iterable[tuple[str, LabelFile]],
    request: DataRequest,
    allows_blanks: bool,
    lenient: bool = False,
) -> Images:
    """Each file labels the images whose names begin with its prefix.

    Those that it gives to another split, or names as masks, are left out.
    """
    given: dict[int, tuple[str, Path]] = {}  # by row, a label and its file
    splits, by_model, apart = images.splits, set[str](), set[int]()
    numberings, meanings = set(), list[tuple[str, str]]()
    for prefix, whole in files:
        rows = [row for row, name in enumerate(images.ids) if name.startswith(prefix)]
        ids = [images.ids[row].removeprefix(prefix) for row in rows]
        names = ImageNames(ids, _folder_of(images, prefix))
        file, located = _located(whole, names, () if prefix else images.splits, request, lenient)
        for at, label in zip(located, file.labels(allows_blanks).each(), strict=True):
            earlier, source = given.setdefault(rows[at], (label, file.path))
            if label and not earlier:
                given[rows[at]] = label, file.path
            elif label and label != earlier:
                raise ShakenError(
                    f"{source} and {file.path} give {images.ids[rows[at]]!r} different labels. "
                    "Name the one that holds with --labels FILE."
                )
        splits = splits or file.splits
        by_model |= {images.ids[rows[at]] for at in names.any_of(file.by_model)}
        apart |= {rows[at] for at in names.any_of([*file.others, *file.companions]) - {*located}}
        numberings.add(None if file.classes is None else tuple(file.classes))
        meanings += file.meanings.items()
    order = numberings.pop() if len(numberings) == 1 else None
    labels = Labels.by_name([label for label, _ in given.values()], order)
    labels = labels.spread(np.array(list(given), int), len(images))
    labels = replace(labels, meanings=one_value_each(meanings))
    images = replace(images, labels=labels, splits=splits, by_model=by_model)
    return images.take(np.setdiff1d(np.arange(len(images)), list(apart))) if apart else images


def _located(
    file: LabelFile, names: ImageNames, splits: Iterable[str], request: DataRequest, lenient: bool
) -> tuple[LabelFile, list[int]]:
    """The part of the file that is about these images, and the image of each of its rows.

    It may also cover the other `splits`, or anything else if `lenient`.
    """
    cells = one_value_each((names.relative(name), cell) for name, cell in file.cells.items())
    others = set(splits) - {names.ids[0].partition("/")[0]}
    found = names.of_each(name for name in cells if name.partition("/")[0] not in others)
    if lenient:
        strays = {name for name, rows in found.items() if len(rows) != 1}
    elif strays := _absent_files(found, names.ids, request):
        warn(
            f"{len(strays):,} rows of {file.path} name no image of the data, and are left out: "
            f"{listed(sorted(strays), 3)}."
        )
    found = {name: rows for name, rows in found.items() if name not in strays}
    file = file._replace(cells={name: cells[name] for name in found})
    return file, names.locate(found, file.path).tolist()


def _absent_files(found: dict[str, set[int]], ids: Sequence[str], request: DataRequest) -> set[str]:
    """Videos, and pictures that were deleted since. Not names that may be misspelt."""
    absent = [name for name, rows in found.items() if not rows]
    if len(absent) in (0, len(found)):
        return set()
    unlisted = set(range(len(ids))).difference(*found.values())
    stems = {PurePosixPath(ids[row].casefold()).stem for row in unlisted}

    def may_be_misspelt(name: str) -> bool:
        if name.isdecimal():  # rows that are counted from 1 would shift every label
            return bool(unlisted)
        file = PurePosixPath(name.casefold())
        is_a_path = (has_image_suffix(name) or not file.suffix) and not is_address(name)
        return is_a_path and file.stem in stems and not request.only_looks_up

    return {name for name in absent if not may_be_misspelt(name)}


@dataclass(frozen=True)
class Sidecars:
    """Files of labels in a folder, as the Hugging Face Hub and labelling tools export them."""

    root: Path
    pictures: list[str]
    request: DataRequest

    def labelled(self, names: list[str]) -> Images | None:
        """Metadata goes before class folders, as in `datasets`. Other files must agree."""
        request, files = self.request, list(map(PurePosixPath, names))
        tables = [file for file in files if file.suffix.lower() in (*TABLE_SUFFIXES, ".parquet")]
        documents = [file for file in files if file.suffix.lower() == ".json"]
        wanted = [file for file in tables + documents if file.stem.lower() in _OTHER_NAMES]
        if metadata := [f for f in tables if f.stem.lower() == _METADATA and self._has_labels(f)]:
            others = [f for f in wanted if f.stem.lower() == "labels" and not request.label_column]
            return self._from_files([*metadata, *filter(self._has_labels, others)])
        folders = {PurePosixPath(name).parent.name for name in self.pictures}
        needs_none = request.needs_all_images and folders == {""}
        if request.label_column is None and (MANIFEST in names or needs_none):
            return None
        wanted = list(filter(self._has_labels, wanted))
        if sum(not is_split(name) for name in folders) > 1 and request.label_column is None:
            return self._beside_folders(wanted) if wanted else None
        if wanted:
            return self._from_files(wanted)
        lists = {file.stem: file for file in tables if is_split(file.stem) and len(file.parts) == 1}
        return None if request.needs_all_images else self._from_lists(lists)

    def _from_files(self, files: _Files, lenient: bool = False) -> Images:
        """Each file labels images of its own folder and those below."""
        images = read_folder(self.root, self.pictures, replace(self.request, labels="none"))
        # The folders' splits go before a file's own.
        request = replace(self.request, split=ALL_SPLITS) if images.splits else self.request
        found = []
        for path in files:
            prefix = "".join(f"{part}/" for part in path.parent.parts)
            if any(name.startswith(prefix) for name in images.ids):
                file = read_labels(self.root / path, request)
                takes_all = request.needs_all_images and not request.names_a_split
                found.append((prefix, file._replace(others=()) if takes_all else file))
        return _labelled(images, found, request, allows_blanks=True, lenient=lenient)

    def _beside_folders(self, files: _Files) -> Images | None:
        """None where the folders are the classes."""
        try:
            images = self._from_files(files, lenient=True)
        except ShakenError:  # the files may be about something else, such as boxes
            return None
        if not any(labels := images.each_label()):
            return None
        depth = int(bool(splits_of(self.pictures, replace(self.request, labels="none"))))
        folders = ["".join(PurePosixPath(name).parts[depth:-1][:1]) for name in images.ids]
        if len(set(folders)) == 1:  # such as images/part1 and images/part2
            return self._from_files(files)
        settle(
            f"{self.root} has folders and a file of labels that differ. Which gives the classes?",
            {"the folders": [*compress(folders, labels)], str(files[0]): [*filter(None, labels)]},
            "Pass --labels folders, or --labels FILE.",
            same=_agree,
        )
        return None

    def _from_lists(self, lists: dict[str, PurePosixPath]) -> Images | None:
        """With a list for each split, such as train.txt and val.txt."""
        if not (labelled := list(filter(self._has_labels, lists.values()))):
            return None
        if self.request.takes_all_splits:
            return self._from_files(labelled)
        chosen = lists[self.request.choose(lists)]
        path = self.root / chosen
        images = read_folder(self.root, self.pictures, DataRequest("none", ALL_SPLITS))
        if chosen in labelled:
            request = replace(self.request, split=None)
            images = label_from_file(images, path, request, is_one_split=len(lists) > 1)
        else:
            names = ImageNames(images.ids)
            images = images.take(names.locate(names.of_each(read_column(path, ()).cells), path))
        return replace(images, splits=tuple(lists))

    def _has_labels(self, file: PurePosixPath) -> bool:
        """A file of such a name may hold captions, boxes or the classes' names."""
        path = self.root / file
        if path.suffix.lower() == ".json":
            return self._labels_pictures(path)
        with suppress(ShakenError), open_list(path) as table:
            has_column = {*map(column_key, table.header)} & {*LABEL_COLUMNS}
            if has_column or self.request.label_column is not None:
                return self.request.takes_labels_of(table)
        if path.stem.lower() == _METADATA:
            warn(
                f"{path} is not used, since it is no table with the columns file_name and label. "
                "If another column holds the labels, name it with --label-column."
            )
        return False

    def _labels_pictures(self, path: Path) -> bool:
        with suppress(ShakenError):
            classes = parse_class_names(path)
            if len(set(classes)) == len(classes) and not only_images(classes):
                return False
        try:
            return bool(ImageNames(self.pictures).any_of(read_labels(path, self.request).cells))
        except ShakenError as error:
            if path.stem.lower() == "labels":
                warn(f"{path.name} is not used. {as_written(error)}")
            return False


def _agree(folders: list[str], labels: list[str]) -> bool:
    """The file may have other names for the folders' classes, but not swap theirs."""
    pairs = set(zip(folders, labels, strict=True))
    names = set(folders)
    swaps = any(label != folder and label in names for folder, label in pairs)
    one_to_one = len(pairs) == len(names) == len(set(labels))
    return one_to_one and (not swaps or all(map(str.isdecimal, labels)))
