"""Finds pictures again by their content. A name only says where to look first."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shaken._data.contents import picture_id
from shaken._data.decode import IMAGE_SUFFIXES
from shaken._data.images import SPLITS, Images, Split
from shaken._data.open import open_images
from shaken._data.selection import Glob, Whole
from shaken._errors import ShakenError
from shaken._store.origins import without_folder
from shaken._store.tables import image_key


class Located(NamedTuple):
    images: Images
    row: int


class _Shelf:
    """One split of some data."""

    def __init__(self, images: Images) -> None:
        self.images = images
        spellings = (without_folder(images.ids), images.ids)
        self.by_name = {image_key(name): row for own in spellings for row, name in enumerate(own)}

    @cached_property
    def by_picture(self) -> dict[str, int]:
        return {picture_id(self.images, row): row for row in range(len(self.images))}

    @cached_property
    def by_file_name(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, name in enumerate(self.images.ids):
            rows.setdefault(name.rpartition("/")[2], []).append(row)
        return rows


class PictureFinder:
    def __init__(self, data: object) -> None:
        """`data` is what the user names: nothing, any one DATA, or a list of paths to several."""
        several = data if isinstance(data, list | tuple) and all(map(_is_data, data)) else [data]
        self._given = [shelf for each in several if each is not None for shelf in _shelves(each)]
        self._hinted: dict[object, list[_Shelf]] = {}

    def _shelves(self, hints: Sequence[object]) -> Iterator[_Shelf]:
        for hint in hints:
            key = hint if isinstance(hint, Path) else id(hint)
            if key not in self._hinted:
                self._hinted[key] = []
                with suppress(ShakenError):  # it may be gone, or hold something else by now
                    self._hinted[key] = _shelves(hint)
            yield from self._hinted[key]
        yield from self._given

    def find(self, name: str, picture: str, hints: Sequence[object]) -> Located | None:
        for shelf in self._shelves(hints):
            row = shelf.by_name.get(name)
            if row is not None and picture_id(shelf.images, row) == picture:
                return Located(shelf.images, row)
        for shelf in self._shelves(hints):
            if picture in shelf.by_picture:
                return Located(shelf.images, shelf.by_picture[picture])
        return None

    def namesakes(self, names: Sequence[str], hints: Sequence[object]) -> Iterator[Images]:
        """Of each place, the images that have one of these file names. Then all that were named."""
        wanted = {name.rpartition("/")[2] for name in names}
        for shelf in self._shelves(hints):
            rows = [row for name in wanted for row in shelf.by_file_name.get(name, [])]
            if rows:
                yield shelf.images.take(np.sort(rows))
        yield from (shelf.images for shelf in self._given)


def _is_data(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and Path(item).suffix.lower() not in IMAGE_SUFFIXES


def _shelves(data: object) -> list[_Shelf]:
    """Each split and then the whole, so that no earlier --split or --glob hides a picture."""
    opened = partial(open_images, data, labels="none", glob=Glob("*", is_a_search=True))
    whole, splits = opened(split=Whole(None)), list[str]()
    for preferred in SPLITS:
        with suppress(ShakenError):  # it has no such split
            splits = splits or list(opened(split=Split(None, preferred)).splits)
    parts = [opened(split=Split(name)) for name in splits] if len(splits) > 1 else []
    return list(map(_Shelf, [*parts, whole]))
