"""Which images are related, and so count as one; and how groups are split into two parts."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shaken._arrays import Array, first_of_each
from shaken._data.arrays import to_numpy
from shaken._data.images import Images, Rows
from shaken._data.lists import TABLE_SUFFIXES
from shaken._data.table import read_column
from shaken._errors import ShakenError, explained, listed
from shaken._labels.related import linked
from shaken._store.files import hash_of

FOUND, INDEPENDENT = "auto", "none"
VALUES = "[values]"  # stands for groups that were given in Python, which name no other images

_SPLITS_TRIED, _TOLERANCE = 200, 0.02  # of a class's images


@dataclass(frozen=True)
class Grouping:
    """`--group`. `tables` may hold the column that it names."""

    way: object = FOUND
    tables: Sequence[object] = ()
    is_carried: bool = False  # over from an earlier job

    @classmethod
    def of(cls, given: object, tables: Sequence[object], earlier: str = FOUND) -> "Grouping":
        return cls(earlier, tables, True) if given is None else cls(given, tables)

    @property
    def stored(self) -> str:
        """What a later job carries on with. Results hold no absolute paths."""
        if not isinstance(self.way, str | os.PathLike):
            return VALUES
        return os.path.relpath(self.way) if _is_table(self.way) else str(self.way)

    @property
    def is_named(self) -> bool:
        return self.stored not in (FOUND, INDEPENDENT)

    def names(self, ids: Sequence[str], rows: Rows) -> list[str]:
        """Each image's group, or "" where it names none. `rows` are their places in the data."""
        with suppress(*[ShakenError] * self.is_carried):  # its table may not be here
            return self._read(ids, rows) if self.is_named else [""] * len(ids)
        return [""] * len(ids)

    def numbered(self, images: Images, groups: Array) -> Rows:
        """From 0, by their names or else by their first images. Saved work depends on it."""
        _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
        names = np.array(self.names(images.ids, images.rows))[firsts]
        return np.asarray(np.argsort(np.lexsort((firsts, names)))[numbers])

    def named(self, ids: Sequence[str], rows: Rows, known: Array) -> Array:
        """Each image's group as a hash of its name, or else the `known` one, where 0 is none."""
        names = self.names(ids, rows)
        groups = np.where(list(map(bool, names)), [hash_of(n.encode()) for n in names], known)
        if groups.all():
            return groups
        lacking = listed(np.array(ids)[groups == 0], 4)
        if not self.is_carried:
            raise ShakenError(f"--group gives no group for {lacking}. Give every image one.")
        earlier = "named groups" if self.stored == VALUES else f"--group {self.stored}"
        raise ShakenError(
            f"The earlier step had {earlier}, and so these images need groups too: {lacking}. Name "
            "theirs with --group, or pass --group auto to have only copies and bursts found."
        )

    def _read(self, ids: Sequence[str], rows: Rows) -> list[str]:
        if not isinstance(self.way, str | os.PathLike):
            values = to_numpy(self.way)
            rows = np.array(ids, np.int64) if all(map(str.isdecimal, ids)) else rows
            if values.ndim != 1 or len(values) <= rows.max():
                raise ShakenError(
                    "group needs one value for each image of the data. Give them all."
                )
            # The same values may mean other groups in other data.
            tag = hash_of("".join(ids).encode() + values.astype(str).tobytes())
            return [name and f"{tag}/{name}" for name in values[rows].astype(str).tolist()]
        if (way := str(self.way)) == "folder":
            return [name.rpartition("/")[0] for name in ids]
        if way.startswith("regex:"):
            with explained(f"{way} is no regular expression", "Fix it."):
                pattern = re.compile(way.removeprefix("regex:"))
            matches = map(pattern.search, ids)
            return [(match and match[min(pattern.groups, 1)]) or "" for match in matches]
        paths = [way] if _is_table(way) else list(filter(_is_table, self.tables))
        if not paths:
            raise ShakenError(
                f"There is no label table with a column {way!r}. --group takes such a column, "
                "a table with the columns image and group, folder, regex:PATTERN, auto or none."
            )
        cells = read_column(Path(str(paths[0])), ["group" if _is_table(way) else way]).cells
        return [cells.get(name) or cells.get(name.rpartition("/")[2], "") for name in ids]


def _is_table(given: object) -> bool:
    is_a_path = isinstance(given, str | os.PathLike) and not str(given).startswith("regex:")
    return is_a_path and Path(str(given)).suffix.lower() in TABLE_SUFFIXES


def joined_groups(found: Rows, known: Array, hashes: Array) -> Array:
    """The `found` groups, joined where `known` ones link them. Each takes its least hash."""
    rows = np.flatnonzero(known)
    offset, (names, numbers) = found.max() + 1, np.unique(known[rows], return_inverse=True)
    joined = linked(offset + len(names), np.stack([found[rows], offset + numbers], 1))[found]
    least = np.full(joined.max() + 1, np.iinfo(np.int64).max)
    np.minimum.at(least, joined, hashes)
    return np.asarray(least[joined])


def split_groups(groups: Array, classes: Array, share: float, random: np.random.Generator) -> Array:
    """A mask of whole groups, with about this share of each class's images.

    Every so many groups of each class are taken, in a random order, so that each has the same
    chance. Where their sizes skew the mix of classes, the most even of several such draws is kept.
    """
    groups, classes = (np.unique(each, return_inverse=True)[1] for each in (groups, classes))
    sizes = np.bincount(classes)
    best, least = np.zeros(len(groups), bool), np.inf
    for _ in range(_SPLITS_TRIED if len(groups) else 0):
        shuffled = random.permutation(len(groups))
        firsts = shuffled[first_of_each(groups, shuffled)[shuffled]]
        firsts = random.permutation(firsts)  # since large groups tend to come first
        firsts = firsts[np.argsort(classes[firsts], kind="stable")]
        steps = np.floor(random.random() + share * np.arange(len(firsts) + 1))
        mask = np.isin(groups, groups[firsts[np.diff(steps) > 0]])
        excess = abs(np.bincount(classes, mask) - share * sizes) - np.maximum(_TOLERANCE * sizes, 1)
        if (skew := np.sum(excess.clip(0) ** 2 / sizes)) < least:
            best, least = mask, skew
        if not least:
            break
    return best


def held_out_groups(
    groups: Array, classes: Array, share: float, random: np.random.Generator
) -> Array:
    """As `split_groups`, but a class's last group stays, since a model can't learn it otherwise."""
    mask = split_groups(groups, classes, share, random)
    for label in np.setdiff1d(classes, classes[~mask]):
        mask[groups == groups[classes == label][0]] = False
    return mask
