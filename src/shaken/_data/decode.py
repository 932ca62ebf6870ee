"""Image files and PIL images -> pictures."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shaken._data.deep_colour import has_deep_colour, read_deep_colour
from shaken._data.images import Encoded, Picture, Unreadable
from shaken._errors import cause, needs_extra

MAX_PIXELS = 100_000_000
IMAGE_SUFFIXES = {
    ".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe",
    ".jpeg", ".jpg", ".jpx", ".mpo", ".pbm", ".pcx", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga",
    ".tif", ".tiff", ".webp",
}  # fmt: skip

_USUAL_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
_HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")


def holds_an_image(path: Path) -> bool:
    """Whatever its name says."""
    try:
        with Image.open(path, formats=_USUAL_FORMATS) if path.is_file() else nullcontext() as image:
            return image is not None
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False


def decode(file: Path | IO[bytes], least_side: int = 0) -> Picture:
    """With `least_side`, a JPEG may come at a half, a quarter or an eighth of its size."""
    with _readable(file) as image:
        if least_side:
            _draft(image, least_side)
        if has_deep_colour(image):
            return read_deep_colour(image, file)
        image.load()
        return from_pil(image)


def require_a_header(file: IO[bytes]) -> None:
    """Raises `Unreadable` for most bad files, without the cost of decoding."""
    with _readable(file):
        pass


@contextmanager
def _readable(file: Path | IO[bytes]) -> Iterator[Image.Image]:
    try:
        with _opened(file) as image:
            _require_size(image.size)
            yield image
    except Image.DecompressionBombError:
        raise Unreadable(f"it is past the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unreadable("it is not in a known image format") from None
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


def _require_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


def _opened(file: Path | IO[bytes]) -> Image.Image:
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        with file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream:
            stream.seek(4)
            if stream.read(7) not in _HEIF_BRANDS:
                raise
            stream.seek(0)
            return _opened_heif(stream)


def _opened_heif(stream: IO[bytes]) -> Image.Image:
    """Not as a plugin of Pillow's, which would change it for the whole process."""
    try:
        import pillow_heif
    except ImportError:
        raise Unreadable(f"HEIC {needs_extra('heic')}") from None
    heif = pillow_heif.open_heif(stream)
    _require_size(heif.size)
    image: Image.Image = heif.to_pillow()
    return image


def from_pil(image: Image.Image) -> Picture:
    # Pillow reads a 16-bit PGM as 32 bits too.
    holds_bytes = image.mode == "I" and image.format != "PPM" and np.asarray(image).max() <= 255
    with suppress(Exception):  # broken EXIF says nothing about the pixels
        image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        white = 1 if image.mode == "F" else 255 if holds_bytes else 65535
        deep = np.asarray(image, np.float32)[..., None] / white
        if not 0 <= deep.min() <= deep.max() <= 1:
            raise Unreadable("its 32-bit pixels have no known range; save it with 8 or 16 bits")
        return deep
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        # The colour stored under a transparent pixel is arbitrary; people see white there.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("L" if grey else "RGB")).reshape(image.height, image.width, -1)
