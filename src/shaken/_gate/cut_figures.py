"""A promise -> the certified cut and its figures. It needs neither model nor images."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import Struct, field
from scipy.special import expit

from shaken._arrays import Array
from shaken._gate.certificate import (
    CalibrationSet,
    Certificate,
    Promise,
    accepted_at,
    candidate_thresholds,
)
from shaken.stats.bounds import binomial_p, upper_bound
from shaken.stats.selective import passing_thresholds

_LIMITS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2)
_GROWTH = 1.02 ** np.arange(1, 600)  # of a sample, in the search for one that would do


class ClassMisses(Struct, frozen=True):
    """A miss is an image of the class that is accepted as another class."""

    name: str = field(name="class")
    images: int
    coverage: float | None
    misses: int
    miss_rate: float | None
    miss_bound: float
    max_miss: float | None


class Limit(Struct, frozen=True):
    max_error: float
    coverage: float


class Repeats(Struct, frozen=True):
    """What each reading of repeated images would accept by itself, of the distinct ones."""

    images: int
    coverage_if_accidental: float
    coverage_if_traffic: float


class ForeignExamples(Struct, frozen=True):
    """Those of `--foreign` that no fit has seen."""

    images: int
    accepted: int
    bound: float  # on the share of such images that gets through


def foreign_examples(scores: Array, certificate: Certificate) -> ForeignExamples:
    through = int(accepted_at(scores, certificate.cut).sum())
    bound = upper_bound(through, len(scores), certificate.promise.confidence)
    return ForeignExamples(len(scores), through, bound)


class CutFigures(Struct, frozen=True, kw_only=True):
    certified: bool
    max_error: float
    max_miss: dict[str, float]
    confidence: float
    coverage: float
    accepted: int
    error: float | None
    least_p_correct: float | None
    lowest_certifiable_error: float | None
    labels_needed: int | None
    classes: list[ClassMisses]
    limits: list[Limit] = []
    repeats: Repeats | None = None
    lacking: dict[str, int] = {}  # about so many more of each class that has too few for its limit


def cut_figures(certificate: Certificate, names: Sequence[str], groups: int) -> CutFigures:
    """`groups` counts those of the whole sample, of which only some certify."""
    tested, cut, promise = certificate.sample, certificate.cut, certificate.promise
    readings = tested.readings()
    distinct = readings[0]
    scale = groups / len(distinct.labels)

    def coverage(sample: CalibrationSet, asked: Promise) -> float:
        return float(accepted_at(distinct.log_odds, sample.threshold(asked)).mean())

    accepted = accepted_at(distinct.log_odds, cut)
    repeats, needed, lacking = None, None, {}
    if cut is None:
        needed = _groups_needed(distinct, promise, groups)
        lacking = _lacking(distinct, promise, names, scale)
    if needed and sum(lacking.values()) > needed - groups:  # more of every class cost less
        lacking = {}
    if len(readings) > 1:
        repeated = len(tested.labels) - len(distinct.labels)
        repeats = Repeats(repeated, coverage(distinct, promise), coverage(readings[-1], promise))
    return CutFigures(
        certified=cut is not None,
        max_error=promise.max_error,
        max_miss={names[label]: rate for label, rate in promise.max_miss.items()},
        confidence=promise.confidence,
        coverage=float(accepted.mean()),
        accepted=int(accepted.sum()),
        error=float(distinct.wrong[accepted].mean()) if accepted.any() else None,
        least_p_correct=None if cut is None else float(expit(cut)),
        lowest_certifiable_error=_lowest_error(tested, promise) if cut is None else None,
        labels_needed=needed,
        classes=_class_misses(distinct, accepted, promise, names),
        limits=[
            Limit(limit, coverage(tested, replace(promise, max_error=limit)))
            for limit in sorted({*_LIMITS, promise.max_error})
        ],
        repeats=repeats,
        lacking=lacking,
    )


def _lowest_error(tested: CalibrationSet, promise: Promise) -> float | None:
    """The lowest limit on the error, to two digits, that these images would certify."""
    for power in range(-5, -1):
        for limit in (round(digits * 10.0**power, 6) for digits in range(10, 100)):
            if tested.threshold(replace(promise, max_error=limit, max_miss={})) is not None:
                return limit
    return None


def _growth_needed(errors: Array, counts: Array, rate: float, level: float) -> Array:
    """For each pair of counts, how many times the sample would pass at the same rate, or inf."""
    passes = binomial_p(np.outer(errors, _GROWTH), np.outer(counts, _GROWTH), rate) <= level
    return np.where(passes.any(1), _GROWTH[passes.argmax(1)], np.inf)


def _groups_needed(tested: CalibrationSet, promise: Promise, groups: int) -> int | None:
    """About how many in all would certify a threshold, if they erred as these do."""
    thresholds = candidate_thresholds(tested.log_odds)
    accepted = tested.log_odds >= thresholds[:: -(len(thresholds) // 50 + 1), None]
    mistakes, level = accepted & tested.wrong, promise.level / 2
    # A clean run at the top of a small sample is mostly luck, so count half an error more.
    for doubt in (0.5, 0):
        growth = _growth_needed(mistakes.sum(1) + doubt, accepted.sum(1), promise.max_error, level)
        for label, rate in promise.max_miss.items():
            own = tested.labels == label
            missed = np.sum(mistakes & own, 1)
            growth = np.maximum(growth, _growth_needed(missed, 0 * missed + own.sum(), rate, level))
        if np.isfinite(growth.min()):
            return int(float(f"{growth.min() * groups:.2g}"))
    return None


def _lacking(
    tested: CalibrationSet, promise: Promise, names: Sequence[str], scale: float
) -> dict[str, int]:
    """By the misses at the strictest threshold that keeps the error within its limit."""
    thresholds, level = candidate_thresholds(tested.log_odds), promise.level
    passed = passing_thresholds(tested.log_odds, tested.wrong, thresholds, promise.max_error, level)
    mistakes = (
        tested.wrong & (tested.log_odds >= thresholds[passed].max(initial=-np.inf)) & passed.any()
    )
    found = {}
    for label, rate in promise.max_miss.items():
        own = tested.labels == label
        share = np.sum(mistakes & own) / max(own.sum(), 1)
        counts = np.unique(np.ceil(_GROWTH))
        enough = counts[binomial_p(share * counts, counts, rate) <= level]
        if len(enough) and enough[0] > own.sum():
            found[names[label]] = math.ceil((enough[0] - own.sum()) * scale)
    return found


def _class_misses(
    tested: CalibrationSet, accepted: Array, promise: Promise, names: Sequence[str]
) -> list[ClassMisses]:
    in_a_class = tested.labels >= 0
    tested, accepted = tested[in_a_class], accepted[in_a_class]
    images = np.bincount(tested.labels, minlength=len(names)).tolist()
    passed = np.bincount(tested.labels[accepted], minlength=len(names)).tolist()
    missed = np.bincount(tested.labels[accepted & tested.wrong], minlength=len(names)).tolist()
    return [
        ClassMisses(
            name,
            images[at],
            passed[at] / images[at] if images[at] else None,
            missed[at],
            missed[at] / images[at] if images[at] else None,
            upper_bound(missed[at], images[at], promise.confidence),
            promise.max_miss.get(at),
        )
        for at, name in enumerate(names)
    ]
