"""Certifying a stored gate for a promise, and the figures that follow. It needs no model."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
from msgspec import Struct, field, structs
from scipy.special import expit

from shaken._arrays import Array
from shaken._gate.certificate import CalibrationSet, Promise, accepted_at, candidate_thresholds
from shaken._gate.records import GateManifest, Limit, Repeats
from shaken._gate.stored import FOREIGN, FOREIGN_SCORES, StoredGate
from shaken._store.files import Json, as_dict
from shaken.stats.bounds import binomial_p, upper_bound
from shaken.stats.selective import Reliability, aurc, passing_thresholds, reliability

CONFIDENCE = "confidence"  # a column of the gate's table, if a plain threshold stands for it

_LIMITS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2)
_GROWTH = 1.02 ** np.arange(1, 600)  # of a sample, in the search for one that would do


def certified(gate: StoredGate, promise: Promise) -> StoredGate:
    """The gate with this promise, and the most lenient threshold that keeps it."""
    sample, tested = gate.sample, gate.tested
    threshold, readings = sample.threshold(promise), sample.readings()

    def coverage(images: CalibrationSet, asked: Promise) -> float:
        return float(accepted_at(tested.log_odds, images.threshold(asked)).mean())

    repeats, lowest, needed, lacking = None, None, None, {}
    if len(readings) > 1:
        repeated = len(sample.labels) - len(tested.labels)
        repeats = Repeats(repeated, coverage(tested, promise), coverage(readings[-1], promise))
    if threshold is None:
        lowest = _lowest_error(sample, promise)
        needed = _groups_needed(tested, promise, gate.groups)
        lacking = _lacking(tested, promise, gate.classes, gate.groups / len(tested.labels))
    if needed and sum(lacking.values()) > needed - gate.groups:  # more of every class cost less
        lacking = {}
    facts = structs.replace(
        gate.facts,
        limits=[
            Limit(limit, coverage(sample, replace(promise, max_error=limit)))
            for limit in sorted({*_LIMITS, promise.max_error})
        ],
        repeats=repeats,
        lowest_certifiable_error=lowest,
        labels_needed=needed,
        lacking=lacking,
        threshold=_plain_threshold(gate, threshold),
    )
    identity = structs.replace(
        gate.identity,
        max_error=promise.max_error,
        confidence=promise.confidence,
        max_miss=sorted(promise.max_miss.items()),
        sets=None if facts.sets is None else facts.sets.level,
    )
    record = structs.replace(gate.record, facts=facts, threshold=threshold)
    table = gate.table
    accepted = pc.greater_equal(table["log_odds"], np.inf if threshold is None else threshold)
    accepted = pc.and_not(accepted, table[FOREIGN])
    table = table.set_column(table.column_names.index("accepted"), "accepted", accepted)
    return replace(gate, manifest=GateManifest(identity=identity, record=record), table=table)


def _plain_threshold(gate: StoredGate, threshold: float | None) -> float | None:
    """The shortest number that parts the certifying rows' confidences as the gate does."""
    if threshold is None or CONFIDENCE not in gate.table.column_names:
        return None
    stated = np.asarray(gate.rows("certifying", "repeat")[CONFIDENCE])
    accepted = accepted_at(gate.sample.log_odds, threshold)
    lowest = float(stated[accepted].min())
    if accepted.all() and (gate.record.model.units != "logits" or gate.record.procedure.shortlist):
        return 0.0
    # The stricter half of the gap, so that no row passes that the tested threshold would stop.
    middle = lowest if accepted.all() else (lowest + float(stated[~accepted].max())) / 2
    shorter = (round(math.floor(lowest * 10**digits) / 10**digits, digits) for digits in range(15))
    return next((value for value in shorter if middle <= value <= lowest), lowest)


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


class ClassMisses(Struct, frozen=True):
    """A miss is an image of the class that is accepted as another class."""

    name: str = field(name="class")
    images: int
    accepted: int
    coverage: float | None
    misses: int
    error: float | None  # among its accepted images
    miss_rate: float | None  # among all of its images
    miss_bound: float
    max_miss: float | None


class ForeignExamples(Struct, frozen=True):
    """Those of `--foreign` that no fit has seen."""

    images: int
    accepted: int
    bound: float  # on the share of such images that gets through


class GateFigures(Struct, frozen=True, kw_only=True):
    """On the certifying images, with one of each group."""

    certified: bool
    coverage: float
    accepted: int
    error: float | None
    least_p_correct: float | None
    accuracy: float
    aurc: float
    reliability: Reliability
    classes: list[ClassMisses]
    turned_away: float | None  # by the OOD detector, of those that have a class
    foreign: ForeignExamples | None
    images: int  # of the whole sample, as the rest is
    fitting_images: int
    certifying_images: int
    duplicates: int
    skipped: int  # images without a label, which count as errors


def figures_of(gate: StoredGate) -> GateFigures:
    tested, threshold, rows = gate.tested, gate.threshold, gate.rows("certifying")
    accepted, log_odds = accepted_at(tested.log_odds, threshold), np.asarray(rows["log_odds"])
    turned_away, foreign = None, None
    if gate.facts.ood_layers is not None:
        has_a_class = tested.labels >= 0
        turned_away = mean_of(np.asarray(rows[FOREIGN], bool)[has_a_class]) or 0.0
    if (tried := gate.arrays.get(FOREIGN_SCORES)) is not None:
        through = int(accepted_at(tried, threshold).sum())
        bound = upper_bound(through, len(tried), gate.promise.confidence)
        foreign = ForeignExamples(len(tried), through, bound)
    return GateFigures(
        certified=threshold is not None,
        coverage=float(accepted.mean()),
        accepted=int(accepted.sum()),
        error=mean_of(tested.wrong[accepted]),
        least_p_correct=None if threshold is None else float(expit(threshold)),
        accuracy=float(np.mean(~tested.wrong)),
        aurc=aurc(log_odds, ~tested.wrong),
        reliability=reliability(expit(log_odds), ~tested.wrong),
        classes=class_misses(tested.labels, accepted, tested.wrong, gate.promise, gate.classes),
        turned_away=turned_away,
        foreign=foreign,
        images=len(gate.table),
        fitting_images=len(gate.rows("fitting")),
        certifying_images=len(rows),
        duplicates=len(gate.table) - len(gate.table["hash"].unique()),
        skipped=gate.table["label"].null_count,
    )


def summary_of(gate: StoredGate, figures: GateFigures) -> Json:
    """What `--json` prints."""
    asked = gate.identity
    options = {
        **gate.promise.as_json(gate.classes),
        "answer": asked.answer,
        "draws": asked.draws,
        "seed": asked.seed,
        "dtype": asked.precision,
        "grouped": gate.facts.groups is not None,
    }
    return as_dict(figures) | options | as_dict(gate.facts)


def class_misses(
    labels: Array, accepted: Array, wrong: Array, promise: Promise, names: Sequence[str]
) -> list[ClassMisses]:
    images, passed, missed = (
        np.bincount(labels[among & (labels >= 0)], minlength=len(names)).tolist()
        for among in (True, accepted, accepted & wrong)
    )
    return [
        ClassMisses(
            name,
            images[at],
            passed[at],
            passed[at] / images[at] if images[at] else None,
            missed[at],
            missed[at] / passed[at] if passed[at] else None,
            missed[at] / images[at] if images[at] else None,
            upper_bound(missed[at], images[at], promise.confidence),
            promise.max_miss.get(at),
        )
        for at, name in enumerate(names)
    ]


def mean_of(values: Array) -> float | None:
    return float(values.mean()) if len(values) else None
