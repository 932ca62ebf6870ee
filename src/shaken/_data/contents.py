"""What tells a picture from others of the same name, whichever model sees it."""

import hashlib
from pathlib import Path

import numpy as np

from shaken._arrays import Array
from shaken._data.decode import file_of
from shaken._data.images import Images, Unreadable, decoded
from shaken._errors import explained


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
