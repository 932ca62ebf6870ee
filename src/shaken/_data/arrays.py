"""Arrays and tensors -> pictures."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shaken._data.decode import from_pil
from shaken._data.images import Picture
from shaken._errors import ShakenError

_CHANNEL_COUNTS = (1, 3)


def to_numpy(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def from_array(array: NDArray[Any]) -> Picture:
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise ShakenError(
            f"An image is an array of shape {array.shape} and type {array.dtype}. Give numbers "
            "shaped (height, width), (channels, height, width) or (height, width, channels)."
        )
    if array.ndim == 2:
        array = array[..., None]
    elif _channels_come_first(array.shape):
        array = array.transpose(1, 2, 0)
    elif array.shape[2] == 4 and array.dtype == np.uint8:
        return from_pil(Image.fromarray(array))
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind in "fb":
        return array.astype(np.float32, copy=False)
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return array.astype(np.float32) / 65535
    if array.min() < 0 or array.max() > 255:
        raise ShakenError(
            f"An image holds whole numbers from {array.min()} to {array.max()}. "
            "Give uint8, uint16, or floats in [0, 1]."
        )
    return array.astype(np.uint8)


def _channels_come_first(shape: tuple[int, ...]) -> bool:
    if shape[0] in _CHANNEL_COUNTS:
        return True
    return shape[2] not in _CHANNEL_COUNTS and shape[0] <= shape[2]


@dataclass(frozen=True)
class Stack:
    """Pictures along the first axis of one array, which may be mapped from disk."""

    array: NDArray[Any]

    def __getitem__(self, row: int) -> Picture:
        return from_array(self.array[row])
