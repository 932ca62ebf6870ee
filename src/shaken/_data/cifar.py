"""The binary batches of CIFAR-10 and CIFAR-100."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from shaken._data.arrays import Stack
from shaken._data.images import Images, Labels, Split, check_size
from shaken._errors import ShakenError

_BATCH = re.compile(r"data_batch_\d+\.bin|test_batch\.bin|train\.bin|test\.bin")
_PIXELS = 3 * 32 * 32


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
