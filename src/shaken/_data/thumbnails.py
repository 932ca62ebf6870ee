"""Small pictures for reports."""

import io

from PIL import Image

from shaken._data.images import Picture, as_uint8


def thumbnail(picture: Picture, side: int = 224) -> bytes:
    picture = as_uint8(picture)
    image = Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0])
    image.thumbnail((side, side))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=75 if max(image.size) > 48 else 92)
    return jpeg.getvalue()
