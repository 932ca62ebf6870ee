"""Choosing the gate's score by cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shaken._stats import Array
from shaken._stats.procedure import fit_stage, stage_odds
from shaken._stats.ranking import aurc, aurc_gain_error
from shaken._stats.scores import FREE, POWERS, Evidence

FOLDS = 5

_LEAST_GAIN = 0.02  # of the free score's AURC
_SURE_OF_SHAKING, _SURE_OF_FREE = 1.645, 1.0  # standard errors


@dataclass(frozen=True)
class Candidate:
    name: str
    kind: str
    setting: int | None
    held_out: Array  # each image's score, from a fit that did not see it
    aurc: float


def best_power(evidence: Evidence, right: Array) -> int:
    return min(POWERS, key=lambda p: aurc(evidence.features("max-logit-pnorm", p)[:, 0], right))


def fold_powers(evidence: Evidence, right: Array, folds: Array) -> dict[int, int]:
    return {
        fold: best_power(evidence[folds != fold], right[folds != fold])
        for fold in np.unique(folds).tolist()
    }


def held_out_scores(
    kind: str, evidence: Evidence, right: Array, folds: Array, powers: dict[int, int]
) -> Array:
    if kind in ("max-softmax", "entropy", "probability", "margin"):  # nothing to fit
        return np.where(evidence.invalid, -np.inf, evidence.features(kind, POWERS[0])[:, 0])
    scores = np.zeros(len(right))
    for fold, power in powers.items():
        held = folds == fold
        stage = fit_stage(kind, evidence[~held], right[~held], power)
        scores[held] = stage_odds(stage, evidence[held], power)
    return scores


def choose(candidates: Sequence[Candidate], right: Array) -> Candidate:
    """Max softmax, unless another free score beats it; shaking only if it clearly beats that."""

    def better(holder: Candidate, rivals: list[Candidate], sure: float) -> Candidate:
        best = min(rivals, key=lambda rival: rival.aurc, default=holder)
        gain = holder.aurc - best.aurc
        if gain <= _LEAST_GAIN * holder.aurc:
            return holder
        return (
            best if gain > sure * aurc_gain_error(best.held_out, holder.held_out, right) else holder
        )

    free = [candidate for candidate in candidates if candidate.kind in FREE]
    shaken = [candidate for candidate in candidates if candidate.kind not in FREE]
    return better(better(free[0], free[1:], _SURE_OF_FREE), shaken, _SURE_OF_SHAKING)
