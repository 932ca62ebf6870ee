"""Pictures as people are shown them. No model sees these."""

import io
from functools import reduce

import numpy as np
from PIL import Image

from shaken._data.images import Picture, as_uint8

_FAINT = 0.3  # of the way from black to white; 14 bits stored in 16 cover a quarter
_CLIPPED = 0.005  # the share at each end, so that a sensor's dead pixels don't set the range


def thumbnail(picture: Picture, side: int = 224, like: Picture | None = None) -> bytes:
    picture = visible(picture, like)
    image = Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0])
    image.thumbnail((side, side))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=75 if max(image.size) > 48 else 92)
    return jpeg.getvalue()


def visible(picture: Picture, like: Picture | None = None) -> Picture:
    """In 8 bits. A deeper picture that uses little of its range has its contrast stretched.

    A corrupted copy is stretched `like` its original, or else the corruption would be undone.
    """
    black, white = _shown_range(picture if like is None else like)
    return as_uint8(picture if (black, white) == (0, 1) else (picture - black) / (white - black))


def _shown_range(picture: Picture) -> tuple[float, float]:
    if picture.dtype == np.uint8:
        return 0, 1
    values = np.nan_to_num(picture).clip(0, 1)
    if np.allclose(values, as_uint8(values) / np.float32(255), rtol=0, atol=1e-6):
        return 0, 1  # 8 bits, given as floats
    measured = values[values > 0]  # zero is padding, or "no data"
    low, high = np.quantile(measured, [_CLIPPED, 1 - _CLIPPED])
    if min(values.shape[:2]) > 1:  # a spot of 2 × 2 pixels is no dead pixel, however rare it is
        corners = values[1:, 1:], values[1:, :-1], values[:-1, 1:], values[:-1, :-1]
        high = max(high, reduce(np.minimum, corners).max())
    if low == high:
        low, high = values.min(), values.max()
    return (float(low), float(high)) if 0 < high - low < _FAINT else (0, 1)
