"""Which part of the data a job takes: `--split all` and `--glob`."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import astuple, dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from unicodedata import normalize

import numpy as np

from shaken._data.images import Encoded, Images, Labels, Picture, Split
from shaken._errors import ShakenError

ALL_SPLITS = "all"
_EVERYTHING = (["*"], ["**"], ["**", "*"])


class Whole(Split):
    """No split is chosen, and so it is false: a table's column `split` is then not read."""

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class _Joined:
    places: Sequence[tuple[Images, int]]

    def __getitem__(self, row: int) -> Picture | Encoded:
        images, own = self.places[row]
        return images.source(own)


def gathered(places: Sequence[tuple[Images, int]], names: Sequence[str]) -> Images:
    """Rows of several sets of images, as one set without labels."""
    return Images(_Joined(places), np.arange(len(places)), names)


def from_splits(offered: Collection[str], split: Split, read: Callable[[Split], Images]) -> Images:
    """For data that stores each split apart. Rows that are joined get names such as test/0."""
    if split:
        return read(split)
    parts = {name: read(replace(Split(*astuple(split)), asked=name)) for name in offered}
    if len(parts) == 1:
        return replace(*parts.values(), splits=())
    places = [(part, row) for part in parts.values() for row in range(len(part))]
    names = [
        f"{name}/{image}" if image.isdecimal() else image
        for name, part in parts.items()
        for image in part.ids
    ]
    labels = [part.labels or Labels.of([""] * len(part)) for part in parts.values()]
    meanings = {number: name for each in labels for number, name in each.meanings.items()}
    joined = replace(Labels.joined(labels), meanings=meanings)
    return replace(gathered(places, names), labels=joined)


@dataclass(frozen=True)
class Glob:
    """A pattern for paths relative to the data, in any letter case. None takes every file."""

    pattern: str | None = None
    is_a_search: bool = False  # for pictures that are known by content, so a gap does no harm

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str | None):
            raise ShakenError(f"--glob takes one pattern, as in '*.jpg', not {self.pattern!r}.")

    @property
    def takes_all_as_it_is(self) -> bool:
        """The user's word that every file belongs to the data, whatever its name suggests."""
        return self.pattern == "*"

    @property
    def narrows(self) -> bool:
        return self.pattern not in (None, "*")

    @property
    def _excludes(self) -> bool:
        return str(self.pattern).startswith("!")

    @cached_property
    def _parts(self) -> list[str]:
        parts = _parts_of((self.pattern or "").removeprefix("!").rstrip("/"))
        at_any_depth = parts[0] != "." and (len(parts) == 1 or self._excludes)
        return ["**"] * at_any_depth + [part for part in parts if part != "."]

    def _matches(self, path: str) -> bool:
        """The path itself, or for an exclusion one of its folders."""
        names = _parts_of(path)
        ends = range(1 if self._excludes else len(names), len(names) + 1)
        return any([] in _rests(self._parts, names[:end]) for end in ends)

    def takes(self, path: str) -> bool:
        return not self.narrows or self._matches(path) != self._excludes

    def reaches(self, folder: str) -> bool:
        """Whether it could take a file below this folder."""
        rests = _rests(self._parts, _parts_of(folder))
        if self._excludes:
            return not (self._matches(folder) or any(rest in _EVERYTHING for rest in rests))
        return not self.is_a_search and (not self.narrows or any(rests))

    def require_no_pattern(self) -> None:
        if self.narrows:
            raise ShakenError("--glob chooses among files, and this data has none. Leave it out.")

    def matches_nothing(self, example: str) -> ShakenError:
        return ShakenError(
            f"--glob {self.pattern!r} leaves no image. It is matched with paths relative to the "
            f"data, such as {example!r}."
        )


def _parts_of(path: str) -> list[str]:
    return re.split(r"[/\\]", normalize("NFC", path).casefold())


def _rests(pattern: list[str], names: list[str]) -> list[list[str]]:
    """What is left of the pattern, for each way in which its start matches these names."""
    if not names:
        return [pattern]
    if not pattern:
        return []
    if pattern[0] == "**":
        ends_here = [[]] if len(pattern) == len(names) == 1 else _rests(pattern[1:], names)
        return ends_here + _rests(pattern, names[1:])
    return _rests(pattern[1:], names[1:]) if fnmatchcase(names[0], pattern[0]) else []
