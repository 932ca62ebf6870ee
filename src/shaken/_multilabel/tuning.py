"""Labelled scores -> the paper's cuts, a tuned one, and how each rule fares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from shaken._arrays import Array
from shaken._multilabel.cuts import class_cuts, held_out_f1, shared_cuts
from shaken._multilabel.metrics import MaybeSetFigures, SetCounts, SetFigures
from shaken._multilabel.rules import TRIVIAL_RULES, apply_rule
from shaken.stats.conformal import certify_label_sets
from shaken.stats.knee import TRUSTED_TOP_SCORE, knee
from shaken.stats.roc import (
    ENOUGH_VALUES,
    BestCurve,
    Curve,
    EmpiricalCurve,
    SplitCurve,
    best_curve,
    binormal,
    empirical,
    sweep,
)


@dataclass(frozen=True)
class Goal:
    measure: str  # "recall" or "precision"
    least: float
    confidence: float


class Guarantee(Struct, frozen=True, kw_only=True, omit_defaults=True):
    min_recall: float | None = None
    min_precision: float | None = None
    confidence: float
    pictures: int
    certified: bool


class Tuned(MaybeSetFigures, frozen=True, kw_only=True):
    kind: str
    threshold: float | None  # where all classes share it
    held_out_f1: float | None
    guarantee: Guarantee | None
    cuts: dict[str, float] | None  # None if the guarantee can't be given


class KneeFigures(Struct, frozen=True):
    trusted: float
    naming_1_to_3: float | None
    no_knee: float


class ThresholdSummary(Struct, frozen=True):
    images: int
    roc: Curve
    empirical_roc: EmpiricalCurve
    roc_sweep: list[SplitCurve]
    best: BestCurve | None
    best_of_large: BestCurve | None
    tuned: Tuned
    knee: KneeFigures
    rules: dict[str, SetFigures]
    unnamed_classes: dict[str, int] = {}  # true ones without scores, and their pictures

    def named(self, rule: str, scores: Array) -> Array:
        """A mask of the classes that this rule names."""
        return _named(rule, scores, self.roc, self.tuned)


def tune(
    scores: Array,
    present: Array,
    names: Sequence[str],
    kind: str,
    goal: Goal | None,
    independent: Array,
) -> Tuned:
    """`kind` is "shared", "per-class" or "auto". Only `independent` pictures count as evidence."""
    cuts: Array | None
    f1 = guarantee = None
    if goal is None:
        held_out = held_out_f1(scores, present)
        if kind == "auto":
            kind = max(held_out, key=lambda each: held_out[each])
        cuts = shared_cuts(scores, present) if kind == "shared" else class_cuts(scores, present)
        f1 = held_out[kind]
    else:
        kind = "shared" if kind == "auto" else kind
        cuts, guarantee = _guaranteed(scores, present, kind, goal, independent)
    if cuts is None:
        return Tuned(kind=kind, threshold=None, held_out_f1=f1, guarantee=guarantee, cuts=None)
    return Tuned(
        **asdict(SetCounts(len(names)).add(scores >= cuts, present).figures()),
        kind=kind,
        threshold=float(cuts[0]) if kind == "shared" else None,
        held_out_f1=f1,
        guarantee=guarantee,
        cuts=dict(zip(names, cuts.tolist(), strict=True)),
    )


def _guaranteed(
    scores: Array, present: Array, kind: str, goal: Goal, independent: Array
) -> tuple[Array | None, Guarantee]:
    base, certifying = np.full(scores.shape[1], 0.5), np.ones(len(scores), bool)
    if kind == "per-class":
        # Cuts for each class must be fitted on other pictures than those that certify them.
        rows = np.flatnonzero(independent)
        certifying[rows[np.random.default_rng(0).permutation(len(rows)) < len(rows) / 3]] = False
        base = class_cuts(scores[~certifying], present[~certifying])
    tested = scores[certifying], present[certifying]
    cuts = certify_label_sets(
        *tested, goal.measure, goal.least, goal.confidence, base, independent[certifying]
    )
    return cuts, Guarantee(
        min_recall=goal.least if goal.measure == "recall" else None,
        min_precision=goal.least if goal.measure == "precision" else None,
        confidence=goal.confidence,
        pictures=int(independent[certifying].sum()),
        certified=cuts is not None,
    )


def summarise_thresholds(scores: Array, present: Array, tuned: Tuned) -> ThresholdSummary:
    whole = binormal(scores[present], scores[~present])
    parts = sweep(scores[present], scores[~present])
    rules = ["knee"]
    if not whole.no_cut:
        rules += ["roc", "hybrid"]
    if tuned.cuts is not None:
        rules.append("tuned")
    fared = {}
    for rule in (*rules, *TRIVIAL_RULES):
        named = _named(rule, scores, whole, tuned)
        fared[rule] = SetCounts(scores.shape[1]).add(named, present).figures()
    return ThresholdSummary(
        len(scores),
        whole,
        empirical(scores.ravel(), present.ravel()),
        parts,
        best_curve(whole, parts),
        best_curve(whole, parts, ENOUGH_VALUES),
        tuned,
        _knee_figures(scores),
        fared,
    )


def _named(rule: str, scores: Array, roc: Curve, tuned: Tuned) -> Array:
    cuts = None if tuned.cuts is None else np.array(list(tuned.cuts.values()))
    return apply_rule(rule, scores, roc.score_threshold, cuts)[0]


def _knee_figures(scores: Array) -> KneeFigures:
    knees, trusted = knee(scores), scores.max(1) >= TRUSTED_TOP_SCORE
    few = np.isin(scores.shape[1] - 1 - knees[trusted], (1, 2, 3))
    return KneeFigures(
        float(trusted.mean()), float(few.mean()) if len(few) else None, float((knees < 0).mean())
    )
