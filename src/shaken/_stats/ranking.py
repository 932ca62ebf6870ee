"""How well a score ranks. Ties count as a group, so the order of rows changes nothing."""

import numpy as np
from msgspec import Struct

from shaken._stats import Array


def tally(scores: Array, positive: Array) -> tuple[Array, Array, Array]:
    """The distinct scores from high to low, with the positives and negatives at or above each."""
    order = np.argsort(-scores)
    ranked = scores[order]
    last = np.append(np.flatnonzero(ranked[1:] != ranked[:-1]), len(ranked) - 1)
    positives = np.cumsum(positive[order])[last]
    return ranked[last], positives, last + 1 - positives


def auroc(scores: Array, positive: Array) -> float | None:
    _, hits, misses = tally(scores, positive)
    if not hits[-1] or not misses[-1]:
        return None
    return float(np.trapezoid(np.append(0, hits) / hits[-1], np.append(0, misses) / misses[-1]))


def expected_errors(scores: Array, right: Array) -> Array:
    """The errors among the top 1, 2, ... images, on average over all orders of the ties."""
    _, hits, misses = tally(scores, right)
    counts = np.arange(1, len(scores) + 1)
    return np.asarray(np.interp(counts, np.append(0, hits + misses), np.append(0, misses)))


def aurc(scores: Array, right: Array) -> float:
    """The mean, over all coverages, of the error among accepted images."""
    return float(np.mean(expected_errors(scores, right) / np.arange(1, len(scores) + 1)))


def augrc(scores: Array, right: Array) -> float:
    """The mean, over all coverages, of the share of all images that is accepted and wrong."""
    return float(np.trapezoid(np.append(0, expected_errors(scores, right))) / len(scores) ** 2)


def risk_coverage(scores: Array, right: Array, points: int = 50) -> list[list[float]]:
    errors = expected_errors(scores, right)
    counts = np.unique(np.linspace(0, len(scores), points + 1).round().astype(int).clip(1))
    return [[count / len(scores), float(errors[count - 1] / count)] for count in counts.tolist()]


class ReliabilityBin(Struct, frozen=True):
    images: int
    p_correct: float
    accuracy: float


class Reliability(Struct, frozen=True):
    ece: float  # the expected calibration error
    brier: float
    bins: list[ReliabilityBin]  # of equal width


def reliability(p_correct: Array, right: Array, bins: int = 10) -> Reliability:
    which = np.minimum((p_correct * bins).astype(int), bins - 1)
    counts = np.bincount(which).tolist()
    stated, seen = np.bincount(which, p_correct), np.bincount(which, right)
    return Reliability(
        float(np.abs(stated - seen).sum() / len(right)),
        float(np.mean((p_correct - right) ** 2)),
        [
            ReliabilityBin(count, float(stated[at] / count), float(seen[at] / count))
            for at, count in enumerate(counts)
            if count
        ],
    )
