"""A score that is computed in stages, so that clear cases stop early."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from shaken._stats import Array
from shaken._stats.certify import Judged, Promise, likely_cut
from shaken._stats.logistic import Logistic, fit_logistic
from shaken._stats.scores import Evidence
from shaken._stats.votes import entropy

_WIDEST = 3.0  # standard deviations: further from the cut, more draws change no decision
_CUT_UNCERTAINTY = 0.15  # in log-odds, between the forecast cut and the certified one
_SAFETY = 0.95  # of the budget, since new images spend a little more or less


@dataclass(frozen=True)
class Stage:
    draws: int  # seen by the end of this stage
    kind: str
    model: Logistic
    unclear: tuple[float, float] = (0.0, 0.0)  # images whose log-odds lie inside go on


@dataclass(frozen=True)
class Outcome:
    odds: Array  # that the clean answer is right; −inf where a vote is invalid
    draws: Array
    entropy: Array  # NaN for an image that wasn't shaken
    unclear: Array  # the rows that want the next stage


@dataclass(frozen=True)
class Procedure:
    power: int
    stages: tuple[Stage, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Procedure":
        stages = (
            Stage(stage["draws"], stage["kind"], Logistic(**stage["model"]), stage["unclear"])
            for stage in stored["stages"]
        )
        return cls(stored["power"], tuple(stages))

    def __call__(self, evidence: Evidence) -> Outcome:
        """As far as the evidence reaches. It reads only the draws that an image gets to."""
        count = len(evidence.clean)
        odds, draws, spread = np.zeros(count), np.zeros(count, np.int64), np.full(count, np.nan)
        rows = np.arange(count)
        for stage in self.stages:
            if stage.draws > evidence.shaken.shape[1] or not len(rows):
                break
            seen = evidence[rows].first(stage.draws)
            odds[rows], draws[rows] = stage_odds(stage, seen, self.power), stage.draws
            if stage.draws:
                spread[rows] = entropy(seen.votes).terms
            rows = rows[(stage.unclear[0] < odds[rows]) & (odds[rows] < stage.unclear[1])]
        return Outcome(odds, draws, spread, rows)


def stage_odds(stage: Stage, evidence: Evidence, power: int) -> Array:
    return np.where(evidence.invalid, -np.inf, stage.model(evidence.features(stage.kind, power)))


def fit_stage(kind: str, evidence: Evidence, right: Array, power: int) -> Stage:
    model = fit_logistic(evidence.features(kind, power), right)
    return Stage(evidence.shaken.shape[1], kind, model)


def with_early_stops(
    whole: Procedure,
    evidence: Evidence,
    labels: Array,
    promise: Promise,
    images: int,
    passes: float,
) -> Procedure:
    """Put stages ahead of `whole` that shake only images near the cut, within `passes` on average.

    `images` is the number that will certify the cut, which decides where it is likely to fall.
    """
    last, right = whole.stages[-1], evidence.answers == labels
    if passes >= 1 + last.draws:
        return whole
    final = whole(evidence).odds
    valid = np.isfinite(final)
    cut = max(
        likely_cut(Judged(final, ~right, labels), promise, images), final[valid].min(initial=0)
    )
    early = [
        fit_stage("fusion" if draws else "free-fusion", evidence.first(draws), right, whole.power)
        for draws in _checkpoints(last.draws)
    ]
    moves = [
        stage_odds(s, evidence[valid].first(s.draws), whole.power) - final[valid] for s in early
    ]
    reaches = [float(np.hypot(np.std(move), _CUT_UNCERTAINTY)) for move in moves]
    for width in np.linspace(_WIDEST, 0, 121).tolist():
        stages = [
            replace(stage, unclear=(float(cut - width * reach), float(cut + width * reach)))
            for stage, reach in zip(early, reaches, strict=True)
        ]
        staged = Procedure(whole.power, (*stages, last))
        if staged(evidence).draws.mean() <= _SAFETY * (passes - 1):
            break
    return staged


def _checkpoints(draws: int) -> Sequence[int]:
    return [count for count in (0, 2, 4, 7, 12, 20, 35, 60) if count < draws]
