"""The binary files in which MNIST (IDX) and CIFAR are published."""

import gzip
import math
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shaken._data.arrays import Stack
from shaken._data.images import Images, Labels, Split, check_size
from shaken._errors import ShakenError, explained

_BATCH = re.compile(r"data_batch_\d+\.bin|test_batch\.bin|train\.bin|test\.bin")
_PIXELS = 3 * 32 * 32
_IMAGE_FILE = re.compile(r"(.*?)[-_.]?images[-_.]idx[34][-_.]ubyte(\.gz)?", re.IGNORECASE)
_LABEL_FILE = re.compile(r"(.*?)[-_.]?labels[-_.]idx1[-_.]ubyte(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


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
