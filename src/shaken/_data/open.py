"""Which reader takes which DATA, also inside a zip."""

import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import numpy as np
from PIL.Image import Image

from shaken._data.binary_files import DOWNLOADS, cifar_splits, download, idx_splits, npz_splits
from shaken._data.folder import (
    COPIES,
    Files,
    all_images,
    is_hidden,
    list_files,
    only_images,
    read_folder,
    require_no_masks,
    sorted_by_model,
)
from shaken._data.images import UNLABELLED, Images, check_size
from shaken._data.label_files import read_table
from shaken._data.labelling import Sidecars, label_from_file
from shaken._data.lists import TABLE_SUFFIXES
from shaken._data.parquet import UNNAMED_SPLIT, parquet_splits
from shaken._data.selection import (
    SPLITS,
    DataRequest,
    Splits,
    from_splits,
    is_split,
)
from shaken._errors import ShakenError, explained, listed, require_count, settle, warn
from shaken._store.files import Location, locked

_PREFIX, _LOCK, _UNPACKED = "shaken-zip-", "lock", "unpacked"
_UTF8_FLAG = 0x800
_FORMS = "a folder of images, a table, IDX files, Parquet, .npz, CIFAR's binary batches or a .zip"


class Indexed(Protocol):
    """Such as a torch `Dataset`."""

    def __getitem__(self, index: int, /) -> Any: ...


# A path or a data set's name; one picture; or many, perhaps with their labels.
Data = Location | bytes | Image | Indexed | Iterable[Any]


class DataOptions(DataRequest):
    """The request as jobs make it. The readers know only its base, since this needs them all."""

    def open(self, data: object, preferred_split: str = "test") -> Images:
        request = replace(self, preferred_split=preferred_split)
        require_count("--limit", request.limit)
        require_count("--seed", request.seed, least=0)
        images = _open(data, request)
        lacks_labels = request.needs_labels and images.labels is None and request.labels != "none"
        if lacks_labels and request.split is None:
            # Never the training split, on which a model looks better than it is.
            for name in filter(lambda name: name.casefold() in SPLITS["test"], images.splits):
                other = _open(data, replace(request, split=name))
                if other.labels is not None:
                    warn(f"The split {name!r} is used, since it is the held-out one with labels.")
                    images = other
                    break
        if request.names_a_split and not set(images.splits) - {UNNAMED_SPLIT}:
            raise ShakenError("The data has no splits. Leave out --split.")
        return images if request.limit is None else images.sample(request.limit, request.seed)


def open_images(
    data: object, *, labels: Location | None = None, limit: int | None = None, seed: int = 0
) -> Images:
    return DataOptions(labels, limit=limit, seed=seed).open(data)


def _open(data: object, request: DataRequest) -> Images:
    glob, table = request.files, request.file_of_labels
    own = request if request.takes_own_labels else replace(request, label_column=None)
    if isinstance(data, Images):
        images = data
    elif isinstance(data, str | os.PathLike):
        images = _read_path(data, own)
    else:
        from shaken._data.objects import read_object  # imports torch

        glob.require_no_pattern()
        images = read_object(data, replace(own, limit=None) if table else own)
    if not len(images):
        raise ShakenError("The data holds no images. Check the path and the split.")
    if not request.takes_own_labels:
        images = replace(images, labels=None)
    if table:
        images = label_from_file(images, table, request)
    # Only now, since a table of labels may also name the files that the pattern leaves out.
    if glob.narrows and isinstance(images.pictures, Files):
        images = images.take(np.array(glob.rows_taken(images.ids)))
    images = _without_gaps(images, request)
    if isinstance(images.pictures, Files) and request.glob != "*" and not isinstance(data, Images):
        require_no_masks(images.ids)
    return images


def _without_gaps(images: Images, request: DataRequest) -> Images:
    if images.labels is None or not (gaps := images.labels.codes == UNLABELLED).any():
        return images
    if gaps.all():
        return replace(images, labels=None)
    if request.keeps_unlabelled:
        return images
    keeps_images = request.needs_all_images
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


def _read_path(data: Location, request: DataRequest) -> Images:
    path, glob = Path(data).expanduser().absolute(), request.files
    if not path.exists():
        if (name := str(data).lower()) not in DOWNLOADS:
            raise ShakenError(
                f"{data} does not exist. Name {_FORMS}, or one of {listed(DOWNLOADS)}."
            )
        request.require_no_column()
        glob.require_no_pattern()
        return from_splits({s: partial(download, name, s == "train") for s in SPLITS}, request)
    if path.is_dir():
        return _read_files(path, list_files(path, glob), request)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_table(path, request)
    if path.suffix.lower() == ".zip":
        return _read_zip(path, request)
    glob.require_no_pattern()
    return _read_files(path.parent, [path.name], request)


def _read_files(root: Path, names: list[str], request: DataRequest) -> Images:
    taken = [names[row] for row in request.files.rows_taken(names)]
    if splits := _packed_splits(root, taken, request):
        return from_splits(splits, request)
    if not (pictures := all_images(root, taken)):
        raise ShakenError(
            f"Found no images in {root / names[0] if len(names) == 1 else root}. Name {_FORMS}."
        )
    known = {*pictures, *only_images(names)}
    for_tables = [name for name in names if name in known]
    images = Sidecars(root, for_tables, request).labelled(names) if request.labels is None else None
    if images is not None:
        return images
    request.require_no_column()
    images = read_folder(root, for_tables if request.file_of_labels else pictures, request)
    return replace(images, by_model=sorted_by_model(root, images.ids) if images.labels else ())


def _packed_splits(root: Path, names: list[str], request: DataRequest) -> Splits:
    pictures = only_images(names)
    if len(pictures) > 2:  # a packed data set often comes with a preview picture or two
        return {}
    others = [root / name for name in sorted(set(names) - set(pictures))]
    if splits := idx_splits(others, request) or cifar_splits(others):
        request.require_no_column()
        return splits
    splits = parquet_splits(others, request)
    archives = [file for file in others if file.suffix.lower() == ".npz"]
    return splits if splits or pictures or len(archives) != 1 else npz_splits(archives[0], request)


def _read_zip(path: Path, request: DataRequest) -> Images:
    _remove_abandoned()
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        cleanup.enter_context(locked(folder, folder / _LOCK))
        unpacked = folder / _UNPACKED / path.name
        fix = "Copy it again, or unpack it yourself."
        with explained(f"Could not unpack {path}", fix), zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
            _unpack(archive, unpacked)
        images = _read_path(_inside_wrappers(unpacked), request)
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
