"""What a job asks of its data: which split, which files and which labels."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

import numpy as np

from shaken._data.images import Encoded, Images, Labels, Picture
from shaken._errors import ShakenError, listed
from shaken._store.files import Location
from shaken._store.tables import InputTable

Splits = Mapping[str, Callable[[], Images]]  # each one's reader; "" stands for data without splits

RARE_SPLITS = ("eval", "evaluation", "dev")
SPLITS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "validation", "val", "valid", *RARE_SPLITS),
}
ALL_SPLITS = "all"
_EVERYTHING = (["*"], ["**"], ["**", "*"])


@dataclass(frozen=True)
class DataRequest:
    labels: Location | None = None
    split: str | None = None
    limit: int | None = None
    seed: int = 0
    label_column: str | None = None
    glob: str | None = None
    needs_labels: bool = False  # so that a labelled split goes before an unlabelled one
    needs_all_images: bool = False  # so that labels with gaps are dropped, and no image
    keeps_unlabelled: bool = False  # so that neither is dropped
    only_looks_up: bool = False  # so that images may be missing, from a folder or for a table
    certifies: bool = False  # so that the images must be the same at every reading
    preferred_split: str = "test"

    @property
    def file_of_labels(self) -> Path | None:
        return (
            None if self.labels is None or self.labels in ("none", "folders") else Path(self.labels)
        )

    @property
    def takes_own_labels(self) -> bool:
        return self.labels in (None, "folders")

    def takes_labels_of(self, table: InputTable) -> bool:
        """A job that needs no labels may take a gate's decisions as a list of images."""
        as_a_list = self.needs_all_images and self.label_column is None and table.holds_decisions
        return self.takes_own_labels and not as_a_list

    def require_no_column(self) -> None:
        if self.label_column is not None:
            raise ShakenError(
                "This data has no columns. Leave out --label-column, or pass --labels FILE."
            )

    @property
    def takes_all_splits(self) -> bool:
        return (self.split or self.preferred_split).casefold() == ALL_SPLITS

    @property
    def names_a_split(self) -> bool:
        return self.split is not None and not self.takes_all_splits

    def choose(self, offered: Collection[str]) -> str:
        return choose_split(offered, self.split, self.preferred_split)

    @cached_property
    def files(self) -> "Glob":
        return Glob(self.glob, self.only_looks_up)


def choose_split(offered: Collection[str], asked: str | None, preferred: str) -> str:
    by_key = {name.casefold(): name for name in offered}
    if asked is not None:
        keys: Sequence[str] = [asked.casefold()]
    else:
        keys = list(by_key) if len(by_key) == 1 else SPLITS[preferred]
    for key in keys:
        if key in by_key:
            return by_key[key]
    raise ShakenError(
        f"The data has no split {keys[0]!r}. Pass --split with one of {listed(offered)}."
    )


def split_word(name: str) -> str | None:
    """As "test" in test_ood, and in dev_test."""
    words = filter(is_split, re.split(r"[-_. ]", name))
    return min(words, key=lambda word: word.casefold() in RARE_SPLITS, default=None)


def is_split(name: str) -> bool:
    return any(name.casefold() in names for names in SPLITS.values())


@dataclass(frozen=True)
class _Joined:
    places: Sequence[tuple[Images, int]]

    def __getitem__(self, row: int) -> Picture | Encoded:
        images, own = self.places[row]
        return images.source(own)


def gathered(places: Sequence[tuple[Images, int]], names: Sequence[str]) -> Images:
    """Rows of several sets of images, as one set without labels."""
    return Images(_Joined(places), np.arange(len(places)), names)


def from_splits(splits: Splits, request: DataRequest) -> Images:
    """For data that stores each split apart. Rows that are joined get names such as test/0."""
    if list(splits) == [""] or (request.takes_all_splits and len(splits) == 1):
        return next(iter(splits.values()))()
    if not request.takes_all_splits:
        return replace(splits[request.choose(splits)](), splits=tuple(splits))
    parts = {name: read() for name, read in splits.items()}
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
    """A pattern for paths relative to the data, in any letter case.

    None takes every file. So does "*", which also says that each belongs to the data, whatever its
    name suggests.
    """

    pattern: str | None = None
    is_a_search: bool = False  # for pictures that are known by content, so a gap does no harm

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str | None):
            raise ShakenError(f"--glob takes one pattern, as in '*.jpg', not {self.pattern!r}.")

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

    def rows_taken(self, paths: Sequence[str]) -> Sequence[int]:
        if not self.narrows:
            return range(len(paths))
        rows = [row for row, path in enumerate(paths) if self._matches(path) != self._excludes]
        if paths and not rows:
            raise ShakenError(
                f"--glob {self.pattern!r} leaves no image. It is matched with paths relative to "
                f"the data, such as {paths[0]!r}."
            )
        return rows

    def reaches(self, folder: str) -> bool:
        """Whether it could take a file below this folder."""
        rests = _rests(self._parts, _parts_of(folder))
        if self._excludes:
            return not (self._matches(folder) or any(rest in _EVERYTHING for rest in rests))
        return not self.is_a_search and (not self.narrows or any(rests))

    def require_no_pattern(self) -> None:
        if self.narrows:
            raise ShakenError("--glob chooses among files, and this data has none. Leave it out.")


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
