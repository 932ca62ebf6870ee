"""The first paper: what a table of votes, (images, draws), says about a model's stability."""

from dataclasses import dataclass
from functools import singledispatch

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import xlogy

from shaken._arrays import Array, checked, picked
from shaken._errors import ShakenError
from shaken.stats.estimate import Estimate, Interval, group_numbers

LAMBDAS = ("0.1", "0.5", "1", "2")
WINDOW = 0.1  # of entropy
MOST_DRAWS = 100_000

INVALID = -1  # the vote of a draw whose output isn't finite
NO_CLASS = -2  # the label of an image that no class fits

_CELLS_AT_ONCE = 2**22
_COLLAPSE = 0.6
_FEWEST_IMAGES_FOR_COLLAPSE = 5


def vote_entropy(votes: ArrayLike) -> Array:
    """H = −Σ p ln p over each image's shares of votes, in nats (equation 3.6). It needs no labels.

    >>> vote_entropy([[3, 3, 3, 3], [0, 0, 1, 1]]).round(3).tolist()
    [0.0, 0.693]
    """
    return entropies(_as_votes(votes))


def _as_votes(votes: ArrayLike) -> Array:
    table = checked("votes", votes, int, None, None)
    if table.min() < INVALID:
        raise ShakenError(f"Votes are class numbers from 0, or {INVALID} for an invalid output.")
    return table


@dataclass(frozen=True)
class Stability:
    """What `stability` found. `entropy` and `accuracy` have a value for each image."""

    pi: float
    correlation: float | None  # of those two, or None where either is constant
    entropy: Array
    accuracy: Array
    intervals: dict[str, Interval | None]  # 95%, over images and draws, for "pi", "psi(1)" and more

    def psi(self, weight: float = 1.0) -> float:
        return float(self.accuracy.mean() - weight * (self.correlation or 0))


def stability(
    votes: ArrayLike, labels: ArrayLike, clean: ArrayLike, groups: ArrayLike | None = None
) -> Stability:
    """PI = α − α_σ and PSI(λ) = α_σ − λ·corr(a, H), as in the first paper's section 3.

    α is the accuracy of the `clean` answers, a an image's share of right votes, and α_σ the mean
    of a. In the intervals, the images of one of the `groups` count as one.

    >>> found = stability([[0, 0, 0, 0], [1, 1, 0, 0]], labels=[0, 1], clean=[0, 1])
    >>> found.pi, round(found.psi(1.0), 3)
    (0.25, 1.75)
    """
    table = _as_votes(votes)
    answers, truth = (
        checked("clean", clean, int, len(table)),
        checked("labels", labels, int, len(table)),
    )
    found, numbers = estimates(table, answers, truth), group_numbers(groups, len(table))
    return Stability(
        found["pi"].value,
        found["correlation"].value if "correlation" in found else None,
        found["entropy"].terms,
        found["accuracy"].terms,
        {name: each.merging(numbers).interval(cautious=True) for name, each in found.items()},
    )


def agreeing(votes: Array, answers: Array) -> Array:
    """Which votes are for their image's answer. An invalid vote agrees with nothing."""
    return np.asarray((votes == answers[:, None]) & (votes != INVALID))


def share_of(hits: Array, random: bool) -> Estimate:
    return Estimate.share(hits) if random else Estimate.fixed(hits[:, 0])


def estimates(
    votes: Array, clean: Array, labels: Array | None, random: bool = True
) -> dict[str, Estimate]:
    """PI = α − α_σ and PSI(λ) = α_σ − λ·corr(a, H), with the figures that they rest on.

    Where the correlation is undefined it is left out, and PSI = α_σ. A noise that isn't `random`
    has no entropy.
    """
    found = {"flips": share_of(~agreeing(votes, clean), random)}
    if random:
        found["entropy"] = entropy(votes)
    if labels is None:
        return found
    accuracy = share_of(votes == labels[:, None], random)
    found |= {"accuracy": accuracy, "pi": Estimate.fixed(clean == labels).minus(accuracy)}
    correlation = Estimate.correlation(accuracy, found["entropy"]) if random else None
    if correlation is not None:
        found["correlation"] = correlation
    for weight in LAMBDAS:
        psi = accuracy if correlation is None else accuracy.minus(correlation, float(weight))
        found[f"psi({weight})"] = psi
    return found


def draw_correlation(accuracies: Array, entropies: Array) -> float | None:
    """The correlation of H with each single draw's 0/1 correctness, as equation 3.10 reads."""
    mean = accuracies.mean()
    if np.ptp(entropies) < 1e-12 or not 0 < mean < 1:
        return None
    covariance = np.mean((accuracies - mean) * (entropies - entropies.mean()))
    return float(covariance / np.sqrt(mean * (1 - mean)) / entropies.std())


@dataclass(frozen=True)
class AccuracyByEntropy:
    """The arrays have a value for each window that holds an image."""

    start: Array
    images: Array
    entropy: Array
    accuracy: Array
    line: tuple[float, float] | None  # the slope and intercept through two or more windows


def accuracy_by_entropy(entropy: ArrayLike, accuracy: ArrayLike) -> AccuracyByEntropy:
    """p_σ(h), equation 3.9: the images' mean accuracy in windows of entropy, 0.1 wide.

    >>> accuracy_by_entropy([0, 0.05, 0.3], [1, 0.8, 0.4]).accuracy.tolist()
    [0.9, 0.4]
    """
    each = checked("entropy", entropy, float, None)
    values = each, checked("accuracy", accuracy, float, len(each))
    windows, which, images = np.unique(
        np.floor(each / WINDOW + 1e-9), return_inverse=True, return_counts=True
    )
    mean_entropy, mean_accuracy = (np.bincount(which, own) / images for own in values)
    line = tuple(np.polyfit(mean_entropy, mean_accuracy, 1).tolist()) if len(windows) > 1 else None
    return AccuracyByEntropy((windows * WINDOW).round(6), images, mean_entropy, mean_accuracy, line)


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
    """`vote_entropy` without its checks, which `export` can't trace. Rounded as in `entropy`."""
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
