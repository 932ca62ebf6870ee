"""The images to be labelled. What takes long to read is read while people already work."""

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shaken._data.contents import picture_id
from shaken._data.images import Encoded, Images, Picture, Pictures, Rows, Unreadable, decoded
from shaken._data.sketches import Sketches, read_sketches
from shaken._data.thumbnails import thumbnail

Key = tuple[str, str]  # an image's name and its content


class _OneReaderAtATime:
    """A user's data set may not suit threads."""

    def __init__(self, pictures: Pictures) -> None:
        self._pictures, self._lock = pictures, threading.Lock()

    def __getitem__(self, row: int) -> Picture | Encoded:
        with self._lock:
            return self._pictures[row]


class Pool:
    def __init__(self, images: Images) -> None:
        self.images = replace(images, pictures=_OneReaderAtATime(images.pictures), labels=None)
        self.row_named = {name: row for row, name in enumerate(images.ids)}
        self.readable = np.ones(len(images), bool)
        self.sketches: Sketches | None = None  # once all images are read
        self._pictures: list[str | None] = [None] * len(images)

    def __len__(self) -> int:
        return len(self.images)

    def key(self, row: int) -> Key:
        picture = self._pictures[row]
        if picture is None:
            picture = self._pictures[row] = picture_id(self.images, row)
        return self.images.ids[row], picture

    def read(self, progress: bool) -> Sketches:
        for row in range(len(self)):
            self.key(row)
        return read_sketches(self.images, progress)

    def rows_of(self, keys: Sequence[Key]) -> Rows:
        """−1 for a picture that is gone. Until it is read, an image is taken by its name."""
        found: dict[Key, int] = {}
        for name, picture in keys:
            row = self.row_named.get(name)
            if row is not None and self._pictures[row] in (None, picture):
                found[name, picture] = row
        taken, renamed = set(found.values()), dict[str | None, list[int]]()
        for row in reversed(range(len(self)) if len(found) < len(set(keys)) else ()):
            if row not in taken:
                renamed.setdefault(self._pictures[row], []).append(row)
        for key in keys:
            if key not in found and renamed.get(key[1]):
                found[key] = renamed[key[1]].pop()
        return np.array([found.get(key, -1) for key in keys], np.int64)

    def jpeg(self, row: int, side: int) -> bytes | None:
        try:
            if picture_id(self.images, row) != self.key(row)[1]:
                return None  # the file has changed, and a verdict would go to the earlier picture
            return thumbnail(decoded(self.images.source(row), side), side)
        except Unreadable:
            return None

    def unreadable(self) -> dict[int, str]:
        reasons = {}
        for row in np.flatnonzero(~self.readable).tolist():
            try:
                self.images[row]
                reasons[row] = "the model can't take it"
            except Unreadable as error:
                reasons[row] = str(error)
        return reasons
