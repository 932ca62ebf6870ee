"""The images to be labelled. What takes long to read is read while people already work."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from shaken._data.decode import file_of
from shaken._data.images import Encoded, Images, Picture, Pictures, Rows, Unreadable
from shaken._data.sketches import Sketches, picture_id, read_sketches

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

    def notices_changed_files(self) -> bool:
        """Whether any has changed since it was read. Those are then read again when needed."""
        changed = False
        for row in np.flatnonzero(self.readable).tolist():
            with suppress(Unreadable):
                is_file = isinstance(file_of(self.images.source(row)), Path)
                if is_file and picture_id(self.images, row) != self._pictures[row]:
                    self._pictures[row], changed = None, True
        return changed

    def rows_of(self, keys: Sequence[Key], may_repeat: bool) -> Rows:
        """−1 for a picture that is gone. Until it is read, an image is taken by its name.

        With `may_repeat` the keys are a history, in which one picture may have had several names.
        """
        found: dict[Key, int] = {}
        for name, picture in keys:
            row = self.row_named.get(name)
            if row is not None and self._pictures[row] in (None, picture):
                found[name, picture] = row
        taken, copies = set(found.values()), dict[str | None, list[int]]()
        for row in range(len(self)) if len(found) < len(set(keys)) else ():
            copies.setdefault(self._pictures[row], []).append(row)
        for key in (key for key in reversed(keys) if key not in found and key[1]):
            own = copies.get(key[1], [])
            row = next((row for row in own if row not in taken), None)
            if row is not None or (may_repeat and len(own) == 1):
                found[key] = own[0] if row is None else row
                taken.add(found[key])
        return np.array([found.get(key, -1) for key in keys], np.int64)

    def unreadable(self) -> dict[int, str]:
        reasons = {}
        for row in np.flatnonzero(~self.readable).tolist():
            try:
                self.images[row]
                reasons[row] = "the model can't take it"
            except Unreadable as error:
                reasons[row] = str(error)
        return reasons
