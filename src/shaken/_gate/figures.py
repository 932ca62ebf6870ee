"""Certifying a stored gate for a promise, and the figures that follow. It needs no model."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct, field, structs
from scipy.special import expit

from shaken._arrays import Array
from shaken._data.classes import NO_LABEL
from shaken._data.taxonomy import FINEST, Taxonomy
from shaken._gate.certificate import (
    ACCEPT_NONE,
    AcceptanceRule,
    CalibrationSet,
    Promise,
    accepted_at,
    candidate_thresholds,
    level_of_a_miss,
)
from shaken._gate.records import GateManifest, Limit, Repeats
from shaken._gate.stored import FOREIGN, FOREIGN_SCORES, StoredGate
from shaken._report.words import percent, quoted, series
from shaken._store.files import Json, as_dict
from shaken.stats.bounds import binomial_p, images_needed, upper_bound
from shaken.stats.selective import Reliability, aurc, reliability

CONFIDENCE = "confidence"  # a column of the gate's table, if a plain threshold stands for it
OTHERS = "*"  # among the plain thresholds

_LIMITS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2)
_GROWTH = 1.02 ** np.arange(1, 600)  # of a sample, in the search for one that would do


def certified(gate: StoredGate, promise: Promise) -> StoredGate:
    """The gate with this promise, and the most lenient thresholds that keep it."""
    sample, tested = gate.sample, gate.tested
    rule = sample.rule(promise)

    def coverage(images: CalibrationSet, asked: Promise) -> float:
        return float(images.rule(asked)(*tested.seen).accepted.mean())

    repeats, lowest, needed, lacking = None, None, None, {}
    if repeated := len(sample.labels) - len(tested.labels):
        repeats = Repeats(repeated, coverage(tested, promise), coverage(sample[:], promise))
    if rule.threshold is None:
        lacking = _lacking(tested, promise, gate.names, gate.groups / len(tested.labels))
        if promise.error_limit is not None:
            lowest = _lowest_error(sample, promise)
            needed = _groups_needed(tested, promise, gate.groups)
    if needed and sum(lacking.values()) > needed - gate.groups:  # more of every class cost less
        lacking = {}
    plain = _plain_thresholds(gate, rule)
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
        threshold=plain[OTHERS] if len(plain) == 1 else None,
        thresholds=plain if len(plain) > 1 else {},
    )
    identity = structs.replace(
        gate.identity,
        max_error=promise.max_error,
        confidence=promise.confidence,
        max_miss=sorted(promise.max_miss.items()),
        sets=None if facts.sets is None else facts.sets.level,
    )
    record = structs.replace(
        gate.record,
        facts=facts,
        threshold=rule.threshold,
        coarse_threshold=rule.coarse,
        miss_thresholds=sorted(rule.misses.items()),
    )
    table, is_unused = gate.table, np.asarray(pc.equal(gate.table["part"], "unused"))
    accepted = np.zeros(len(table), bool)
    accepted[~is_unused] = rule(*gate.labelled(table.filter(~is_unused)).seen).accepted
    column = pa.array(accepted, mask=is_unused)
    table = table.set_column(table.column_names.index("accepted"), "accepted", column)
    return replace(gate, manifest=GateManifest(identity=identity, record=record), table=table)


def _plain_thresholds(gate: StoredGate, rule: AcceptanceRule) -> dict[str, float]:
    """On a table's own confidence: for the `OTHERS`, and for each answer that has another."""
    is_plain = rule.coarse is None and CONFIDENCE in gate.table.column_names
    if rule.threshold is None or not is_plain:
        return {}
    usual = rule.least_for(-1)
    least = {name: rule.least_for(at) for at, name in enumerate(gate.classes)}
    least = {name: own for name, own in least.items() if own != usual} | {OTHERS: usual}
    plain = {own: _plain_threshold(gate, own) for own in set(least.values())}
    return {name: plain[own] for name, own in least.items()}


def _plain_threshold(gate: StoredGate, threshold: float) -> float:
    """The shortest number that parts the certifying rows' confidences as this threshold does."""
    stated = np.asarray(gate.rows("certifying", "repeat")[CONFIDENCE])
    accepted = accepted_at(gate.sample.log_odds, threshold)
    if not accepted.any():
        return ACCEPT_NONE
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
    for_misses = max(
        (
            needed / own if own else math.inf
            for own, needed in _for_the_misses(tested, promise).values()
        ),
        default=0,
    )
    # A clean run at the top of a small sample is mostly luck, so count half an error more.
    for doubt in (0.5, 0):
        growth = _growth_needed(mistakes.sum(1) + doubt, accepted.sum(1), promise.max_error, level)
        if np.isfinite(least := max(growth.min(), for_misses)):
            return int(float(f"{least * groups:.2g}"))
    return None


def _for_the_misses(tested: CalibrationSet, promise: Promise) -> dict[int, tuple[int, int]]:
    """The images of each limited class, and the fewest that could show its limit."""
    return {
        node: (
            int(tested.taxonomy.holds(node, tested.labels).sum()),
            images_needed(0, rate, level_of_a_miss(promise)),
        )
        for node, rate in promise.max_miss.items()
    }


def _lacking(
    tested: CalibrationSet, promise: Promise, names: Sequence[str], scale: float
) -> dict[str, int]:
    return {
        names[node]: math.ceil((needed - own) * scale)
        for node, (own, needed) in _for_the_misses(tested, promise).items()
        if needed > own
    }


class RankFigures(Struct, frozen=True):
    rank: str
    accepted: int
    coverage: float  # of all images
    error: float | None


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
    others: int  # labelled images of other classes
    others_taken: int  # those that are accepted as this class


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
    ranks: list[RankFigures]
    turned_away: float | None  # by the OOD detector, of those that have a class
    foreign: ForeignExamples | None
    images: int  # of the whole sample, as the rest is
    fitting_images: int
    certifying_images: int
    duplicates: int
    skipped: int  # images without a label, which count as errors


def figures_of(gate: StoredGate) -> GateFigures:
    tested, threshold, rows = gate.tested, gate.threshold, gate.rows("certifying")
    (answers, _, accepted), log_odds = gate.rule(*tested.seen), np.asarray(rows["log_odds"])
    turned_away, foreign = None, None
    if gate.facts.ood_layers is not None:
        has_a_class = tested.labels >= 0
        turned_away = mean_of(np.asarray(rows[FOREIGN], bool)[has_a_class]) or 0.0
    if (tried := gate.arrays.get(FOREIGN_SCORES)) is not None:
        through = int(accepted_at(tried, gate.lowest_threshold).sum())
        bound = upper_bound(through, len(tried), gate.promise.confidence)
        foreign = ForeignExamples(len(tried), through, bound)
    return GateFigures(
        certified=threshold is not None,
        coverage=float(accepted.mean()),
        accepted=int(accepted.sum()),
        error=mean_of(~gate.taxonomy.holds(answers, tested.labels)[accepted]),
        least_p_correct=None if threshold is None else float(expit(threshold)),
        accuracy=float(np.mean(~tested.wrong)),
        aurc=aurc(log_odds, ~tested.wrong),
        reliability=reliability(expit(log_odds), ~tested.wrong),
        classes=class_misses(
            tested.labels, answers, accepted, gate.promise, gate.taxonomy, gate.names
        ),
        ranks=rank_figures(tested.labels, answers, accepted, gate.taxonomy),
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
        **gate.promise.as_json(gate.names),
        "answer": asked.answer,
        "draws": asked.draws,
        "seed": asked.seed,
        "dtype": asked.precision,
        "per_group": gate.per_group,
        "grouped": gate.facts.groups is not None,
    }
    return as_dict(figures) | options | as_dict(gate.facts)


def class_misses(
    labels: Array,
    answers: Array,
    accepted: Array,
    promise: Promise,
    taxonomy: Taxonomy,
    names: Sequence[str],
) -> list[ClassMisses]:
    """Of each class, and of each coarser one that has a limit."""
    wrong = ~taxonomy.holds(answers, labels)
    counts = [
        np.bincount(labels[among & (labels >= 0)], minlength=len(names))
        for among in (True, accepted, accepted & wrong)
    ]
    taken = np.bincount(answers[accepted & wrong & (labels != NO_LABEL)], minlength=len(names))
    labelled = int(np.sum(labels != NO_LABEL))
    found = []
    for at, name in enumerate(names):
        images, passed, missed = (int(each[at]) for each in counts)
        mistaken = int(taken[at])
        if taxonomy.is_coarse(np.array(at)):
            if at not in promise.max_miss:
                continue
            own = taxonomy.holds(at, labels)
            masks = own, own & accepted, own & accepted & taxonomy.would_miss(answers, at)
            images, passed, missed = (int(mask.sum()) for mask in masks)
            mistaken = int(
                np.sum(accepted & taxonomy.holds(at, answers) & ~own & (labels != NO_LABEL))
            )
        found.append(
            ClassMisses(
                name,
                images,
                passed,
                passed / images if images else None,
                missed,
                missed / passed if passed else None,
                missed / images if images else None,
                upper_bound(missed, images, promise.confidence),
                promise.max_miss.get(at),
                labelled - images,
                mistaken,
            )
        )
    return found


def rank_figures(
    labels: Array | None, answers: Array, accepted: Array, taxonomy: Taxonomy
) -> list[RankFigures]:
    ranks, found = taxonomy.rank_names(answers), []
    for rank in (FINEST, *taxonomy.ranks):
        own = accepted & (ranks == rank)
        error = None if labels is None else mean_of(~taxonomy.holds(answers[own], labels[own]))
        found.append(RankFigures(rank, int(own.sum()), mean_of(own) or 0.0, error))
    return found


def about_ranks(ranks: Sequence[RankFigures]) -> list[str]:
    if len(ranks) == 1:
        return []
    shares = [f"{percent(each.coverage)} at the rank {each.rank!r}" for each in ranks[1:]]
    return [f"The gate answers {series([f'{percent(ranks[0].coverage)} with a class', *shares])}."]


def about_misses(classes: Sequence[ClassMisses]) -> list[str]:
    return [
        f"{row.misses:,} of {row.images:,} labelled {quoted(row.name)} passed as another class "
        f"({percent(row.miss_rate)}), where the limit is {percent(row.max_miss)}, and "
        f"{row.others_taken:,} of the {row.others:,} others were accepted as {quoted(row.name)}."
        for row in classes
        if row.max_miss is not None
    ]


def mean_of(values: Array) -> float | None:
    return float(values.mean()) if len(values) else None
