"""Which answers to accept: the test of a threshold, and how well a score ranks.

A higher score means a surer answer. Ties count as a group, so the order of rows changes nothing.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from shaken._arrays import Array, checked, first_of_each
from shaken._errors import require_share
from shaken.stats.bounds import binomial_p, images_needed, passed_in_turn

# Where the search for a threshold starts, as a share of the images, and with what share of the
# significance level. The later starts save it where some of the surest images have wrong labels.
_STARTS = {0.08: 0.2, 0.3: 0.5, 0.65: 0.3}
_ERRORS_AT_THE_FIRST_START, _LATEST_FIRST_START = 2, 0.6
_ROOM_FOR_A_LATER_START = 1.7  # times the images that allow those errors


@dataclass(frozen=True)
class Certification:
    """What `certify` found. `coverage` and `error` are those of the images that it was given."""

    threshold: float | None
    coverage: float
    error: float | None

    @property
    def certified(self) -> bool:
        return self.threshold is not None

    def accepts(self, scores: ArrayLike) -> Array:
        """A mask of the scores at or above the threshold. NaN is never accepted."""
        return np.asarray(scores, float) >= (np.nan if self.threshold is None else self.threshold)


def certify(
    scores: ArrayLike,
    correct: ArrayLike,
    max_error: float,
    confidence: float = 0.95,
    groups: ArrayLike | None = None,
) -> Certification:
    """The lowest threshold above which, with this confidence, at most `max_error` of answers err.

    The images must be a random sample of those to come, and the score must not have been fitted on
    their labels. `passing_thresholds` has the test and its one assumption. With `groups`, such as
    each image's patient, it must pass on one random image of each group, and on all images too.

    >>> scores = np.linspace(1, 0, 1001)
    >>> found = certify(scores, scores > 0.2, max_error=0.05)
    >>> round(found.threshold, 3), round(found.coverage, 2), round(found.error, 3)
    (0.171, 0.83, 0.036)
    >>> found.accepts([0.1, 0.9]).tolist()
    [False, True]
    """
    require_share("max_error", max_error)
    require_share("confidence", confidence)
    values, right = _scored(scores, correct)
    samples = [np.ones(len(values), bool)]
    if groups is not None:
        names = checked("groups", groups, None, len(values)).astype(str)
        order = np.random.default_rng(0).permutation(np.lexsort((right, values, names)))
        samples.append(first_of_each(names, order))
    thresholds = np.unique(values[values > -np.inf])[::-1]
    passed = np.ones(len(thresholds), bool)
    for rows in samples:
        passed &= passing_thresholds(
            values[rows], ~right[rows], thresholds, max_error, 1 - confidence
        )
    if not passed.any():
        return Certification(None, 0.0, None)
    accepted = values >= (threshold := float(thresholds[passed][-1]))
    return Certification(threshold, float(accepted.mean()), float(np.mean(~right[accepted])))


def passing_thresholds(
    scores: Array, wrong: Array, thresholds: Array, max_error: float, level: float
) -> Array:
    """A mask of the thresholds, given from strict to lenient, whose error is within the limit.

    This is Learn then Test (arXiv 2110.01052), with exact binomial tests under Wiens's fallback
    procedure. From each of up to three starts, thresholds are tested in turn until one fails.

    It assumes that once a threshold's true error is over the limit, so is that of every more
    lenient one. Then any passes wrongly with a chance of at most `level`, though the thresholds
    come from these very scores: docs/methods.md has the proof.
    """
    if not len(thresholds):
        return np.zeros(0, bool)
    accepted, errors = (_at_or_above(each, thresholds) for each in (scores, scores[wrong]))
    levels = np.zeros(len(thresholds))
    for count, share in _starts(len(scores), max_error, level):
        levels[np.searchsorted(accepted, min(count, accepted[-1]))] += share * level
    starts = np.flatnonzero(levels)
    if np.all(binomial_p(errors[starts], accepted[starts], max_error) > levels[starts]):
        return np.zeros(len(thresholds), bool)  # which spares a search over limits most of its time
    return passed_in_turn(binomial_p(errors, accepted, max_error), levels)


def _starts(images: int, max_error: float, level: float) -> Sequence[tuple[int, float]]:
    """Each start's number of accepted images, and its share of the level. No label has a say.

    Where few errors are allowed, dividing the level would cost one of them, so early starts merge.
    """
    firsts = [
        images_needed(errors, max_error, level) for errors in range(_ERRORS_AT_THE_FIRST_START + 1)
    ]
    first = max([firsts[0], *(each for each in firsts if each <= _LATEST_FIRST_START * images)])
    earliest = _ROOM_FOR_A_LATER_START * firsts[-1]
    shares = defaultdict[int, float](float)
    for place, share in _STARTS.items():
        shares[round(place * images) if place * images >= earliest else first] += share

    def just_enough(count: int, own: float) -> int:
        """A test is strongest on the fewest images that allow its number of errors."""
        errors = bisect_left(
            range(count), True, key=lambda e: float(binomial_p(e, count - 1, max_error)) > own
        )
        return images_needed(errors, max_error, own)

    return [(just_enough(count, share * level), share) for count, share in shares.items()]


def thresholds_within_misses(
    scores: Array,
    wrong: Array,
    own: Array,
    skipped: Array,
    thresholds: Array,
    max_miss: float,
    level: float,
) -> Array:
    """A mask of the thresholds that accept at most `max_miss` of a class's `own` images wrongly.

    Misses only grow as a threshold falls, so this needs no assumption. A `skipped` image that is
    accepted counts as a miss of this class.
    """
    missed, unknown = (_at_or_above(scores[rows], thresholds) for rows in (wrong & own, skipped))
    return binomial_p(missed + unknown, own.sum() + unknown, max_miss) <= level


def _at_or_above(scores: Array, thresholds: Array) -> Array:
    return np.asarray(len(scores) - np.searchsorted(np.sort(scores), thresholds))


def tally(scores: Array, positive: Array) -> tuple[Array, Array, Array]:
    """The distinct scores from high to low, with the positives and negatives at or above each."""
    order = np.argsort(-scores)
    ranked = scores[order]
    last = np.append(np.flatnonzero(ranked[1:] != ranked[:-1]), len(ranked) - 1)
    positives = np.cumsum(positive[order])[last]
    return ranked[last], positives, last + 1 - positives


def _scored(scores: ArrayLike, correct: ArrayLike) -> tuple[Array, Array]:
    values = checked("scores", scores, float, None)
    return values, checked("correct", correct, bool, len(values))


def auroc(scores: ArrayLike, correct: ArrayLike) -> float | None:
    """The chance that a right answer outscores a wrong one, or None if all are of one kind.

    >>> auroc([0.9, 0.8, 0.7, 0.6], [True, False, True, False])
    0.75
    """
    _, hits, misses = tally(*_scored(scores, correct))
    if not hits[-1] or not misses[-1]:
        return None
    return float(np.trapezoid(np.append(0, hits) / hits[-1], np.append(0, misses) / misses[-1]))


def expected_errors(scores: Array, right: Array) -> Array:
    """The errors among the top 1, 2, ... images, on average over all orders of the ties."""
    _, hits, misses = tally(scores, right)
    counts = np.arange(1, len(scores) + 1)
    return np.asarray(np.interp(counts, np.append(0, hits + misses), np.append(0, misses)))


def aurc(scores: ArrayLike, correct: ArrayLike) -> float:
    """The mean, over all coverages, of the error among accepted images (arXiv 1805.08206).

    >>> aurc([0.9, 0.8], [True, False])
    0.25
    """
    errors = expected_errors(*_scored(scores, correct))
    return float(np.mean(errors / np.arange(1, len(errors) + 1)))


def augrc(scores: Array, right: Array) -> float:
    """The mean, over all coverages, of the share of all images that is accepted and wrong."""
    return float(np.trapezoid(np.append(0, expected_errors(scores, right))) / len(scores) ** 2)


def risk_coverage(scores: ArrayLike, correct: ArrayLike, points: int = 50) -> list[list[float]]:
    """Pairs of the share that is accepted and the error within it, from the surest image on.

    >>> risk_coverage([0.9, 0.8], [True, False])
    [[0.5, 0.0], [1.0, 0.5]]
    """
    errors = expected_errors(*_scored(scores, correct))
    counts = np.unique(np.linspace(0, len(errors), points + 1).round().astype(int).clip(1))
    return [[count / len(errors), float(errors[count - 1] / count)] for count in counts.tolist()]


@dataclass(frozen=True)
class ReliabilityBin:
    images: int
    p_correct: float
    accuracy: float


@dataclass(frozen=True)
class Reliability:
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
