"""Python objects: arrays, lists, Datasets, DataLoaders and Hugging Face data sets."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data as torch_data

from shaken._data.arrays import Stack, from_array, to_numpy
from shaken._data.decode import decode, from_pil
from shaken._data.download import class_names
from shaken._data.images import (
    Encoded,
    Images,
    Labels,
    Picture,
    Split,
    Unreadable,
    check_size,
    decoded,
    sample_rows,
)
from shaken._errors import ShakenError, cause, listed, warn
from shaken._store.tables import LABEL_COLUMNS

_ENCODED = bytes | bytearray | memoryview
_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x", "input", "inputs")
_LABEL_KEYS = (*LABEL_COLUMNS, "targets", "fine_label", "y")


def read_object(data: Any, split: Split, labelled: bool, limit: int | None, seed: int) -> Images:
    if isinstance(data, Mapping) and data and all(hasattr(v, "features") for v in data.values()):
        images = read_object(data[split.choose(data)], split, labelled, limit, seed)
        return replace(images, splits=tuple(data))
    if isinstance(data, Image.Image | _ENCODED) or hasattr(data, "read"):
        data = [data]
    if isinstance(data, list) and any(hasattr(item, "read") for item in data):
        data = [item.read() if hasattr(item, "read") else item for item in data]  # just once
    if isinstance(data, torch_data.DataLoader):
        return _from_loader(data, labelled, limit, seed)
    if isinstance(data, np.ndarray | torch.Tensor | Mapping) or _is_pair(data):
        pictures, labels = _unpack(data)
        found = Labels.of(to_numpy(labels)) if labelled and labels is not None else None
        return Images.numbered(_column(pictures), len(pictures), found).sample(limit, seed)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not _is_stream(data):
        return _from_dataset(data, np.arange(len(data)), labelled, limit, seed)
    if isinstance(data, Iterable):
        return _from_stream(map(_unpack, data), labelled, _names(data)).sample(limit, seed)
    raise ShakenError(
        f"Can't read images from a {type(data).__name__}. Pass a path, a Dataset, a DataLoader, "
        "an array, a list of images, or (images, labels)."
    )


def _is_stream(data: Any) -> bool:
    return isinstance(data, torch_data.IterableDataset)


def _is_pair(data: Any) -> bool:
    """Tells (images, labels) from a sequence of two images or two items."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    many = isinstance(data[0], list | tuple) or getattr(data[0], "ndim", 0) >= 3
    labels = data[1]
    if isinstance(labels, list | tuple | range):
        return many and all(np.isscalar(v) or getattr(v, "ndim", 1) == 0 for v in labels)
    dimensions = getattr(labels, "ndim", 0)
    return many and (labels is None or 1 <= dimensions <= 2)


def _unpack(item: Any) -> tuple[Any, Any]:
    """The image and the label (or None) of an item, or the images and labels of a batch."""
    if isinstance(item, Mapping):
        image = next((key for key in _IMAGE_KEYS if key in item), None)
        if image is None:
            raise ShakenError(f"The data has the keys {listed(item)}. Name the images 'image'.")
        return item[image], next((item[key] for key in _LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _source(image: Any) -> Picture | Encoded:
    if isinstance(image, Mapping):  # a Hugging Face image that is not decoded yet
        image = image.get("bytes") or image["path"]
    if isinstance(image, _ENCODED):
        return partial(decode, io.BytesIO(image))
    if isinstance(image, str | os.PathLike):
        return partial(decode, Path(image))
    return from_pil(image) if isinstance(image, Image.Image) else from_array(to_numpy(image))


@dataclass(frozen=True)
class _Items:
    items: Any

    def __getitem__(self, row: int) -> Picture | Encoded:
        try:
            return _source(_unpack(self.items[row])[0])
        except OSError as error:
            raise Unreadable(cause(error)) from error


def _column(pictures: Any) -> Stack | _Items:
    if isinstance(pictures, np.ndarray | torch.Tensor) and pictures.ndim > 1:
        if pictures.ndim == 3 and 3 in (pictures.shape[0], pictures.shape[2]):
            raise ShakenError(
                f"An array of shape {tuple(pictures.shape)} could be one colour image or several "
                "grey ones. Give it the shape (images, channels, height, width)."
            )
        return Stack(to_numpy(pictures))
    return _Items(list(pictures))


def _names(dataset: Any) -> Sequence[str] | None:
    while isinstance(dataset, torch_data.Subset):
        dataset = dataset.dataset
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        key = next((key for key in _LABEL_KEYS if key in features), None)
        return getattr(features.get(key), "names", None)
    return None if getattr(dataset, "target_transform", None) else class_names(dataset)


def _from_dataset(
    dataset: Any, rows: np.ndarray, labelled: bool, limit: int | None, seed: int
) -> Images:
    rows = rows[sample_rows(len(rows), limit, seed)]
    # Only a data set with code of its own can draw random numbers.
    if len(rows) and not isinstance(dataset, list | tuple | torch_data.TensorDataset):
        _warn_if_random(dataset, int(rows[0]))
    values = _label_values(dataset, rows.tolist()) if labelled and len(rows) else None
    labels = None if values is None else Labels.of(values, _names(dataset))
    return Images(_Items(dataset), rows, [str(row) for row in rows], labels)


def _warn_if_random(dataset: Any, row: int) -> None:
    try:
        reads = [decoded(_source(_unpack(dataset[row])[0])) for _ in range(6)]
    except (OSError, Unreadable):
        return
    if not all(np.array_equal(reads[0], read) for read in reads):
        warn(
            "The data set has a random transform, so results will not repeat. Use the one for "
            "evaluation instead."
        )


def _label_values(dataset: Any, rows: list[int]) -> list[Any] | None:
    # Where the labels can be had without decoding every image, take them there.
    from_torchvision = type(dataset).__module__.startswith("torchvision.")
    if from_torchvision and hasattr(dataset, "targets") and dataset.target_transform is None:
        return list(to_numpy(dataset.targets)[rows])
    if hasattr(dataset, "select_columns") and dataset.format["type"] != "custom":
        key = next((key for key in _LABEL_KEYS if key in dataset.column_names), None)
        return None if key is None else dataset.select_columns(key).with_format(None)[rows][key]
    if _unpack(dataset[rows[0]])[1] is None:
        return None
    return [to_numpy(_unpack(dataset[row])[1]) for row in rows]


def _from_loader(loader: Any, labelled: bool, limit: int | None, seed: int) -> Images:
    """Go to the loader's data set where we can, so that shuffling changes nothing."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if loader.collate_fn is torch_data.default_collate and not _is_stream(loader.dataset):
        if isinstance(sampler, torch_data.SubsetRandomSampler):
            return _from_dataset(loader.dataset, np.unique(sampler.indices), labelled, limit, seed)
        whole = isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler)
        if whole and len(loader.sampler) == len(loader.dataset):
            return _from_dataset(
                loader.dataset, np.arange(len(loader.dataset)), labelled, limit, seed
            )
    items = (
        (
            (image, None if labels is None else labels[at])
            for images, labels in map(_unpack, loader)
            for at, image in enumerate(images)
        )
        if loader.batch_sampler is not None
        else map(_unpack, loader)
    )
    return _from_stream(items, labelled, _names(loader.dataset)).sample(limit, seed)


def _from_stream(
    items: Iterable[tuple[Any, Any]], labelled: bool, names: Sequence[str] | None
) -> Images:
    pictures, values, size = [], [], 0
    for image, label in items:
        pictures.append(decoded(_source(image)).copy())
        size += pictures[-1].nbytes
        check_size("A data set that can only be read in order", size)
        if label is not None:
            values.append(to_numpy(label))
    labels = Labels.of(values, names) if labelled and values else None
    return Images.numbered(pictures, len(pictures), labels)
