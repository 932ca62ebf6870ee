"""Python objects: arrays, lists, Datasets, DataLoaders and Hugging Face data sets."""

import copy
import io
import os
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageSequence
from torch.utils import data as torch_data

from shaken._data.binary_files import class_names
from shaken._data.decode import Stack, decode, from_array, from_pil, require_a_header, to_numpy
from shaken._data.images import (
    Encoded,
    Images,
    Labels,
    Picture,
    Rows,
    Unreadable,
    check_size,
    decoded,
    sample_rows,
)
from shaken._data.lists import names_of_numbers
from shaken._data.selection import DataRequest, from_splits
from shaken._errors import ShakenError, cause, listed, settle, warn
from shaken._store.tables import LABEL_COLUMNS, InputTable

_ENCODED = bytes | bytearray | memoryview
_MOST_CHANNELS = 4
_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x", "input", "inputs")
_LABEL_KEYS = (*LABEL_COLUMNS, "targets", "fine_label", "y")


def read_object(data: Any, request: DataRequest) -> Images:
    """Only the labels of the sample are read, since each may cost the decoding of an image."""
    if isinstance(data, Mapping) and data and all(hasattr(v, "features") for v in data.values()):
        each = replace(request, limit=None) if request.takes_all_splits else request
        return from_splits({name: partial(read_object, data[name], each) for name in data}, request)
    try:
        return _read(_with_checked_files(data), request).sample(request.limit, request.seed)
    except Unreadable as error:  # met on the way to its label, or to the next picture of a stream
        raise ShakenError(
            f"Can't read one of the images: {cause(error)}. Fix or remove it."
        ) from error


def _with_checked_files(dataset: Any) -> Any:
    """A Hugging Face data set decodes its files itself, in any format that Pillow knows."""
    if hasattr(dataset, "cast_column") and isinstance(getattr(dataset, "features", None), Mapping):
        for name, feature in dataset.features.items():
            if type(feature).__name__ == "Image" and feature.decode:
                checked = copy.copy(feature)
                checked.decode_example = partial(_decode_checked, feature.decode_example)
                dataset = dataset.cast_column(name, checked)
    return dataset


def _decode_checked(decode_cell: Callable[..., Any], cell: Any, **options: Any) -> Any:
    if isinstance(cell, Mapping) and cell["bytes"]:
        require_a_header(io.BytesIO(cell["bytes"]))
    elif isinstance(cell, Mapping) and "://" not in cell["path"]:
        require_a_header(Path(cell["path"]))
    return decode_cell(cell, **options)


def _read(data: Any, request: DataRequest) -> Images:
    if isinstance(data, Image.Image | _ENCODED) or hasattr(data, "read") or _is_one_array(data):
        data = [data]
    if isinstance(data, ImageSequence.Iterator):  # its first frame is the whole file
        data = [frame.copy() for frame in data]
    if isinstance(data, list) and any(hasattr(item, "read") for item in data):
        data = [item.read() if hasattr(item, "read") else item for item in data]  # just once
    if isinstance(data, torch_data.DataLoader):
        return _from_loader(data, request)
    if isinstance(data, np.ndarray | torch.Tensor | Mapping) or _is_pair(data):
        pictures, values = _unpack(data, request.label_column)
        labels = None
        if request.takes_own_labels and values is not None:
            labels = Labels.of(values if isinstance(values, list | tuple) else to_numpy(values))
        return Images.numbered(_column(pictures), len(pictures), labels)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not _is_stream(data):
        return _from_dataset(data, np.arange(len(data)), request)
    if isinstance(data, Iterable):
        return _from_stream((_unpack(item, request.label_column) for item in data), data, request)
    raise ShakenError(
        f"Can't read images from a {type(data).__name__}. Pass a path, a Dataset, a DataLoader, "
        "an array, a list of images, or (images, labels)."
    )


def _is_one_array(data: Any) -> bool:
    """The last axis holds channels where it is too short for the width of a picture."""
    is_array = isinstance(data, np.ndarray | torch.Tensor) and data.ndim == 3
    return is_array and data.shape[2] <= _MOST_CHANNELS < data.shape[1]


def _is_stream(data: Any) -> bool:
    return isinstance(data, torch_data.IterableDataset)


def _is_pair(data: Any) -> bool:
    """Tells (images, labels) from a sequence of two images or two items."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    many = isinstance(data[0], list | tuple) or getattr(data[0], "ndim", 0) >= 3
    labels = data[1]
    if isinstance(labels, list | tuple | range):
        return many and all(
            v is None or np.isscalar(v) or getattr(v, "ndim", 1) == 0 for v in labels
        )
    dimensions = getattr(labels, "ndim", 0)
    return many and (labels is None or 1 <= dimensions <= 2)


def _unpack(item: Any, column: str | None = None) -> tuple[Any, Any]:
    """The image and the label (or None) of an item, or the images and labels of a batch."""
    if isinstance(item, Mapping):
        image = next((key for key in _IMAGE_KEYS if key in item), None)
        if image is None:
            raise ShakenError(f"The data has the keys {listed(item)}. Name the images 'image'.")
        key = _label_key(item, column)
        return item[image], None if key is None else item[key]
    if column is not None:
        raise ShakenError("The data's items have no keys. Leave out --label-column.")
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _label_key(keys: Collection[str], column: str | None) -> str | None:
    if column is not None and column not in keys:
        raise ShakenError(f"The data has no {column!r}. Give --label-column one of {listed(keys)}.")
    return column or next((key for key in _LABEL_KEYS if key in keys), None)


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
            raise Unreadable(getattr(error, "strerror", None) or cause(error)) from error


def _column(pictures: Any) -> Stack | _Items:
    if isinstance(pictures, np.ndarray | torch.Tensor) and pictures.ndim > 1:
        if _is_one_array(pictures) or (pictures.ndim == 3 and 3 in pictures.shape[::2]):
            raise ShakenError(
                f"An array of shape {tuple(pictures.shape)} could be one image or several "
                "grey ones. Give it the shape (images, channels, height, width)."
            )
        return Stack(to_numpy(pictures))
    return _Items(list(pictures))


def _names(dataset: Any, column: str | None) -> Sequence[str] | None:
    while isinstance(dataset, torch_data.Subset):
        dataset = dataset.dataset
    if isinstance(dataset, torch_data.ConcatDataset):  # in a stream, items don't tell their part
        return _shared_names([_names(part, column) for part in dataset.datasets])
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        return getattr(features.get(_label_key(features, column)), "names", None)
    return None if getattr(dataset, "target_transform", None) else class_names(dataset)


def _shared_names(of_parts: Collection[Sequence[str] | None]) -> Sequence[str] | None:
    """For joined data sets whose labels can't all be turned into names."""
    named = {", ".join(map(str, names)): list(names) for names in of_parts if names}
    if not named:
        return None
    names = settle(
        "The joined data sets number their classes differently, so which numbering holds?",
        named,
        "Give them all the same `classes`, or pass --labels FILE.",
    )
    return None if None in of_parts else names


def _part_with(dataset: Any, row: int) -> Any:
    """The data set that an item comes from, through any that were cut or joined."""
    if isinstance(dataset, torch_data.Subset):
        return _part_with(dataset.dataset, int(dataset.indices[row]))
    if isinstance(dataset, torch_data.ConcatDataset):
        row %= len(dataset)
        at = bisect_right(dataset.cumulative_sizes, row)
        return _part_with(dataset.datasets[at], row - [0, *dataset.cumulative_sizes][at])
    return dataset


def _from_dataset(dataset: Any, rows: Rows, request: DataRequest) -> Images:
    rows = rows[sample_rows(len(rows), request.limit, request.seed)]
    # Only a data set with code of its own can draw random numbers.
    if len(rows) and not isinstance(dataset, list | tuple | torch_data.TensorDataset):
        _check_for_randomness(dataset, int(rows[0]), request.certifies)
    labels = None
    if request.takes_own_labels and len(rows):
        # A Hugging Face data set has columns, unless a transform makes its items.
        has_columns = hasattr(dataset, "select_columns") and dataset.format["type"] != "custom"
        read = _labels_of_columns if has_columns else _labels_of_items
        labels = read(dataset, rows.tolist(), request.label_column)
    return Images(_Items(dataset), rows, [str(row) for row in rows], labels)


def _labels_of_columns(dataset: Any, rows: list[int], asked: str | None) -> Labels | None:
    def cells(column: str) -> list[Any]:
        return list(dataset.select_columns(column).with_format(None)[rows][column])

    table = InputTable("the data set", dataset.column_names, by_column=cells)
    at = table.label_column(asked, required=False)
    if (key := _label_key(table.header, None) if at is None else table.header[at]) is None:
        return None
    labels = Labels.of(cells(key), _names(dataset, key) or None)
    return labels if at is None else replace(labels, meanings=names_of_numbers(table, at))


def _labels_of_items(dataset: Any, rows: list[int], column: str | None) -> Labels | None:
    if (values := _label_values(dataset, rows, column)) is None:
        return None
    parts = [_part_with(dataset, row) for row in rows]
    distinct = {id(part): part for part in parts}
    names = {key: _names(part, column) for key, part in distinct.items()}
    if None in names.values() or all(own == names[id(parts[0])] for own in names.values()):
        return Labels.of(values, _shared_names(list(names.values())))
    runs = groupby(zip(map(id, parts), values, strict=True), key=lambda pair: pair[0])
    return Labels.joined([Labels.of([v for _, v in run], names[key]) for key, run in runs])


def _check_for_randomness(dataset: Any, row: int, certifies: bool) -> None:
    try:
        reads = [decoded(_source(_unpack(dataset[row])[0])) for _ in range(6)]
    except (OSError, Unreadable):
        return
    if all(np.array_equal(reads[0], read) for read in reads):
        return
    harm = (
        "a certificate would be about its changed images"
        if certifies
        else "results will not repeat"
    )
    message = f"The data set has a random transform, so {harm}. Use the one for evaluation instead."
    if certifies:
        raise ShakenError(message)
    warn(message)


def _label_values(dataset: Any, rows: list[int], column: str | None) -> list[Any] | None:
    # Where the labels can be had without decoding every image, take them there.
    from_torchvision = type(dataset).__module__.startswith("torchvision.")
    has_targets = from_torchvision and hasattr(dataset, "targets")
    if has_targets and dataset.target_transform is None and column is None:
        # Items come from these pairs. `targets` is a copy, which editing them leaves stale.
        if pairs := getattr(dataset, "samples", None) or getattr(dataset, "imgs", None):
            return [pairs[row][1] for row in rows]
        return list(to_numpy(dataset.targets)[rows])

    def cells(key: str | None) -> list[Any]:
        values = (to_numpy(_unpack(dataset[row], key)[1]).tolist() for row in rows)
        return [None if isinstance(v, float) and np.isnan(v) else v for v in values]

    first = dataset[rows[0]]
    if isinstance(first, Mapping):
        table = InputTable("the data set", list(map(str, first)), by_column=cells)
        at = table.label_column(column, required=False)
        column = _label_key(first, None) if at is None else table.header[at]
    has_a_place = column is not None or (isinstance(first, tuple | list) and len(first) > 1)
    return cells(column) if has_a_place else None


def _from_loader(loader: Any, request: DataRequest) -> Images:
    """Go to the loader's data set where we can, so that shuffling changes nothing."""
    dataset = _with_checked_files(loader.dataset)
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if loader.collate_fn is torch_data.default_collate and not _is_stream(dataset):
        if isinstance(sampler, torch_data.SubsetRandomSampler):
            return _from_dataset(dataset, np.unique(sampler.indices), request)
        whole = isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler)
        if whole and len(loader.sampler) == len(dataset):
            return _from_dataset(dataset, np.arange(len(dataset)), request)
    items = (_unpack(item, request.label_column) for item in loader)
    if loader.batch_sampler is not None:
        items = (
            (image, None if labels is None else labels[at])
            for images, labels in items
            for at, image in enumerate(images)
        )
    return _from_stream(items, dataset, request)


def _from_stream(items: Iterable[tuple[Any, Any]], dataset: Any, request: DataRequest) -> Images:
    names = _names(dataset, request.label_column)
    pictures, values, size = [], [], 0
    for image, label in items:
        pictures.append(decoded(_source(image)).copy())
        size += pictures[-1].nbytes
        check_size("A data set that can only be read in order", size)
        values.append(to_numpy(label).tolist())
    labels = Labels.of(values, names) if request.takes_own_labels and values else None
    return Images.numbered(pictures, len(pictures), labels)
