"""Data sets in a few binary files: IDX as for MNIST, CIFAR's batches, and NumPy archives."""

import gzip
import math
import re
import struct
import zipfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shaken._ambiguity import settle
from shaken._data.arrays import Stack
from shaken._data.images import Images, Labels, Split, check_size, split_word
from shaken._data.lists import paired
from shaken._data.selection import from_splits
from shaken._errors import ShakenError, explained, listed

_IMAGE_WORDS, _LABEL_WORDS = ("images", "imgs", "x"), ("labels", "targets", "y")
_ZIP_HEADER = struct.Struct("<26xHH")
_BATCH = re.compile(r"data_batch_\d+\.bin|test_batch\.bin|train\.bin|test\.bin")
_PIXELS = 3 * 32 * 32
_IMAGE_FILE = re.compile(r"(.*?)[-_.]?images[-_.]idx[34][-_.]ubyte(\.gz)?", re.IGNORECASE)
_LABEL_FILE = re.compile(r"(.*?)[-_.]?labels[-_.]idx1[-_.]ubyte(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def read_npz(path: Path, split: Split, labelled: bool) -> Images:
    mend = "Save it again with numpy.savez(file, images=..., labels=...), without object arrays."
    with explained(f"{path} is cut short or unreadable", mend), zipfile.ZipFile(path) as archive:
        members = {Path(info.filename).stem.casefold(): info for info in archive.infolist()}
        images, labels = _by_split(members, _IMAGE_WORDS), _by_split(members, _LABEL_WORDS)
        if not images:
            raise ShakenError(f"{path} holds {listed(members)}, but no 'images'. {mend}")
        if not split and "" not in images:
            return from_splits(images, split, lambda one: read_npz(path, one, labelled))
        name = "" if "" in images else split.choose(images)

        def load(key: str) -> NDArray[Any]:
            return _load_member(path, archive, members[key])

        pictures = settle(
            f"Which array of {path} holds the images?",
            {key: load(key) for key in images[name]},
            "Save it again with only that one.",
            lambda array: array.ndim >= 3,
            same=lambda one, other: len(one) == len(other) and all(map(np.array_equal, one, other)),
        )
        count, usual = len(pictures), labels.get(name, [])
        keys = _asked_for(path, members, split.label_column, name) if split.label_column else usual
        found = None
        if labelled and keys:
            # `classes` belongs to the usual labels, if there are any.
            has_names = "classes" in members and (not usual or keys[0] in usual)
            names = load("classes").astype(str).tolist() if has_names else None
            found = _labels(path, {key: load(key) for key in keys}, names, count)
    return Images.numbered(Stack(pictures), count, found, images if name else ())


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


def _labels(
    path: Path, arrays: dict[str, NDArray[Any]], names: list[str] | None, count: int
) -> Labels:
    readings = {}
    for key, array in arrays.items():
        with suppress(ShakenError):  # `y` may hold positions or masks
            readings[key] = Labels.of(array, names)
    fitting = {key: each for key, each in readings.items() if len(each.codes) == count}
    if not fitting:
        return Labels.of(next(iter(arrays.values())), names)
    labels = settle(
        f"Which array of {path} holds the labels?",
        fitting,
        "Name it with --label-column.",
        same=_agree,
    )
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


def _load_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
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


def cifar_splits(files: Iterable[Path]) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for file in files:
        if _BATCH.fullmatch(file.name):
            splits.setdefault("test" if "test" in file.name else "train", []).append(file)
    return splits


def read_cifar(splits: dict[str, list[Path]], split: Split) -> Images:
    files = splits[split.choose(splits)]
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
    labels = Labels.of(records[:, label_bytes - 1], names)
    return Images.numbered(pictures, len(records), labels, splits)


def idx_splits(files: Iterable[Path], pattern: re.Pattern[str] = _IMAGE_FILE) -> dict[str, Path]:
    matches = ((pattern.fullmatch(file.name), file) for file in files)
    return {match[1].replace("t10k", "test"): file for match, file in matches if match}


def read_idx(splits: dict[str, Path], split: Split, labelled: bool) -> Images:
    name = split.choose(splits)
    images = _load(splits[name])
    label_file = idx_splits(sorted(splits[name].parent.iterdir()), _LABEL_FILE).get(name)
    labels = Labels.of(_load(label_file)) if label_file and labelled else None
    return Images.numbered(Stack(images), len(images), labels, splits)


def _load(path: Path) -> NDArray[Any]:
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
