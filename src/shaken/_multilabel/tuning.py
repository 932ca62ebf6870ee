"""Labelled scores -> the paper's cuts, a tuned one, and how each rule fares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict
from scipy.special import expit

from shaken._arrays import Array
from shaken._multilabel.rules import (
    TRIVIAL_RULES,
    MaybeSetFigures,
    SetCounts,
    SetFigures,
    apply_rule,
    micro_f1,
)
from shaken.stats.conformal import certify_label_sets
from shaken.stats.knee import TRUSTED_TOP_SCORE, knee
from shaken.stats.logistic import log_odds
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
from shaken.stats.selective import tally

_FEWEST_POSITIVES, _ENOUGH_POSITIVES = 3, 40  # for any say in a class's cut, and for all of it
_FOLDS = 5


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


def _between(values: Array, at: int) -> float:
    """A cut that names the scores down to `values[at]`, halfway to the next one."""
    return float(values[at : at + 2].mean())


def shared_cuts(scores: Array, present: Array) -> Array:
    values, hits, misses = tally(scores.ravel(), present.ravel())
    best = int(np.argmax(2 * hits / (hits + misses + hits[-1])))
    return np.full(scores.shape[1], _between(values, best))


def class_cuts(scores: Array, present: Array) -> Array:
    """The best micro-F1, by Dinkelbach's method: at F1 = f, a name is worth (right − f / 2).

    A class with few pictures is then pulled back towards the shared cut, in log-odds.
    """
    shared, positives = shared_cuts(scores, present), present.sum(0)
    cuts, common = shared.copy(), np.flatnonzero(positives >= _FEWEST_POSITIVES)
    tallies = {at: tally(scores[:, at], present[:, at]) for at in common}
    reached = -1.0
    while (f1 := micro_f1(scores >= cuts, present)) > reached:
        reached = f1
        for at, (values, hits, misses) in tallies.items():
            cuts[at] = _between(values, int(np.argmax(hits - f1 / 2 * (hits + misses))))
    say = positives / _ENOUGH_POSITIVES
    pulled = expit(say * log_odds(cuts) + (1 - say) * log_odds(shared))
    return np.where((say < 1) & (cuts != shared), pulled, cuts)


def held_out_f1(scores: Array, present: Array) -> dict[str, float]:
    """Each kind of cut's F1 on pictures that played no part in choosing it."""
    folds = np.random.default_rng(0).permutation(len(scores)) % _FOLDS
    found = {}
    for kind, choose in (("shared", shared_cuts), ("per-class", class_cuts)):
        named = np.zeros_like(present)
        for fold in np.unique(folds):
            held = folds == fold
            named[held] = scores[held] >= choose(scores[~held], present[~held])
        found[kind] = micro_f1(named, present)
    return found
