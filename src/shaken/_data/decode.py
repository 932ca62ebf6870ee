"""Image files and PIL images -> pictures."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from shaken._data.deep_colour import has_deep_colour, read_deep_colour
from shaken._data.formats import (
    MAX_PIXELS,
    USUAL_FORMATS,
    WHITE_IS_ZERO,
    open_header,
    open_picture,
    require_one_picture,
    require_size,
)
from shaken._data.images import Encoded, Picture, Unreadable
from shaken._errors import cause

IMAGE_SUFFIXES = {
    ".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe",
    ".jpeg", ".jpg", ".jpx", ".mpo", ".pbm", ".pcx", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga",
    ".tif", ".tiff", ".webp",
}  # fmt: skip

_SIGNED = 2  # a TIFF's SampleFormat
_NO_RANGE = "its pixels are negative or have no known range; save it with 8 or 16 unsigned bits"


def holds_an_image(path: Path) -> bool:
    """Whatever its name says."""
    try:
        if not path.is_file():
            return False
        with open_header(path, USUAL_FORMATS) as image:
            require_one_picture(image)
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False
    return True


def decode(file: Path | IO[bytes], least_side: int = 0) -> Picture:
    """With `least_side`, a JPEG may come at a half, a quarter or an eighth of its size."""
    with _readable(file) as image:
        if least_side:
            _draft(image, least_side)
        if has_deep_colour(image):
            return read_deep_colour(image, file)
        image.load()
        return _pixels(image)


def require_a_header(file: Path | IO[bytes]) -> None:
    """Raises `Unreadable` for most bad files, without the cost of decoding."""
    with _readable(file):
        pass


@contextmanager
def _readable(file: Path | IO[bytes]) -> Iterator[Image.Image]:
    with _as_unreadable(), open_picture(file) as image:
        require_size(image.size)
        require_one_picture(image)
        yield image


@contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(f"it is past the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise many kinds
        # The system's own text ends in the file's whole path, which no result may hold.
        raise Unreadable(getattr(error, "strerror", None) or cause(error)) from error


def file_of(source: Picture | Encoded | None) -> Path | BytesIO | None:
    """Readers hand out a file as `partial(decode, file)`."""
    return source.args[0] if isinstance(source, partial) else None


def _draft(image: Image.Image, least_side: int) -> None:
    """Only by a factor that divides both sides, so that the picture covers the same area."""
    for factor in (8, 4, 2):
        if all(side % factor == 0 and side >= factor * least_side for side in image.size):
            image.draft(None, (image.width // factor, image.height // factor))
            return


def from_pil(image: Image.Image) -> Picture:
    """One that is not loaded yet is still a file, and is held to the same rules."""
    with _as_unreadable():
        stream = getattr(image, "fp", None)
        if stream is not None and not getattr(stream, "closed", False):
            require_one_picture(image)
        return _pixels(image)


def _pixels(image: Image.Image) -> Picture:
    tags = getattr(image, "tag_v2", {})
    # Pillow reads a 16-bit PGM as 32 bits too.
    bits = tags.get(Tag.BitsPerSample, (16 if image.format == "PPM" else 32,))[0]
    with suppress(Exception):  # broken EXIF says nothing about the pixels
        image = ImageOps.exif_transpose(image) or image
    # Beyond 8 bits Pillow gives the stored numbers, whatever the file says that they mean.
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)[..., None]
        holds_bytes = image.mode == "I" and bits == 32 and values.max() <= 255
        white = 1 if image.mode == "F" else 255 if holds_bytes else 2 ** min(bits, 16) - 1
        deep = values / white
        if not 0 <= deep.min() <= deep.max() <= 1:
            raise Unreadable(_NO_RANGE)
        return 1 - deep if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO else deep
    if _SIGNED in tags.get(Tag.SampleFormat, ()) and np.asarray(image).max() > 127:
        raise Unreadable(_NO_RANGE)
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        # The colour stored under a transparent pixel is arbitrary; people see white there.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("L" if grey else "RGB")).reshape(image.height, image.width, -1)
