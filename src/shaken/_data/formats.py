"""Which files are read as one picture. Every file of a user's is opened here."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import IO, Any

from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import MM, PREFIXES, ImageFileDirectory_v2

from shaken._data.images import Unreadable
from shaken._errors import needs_extra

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
