"""Fitting a gate: evidence and labels in, the procedure that will be certified out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shaken._gate.early_stopping import checkpoints, with_early_stops
from shaken._gate.evidence import POWERS, Evidence
from shaken._gate.neighbours import Neighbours, held_out_nearness
from shaken._gate.policy import Procedure, Stage
from shaken._gate.score_selection import Candidate, Observed, best_power, choose, find, rate
from shaken._gate.scores import FreeFusion, Fusion, MaxSoftmax, Pooled, Score
from shaken._gate.screen import Screen, Screened
from shaken._gate.split import FOLDS
from shaken._stats import Array

PASSES = 3.0


@dataclass(frozen=True)
class Wish:
    """What the user asks of the procedure."""

    score: str | None = None
    passes: float | None = None
    best: bool = False  # whether it may answer otherwise than the model does

    @property
    def views_for_all(self) -> int:
        """What the budget allows where no image stops early."""
        return int(self.passes or PASSES) - 1


@dataclass(frozen=True)
class Fit:
    procedure: Procedure
    neighbours: Neighbours | None
    observed: Observed
    chosen: Candidate
    candidates: Sequence[Candidate]
    screen: Screen | None = None
    screened: Screened | None = None  # the observed images, held out

    @property
    def evidence(self) -> Evidence:
        return self.observed.under(self.chosen.source)


def fit_gate(observed: Observed, folds: Array, wish: Wish) -> Fit:
    """Cross-validate each score, take the best or the one asked for, and stop clear cases early."""
    neighbours, observed = _with_nearness(observed, folds)
    candidates = rate(observed, folds, wish.best)
    chosen = choose(candidates) if wish.score is None else find(candidates, wish.score)
    evidence, labels = observed.under(chosen.source), observed.labels
    power, passes = best_power(evidence, labels), _budget(wish, chosen.score)
    stages = []
    for draws in checkpoints(evidence.draws, passes):
        score = chosen.score if draws == evidence.draws else _early(chosen.score, draws)
        seen = evidence.first(draws)
        stages.append(Stage.fit(score, seen, labels, observed.classes, power, wish.best))
    stops = with_early_stops(stages, [stage(evidence, power) for stage in stages], labels, passes)
    procedure = Procedure(power, stops, _shortlist(evidence))
    uses_neighbours = chosen.score.pools and chosen.score.needs_fitting
    return Fit(procedure, neighbours if uses_neighbours else None, observed, chosen, candidates)


def unfitted_procedure(evidence: Evidence, labels: Array, wish: Wish) -> Procedure:
    """The plain mean of the views, or max softmax without any. Every label can then certify.

    The labels only turn its score into a probability, which changes no decision.
    """
    score = Pooled() if evidence.draws else MaxSoftmax()
    stage = Stage.fit(score, evidence, labels, 0, POWERS[0], wish.best)
    return Procedure(POWERS[0], (stage,), _shortlist(evidence))


def unfitted_gate(observed: Observed, wish: Wish, views_suit: bool) -> Fit:
    """With the other scores rated as well, but only for the report."""
    candidates = rate(observed, np.arange(len(observed.labels)) % FOLDS, wish.best)
    # The votes may have collapsed, which leaves no pooled score.
    views_suit &= any(isinstance(candidate.score, Pooled) for candidate in candidates)
    chosen = find(candidates, wish.score or (Pooled if views_suit else MaxSoftmax).name)
    procedure = unfitted_procedure(observed.under(chosen.source), observed.labels, wish)
    return Fit(procedure, None, observed, chosen, candidates)


def _with_nearness(observed: Observed, folds: Array) -> tuple[Neighbours | None, Observed]:
    rivals = observed.clean.rivals
    if observed.features is None or rivals is None:
        return None, observed
    neighbours, nearness = held_out_nearness(
        observed.features, observed.labels, folds, rivals.classes
    )

    def near(evidence: Evidence) -> Evidence:
        return replace(
            evidence, rivals=evidence.rivals and replace(evidence.rivals, nearness=nearness)
        )

    shaken = {source: near(evidence) for source, evidence in observed.shaken.items()}
    return neighbours, replace(observed, clean=near(observed.clean), shaken=shaken)


def _budget(wish: Wish, score: Score) -> float:
    if wish.passes is not None:
        return wish.passes
    stops_early = wish.score is None or score.pools or isinstance(score, Fusion)
    return PASSES if stops_early else math.inf


def _early(score: Score, draws: int) -> Score:
    """The score for a stage that has only some of the draws."""
    if score.pools:
        return score
    return Fusion() if draws else FreeFusion()


def _shortlist(evidence: Evidence) -> int:
    return 0 if evidence.rivals is None else evidence.rivals.classes.shape[1]
