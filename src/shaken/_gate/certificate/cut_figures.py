"""A promise -> the certified cut and its figures. It needs neither model nor images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import Struct, field
from scipy.special import expit

from shaken._gate.certificate.certify import (
    CalibrationSet,
    Certificate,
    accepted_at,
    certify,
    images_needed,
    lowest_error,
)
from shaken._gate.certificate.promise import Promise
from shaken._stats import Array
from shaken._stats.bounds import upper_bound

_LIMITS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2)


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


def cut_figures(certificate: Certificate, names: Sequence[str], scenes: int | None) -> CutFigures:
    """With the number of `scenes` in the whole sample, `labels_needed` counts scenes too."""
    fitted, tested = certificate.fitting, certificate.sample
    cut, promise = certificate.cut, certificate.promise
    readings = tested.readings()
    distinct = readings[0]

    def coverage(sample: CalibrationSet, asked: Promise) -> float:
        return float(accepted_at(distinct.log_odds, certify(fitted, sample, asked)).mean())

    accepted = accepted_at(distinct.log_odds, cut)
    repeats = None
    if len(readings) > 1:
        repeated = len(tested.labels) - len(distinct.labels)
        repeats = Repeats(repeated, *(coverage(reading, promise) for reading in readings))
    return CutFigures(
        certified=cut is not None,
        max_error=promise.max_error,
        max_miss={names[label]: rate for label, rate in promise.max_miss.items()},
        confidence=promise.confidence,
        coverage=float(accepted.mean()),
        accepted=int(accepted.sum()),
        error=float(distinct.wrong[accepted].mean()) if accepted.any() else None,
        least_p_correct=None if cut is None else float(expit(cut)),
        lowest_certifiable_error=lowest_error(fitted, tested, promise) if cut is None else None,
        labels_needed=_labels_needed(fitted, distinct, promise, scenes) if cut is None else None,
        classes=_class_misses(distinct, accepted, promise, names),
        limits=[
            Limit(limit, coverage(tested, replace(promise, max_error=limit)))
            for limit in sorted({*_LIMITS, promise.max_error})
        ],
        repeats=repeats,
    )


def _labels_needed(
    fitted: CalibrationSet | None, tested: CalibrationSet, promise: Promise, scenes: int | None
) -> int | None:
    both = tested if fitted is None else fitted.joined(tested)
    certifying = images_needed(both, promise, len(tested.labels))
    if certifying is None:
        return None
    return int(float(f"{certifying * (scenes or len(both.labels)) / len(tested.labels):.2g}"))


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
