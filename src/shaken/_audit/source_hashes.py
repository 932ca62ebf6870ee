"""What tells an audit's images from others of the same names, whichever model saw them."""

import hashlib
from pathlib import Path

import numpy as np

from shaken._data.decode import file_of
from shaken._data.images import Encoded, Images, Picture, decoded
from shaken._errors import explained
from shaken._stats import Array


def source_hashes(images: Images) -> Array:
    """Of each readable image as it was given, before any preprocessing."""
    with explained("An image could not be read again", "Leave the data as it is during an audit."):
        contents = map(_content, map(images.source, range(len(images))))
        digests = [hashlib.sha256(content).digest()[:8] for content in contents]
    return np.frombuffer(b"".join(digests), "<u8")


def _content(source: Picture | Encoded) -> bytes:
    """A file's bytes will do, and spare decoding it a second time."""
    if (file := file_of(source)) is not None:
        return file.read_bytes() if isinstance(file, Path) else bytes(file.getvalue())
    return decoded(source).tobytes()
