"""A cut on a fixed score, with a finite-sample guarantee (Learn then Test, arXiv 2110.01052)."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from shaken._data.classes import NO_LABEL
from shaken._gate.certificate.promise import Promise
from shaken._gate.policy.predictions import Predictions
from shaken._stats import Array
from shaken._stats.bounds import binomial_p, passed_in_turn

ACCEPT_ALL = -1e30  # images that must be reviewed score −inf, which is lower still

_CUTS = 200
_LEVEL_AT_BEST_START = 0.8
_LEVEL_FOR_A_SAFE_START = 0.2  # of the whole level


@dataclass(frozen=True)
class CalibrationSet:
    """Labelled images under a score."""

    log_odds: Array  # that the answer is right
    wrong: Array  # 0 or 1, or the chance of it
    labels: Array  # `NO_LABEL` for a skipped image, which is taken to be wrong and of any class
    repeated: Array | None = None  # a mask of copies, and of groups' other shots

    @classmethod
    def of(
        cls, predictions: Predictions, labels: Array, repeated: Array | None = None
    ) -> "CalibrationSet":
        return cls(predictions.scores, predictions.answers != labels, labels, repeated)

    def __getitem__(self, rows: Array) -> "CalibrationSet":
        return CalibrationSet(self.log_odds[rows], self.wrong[rows], self.labels[rows])

    def joined(self, other: "CalibrationSet") -> "CalibrationSet":
        return CalibrationSet(
            np.append(self.log_odds, other.log_odds),
            np.append(self.wrong, other.wrong),
            np.append(self.labels, other.labels),
        )

    def readings(self) -> "list[CalibrationSet]":
        """Without repeats, as accidents, and with them, as traffic. A promise must hold in both."""
        if self.repeated is None or not self.repeated.any():
            return [self]
        return [self[~self.repeated], replace(self, repeated=None)]

    def p_values(self, cuts: Array, promise: Promise, scale: float = 1.0) -> Array:
        """For each cut, the largest p-value among the promise's parts, with counts scaled."""
        order = np.argsort(-self.log_odds)
        accepted = np.searchsorted(-self.log_odds[order], -cuts, "right")

        def errors(wrong: Array) -> Array:
            return np.asarray(np.append(0, np.cumsum(wrong[order]))[accepted] * scale)

        worst = binomial_p(errors(self.wrong), accepted * scale, promise.max_error)
        for label, rate in promise.max_miss.items():
            own, skipped = self.labels == label, errors(self.labels == NO_LABEL)
            missed = binomial_p(
                errors(self.wrong * own) + skipped, own.sum() * scale + skipped, rate
            )
            worst = np.maximum(worst, missed)
        return worst


@dataclass(frozen=True)
class Certificate:
    promise: Promise
    cut: float | None  # None where no cut keeps the promise
    sample: CalibrationSet  # that tested it, and that no fit has seen
    fitting: CalibrationSet | None  # that chose which cuts were tested, if a score was fitted
    policy: str  # a hash of what it holds for

    @classmethod
    def tested(
        cls, promise: Promise, sample: CalibrationSet, fitting: CalibrationSet | None, policy: str
    ) -> "Certificate":
        return cls(promise, certify(fitting, sample, promise), sample, fitting, policy)

    def for_promise(self, promise: Promise) -> "Certificate":
        return Certificate.tested(promise, self.sample, self.fitting, self.policy)


def accepted_at(log_odds: Array, cut: float | None) -> Array:
    return log_odds >= (math.inf if cut is None else cut)


def candidate_cuts(log_odds: Array, most: int = _CUTS) -> Array:
    """From strict to lenient. Each lies between two scores, so float noise flips no tie."""
    ranked = np.sort(log_odds[np.isfinite(log_odds)])[::-1]
    gaps = np.flatnonzero(ranked[:-1] - ranked[1:] > 1e-6)
    wanted = np.searchsorted(gaps, np.linspace(0, len(ranked), most, endpoint=False))
    chosen = gaps[np.unique(wanted[wanted < len(gaps)])]
    return np.append((ranked[chosen] + ranked[chosen + 1]) / 2, ACCEPT_ALL)


def _forecast(fitting: CalibrationSet, cuts: Array, promise: Promise, images: int) -> Array:
    """The p-values to expect from so many fresh images. The fitted chances smooth the errors."""
    smoothed = replace(fitting, wrong=(fitting.wrong + expit(-fitting.log_odds)) / 2)
    return smoothed.p_values(cuts, promise, images / len(fitting.log_odds))


def certify(
    fitting: CalibrationSet | None, fresh: CalibrationSet, promise: Promise
) -> float | None:
    """The most lenient cut that keeps the promise, or None. Only `fresh` images test it."""
    if fitting is None:
        return _by_rank(fresh, promise)
    return _by_forecast(fitting, fresh, promise)


def _by_rank(fresh: CalibrationSet, promise: Promise) -> float | None:
    """Test every gap between the scores, from strict to lenient, until one fails.

    It starts where enough images are accepted to pass easily with a quarter of the allowed errors,
    since a first test on fewer often fails by bad luck, and that ends the search.
    """
    readings, level = fresh.readings(), promise.level
    cuts = candidate_cuts(fresh.log_odds, len(fresh.log_odds))
    ascending = np.sort(readings[0].log_odds)
    accepted = len(ascending) - np.searchsorted(ascending, cuts)
    allowed = np.floor(accepted * promise.max_error / 4)
    enough = binomial_p(allowed, accepted, promise.max_error) <= _LEVEL_FOR_A_SAFE_START * level
    if not enough.any():
        enough = binomial_p(allowed, accepted, promise.max_error) <= level
    cuts = cuts[np.argmax(enough) if enough.any() else -1 :]
    p_values = np.max([reading.p_values(cuts, promise) for reading in readings], 0)
    passed = np.logical_and.accumulate(p_values <= level)
    return float(cuts[passed][-1]) if passed.any() else None


def _by_forecast(fitting: CalibrationSet, fresh: CalibrationSet, promise: Promise) -> float | None:
    """The fitting images settle which cuts are tested, and at what level.

    Most of the level starts where a pass is likeliest, and the rest is spread in case that fails.
    """
    cuts = candidate_cuts(fitting.log_odds)
    shares = np.full(len(cuts), (1 - _LEVEL_AT_BEST_START) / len(cuts))
    readings = fresh.readings()
    expected = _forecast(fitting, cuts, promise, len(readings[0].labels))
    shares[np.argmin(expected)] += _LEVEL_AT_BEST_START
    p_values = np.max([reading.p_values(cuts, promise) for reading in readings], 0)
    passed = passed_in_turn(p_values, shares * promise.level)
    return float(cuts[passed][-1]) if passed.any() else None


def lowest_error(
    fitting: CalibrationSet | None, fresh: CalibrationSet, promise: Promise
) -> float | None:
    """The lowest limit on the error, to two digits, that these images would certify."""
    for power in range(-5, -1):
        for limit in (round(digits * 10.0**power, 6) for digits in range(10, 100)):
            asked = replace(promise, max_error=limit, max_miss={})
            if certify(fitting, fresh, asked) is not None:
                return limit
    return None


def images_needed(seen: CalibrationSet, promise: Promise, at_least: int) -> int | None:
    """About how many certifying images would do, if they erred as those seen; or None."""
    cuts = candidate_cuts(seen.log_odds)
    # A clean run at the top of a small sample is mostly luck, so count half an error more.
    wrong = seen.wrong + 0.5 * (np.arange(len(seen.log_odds)) == np.argmax(seen.log_odds))
    level = _LEVEL_AT_BEST_START * promise.level
    for sample in (replace(seen, wrong=wrong), seen):
        for images in at_least * 1.1 ** np.arange(1, 120):
            if sample.p_values(cuts, promise, images / len(seen.log_odds)).min() <= level:
                return math.ceil(float(images))
    return None
