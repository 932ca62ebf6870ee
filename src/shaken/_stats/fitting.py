"""Fitting a gate: evidence and labels in, the procedure that will be certified out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shaken._errors import ShakenError, listed, warn
from shaken._stats import Array
from shaken._stats.certify import Promise
from shaken._stats.evidence import POWERS, Evidence
from shaken._stats.procedure import Procedure, Stage
from shaken._stats.ranking import aurc, aurc_gain_error
from shaken._stats.scores import SCORES, Fusion, Score, as_columns
from shaken._stats.split import Parts
from shaken._stats.stopping import with_early_stops
from shaken._stats.votes import fallback_classes

PASSES = 3.0

_LEAST_GAIN = 0.02  # of the free score's AURC
_SURE_OF_SHAKING, _SURE_OF_FREE = 1.645, 1.0  # standard errors


@dataclass(frozen=True)
class Observed:
    """The fitting images."""

    clean: Evidence
    shaken: Mapping[str, Evidence]  # by the setting's name
    labels: Array
    classes: int


@dataclass(frozen=True)
class Candidate:
    score: Score
    setting: str | None
    held_out: Array  # each image's score, from a fit that did not see it
    aurc: float

    @property
    def name(self) -> str:
        return self.score.name if self.setting is None else f"{self.score.name}:{self.setting}"


@dataclass(frozen=True)
class Fit:
    procedure: Procedure
    evidence: Evidence  # what it was fitted on
    chosen: Candidate
    candidates: Sequence[Candidate]


def fit_gate(
    observed: Observed, parts: Parts, promise: Promise, forced: str | None, passes: float | None
) -> Fit:
    """Cross-validate each score, take the best or the `forced` one, and stop clear cases early."""
    right = observed.clean.answers == observed.labels
    candidates = _rate(observed, right, parts.folds)
    chosen = _choose(candidates, right) if forced is None else _find(candidates, forced)
    evidence = observed.clean if chosen.setting is None else observed.shaken[chosen.setting]
    power = _best_power(evidence, right)
    whole = Procedure(power, (Stage.fit(chosen.score, evidence, right, power),))
    if passes is None:
        passes = PASSES if forced is None or isinstance(chosen.score, Fusion) else math.inf
    certifying = int((~parts.repeated).sum())
    staged = with_early_stops(whole, evidence, observed.labels, promise, certifying, passes)
    return Fit(staged, evidence, chosen, candidates)


def _best_power(evidence: Evidence, right: Array) -> int:
    areas = [aurc(scores, right) for scores in evidence.clean["normed_logit"].T]
    return POWERS[int(np.argmin(areas))]


def _rate(observed: Observed, right: Array, folds: Array) -> list[Candidate]:
    powers = {
        fold: _best_power(observed.clean[folds != fold], right[folds != fold])
        for fold in np.unique(folds).tolist()
    }
    sources: dict[str | None, Evidence] = {None: observed.clean}
    collapsed = []
    for setting, evidence in observed.shaken.items():
        if fallback_classes(evidence.votes, evidence.answers, observed.classes):
            collapsed.append(setting)
        else:
            sources[setting] = evidence
    if collapsed:
        warn(
            f"No score is taken from {listed(collapsed)}: the votes collapse onto a fallback class."
        )
    candidates = []
    for name, evidence in sources.items():
        for score in SCORES.values():
            if score.shakes == (name is not None):
                held_out = _held_out(score, evidence, right, folds, powers)
                candidates.append(Candidate(score, name, held_out, aurc(held_out, right)))
    return candidates


def _held_out(
    score: Score, evidence: Evidence, right: Array, folds: Array, powers: dict[int, int]
) -> Array:
    if not score.needs_fitting:
        ranking = as_columns(score.features(evidence, POWERS[0]))[:, 0]
        return np.where(evidence.invalid, -np.inf, ranking)
    scores = np.zeros(len(right))
    for fold, power in powers.items():
        held = folds == fold
        stage = Stage.fit(score, evidence[~held], right[~held], power)
        scores[held] = stage.log_odds(evidence[held], power)
    return scores


def _choose(candidates: Sequence[Candidate], right: Array) -> Candidate:
    """Max softmax, unless another free score beats it; shaking only if it clearly beats that."""

    def better(holder: Candidate, rivals: list[Candidate], sure: float) -> Candidate:
        best = min(rivals, key=lambda rival: rival.aurc, default=holder)
        gain = holder.aurc - best.aurc
        if gain <= _LEAST_GAIN * holder.aurc:
            return holder
        error = aurc_gain_error(best.held_out, holder.held_out, right)
        return best if gain > sure * error else holder

    free = [candidate for candidate in candidates if not candidate.score.shakes]
    shaken = [candidate for candidate in candidates if candidate.score.shakes]
    return better(better(free[0], free[1:], _SURE_OF_FREE), shaken, _SURE_OF_SHAKING)


def _find(candidates: Sequence[Candidate], forced: str) -> Candidate:
    """A noise and a σ in its name have already narrowed the candidates."""
    kind, layers = forced.partition(":")[0], forced.partition("@")[2]
    matching = [
        candidate
        for candidate in candidates
        if candidate.score.name == kind and layers in ("", candidate.name.partition("@")[2])
    ]
    if not matching:
        raise ShakenError(
            f"The score {forced!r} is not among the candidates, or its votes collapse onto a "
            f"fallback class. Lower σ, or use one of {listed(c.name for c in candidates)}."
        )
    return min(matching, key=lambda candidate: candidate.aurc)
