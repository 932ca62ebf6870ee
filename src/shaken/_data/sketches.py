"""Pictures in small: hashes and sketches that tell them apart, and thumbnails for people."""

import hashlib
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import ExifTags, Image

from shaken._arrays import Array
from shaken._data.decode import file_of, open_header
from shaken._data.images import (
    Encoded,
    Images,
    Picture,
    Rows,
    Unreadable,
    as_uint8,
    decoded,
    sample_rows,
)
from shaken._errors import explained
from shaken._progress import progress_bar
from shaken._store.files import hash_of

_SIDE = 8
_VALUES = 3 * _SIDE**2
SIGNATURE_LENGTH = 32
_LEAST_DECODED_SIDE = 64
_IMAGES_AT_ONCE = 64
_PROBED = 100

_FAINT = 0.3  # of the way from black to white; 14 bits stored in 16 cover a quarter
_CLIPPED = 0.005  # the share at each end, so that a sensor's dead pixels don't set the range


def source_hashes(images: Images) -> Array:
    """Of each readable image as it was given, before any preprocessing."""
    with explained("An image could not be read again", "Leave the data as it is during a job."):
        return np.frombuffer(b"".join(_digest(images, row) for row in range(len(images))), "<u8")


def picture_id(images: Images, row: int) -> str:
    """Its hash as tables hold it, or "". The letter keeps a spreadsheet from reading a number."""
    try:
        return "p" + _digest(images, row).hex()
    except (Unreadable, OSError):
        return ""


def _digest(images: Images, row: int) -> bytes:
    """A file's bytes will do, and spare decoding it a second time."""
    source = images.source(row)
    file = file_of(source)
    if isinstance(file, Path):
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").digest()[:8]
    content = decoded(source).tobytes() if file is None else file.getvalue()
    return hashlib.sha256(content).digest()[:8]


@dataclass(frozen=True)
class Sketches:
    hashes: Array  # of the decoded pixels; 0 for an unreadable image
    values: Array  # each image at 8 × 8 pixels in colour, as a row of bytes
    names: Array  # hashes of each image's label and name, without its folder and suffix

    def __getitem__(self, rows: Rows) -> "Sketches":
        return Sketches(self.hashes[rows], self.values[rows], self.names[rows])

    def turned(self) -> list["Sketches"]:
        """As they are, mirrored, and under the square's six other symmetries."""
        squares = self.values.reshape(-1, _SIDE, _SIDE, 3)
        turns = [np.rot90(squares, quarters, (1, 2)) for quarters in range(4)]
        variants = [each for turn in turns for each in (turn, turn[:, :, ::-1])]
        return [replace(self, values=each.reshape(-1, _VALUES)) for each in variants]

    @cached_property
    def signatures(self) -> Array:
        """Random projections: too few to draw a picture from, but they keep distances.

        The distance of two is about the root mean square difference of their sketches.
        """
        return np.asarray(self.values @ _directions())


def without_exposure(signatures: Array) -> Array:
    """Of about unit length, and the same whatever a picture's brightness and contrast."""
    grey = _directions().sum(0)
    rest = signatures - np.outer(signatures @ grey, grey / (grey @ grey))
    return np.asarray(rest / (np.linalg.norm(rest, axis=1, keepdims=True) + 1))


@cache
def _directions() -> Array:
    """Trained folders store signatures, so these come from a hash, which no library can change."""
    stream = hashlib.shake_256(b"signature").digest(_VALUES * SIGNATURE_LENGTH)
    signs = np.where(np.frombuffer(stream, np.uint8) % 2, 1, -1).reshape(_VALUES, -1)
    return np.asarray(signs / np.sqrt(signs.size), np.float32)


def read_sketches(images: Images, progress: bool) -> Sketches:
    found: list[tuple[int, Array]] = []
    with ThreadPoolExecutor(4) as pool, progress_bar("Comparing", len(images), progress) as advance:
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            rows = range(start, min(start + _IMAGES_AT_ONCE, len(images)))
            sources = [_source(images, row) for row in rows]  # a data set may not suit threads
            found += (pool.map if callable(sources[0]) else map)(_sketch, sources)
            advance(len(rows))
    hashes, values = zip(*found, strict=True)
    return Sketches(np.array(hashes, np.int64), np.stack(values), _name_hashes(images))


def _name_hashes(images: Images) -> Array:
    pairs = zip(images.each_label(), images.ids, strict=True)
    keys = (f"{label}/{PurePosixPath(name).stem}" for label, name in pairs)
    return np.array([hash_of(key.encode()) for key in keys])


def _source(images: Images, row: int) -> Picture | Encoded | None:
    with suppress(Unreadable):
        return images.source(row)
    return None


def _sketch(source: Picture | Encoded | None) -> tuple[int, Array]:
    if source is not None:
        with suppress(Unreadable):  # the job's own passes name it
            picture = as_uint8(decoded(source, _LEAST_DECODED_SIDE))
            return hash_of(picture.tobytes()), shrunk(picture)
    return 0, np.zeros(_VALUES, np.uint8)


def shrunk(picture: Picture) -> Array:
    image = Image.fromarray(picture[..., :3] if picture.shape[2] >= 3 else picture[..., 0])
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BOX).convert("RGB")).ravel()


def capture_times(images: Images) -> list[str]:
    """As text that sorts, and empty where a file has none. Most data has none at all."""
    times = (_capture_time(_source(images, row)) for row in sample_rows(len(images), _PROBED, 0))
    if not any(times):
        return [""] * len(images)
    return [_capture_time(_source(images, row)) for row in range(len(images))]


def _capture_time(source: Picture | Encoded | None) -> str:
    if (file := file_of(source)) is not None:
        # A file whose header Pillow can't read has no known time.
        with suppress(Exception), open_header(file) as image:
            tags = image.getexif().get_ifd(ExifTags.IFD.Exif)
            fraction = tags.get(ExifTags.Base.SubsecTimeOriginal, "")
            return f"{tags[ExifTags.Base.DateTimeOriginal]}.{fraction}"
    return ""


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
