"""What a user asks of a gate, and the threshold that labelled images certify for it. No torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import Struct

from shaken._arrays import Array
from shaken._data.classes import NO_LABEL, Classes
from shaken._errors import ShakenError, explained, require_share
from shaken._report.words import percent, quoted, series
from shaken.stats.conformal import conformal_threshold
from shaken.stats.selective import passing_thresholds, thresholds_within_misses

ACCEPT_ALL = -1e30  # images that must be reviewed score −inf, which is lower still

Misses = Mapping[str, float] | Mapping[int, float] | Sequence[str] | str


@dataclass(frozen=True)
class Promise:
    max_error: float
    confidence: float
    max_miss: Mapping[int, float] = field(default_factory=dict)  # true class -> rate
    share: float = 1.0  # of the chance of a false certificate, where versions of a gate share it

    @property
    def level(self) -> float:
        return (1 - self.confidence) * self.share

    @classmethod
    def checked(cls, max_error: float, confidence: float) -> "Promise":
        for option, share in (("--max-error", max_error), ("--confidence", confidence)):
            require_share(option, math.nan if share is None else share)
        return cls(float(max_error), float(confidence))

    def as_json(self, classes: Sequence[str]) -> dict[str, object]:
        misses = {classes[label]: rate for label, rate in self.max_miss.items()}
        return {"max_error": self.max_error, "confidence": self.confidence, "max_miss": misses}

    def in_words(self, classes: Sequence[str]) -> str:
        misses = [
            f"at most {percent(rate)} of {quoted(classes[label])} is missed"
            for label, rate in self.max_miss.items()
        ]
        return series([f"at most {percent(self.max_error)} of accepted answers are wrong", *misses])

    def with_misses(self, rates: Mapping[str, float], classes: Classes) -> "Promise":
        outputs = classes.require(list(rates), "--max-miss")
        added = dict(zip(outputs, rates.values(), strict=True))
        return replace(self, max_miss={**self.max_miss, **added})


def parse_misses(max_miss: Misses | None) -> dict[str, float]:
    """By the classes' names, which can be checked only once the model is open."""
    with explained("--max-miss takes CLASS=RATE", "Write it as in defect=0.05."):
        if isinstance(max_miss, Mapping):
            rates = {str(name): float(rate) for name, rate in max_miss.items()}
        else:
            texts = [max_miss] if isinstance(max_miss, str) else max_miss or []
            pairs = [text.rsplit("=", 1) for text in texts]
            rates = {name.strip(): float(rate) for name, rate in pairs}
    for rate in rates.values():
        require_share("--max-miss", rate)
    return rates


@dataclass(frozen=True)
class CalibrationSet:
    """Labelled images under a score."""

    log_odds: Array  # that the answer is right
    wrong: Array
    labels: Array  # `NO_LABEL` for a skipped image, which is taken to be wrong and of any class
    repeated: Array | None = None  # a mask of all but one image of each group that tests
    trained: Array | None = None  # a mask of those repeats whose group has trained something

    def __getitem__(self, rows: Array) -> "CalibrationSet":
        return CalibrationSet(self.log_odds[rows], self.wrong[rows], self.labels[rows])

    def readings(self) -> "list[CalibrationSet]":
        """A promise must hold for each group alike, and for images as often as they come.

        Repeats of what has trained flatter a model, but a stuck frame must not hide among them. So
        it must hold with and without them.
        """
        masks = [mask for mask in (self.repeated, self.trained) if mask is not None and mask.any()]
        return [
            *(self[~mask] for mask in masks),
            CalibrationSet(self.log_odds, self.wrong, self.labels),
        ]

    def threshold(self, promise: Promise) -> float | None:
        """The most lenient one that keeps the promise, if any does."""
        thresholds, level = candidate_thresholds(self.log_odds), promise.level
        passed = np.ones(len(thresholds), bool)
        for each in self.readings():
            scored, skipped = (each.log_odds, each.wrong), each.labels == NO_LABEL
            passed &= passing_thresholds(*scored, thresholds, promise.max_error, level)
            for label, rate in promise.max_miss.items():
                own = each.labels == label
                passed &= thresholds_within_misses(*scored, own, skipped, thresholds, rate, level)
        return float(thresholds[passed][-1]) if passed.any() else None


def accepted_at(log_odds: Array, threshold: float | None) -> Array:
    return log_odds >= (math.inf if threshold is None else threshold)


def candidate_thresholds(log_odds: Array) -> Array:
    """From strict to lenient. Each lies between two scores, so float noise flips no tie."""
    ranked = np.sort(log_odds[np.isfinite(log_odds)])[::-1]
    gaps = np.flatnonzero(ranked[:-1] - ranked[1:] > 1e-6)
    return np.append((ranked[gaps] + ranked[gaps + 1]) / 2, ACCEPT_ALL)


class Sets(Struct, frozen=True):
    level: float
    least_log_p: float | None  # None takes every class
    size: float | None = None  # the mean on the certifying images, where their passes are at hand

    def members(self, classes: Array, log_p: Array, answers: Array) -> Array:
        """A mask over the shortlists. The gate's answer is always in it."""
        least = -math.inf if self.least_log_p is None else self.least_log_p
        return np.asarray((log_p >= least) | (classes == answers[:, None]))


def fit_sets(level: float, log_p_of_label: Array, repeated: Array, all_listed: bool) -> Sets:
    """From images that no fit has seen. A label outside the shortlist has −inf,
    and an image without a class NaN.
    """
    in_a_class = ~np.isnan(log_p_of_label)
    log_p_of_label, repeated = log_p_of_label[in_a_class], repeated[in_a_class]
    least = min(
        conformal_threshold(each, level) for each in (log_p_of_label[~repeated], log_p_of_label)
    )
    if math.isfinite(least):
        return Sets(level, least - 1e-6)  # so that float noise breaks no tie
    if not all_listed:
        most = np.isfinite(log_p_of_label).sum() / (len(log_p_of_label) + 1)
        raise ShakenError(
            f"--sets {level:g} is out of reach: these labels and the classes that the gate weighs "
            f"support at most {math.floor(1000 * most) / 1000:g}. Ask for less, label more images, "
            "or give --sets to calibrate, which then weighs more classes."
        )
    return Sets(level, None)
