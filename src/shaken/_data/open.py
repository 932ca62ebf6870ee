"""Which reader takes which DATA, also inside a zip."""

import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import numpy as np
from PIL.Image import Image

from shaken._ambiguity import settle
from shaken._data.binary_files import cifar_splits, idx_splits, read_cifar, read_idx, read_npz
from shaken._data.copies import COPIES, sorted_by_model
from shaken._data.download import DOWNLOADS, download
from shaken._data.folder import (
    Files,
    all_images,
    is_hidden,
    list_files,
    only_images,
    read_folder,
    require_no_masks,
)
from shaken._data.images import SPLITS, UNLABELLED, Images, Split, check_size, is_split
from shaken._data.lists import TABLE_SUFFIXES
from shaken._data.parquet import UNNAMED_SPLIT, parquet_splits, read_parquet_images
from shaken._data.selection import Glob, from_splits
from shaken._data.sidecar_labels import labelled_beside
from shaken._data.table import label_from_table, read_table
from shaken._errors import ShakenError, explained, listed, require_count, warn
from shaken._store.files import Location, locked

_PREFIX, _LOCK, _UNPACKED = "shaken-zip-", "lock", "unpacked"
_UTF8_FLAG = 0x800
_FORMS = "a folder of images, a table, IDX files, Parquet, .npz, CIFAR's binary batches or a .zip"
_HELD_OUT, _ANY_FILE = Split(None), Glob()


class Indexed(Protocol):
    """Such as a torch `Dataset`."""

    def __getitem__(self, index: int, /) -> Any: ...


# A path or a data set's name; one picture; or many, perhaps with their labels.
Data = Location | bytes | Image | Indexed | Iterable[Any]


def read_zip(path: Path, read: Callable[[Path], Images]) -> Images:
    _remove_abandoned()
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        cleanup.enter_context(locked(folder, folder / _LOCK))
        unpacked = folder / _UNPACKED / path.name
        mend = "Copy it again, or unpack it yourself."
        with explained(f"Could not unpack {path}", mend), zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
            _unpack(archive, unpacked)
        images = read(_inside_wrappers(unpacked))
        weakref.finalize(images.pictures, cleanup.pop_all().close)
    return images


def _remove_abandoned() -> None:
    """What killed jobs have left. A living job took its lock before it unpacked anything."""
    for unpacked in list(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_UNPACKED}")):
        if unpacked.parent.is_symlink():  # anyone may have put it there
            continue
        with suppress(ShakenError):
            with locked(unpacked.parent, unpacked.parent / _LOCK):
                shutil.rmtree(unpacked, ignore_errors=True)
            shutil.rmtree(unpacked.parent, ignore_errors=True)


def _unpack(archive: zipfile.ZipFile, folder: Path) -> None:
    written: dict[int, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        member.filename = _name_of(member)
        if is_hidden(name := PurePosixPath(member.filename).name) and name != COPIES:
            continue
        # By the file itself, since the file system may take two spellings for one name.
        earlier = written.setdefault(Path(archive.extract(member, folder)).stat().st_ino, member)
        settle(
            f"{archive.filename} holds two files named {member.filename!r}, so which is meant?",
            {"the earlier one": earlier.CRC, "the later one": member.CRC},
            "Give each file a name or a folder of its own.",
        )


def _name_of(member: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 without saying so, and some on Windows write backslashes."""
    name = member.filename.replace("\\", "/")
    with suppress(UnicodeError):
        return name if member.flag_bits & _UTF8_FLAG else name.encode("cp437").decode()
    return name


def _inside_wrappers(folder: Path) -> Path:
    """People zip a folder as often as its contents."""
    entries = [each for each in folder.glob("*") if not is_hidden(each.name)]
    if len(entries) == 1 and entries[0].is_dir() and not is_split(entries[0].name):
        return _inside_wrappers(entries[0])
    return folder


def open_images(
    data: object,
    *,
    labels: Location | None = None,
    split: Split = _HELD_OUT,
    glob: Glob = _ANY_FILE,
    limit: int | None = None,
    seed: int = 0,
) -> Images:
    require_count("--limit", limit)
    require_count("--seed", seed, least=0)
    images = _open(data, split, glob, labels, limit, seed)
    if split.needs_labels and split.asked is None and images.labels is None and labels != "none":
        # Never the training split, on which a model looks better than it is.
        for name in filter(lambda name: name.casefold() in SPLITS["test"], images.splits):
            other = _open(data, replace(split, asked=name), glob, labels, limit, seed)
            if other.labels is not None:
                warn(f"The split {name!r} is used, since it is the held-out one with labels.")
                images = other
                break
    if split.asked is not None and not set(images.splits) - {UNNAMED_SPLIT}:
        raise ShakenError("The data has no splits. Leave out --split.")
    return images if limit is None else images.sample(limit, seed)


def _open(
    data: object, split: Split, glob: Glob, labels: Location | None, limit: int | None, seed: int
) -> Images:
    table = None if labels is None or labels in ("none", "folders") else Path(labels)
    own_labels = "none" if table else None if labels is None else str(labels)
    own = replace(split, label_column=None) if own_labels == "none" else split
    if isinstance(data, Images):
        images = data
    elif isinstance(data, str | os.PathLike):
        images = _read_path(data, own, glob, own_labels, bool(table))
    else:
        from shaken._data.objects import read_object  # imports torch

        glob.require_no_pattern()
        images = read_object(data, own, own_labels != "none", None if table else limit, seed)
    if not len(images):
        raise ShakenError("The data holds no images. Check the path and the split.")
    if own_labels == "none":
        images = replace(images, labels=None)
    if table:
        images = label_from_table(images, table, split)
    # Only now, since a table of labels may also name the files that the pattern leaves out.
    if glob.narrows and isinstance(images.pictures, Files):
        images = _matching(images, glob)
    images = _without_gaps(images, split)
    if isinstance(images.pictures, Files) and not (
        glob.takes_all_as_it_is or isinstance(data, Images)
    ):
        require_no_masks(images.ids)
    return images


def _matching(images: Images, glob: Glob) -> Images:
    rows = np.flatnonzero(list(map(glob.takes, images.ids)))
    if not len(rows):
        raise glob.matches_nothing(images.ids[0])
    return images.take(rows)


def _without_gaps(images: Images, split: Split) -> Images:
    if images.labels is None or not (gaps := images.labels.codes == UNLABELLED).any():
        return images
    if gaps.all():
        return replace(images, labels=None)
    if split.keeps_unlabelled:
        return images
    keeps_images = split.needs_all_images
    warn(
        f"{gaps.sum():,} of {len(gaps):,} images have no label, such as "
        f"{images.ids[gaps.argmax()]!r}, so {'none is used' if keeps_images else 'are left out'}."
    )
    if keeps_images:
        return replace(images, labels=None)
    skipped = min(images.skipped + images.labels.skipped_share, 1.0)
    return replace(images.take(np.flatnonzero(~gaps)), skipped=skipped)


def describe_data(data: object) -> str:
    if isinstance(data, str | os.PathLike):
        return Path(data).absolute().name
    return f"the given {type(data).__name__}"


def _read_path(
    data: Location, split: Split, glob: Glob, labels: str | None, has_table: bool
) -> Images:
    path = Path(data).expanduser().absolute()
    if not path.exists():
        if str(data).lower() in DOWNLOADS:
            split.require_no_column()
            glob.require_no_pattern()
            return from_splits(("train", "test"), split, partial(download, str(data).lower()))
        raise ShakenError(f"{data} does not exist. Name {_FORMS}, or one of {listed(DOWNLOADS)}.")
    if path.is_dir():
        return _read_files(path, list_files(path, glob), split, glob, labels, has_table)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_table(path, split, labels != "none")
    if path.suffix.lower() == ".zip":
        return read_zip(path, lambda folder: _read_path(folder, split, glob, labels, has_table))
    glob.require_no_pattern()
    return _read_files(path.parent, [path.name], split, glob, labels, has_table)


def _read_files(
    root: Path, names: list[str], split: Split, glob: Glob, labels: str | None, has_table: bool
) -> Images:
    taken = list(filter(glob.takes, names))
    if names and not taken:
        raise glob.matches_nothing(names[0])
    if (packed := _read_packed(root, taken, split, glob, labels != "none")) is not None:
        return packed
    pictures = all_images(root, taken)
    if not pictures:
        raise ShakenError(
            f"Found no images in {root / names[0] if len(names) == 1 else root}. Name {_FORMS}."
        )
    known = {*pictures, *only_images(names)}
    for_tables = [name for name in names if name in known]
    images = labelled_beside(root, names, for_tables, split) if labels is None else None
    if images is not None:
        return images
    split.require_no_column()
    images = read_folder(root, for_tables if has_table else pictures, split, labels)
    return replace(images, by_model=sorted_by_model(root, images.ids) if images.labels else ())


def _read_packed(
    root: Path, names: list[str], split: Split, glob: Glob, labelled: bool
) -> Images | None:
    pictures = only_images(names)
    others = [root / name for name in sorted(set(names) - set(pictures))]
    # A packed data set often comes with a preview picture or two beside it.
    if len(pictures) <= 2:
        if idx := idx_splits(others):
            split.require_no_column()
            return from_splits(idx, split, lambda one: read_idx(idx, one, labelled))
        if cifar := cifar_splits(others):
            split.require_no_column()
            return from_splits(cifar, split, partial(read_cifar, cifar))
        if parquet := parquet_splits(file for file in others if file.stem != "metadata"):
            read = partial(read_parquet_images, parquet, glob=glob, labelled=labelled)
            return from_splits(parquet, split, read)
    archives = [file for file in others if file.suffix.lower() == ".npz"]
    return read_npz(archives[0], split, labelled) if len(archives) == 1 and not pictures else None
