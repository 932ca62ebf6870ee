"""IDX files, as MNIST is published."""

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

_IMAGE_FILE = re.compile(r"(.*?)[-_.]?images[-_.]idx[34][-_.]ubyte(\.gz)?", re.IGNORECASE)
_LABEL_FILE = re.compile(r"(.*?)[-_.]?labels[-_.]idx1[-_.]ubyte(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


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
