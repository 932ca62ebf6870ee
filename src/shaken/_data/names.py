"""Which image a name in a file of labels means."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import chain, product
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import numpy as np

from shaken._data.images import Rows
from shaken._errors import ShakenError, listed
from shaken._store.tables import image_key

# Label Studio's names for a file that was uploaded to it, and for one on its server's disk.
_UPLOAD = re.compile(r"(?:.*[/=])?upload/(?:\d+/)?([0-9a-f]{8}-)([^/?]+)(?:\?.*)?")
_LOCAL_FILE = re.compile(r".*/local-files/?\?d=(.+)")
_WEB_ADDRESS = re.compile(r"https?://([^?#]+).*")
_IN_A_BUCKET = re.compile(r"[a-z][a-z0-9-]+://(.+)")


def is_address(name: str) -> bool:
    """Whether it says where a labelling tool found the picture, and not where the data has it."""
    return any(form.fullmatch(name) for form in (_UPLOAD, _LOCAL_FILE, _IN_A_BUCKET))


class _ImageNames:
    def __init__(self, ids: Sequence[str]) -> None:
        self._exact = {name: row for row, name in enumerate(ids)}

    @cached_property
    def _by_path(self) -> dict[str, set[int]]:
        rows: dict[str, set[int]] = {}
        for name, row in self._exact.items():
            rows.setdefault(str(PurePosixPath(name.casefold())), set()).add(row)
        return rows

    @cached_property
    def _by_end(self) -> dict[str, set[int]]:
        rows: dict[str, set[int]] = {}
        for name, row in self._exact.items():
            file = PurePosixPath(name.casefold())
            for start, last in product(range(len(file.parts)), (file.name, file.stem)):
                rows.setdefault("/".join((*file.parts[start:-1], last)), set()).add(row)
        return rows

    @cached_property
    def _by_uploaded_name(self) -> dict[str, set[int]]:
        rows: dict[str, set[int]] = {}
        for name, row in self._exact.items():
            rows.setdefault(_as_uploaded(name.rpartition("/")[2]), set()).add(row)
        return rows

    def find(self, name: str) -> set[int]:
        if rows := self._at_path(name) or self._by_end.get(name.casefold()):
            return rows
        if upload := _UPLOAD.fullmatch(name):
            # The data may be the tool's own copies, which keep the prefix.
            by_name, (prefix, file) = self._by_uploaded_name, map(unquote, upload.groups())
            return by_name.get(_as_uploaded(prefix + file)) or by_name.get(
                _as_uploaded(file), set()
            )
        if quoted := _LOCAL_FILE.fullmatch(name) or _WEB_ADDRESS.fullmatch(name):
            return self._from_another_root(image_key(unquote(quoted[1])))
        key = _IN_A_BUCKET.fullmatch(name)
        return self._from_another_root(key[1]) if key else set()

    def _at_path(self, path: str) -> set[int]:
        if path in self._exact:
            return {self._exact[path]}
        return self._by_path.get(path.casefold(), set())

    def _from_another_root(self, path: str) -> set[int]:
        """That root may lie above the data's folder, or within it."""
        parts = path.split("/")
        found = (self._at_path("/".join(parts[start:])) for start in range(len(parts)))
        return next(found) or self._by_end.get(path.casefold()) or next(filter(None, found), set())


def _as_uploaded(file_name: str) -> str:
    """An upload loses its folder, and the characters that Django doesn't allow in a name."""
    return re.sub(r"[^-\w.]", "", image_key(file_name).strip().replace(" ", "_")).casefold()


def candidates(ids: Sequence[str], names: Collection[str]) -> list[set[int]]:
    """The rows of `ids` that each name may mean: by its path, else by its end or its address."""
    return list(map(_ImageNames(ids).find, names))


def rows_named(ids: Sequence[str], names: Collection[str]) -> set[int]:
    """Where any of these names lies in `ids`. They need not all be there."""
    return set(chain(*candidates(ids, names)))


def locate(ids: Sequence[str], names: Sequence[str], source: Path) -> Rows:
    """Where each name lies in `ids`. Each must mean one image, and no two the same."""
    found = dict(zip(names, candidates(ids, names), strict=True))
    mend = f"Give paths relative to the data, such as {ids[0]!r}."
    if unmatched := [name for name, rows in found.items() if not rows]:
        raise ShakenError(f"{source} names images that match no image: {listed(unmatched)}. {mend}")
    named: dict[int, str] = {}
    for name, (row, *others) in found.items():
        if others:
            meant = listed(sorted(ids[each] for each in (row, *others)), 3)
            raise ShakenError(f"{source} names {name!r}, which could be several: {meant}. {mend}")
        if named.setdefault(row, name) != name:
            raise ShakenError(
                f"{source} names {ids[row]!r} in two spellings, {named[row]!r} and {name!r}. "
                "Keep one row an image."
            )
    if len(roots := {_root_of(name, ids[row]) for row, name in named.items()} - {""}) > 1:
        raise ShakenError(
            f"{source} has pictures of several folders, such as {listed(sorted(roots), 2)}, and "
            "the data is only one of them. Name the folder that holds them all."
        )
    return np.array(list(named), np.int64)


def _root_of(address: str, image: str) -> str:
    """What an address has before the image's own path, or "" for any other name."""
    found = _LOCAL_FILE.fullmatch(address) or _IN_A_BUCKET.fullmatch(address)
    path = image_key(unquote(found[1])).casefold() if found else ""
    return path.removesuffix(image.casefold()) if path.endswith(image.casefold()) else ""
