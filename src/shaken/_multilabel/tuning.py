"""Labelled scores -> thresholds, and how each rule fares on pictures that didn't choose them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict, replace
from scipy.special import expit

from shaken._arrays import Array
from shaken._multilabel.records import Expected, Guarantee, ThresholdSummary, Tuned
from shaken._multilabel.rules import TRIVIAL_RULES, Rules, SetCounts, SetFigures, best_rule
from shaken.stats.conformal import certify_label_sets
from shaken.stats.knee import NO_KNEE, TRUSTED_TOP_SCORE
from shaken.stats.logistic import log_odds
from shaken.stats.roc import ENOUGH_VALUES, best_curve, binormal, empirical, sweep

_FEWEST_POSITIVES, _ENOUGH_POSITIVES = 3, 40  # for any say in a class's threshold, and for all
_FOLDS = 5


class Goal(NamedTuple):
    measure: str  # "recall" or "precision"
    least: float
    confidence: float


def _candidates(scores: Array, present: Array) -> tuple[Array, Array, Array]:
    """The thresholds worth trying, from high to low, with the hits and all names of each.

    Each lies halfway between the score of a present class, or the top score, and the next below.
    """
    ranked, positives = np.sort(scores, None), np.sort(scores[present])
    lowest_named = np.unique(np.append(positives, ranked[-1]))[::-1]
    below = np.searchsorted(ranked, lowest_named)
    hits = len(positives) - np.searchsorted(positives, lowest_named)
    return (lowest_named + ranked[np.maximum(below - 1, 0)]) / 2, hits, len(ranked) - below


def shared_thresholds(scores: Array, present: Array) -> Array:
    """The one with the best micro-F1, for every class."""
    thresholds, hits, names = _candidates(scores, present)
    return np.full(scores.shape[1], thresholds[np.argmax(hits / (names + hits[-1]))])


def class_thresholds(scores: Array, present: Array, shared: Array) -> Array:
    """The best micro-F1, by Dinkelbach's method: at F1 = f, a name is worth (right − f / 2).

    A class with few pictures is then pulled back towards the `shared` threshold, in log-odds.
    """
    best, positives, reached = shared.copy(), present.sum(0), -1.0
    common = np.flatnonzero(positives >= _FEWEST_POSITIVES)
    candidates = {at: _candidates(scores[:, at], present[:, at]) for at in common}
    while (f1 := _micro_f1(scores >= best, present)) > reached:
        reached = f1
        for at, (thresholds, hits, names) in candidates.items():
            best[at] = thresholds[(hits - f1 / 2 * names).argmax()]
    say = positives / _ENOUGH_POSITIVES
    pulled = expit(say * log_odds(best) + (1 - say) * log_odds(shared))
    return np.where((say < 1) & (best != shared), pulled, best)


def _micro_f1(named: Array, present: Array) -> float:
    hits, names, truths = (int(np.count_nonzero(m)) for m in (named & present, named, present))
    return 2 * hits / max(names + truths, 1)


def _figures(named: Array, present: Array) -> SetFigures:
    return SetCounts(present.shape[1]).add(named, present).figures()


def _fitted(scores: Array, present: Array, kinds: Sequence[str]) -> dict[str, Array]:
    """The thresholds of each rule that these pictures allow. The tuned rule goes by its `kinds`."""
    found = {"knee": np.zeros(0)}
    if present.any() and not present.all():
        threshold = binormal(scores[present], scores[~present]).score_threshold
        if threshold is not None:
            found["roc"] = found["hybrid"] = np.array(threshold)
    shared = shared_thresholds(scores, present)
    for kind in kinds:
        found[kind] = shared if kind == "shared" else class_thresholds(scores, present, shared)
    return found


def tune_for_f1(
    scores: Array, present: Array, names: Sequence[str], kind: str, groups: Array
) -> tuple[Tuned, Expected]:
    """Cross-validation over whole `groups`, numbered from 0, chooses the kind and the rule.

    The winner's own figures are lucky ones. So the figures to expect come from making that whole
    choice again without each fold, and trying it on that fold.
    """
    kinds = ["shared", "per-class"] if kind == "auto" else [kind]
    fold_of = (np.random.default_rng(0).permutation(groups.max() + 1) % _FOLDS)[groups]
    folds = {at: (Rules(scores[fold_of == at]), present[fold_of == at]) for at in set(fold_of)}

    @cache
    def fitted(left_out: frozenset[int]) -> dict[str, Array]:
        rows = ~np.isin(fold_of, list(left_out))
        return _fitted(scores[rows], present[rows], kinds)

    def rated(left_out: frozenset[int]) -> tuple[str, dict[str, SetFigures]]:
        """The best kind, and each rule's figures, by cross-validation within the other folds."""
        counts: dict[str, SetCounts] = defaultdict(lambda: SetCounts(len(names)))
        for at in folds.keys() - left_out:
            for rule, thresholds in fitted(left_out | {at}).items():
                counts[rule].add(folds[at][0].named(rule, thresholds), folds[at][1])
        figures = {rule: counts[rule].figures() for rule in fitted(left_out)}
        by_kind = {each: figures.pop(each) for each in kinds}
        best = max(by_kind, key=lambda each: by_kind[each].f1 or 0)
        return best, figures | {"tuned": by_kind[best]}

    kind, rules = rated(frozenset())
    on_new = SetCounts(len(names))
    for at, (held_out, truth) in folds.items():
        # Of two pictures, the one that is left can't be cross-validated.
        own_kind, own_rules = rated(frozenset([at])) if len(folds) > 2 else (kind, {})
        rule = best_rule(own_rules) if own_rules else "tuned"
        thresholds = fitted(frozenset([at]))[own_kind if rule == "tuned" else rule]
        on_new.add(held_out.named(rule, thresholds), truth)
    tuned = _tuned(scores, present, names, kind, fitted(frozenset())[kind])
    expected = Expected(**asdict(on_new.figures()), rule=best_rule(rules), rules=rules)
    return replace(tuned, held_out_f1=rules["tuned"].f1), expected


def tune(
    scores: Array, present: Array, names: Sequence[str], kind: str, goal: Goal, independent: Array
) -> Tuned:
    """The best F1 that is certified to reach the goal. Only `independent` pictures are evidence."""
    base, certifying = np.full(scores.shape[1], 0.5), _certifying(kind, independent)
    if kind == "per-class":
        fitting = scores[~certifying], present[~certifying]
        base = class_thresholds(*fitting, shared_thresholds(*fitting))
    thresholds = certify_label_sets(
        scores[certifying], present[certifying], *goal, base, independent[certifying]
    )
    guarantee = Guarantee(
        min_recall=goal.least if goal.measure == "recall" else None,
        min_precision=goal.least if goal.measure == "precision" else None,
        confidence=goal.confidence,
        pictures=int(independent[certifying].sum()),
        certified=thresholds is not None,
    )
    tuned = _tuned(scores, present, names, "shared" if kind == "auto" else kind, thresholds)
    return replace(tuned, guarantee=guarantee)


def _certifying(kind: str, independent: Array) -> Array:
    """A threshold for each class must be fitted on other pictures than those that certify it."""
    certifying, rows = np.ones(len(independent), bool), np.flatnonzero(independent)
    if kind == "per-class":
        certifying[rows[np.random.default_rng(0).permutation(len(rows)) < len(rows) / 3]] = False
    return certifying


def expected_if_certified(
    scores: Array, present: Array, tuned: Tuned, independent: Array
) -> Expected | None:
    """From the pictures that certified the thresholds. They chose only one shift of them all."""
    if tuned.cuts is None:
        return None
    rows = _certifying(tuned.kind, independent) & independent
    figures = _figures(scores[rows] >= list(tuned.cuts.values()), present[rows])
    return Expected(**asdict(figures), rule="tuned", rules={"tuned": figures})


def _tuned(
    scores: Array, present: Array, names: Sequence[str], kind: str, thresholds: Array | None
) -> Tuned:
    lacking = Tuned(kind=kind, threshold=None, held_out_f1=None, guarantee=None, cuts=None)
    if thresholds is None:
        return lacking
    return replace(
        lacking,
        **asdict(_figures(scores >= thresholds, present)),
        threshold=float(thresholds[0]) if kind == "shared" else None,
        cuts=dict(zip(names, thresholds.tolist(), strict=True)),
    )


def summarise(scores: Array, present: Array, rules: Rules, tuned: Tuned) -> ThresholdSummary:
    """The paper's three methods, and each rule's figures on these very pictures."""
    whole = binormal(scores[present], scores[~present])
    parts = sweep(scores[present], scores[~present])
    trusted = scores.max(1) >= TRUSTED_TOP_SCORE
    few = np.isin(scores.shape[1] - 1 - rules.knees[trusted], (1, 2, 3))
    summary = ThresholdSummary(
        images=len(scores),
        roc=whole,
        empirical_roc=empirical(scores.ravel(), present.ravel()),
        roc_sweep=parts,
        best=best_curve(whole, parts),
        best_of_large=best_curve(whole, parts, ENOUGH_VALUES),
        tuned=tuned,
        knee={
            "trusted": float(trusted.mean()),
            "naming_1_to_3": float(few.mean()) if len(few) else None,
            "no_knee": float(np.mean(rules.knees == NO_KNEE)),
        },
        rules={},
    )
    for rule in ("knee", "roc", "hybrid", "tuned", *TRIVIAL_RULES):
        threshold = summary.threshold_of(rule)
        if threshold is not None or rule in ("knee", *TRIVIAL_RULES):
            summary.rules[rule] = _figures(rules.named(rule, threshold), present)
    return summary
