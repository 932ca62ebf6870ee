"""Image files, PIL images and arrays -> pictures. Every file of a user's is opened here."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import MM, PREFIXES, ImageFileDirectory_v2

from shaken._data.images import Encoded, Picture, Unreadable
from shaken._errors import ShakenError, cause, needs_extra

MAX_PIXELS = 100_000_000

# Pillow knows many more, and hands some of them to other programs. It tries these in order, and
# the last have so short a signature that other files may pass for them.
USUAL_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
FORMATS = (*USUAL_FORMATS, "AVIF", "JPEG2000", "QOI", "PPM", "PCX", "DIB", "TGA")

_HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")
_CANON_RAW = b"CR\x02\x00"  # follows the TIFF header
_IMAGEJ_STACK = re.compile(r"ImageJ=.*\nimages=(?!1\n)")
_REDUCED, _MASK = 1, 4  # bits of a TIFF page's NewSubfileType
_OLD_REDUCED = 2  # a value of its SubfileType
_UNCOMPRESSED, _SEPARATE_PLANES = 1, 2
WHITE_IS_ZERO = 0  # a PhotometricInterpretation

_UNKNOWN = "it is not in a known image format; save it as JPEG, PNG or TIFF"
_SEVERAL = "it holds several pages or frames; save each as a file of its own"
_RAW = "it is a raw file, or begins with a preview; save its full picture as JPEG, PNG or TIFF"
_UNUSUAL_TIFF = (
    "it is a raw file, or a TIFF that is damaged or has an unusual pixel layout; "
    "save it as PNG with 8 or 16 bits"
)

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

_CHANNEL_COUNTS = (1, 3)


def open_header(file: Path | IO[bytes], formats: tuple[str, ...] = FORMATS) -> Image.Image:
    """No pixel is decoded yet."""
    return Image.open(file, formats=_installed(formats))


@cache
def _installed(formats: tuple[str, ...]) -> tuple[str, ...]:
    """Older versions of Pillow lack AVIF."""
    Image.init()
    return tuple(name for name in formats if name in Image.OPEN)


def open_picture(file: Path | IO[bytes]) -> Image.Image:
    try:
        return open_header(file)
    except UnidentifiedImageError:
        with file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream:
            stream.seek(0)
            start = stream.read(11)
            if start[4:] not in _HEIF_BRANDS:
                raise Unreadable(_UNUSUAL_TIFF if start[:4] in PREFIXES else _UNKNOWN) from None
            stream.seek(0)
            return _open_heif(stream)


def _open_heif(stream: IO[bytes]) -> Image.Image:
    """Not as a plugin of Pillow's, which would change it for the whole process."""
    try:
        import pillow_heif
    except ImportError:
        raise Unreadable(f"HEIC {needs_extra('heic')}") from None
    heif = pillow_heif.open_heif(stream)
    require_size(heif.size)
    if len(heif) > 1:
        raise Unreadable(_SEVERAL)
    image: Image.Image = heif.to_pillow()
    image.format = "HEIF"
    return image


def require_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


def require_one_picture(image: Any) -> None:
    """Of an image that is opened but not yet loaded."""
    if image.format not in (*FORMATS, "MPO", "HEIF"):
        raise Unreadable(_UNKNOWN)
    # Whoever has turned to a later frame means that one. An MPO is a JPEG followed by previews,
    # gain maps or depth maps.
    if image.tell() > 0 or image.format == "MPO":
        return
    if image.format == "TIFF":
        _require_one_page(image.tag_v2, image.fp)
        if _is_misread(image.tag_v2, image.mode):
            raise Unreadable(_UNUSUAL_TIFF)
    elif getattr(image, "is_animated", False):
        raise Unreadable(_SEVERAL)


def _require_one_page(first: ImageFileDirectory_v2, stream: IO[bytes]) -> None:
    """A TIFF may also hold smaller copies of its picture, and masks. Most raw files are TIFFs."""
    stream.seek(8)
    if Tag.DNGVersion in first or stream.read(4) == _CANON_RAW:
        raise Unreadable(_RAW)
    if _IMAGEJ_STACK.match(str(first.get(Tag.ImageDescription))):  # large ones have one page
        raise Unreadable(_SEVERAL)
    if any(map(_is_full_picture, _other_pages(first, stream))):
        raise Unreadable(_SEVERAL if _is_full_picture(first) else _RAW)


def _is_misread(page: ImageFileDirectory_v2, mode: str) -> bool:
    """Layouts for which Pillow gives wrong pixels, and no error."""
    in_planes = page.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES
    if in_planes and page.get(Tag.SamplesPerPixel, 1) > 1:
        return mode not in ("RGB", "RGBA", "CMYK") or page[Tag.BitsPerSample][0] > 8
    if page.get(Tag.Compression, _UNCOMPRESSED) != _UNCOMPRESSED:
        return page.prefix == MM and mode in ("I", "F")
    is_inverted = page.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO
    return in_planes and is_inverted and mode in ("1", "L")


def _is_full_picture(page: ImageFileDirectory_v2) -> bool:
    is_extra = page.get(Tag.NewSubfileType, 0) & (_REDUCED | _MASK)
    return Tag.ImageWidth in page and not is_extra and page.get(Tag.SubfileType) != _OLD_REDUCED


def _other_pages(
    first: ImageFileDirectory_v2, stream: IO[bytes]
) -> Iterator[ImageFileDirectory_v2]:
    """Pillow's own frames leave out sub-images, and end at a page that it can't decode."""
    stream.seek(0)
    header = stream.read(16)
    is_big_tiff = header[2] == ord("+")
    waiting, seen = [first], {0, first.offset}
    while waiting:
        page = waiting.pop()
        below = page.get(Tag.SubIFDs, ())
        for offset in {page.next, *(below if isinstance(below, tuple) else [below])} - seen:
            seen.add(offset)
            other = ImageFileDirectory_v2(header if is_big_tiff else header[:8])
            stream.seek(offset)
            other.load(stream)
            waiting.append(other)
            yield other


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
