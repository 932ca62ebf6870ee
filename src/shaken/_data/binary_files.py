"""Data sets in a few binary files: IDX, CIFAR's batches, NumPy archives, and torchvision's."""

import gzip
import math
import re
import struct
import sys
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shaken._arrays import Array
from shaken._data.decode import Stack, to_numpy
from shaken._data.images import Images, Labels, check_size
from shaken._data.lists import paired
from shaken._data.selection import DataRequest, Splits, split_word
from shaken._errors import ShakenError, explained, listed, settle

DOWNLOADS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}

_SAVE_AGAIN = "Save it again with numpy.savez(file, images=..., labels=...), without object arrays."
_IMAGE_WORDS, _LABEL_WORDS = ("images", "imgs", "x"), ("labels", "targets", "y")
_ZIP_HEADER = struct.Struct("<26xHH")
_BATCH = re.compile(r"data_batch_\d+\.bin|test_batch\.bin|train\.bin|test\.bin")
_PIXELS = 3 * 32 * 32
_IMAGE_FILE = re.compile(r"(.*?)[-_.]?images[-_.]idx[34][-_.]ubyte(\.gz)?", re.IGNORECASE)
_LABEL_FILE = re.compile(r"(.*?)[-_.]?labels[-_.]idx1[-_.]ubyte(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def npz_splits(path: Path, request: DataRequest) -> Splits:
    with _opened(path) as members:
        images = _by_split(members, _IMAGE_WORDS)
    if not images:
        raise ShakenError(f"{path} holds {listed(members)}, but no 'images'. {_SAVE_AGAIN}")
    names = [""] if "" in images else images
    return {name: partial(_read_npz, path, name, request) for name in names}


@contextmanager
def _opened(path: Path) -> Iterator[dict[str, Callable[[], Array]]]:
    """A function that loads each member."""
    with (
        explained(f"{path} is cut short or unreadable", _SAVE_AGAIN),
        zipfile.ZipFile(path) as zipped,
    ):
        yield {
            Path(member.filename).stem.casefold(): partial(_load_member, path, zipped, member)
            for member in zipped.infolist()
        }


def _read_npz(path: Path, split: str, request: DataRequest) -> Images:
    with _opened(path) as members:
        pictures = settle(
            f"Which array of {path} holds the images?",
            {key: members[key]() for key in _by_split(members, _IMAGE_WORDS)[split]},
            "Save it again with only that one.",
            lambda array: array.ndim >= 3,
            same=lambda one, other: len(one) == len(other) and all(map(np.array_equal, one, other)),
        )
        usual, asked = _by_split(members, _LABEL_WORDS).get(split, []), request.label_column
        keys = _asked_for(path, members, asked, split) if asked else usual
        labels = None
        if request.takes_own_labels and keys:
            # `classes` belongs to the usual labels, if there are any.
            has_names = "classes" in members and (not usual or keys[0] in usual)
            names = members["classes"]().astype(str).tolist() if has_names else None
            labels = _labels(path, {key: members[key]() for key in keys}, names, len(pictures))
    return Images.numbered(Stack(pictures), len(pictures), labels)


def _asked_for(path: Path, members: Collection[str], column: str, split: str) -> list[str]:
    """The key in full, or without the name of its split."""
    asked = column.casefold()
    spellings = (f"{split}_{asked}", f"{asked}_{split}", asked)
    for key in spellings:
        if key in members and split_word(key) in (None, split_word(split)):
            return [key]
    raise ShakenError(
        f"{path} has no {column!r} for these images. Give --label-column one of {listed(members)}."
    )


def _labels(path: Path, arrays: dict[str, Array], names: list[str] | None, count: int) -> Labels:
    readings = {}
    for key, array in arrays.items():
        with suppress(ShakenError):  # `y` may hold positions or masks
            readings[key] = Labels.of(array, names)
    fitting = {key: each for key, each in readings.items() if len(each.codes) == count}
    if not fitting:
        return Labels.of(next(iter(arrays.values())), names)
    question = f"Which array of {path} holds the labels?"
    labels = settle(question, fitting, "Name it with --label-column.", same=_agree)
    meanings = (paired(labels.each(), other.each()) for other in fitting.values())
    return replace(labels, meanings=max(meanings, key=len))


def _agree(one: Labels, other: Labels) -> bool:
    """Also where one has the numbers of the classes that the other names."""
    first, second = one.each(), other.each()
    return first == second or bool(paired(first, second) or paired(second, first))


def _by_split(members: Iterable[str], roles: Sequence[str]) -> dict[str, list[str]]:
    """The members that are named as images, train_images or x_test are, by their split."""
    found: dict[str, list[str]] = {}
    for role in roles:
        for member in members:
            words = re.split(r"[-_]", member)
            rest = "_".join(word for word in words if word != role)
            if role in words and (not rest or split_word(rest)):
                found.setdefault(rest, []).append(member)
    return found


def _load_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    if member.compress_type != zipfile.ZIP_STORED:
        check_size(path, member.file_size)
        with archive.open(member) as packed:
            return np.lib.format.read_array(packed)
    # numpy.load can't map a member of an archive, and images may not fit in memory.
    with path.open("rb") as file:
        file.seek(member.header_offset)
        file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), 1)
        np.lib.format.read_magic(file)
        shape, by_columns, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds pickled objects")
        order: Any = "F" if by_columns else "C"
        return np.asarray(np.memmap(path, dtype, "r", file.tell(), shape, order))


def cifar_splits(files: Iterable[Path]) -> Splits:
    splits: dict[str, list[Path]] = {}
    for file in files:
        if _BATCH.fullmatch(file.name):
            splits.setdefault("test" if "test" in file.name else "train", []).append(file)
    return {name: partial(_read_cifar, batches) for name, batches in splits.items()}


def _read_cifar(files: list[Path]) -> Images:
    # CIFAR-100 puts a coarse label before the fine one.
    label_bytes, names_file = (
        (1, "batches.meta.txt") if "batch" in files[0].name else (2, "fine_label_names.txt")
    )
    record = label_bytes + _PIXELS
    for file in files:
        if file.stat().st_size % record or not file.stat().st_size:
            raise ShakenError(f"{file} is cut short or no CIFAR batch. Download or copy it again.")
    check_size(files[0].parent, sum(file.stat().st_size for file in files))
    records = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, record)
    meta = files[0].with_name(names_file)
    names = meta.read_text("utf-8-sig").split() if meta.exists() else None
    pictures = Stack(records[:, label_bytes:].reshape(-1, 3, 32, 32))
    return Images.numbered(pictures, len(records), Labels.of(records[:, label_bytes - 1], names))


def idx_splits(files: Iterable[Path], request: DataRequest) -> Splits:
    def by_split(paths: Iterable[Path], pattern: re.Pattern[str]) -> dict[str, Path]:
        matches = ((pattern.fullmatch(path.name), path) for path in paths)
        return {match[1].replace("t10k", "test"): path for match, path in matches if match}

    def read(split: str, file: Path) -> Images:
        images, labels = (
            _load(file),
            by_split(sorted(file.parent.iterdir()), _LABEL_FILE).get(split),
        )
        found = Labels.of(_load(labels)) if labels and request.takes_own_labels else None
        return Images.numbered(Stack(images), len(images), found)

    return {name: partial(read, name, file) for name, file in by_split(files, _IMAGE_FILE).items()}


def _load(path: Path) -> Array:
    packed = path.suffix.lower() == ".gz"
    with (
        explained(f"{path} is cut short or damaged", "Download or copy it again."),
        gzip.open(path) if packed else path.open("rb") as file,
    ):
        magic = file.read(4)
        if magic[:3] != _UNSIGNED_BYTES:
            raise ShakenError(f"{path} is not an IDX file of bytes. Download or copy it again.")
        shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        if not packed:
            return np.asarray(np.memmap(path, np.uint8, "r", file.tell(), shape))
        check_size(path, math.prod(shape))
        # The extra byte makes gzip reach its checksum.
        return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)


def download(name: str, train: bool) -> Images:
    import torch
    import torchvision

    root = Path(torch.hub.get_dir()).parent / "datasets"
    with (
        explained(f"Could not download {name}", "Check the network, or name a local copy."),
        redirect_stdout(sys.stderr),
    ):
        dataset = getattr(torchvision.datasets, DOWNLOADS[name])(root, train=train, download=True)
    labels = Labels.of(to_numpy(dataset.targets), class_names(dataset))
    return Images.numbered(Stack(to_numpy(dataset.data)), len(dataset), labels)


def class_names(dataset: object) -> list[str] | None:
    """A torchvision data set's classes. Its MNIST calls them "0 - zero", which no model does."""
    names = getattr(dataset, "classes", None)
    if names is None or names[0] == "0 - zero":
        return None
    # The items' numbers come from this, and a folder's `find_classes` may give them in any order.
    numbers = getattr(dataset, "class_to_idx", {})
    if sorted(numbers.values()) == list(range(len(names))) and numbers.keys() == set(names):
        return sorted(names, key=numbers.__getitem__)
    return list(names)
