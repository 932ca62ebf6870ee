"""Image files and PIL images -> pictures."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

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

_DEEP = re.compile(r"(RGB[AX]?);16([BLN])")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_GREY_WITH_ALPHA = "LA;16B"
IMAGE_SUFFIXES = {
    ".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe",
    ".jpeg", ".jpg", ".jpx", ".mpo", ".pbm", ".pcx", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga",
    ".tif", ".tiff", ".webp",
}  # fmt: skip

_SIGNED = 2  # a TIFF's SampleFormat
_NO_RANGE = "its pixels are negative or have no known range; save it with 8 or 16 unsigned bits"


def has_deep_colour(image: Any) -> bool:
    """16 bits a channel, of which Pillow keeps only 8. The image must not be loaded yet."""
    if image.format == "PPM":
        return image.mode == "RGB" and image.tile[0][0] == "ppm" and int(image.tile[0][3][-1]) > 255
    if image.format not in ("PNG", "TIFF"):
        return False
    raw_mode = _raw_mode(image.tile[0][3])
    return raw_mode == _GREY_WITH_ALPHA or _DEEP.fullmatch(raw_mode) is not None


def read_deep_colour(image: Any, file: Path | IO[bytes]) -> Picture:
    if image.format == "PPM":
        return _read_ppm(image, file)
    layout = _DEEP.fullmatch(_raw_mode(image.tile[0][3]))
    if layout is None:  # a pixel's four bytes pass for RGBA
        values = np.ascontiguousarray(_decoded_as(image, "RGBA")).view(">u2")
    else:
        upper = _decoded_as(image, layout[0])
        # Told that the bytes come in the other order, Pillow keeps the lower ones.
        with open_header(file) as again:
            values = upper * np.uint16(256) + _decoded_as(
                again, f"{layout[1]};16{_OTHER_ORDER[layout[2]]}"
            )
    deep = values.astype(np.float32) / 65535
    if image.mode == "RGBA":
        return np.asarray(1 - deep[..., -1:] * (1 - deep[..., :-1]))
    if "transparency" in image.info:
        deep[(values == image.info["transparency"]).all(2)] = 1
    return deep[..., :3]


def _raw_mode(arguments: Any) -> str:
    return str(arguments if isinstance(arguments, str) else arguments[0])


def _decoded_as(image: Any, raw_mode: str) -> Picture:
    def changed(tile: Any) -> Any:
        arguments = raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:])
        return tuple.__new__(type(tile), (*tile[:3], arguments))  # a named tuple since Pillow 11

    image.tile = list(map(changed, image.tile))
    image.load()
    with suppress(Exception):  # broken EXIF says nothing about the pixels
        image = ImageOps.exif_transpose(image)
    return np.asarray(image)


def _read_ppm(image: Any, file: Path | IO[bytes]) -> Picture:
    _, _, start, (*_, white) = image.tile[0]
    with file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream:
        stream.seek(start)
        values = np.frombuffer(stream.read(6 * image.width * image.height), ">u2")
    deep = values.reshape(image.height, image.width, 3).astype(np.float32) / white
    return np.asarray(deep.clip(0, 1))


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
