"""Image files and PIL images -> pictures."""

from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shaken._data.images import Picture, Unreadable
from shaken._errors import cause

MAX_PIXELS = 100_000_000
IMAGE_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
}  # fmt: skip


def decode(file: Path | IO[bytes]) -> Picture:
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            return from_pil(image)
    except Image.DecompressionBombError:
        raise Unreadable(f"it is past the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unreadable("it is not in a known image format") from None
    except Exception as error:  # decoders raise many kinds
        raise Unreadable(cause(error)) from error


def from_pil(image: Image.Image) -> Picture:
    with suppress(Exception):  # broken EXIF says nothing about the pixels
        image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        deep = np.asarray(image, np.float32)[..., None] / (1 if image.mode == "F" else 65535)
        if not 0 <= deep.min() <= deep.max() <= 1:
            raise Unreadable("its 32-bit pixels have no known range; save it with 8 or 16 bits")
        return deep
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        # The colour stored under a transparent pixel is arbitrary; people see white there.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("L" if grey else "RGB")).reshape(image.height, image.width, -1)
