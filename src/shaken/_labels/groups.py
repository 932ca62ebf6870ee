"""Which images are related, and so count as one; and how groups are split into two parts."""

import os
import re
from collections import ChainMap, Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shaken._arrays import Array, first_of_each
from shaken._data.arrays import to_numpy
from shaken._data.folder import Files
from shaken._data.images import Images, Rows
from shaken._data.lists import TABLE_SUFFIXES, open_list
from shaken._data.parquet import RowGroups
from shaken._data.table import read_column
from shaken._errors import ShakenError, explained, listed
from shaken._labels.related import linked
from shaken._store.files import hash_of

FOUND, INDEPENDENT = "auto", "none"
VALUES = "[values]"  # stands for groups that were given in Python, which name no other images

_BESIDE = ("labels", "metadata", "annotations")
_SPLITS_TRIED, _TOLERANCE = 200, 0.02  # of a class's images


@dataclass(frozen=True)
class Grouping:
    """`--group`. The column that it names may lie in `tables`, or with the pictures among them."""

    way: object = FOUND
    tables: Sequence[object] = ()
    is_carried: bool = False  # over from an earlier job
    by_row: Sequence[str] | None = None  # the names, where they have been read already
    has_pictures: bool = True  # without which no burst can be found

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
        if self.by_row is not None:
            return [self.by_row[row] for row in rows.tolist()]
        try:
            if self.is_named:
                return self._read(ids, rows)
        except ShakenError:
            if not self.is_carried:  # or else its table may just not be here
                raise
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
        parquet = next((each for each in self.tables if isinstance(each, RowGroups)), None)
        if (way := str(self.way)) == "folder" or way.startswith("regex:"):
            ids = ids if parquet is None else parquet.file_names(ids, rows)
        if way == "folder":
            return [name.rpartition("/")[0] for name in ids]
        if way.startswith("regex:"):
            with explained(f"{way} is no regular expression", "Fix it."):
                pattern = re.compile(way.removeprefix("regex:"))
            matches = map(pattern.search, ids)
            return [(match and match[min(pattern.groups, 1)]) or "" for match in matches]
        return self._from_a_column(way, ids, rows, parquet)

    def _from_a_column(
        self, way: str, ids: Sequence[str], rows: Rows, parquet: RowGroups | None
    ) -> list[str]:
        column, places = ("group", [way]) if _is_table(way) else (way, self.tables)
        tables = [path for place in places for path in _tables_of(place) if _has(path, column)]
        if not tables and parquet is not None and (values := parquet.cells(column)):
            return [values[row] for row in rows.tolist()]
        if not tables:
            raise ShakenError(
                f"No table has a column {column!r}. --group takes a column of the labels or the "
                "data, a table with the columns image and group, folder, regex:PATTERN, auto or "
                "none."
            )
        cells = ChainMap(*(read_column(path, [column]).cells for path in tables))
        return [cells.get(name) or cells.get(name.rpartition("/")[2], "") for name in ids]

    def in_batches(self, ids: Array, pictures: Array, batches: Rows) -> Array:
        """As `names`, where each batch may number its files anew, and then has its own table."""
        rows = np.arange(len(ids))
        names = np.array(self.names(ids.tolist(), rows), object)
        meanings = Counter(name for name, _ in set(zip(ids, pictures, strict=True)))
        is_reused = np.array([meanings[name] > 1 for name in ids], bool) & (names != "")
        if self.way == "folder" or self.stored.startswith("regex:"):
            return names
        for batch in np.unique(batches[is_reused]):
            if _is_table(self.way) or len(self.tables) <= max(batch, 1):
                raise ShakenError(
                    f"Different pictures are named {listed(ids[is_reused], 3)}, so one table can't "
                    "give their groups. Give --labels once for each batch, with the groups' column."
                )
            own = rows[batches == batch]
            names[own] = replace(self, tables=[self.tables[batch]]).names(ids[own].tolist(), own)
        return names


def _tables_of(place: object) -> list[Path]:
    """A table itself, or those that label a folder's pictures from its top."""
    if isinstance(place, Files):
        beside = (path for path in place.root.glob("*") if path.stem.lower() in _BESIDE)
        return sorted(filter(_is_table, beside))
    return [Path(str(place))] if _is_table(place) else []


def _has(path: Path, column: str) -> bool:
    with open_list(path) as table:
        return table.find([column]) is not None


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
