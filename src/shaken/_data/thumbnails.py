"""Small pictures for reports."""

import io

import numpy as np
from PIL import Image

from shaken._data.images import Picture

_SIDE = 96


def thumbnail(picture: Picture) -> bytes:
    if picture.dtype != np.uint8:
        picture = (picture.clip(0, 1) * 255).round().astype(np.uint8)
    image = Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0])
    image.thumbnail((_SIDE, _SIDE))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=75 if max(image.size) > 48 else 92)
    return jpeg.getvalue()
