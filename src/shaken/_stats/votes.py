"""What a table of votes, (images, draws), says without labels."""

from functools import singledispatch

import numpy as np
from scipy.special import xlogy

from shaken._stats import Array
from shaken._stats.estimate import Estimate
from shaken._stats.rows import picked

MOST_DRAWS = 100_000


INVALID = -1  # the vote of a draw whose output isn't finite
NO_CLASS = -2  # the label of an image that no class fits

_CELLS_AT_ONCE = 2**22
_COLLAPSE = 0.6
_FEWEST_IMAGES_FOR_COLLAPSE = 5


@singledispatch
def agreement(votes: Array) -> Array:
    """For each vote, how many of its image's votes are the same."""
    outcomes = int(votes.max(initial=0)) + 2
    step = max(_CELLS_AT_ONCE // outcomes, 1)
    counts = np.empty(votes.shape, np.int64)
    for start in range(0, len(votes), step):
        part = votes[start : start + step]
        keys = part + (1 + outcomes * np.arange(len(part)))[:, None]
        counts[start : start + step] = np.bincount(keys.ravel())[keys]
    return counts


def entropies(votes: Array) -> Array:
    """H = −Σ p ln p over each image's vote shares, in nats. Rounded as in `entropy`."""
    draws = votes.shape[1]
    terms: Array = np.log(draws / agreement(votes)).sum(1) / draws
    return terms.round(12)


def entropy(votes: Array) -> Estimate:
    """The mean of `entropies`, with what each would be without one of its votes."""
    draws = votes.shape[1]
    counts, sizes = agreement(votes), np.arange(draws + 1)
    terms = np.log(draws / sizes.clip(1))[counts].sum(1) / draws
    # With S = Σ c ln c over the counts, H = ln n − S / n, and a vote less changes one term of S.
    fewer = max(draws - 1, 1)
    lost = np.diff(xlogy(sizes, sizes), prepend=0).astype(np.float32)[counts]
    offset = np.log(fewer) - draws * (np.log(draws) - terms) / fewer
    without = offset.astype(np.float32)[:, None] + lost / fewer
    # Rounded so that images with the same shares tie, whatever the order of their votes.
    return Estimate.mean(terms.round(12), without, (0, float(np.log(draws))))


def majority(votes: Array) -> Array:
    return picked(votes, agreement(votes).argmax(1))


def swings(votes: Array, clean: Array, classes: int, most: int = 10) -> list[tuple[int, int, int]]:
    """The pairs of classes that most votes move between, in either direction, with the count."""
    moved = (votes != clean[:, None]) & (votes != INVALID)
    start, end = np.repeat(clean, moved.sum(1)).astype(np.int64), votes[moved]
    keys = np.minimum(start, end) * np.int64(classes) + np.maximum(start, end)
    pairs, counts = np.unique(keys, return_counts=True)
    top = np.argsort(-counts, kind="stable")[:most]
    return [(int(pairs[at] // classes), int(pairs[at] % classes), int(counts[at])) for at in top]


def fallback_classes(votes: Array, clean: Array, classes: int) -> list[int]:
    """The few classes that take most of the votes which others had on clean images, if any."""
    before = np.bincount(clean, minlength=classes) / len(clean)
    after = np.bincount(votes.ravel() + 1, minlength=classes + 1)[1:] / votes.size
    gainers = np.argsort(before - after, kind="stable")[: min(3, max(classes // 3, 1))]
    for count in range(1, len(gainers) + 1):
        few = gainers[:count]
        others = 1 - before[few].sum()
        enough = others * len(clean) > _FEWEST_IMAGES_FOR_COLLAPSE - 0.5
        if enough and (after - before)[few].sum() >= _COLLAPSE * others:
            return [int(index) for index in few]
    return []
