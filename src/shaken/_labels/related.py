"""Finds the images of one group: copies in any order, and bursts in the order of their taking."""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy  # whose parts load on first use

from shaken._arrays import Array
from shaken._data.images import Images, Rows, natural_order
from shaken._data.sketches import Sketches, capture_times

_COPY_DISTANCE = 10.0  # in grey levels: the most that compressing and resizing change a sketch
_COPY_GAP = 3.0  # how many times further off than a copy all other images must be
_MOST_COPIES = 200
_PAIRS_AT_ONCE = 2**18
_FALSE_ALARMS = 0.05  # the chance of finding bursts among independent images
_FALSE_LINKS = 0.2  # their largest expected share, once there are bursts
_REACH = 3  # so that a frame or two that are blurred don't cut a burst in two
_DISTANT_PAIRS = 20_000
_ROUNDS = 3
_SHARE_IN_BURSTS = 0.25
_WHITENING_FLOOR = 0.3  # of the mean variance; weaker directions hold mostly noise


def find_related(images: Images, sketches: Sketches, batches: Rows | None = None) -> Rows:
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
    for start in range(0, len(signatures), step):
        own = signatures[start : start + step].astype(float)
        squares, rest = -2 * own @ others.T, np.sum(own**2, 1)  # `rest` changes no row's order
        squares += lengths
        if among is None:
            np.fill_diagonal(squares[:, start:], np.inf)
        rows = np.flatnonzero(squares.min(1) + rest < within**2)
        nearest = np.argpartition(squares[rows], count - 1)[:, :count]
        found = squares[rows[:, None], nearest] + rest[rows, None]
        places[start + rows] = np.take_along_axis(nearest, found.argsort(), 1)
        distances[start + rows] = np.sqrt(np.sort(found).round(6).clip(0))
    return distances, places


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
