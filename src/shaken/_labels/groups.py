"""Which images count as one group, whether named or found; and how groups are split in two."""

import os
import re
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import scipy  # whose parts load on first use

from shaken._arrays import Array, first_of_each
from shaken._data.decode import to_numpy
from shaken._data.folder import Files
from shaken._data.images import Images, Rows, natural_order
from shaken._data.label_files import read_column
from shaken._data.lists import TABLE_SUFFIXES, open_list
from shaken._data.parquet import RowGroups
from shaken._data.sketches import Sketches, capture_times
from shaken._errors import ShakenError, explained, listed
from shaken._store.files import Location, hash_of

Group = Location | Sequence[object]

FOUND, INDEPENDENT = "auto", "none"
VALUES = "[values]"  # stands for groups that were given in Python, which name no other images

_BESIDE = ("labels", "metadata", "annotations")
_SPLITS_TRIED, _TOLERANCE = 200, 0.02  # of a class's images

_COPY_DISTANCE = 10.0  # in grey levels: the most that compressing and resizing change a sketch
_COPY_GAP = 3.0  # how many times further off than a copy all other images must be
_MOST_COPIES = 200
_PAIRS_AT_ONCE, _ROWS_AT_ONCE = 2**18, 64
_FALSE_ALARMS = 0.05  # the chance of finding bursts among independent images
_FALSE_LINKS = 0.2  # their largest expected share, once there are bursts
_REACH = 3  # so that a frame or two that are blurred don't cut a burst in two
_DISTANT_PAIRS = 20_000
_ROUNDS = 3
_SHARE_IN_BURSTS = 0.25
_WHITENING_FLOOR = 0.3  # of the mean variance; weaker directions hold mostly noise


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


def find_groups(images: Images, sketches: Sketches, batches: Rows | None = None) -> Rows:
    """A number for each image, the same for those of one group.

    Images of different `batches` were not taken in one order, so only their likeness links them.
    """
    count = len(images)
    classes = images.label_codes
    # Exact copies would pass for bursts, so only the first of each kind is compared.
    _, firsts, kind = np.unique(sketches.hashes, return_index=True, return_inverse=True)
    links = [np.stack([np.arange(count), firsts[kind]], 1)]
    firsts = np.sort(firsts)
    for rows in _by_class(firsts, classes):
        own, *turned = (each.signatures for each in sketches[rows].turned())
        links += [rows[near_copies(own)], *(rows[near_copies(each, own)] for each in turned)]
    patterns = _patterns(sketches.values)
    runs = classes if batches is None else classes * (batches.max() + 1) + batches
    orders = _orders(firsts, images.ids, capture_times(images))
    if batches is not None and batches.any():  # the first may be far sparser than the others
        orders = (
            part for each in orders for part in (each[batches[each] == 0], each[batches[each] > 0])
        )
    bursts = np.concatenate([_bursts(patterns, _by_class(order, runs)) for order in orders])
    # A few links may be chance, and then say nothing of how alike frames are.
    if batches is not None and len(np.unique(bursts)) > _SHARE_IN_BURSTS * count:
        steps = np.linalg.norm(patterns[bursts[:, 0]] - patterns[bursts[:, 1]], axis=1)
        for rows in _by_class(firsts, classes):
            links += _across_batches(patterns, rows, batches, float(np.median(steps)))
    return linked(count, np.concatenate([*links, bursts]))


def _across_batches(patterns: Array, rows: Rows, batches: Rows, step: float) -> Iterator[Array]:
    """Pairs that are as alike as the frames of a burst usually are."""
    for batch in np.unique(batches[rows])[1:]:
        own, earlier = rows[batches[rows] == batch], rows[batches[rows] < batch]
        distances, nearest = nearest_images(patterns[own], patterns[earlier], 1)
        yield np.stack([own, earlier[nearest[:, 0]]], 1)[distances[:, 0] <= step]


def linked(count: int, pairs: Array) -> Rows:
    graph = scipy.sparse.coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), (count, count))
    return np.asarray(scipy.sparse.csgraph.connected_components(graph, directed=False)[1], np.int64)


def near_copies(signatures: Array, among: Array | None = None) -> Array:
    """Pairs of rows, the second of `among` if that is given.

    Being close is not enough, since all the pictures of a fixed camera are. A copy is also far
    closer than the other images.
    """
    others = len(signatures) - 1 if among is None else len(among)
    if others < 2:
        return np.empty((0, 2), np.int64)
    count = min(others, _MOST_COPIES + 1)
    distances, nearest = nearest_images(signatures, among, count, _COPY_DISTANCE)
    is_gap = distances[:, 1:] > _COPY_GAP * distances[:, :-1]
    is_gap &= distances[:, :-1] < _COPY_DISTANCE
    before_a_gap = np.logical_or.accumulate(is_gap[:, ::-1], 1)[:, ::-1]
    rows, places = np.nonzero(before_a_gap)
    return np.stack([rows, nearest[rows, places]], 1)


def nearest_images(
    signatures: Array, among: Array | None, count: int, within: float = np.inf
) -> tuple[Array, Array]:
    """For each row the distances and places of the closest others, or of the closest `among`.

    A row with none `within` that distance gets infinite ones, which spares most of the sorting.
    """
    others = np.asarray(signatures if among is None else among, float)
    lengths, step = np.sum(others**2, 1), max(_PAIRS_AT_ONCE // len(others), 16)
    distances = np.full((len(signatures), count), np.inf)
    places = np.zeros(distances.shape, np.int64)
    sought = np.flatnonzero(_may_have_one_within(signatures, among, within))
    for start in range(0, len(sought), step):
        some = sought[start : start + step]
        own = signatures[some].astype(float)
        squares, rest = -2 * own @ others.T, np.sum(own**2, 1)  # `rest` changes no row's order
        squares += lengths
        if among is None:
            squares[np.arange(len(some)), some] = np.inf
        rows = np.flatnonzero(squares.min(1) + rest < within**2)
        nearest = np.argpartition(squares[rows], count - 1)[:, :count]
        found = squares[rows[:, None], nearest] + rest[rows, None]
        places[some[rows]] = np.take_along_axis(nearest, found.argsort(), 1)
        distances[some[rows]] = np.sqrt(np.sort(found).round(6).clip(0))
    return distances, places


def _may_have_one_within(signatures: Array, among: Array | None, within: float) -> Array:
    """A generous mask, in fp32. Along their longest axis, such images lie that close too."""
    others = signatures if among is None else among
    if within == np.inf or len(signatures) * len(others) <= _PAIRS_AT_ONCE:
        return np.ones(len(signatures), bool)
    centre, reach = others.mean(0), 1.01 * within
    ours, theirs = ((each - centre).astype(np.float32) for each in (signatures, others))
    axis = np.linalg.eigh(theirs.T @ theirs)[1][:, -1]
    order, their_order = np.argsort(ours @ axis), np.argsort(theirs @ axis)
    ours, theirs = ours[order], theirs[their_order]
    along, their_along = ours @ axis, theirs @ axis
    rows = np.column_stack([-2 * ours, np.ones(len(ours), np.float32)])
    columns = np.column_stack([theirs, np.sum(theirs**2, 1)])
    least = np.zeros(len(ours), np.float32)
    for start in range(0, len(ours), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        low, high = np.searchsorted(their_along, along[some][[0, -1]] + [-reach, reach])
        squares = rows[some] @ columns[low:high].T
        if among is None:
            np.fill_diagonal(squares[:, start - low :], np.inf)
        least[some] = squares.min(1, initial=np.inf)
    return np.asarray((least + np.sum(ours**2, 1) < reach**2)[np.argsort(order)])


def _by_class(order: Rows, classes: Rows) -> list[Rows]:
    order = order[np.argsort(classes[order], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(classes[order])) + 1)


def _orders(rows: Rows, names: Sequence[str], times: Sequence[str]) -> Iterator[Rows]:
    """As stored, by name, by name with its last number first (FRAME_TRACK), and by capture time."""
    parts = {row: natural_order(names[row]) for row in rows.tolist()}
    by_name = sorted(parts, key=lambda row: parts[row])
    backwards = sorted(parts, key=lambda row: parts[row][::-1])
    by_time = sorted((row for row in by_name if times[row]), key=lambda row: times[row])
    for order in dict.fromkeys(map(tuple, (parts, by_name, backwards, by_time))):
        yield np.array(order, np.int64)


def _patterns(sketches: Array) -> Array:
    """Unit vectors, whitened so that what all the images share counts for little."""
    values = np.log(sketches + np.float32(8))  # so that dark images differ as much as bright ones
    values -= values.mean(0)
    variances, directions = np.linalg.eigh(values.T @ values / len(values))
    values = values @ (directions / np.sqrt(variances + _WHITENING_FLOOR * variances.mean() + 1e-6))
    return np.asarray(values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-9))


def _bursts(patterns: Array, runs: list[Rows]) -> Array:
    """Links between neighbours in their class's order, where they are alike or lie between two
    images that are.

    A long burst makes distant pairs alike too, so those of one burst are dropped for a next round.
    """
    order = np.concatenate(runs)
    run_of = np.repeat(np.arange(len(runs)), list(map(len, runs)))
    ordered, distant = patterns[order], _distant_pairs(list(map(len, runs)))
    usual = np.einsum("ij,ij->i", ordered[distant[:, 0]], ordered[distant[:, 1]])
    likeness = np.full((_REACH, len(order)), -np.inf)
    for steps in range(1, _REACH + 1):
        alike = np.einsum("ij,ij->i", ordered[:-steps], ordered[steps:])
        likeness[steps - 1, :-steps] = np.where(run_of[:-steps] == run_of[steps:], alike, -np.inf)
    joins_the_next = np.zeros(len(order), bool)
    for _ in range(_ROUNDS):
        burst = np.cumsum(~joins_the_next) - ~joins_the_next
        unrelated = usual[burst[distant[:, 0]] != burst[distant[:, 1]]]
        bar = _unusually_alike(likeness[0][np.isfinite(likeness[0])], unrelated)
        for gap, first in zip(*np.nonzero(likeness >= bar), strict=True):
            joins_the_next[first : first + gap + 1] = True
    firsts = np.flatnonzero(joins_the_next)
    return np.stack([order[firsts], order[firsts + 1]], 1)


def _unusually_alike(neighbours: Array, unrelated: Array) -> float:
    """The least likeness that makes a link, by the Benjamini-Hochberg rule.

    It is low where most neighbours are alike, and out of reach where their order means nothing.
    """
    ranked = np.sort(neighbours)[::-1]
    as_alike = len(unrelated) - np.searchsorted(np.sort(unrelated), ranked)
    p_values = (1 + as_alike) / (1 + len(unrelated))
    false_shares = p_values * len(ranked) / np.arange(1, len(ranked) + 1)
    if not (false_shares <= _FALSE_ALARMS).any():
        return np.inf
    return float(ranked[false_shares <= _FALSE_LINKS][-1])


def _distant_pairs(lengths: list[int]) -> Array:
    """Places in one class, one in each half. Each class weighs as it does among neighbours."""
    generator, pairs, start = np.random.default_rng(0), [np.empty((0, 2), np.int64)], 0
    for length in lengths:
        if length > 2:
            count = _DISTANT_PAIRS * length // sum(lengths) + 1
            first, last = np.sort(generator.integers(0, length // 2, (2, count)), 0)
            pairs.append(start + np.stack([first, last + (length + 1) // 2], 1))
        start += length
    return np.concatenate(pairs)
