"""A score that is computed in stages, so that clear cases stop early."""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from shaken._stats import Array
from shaken._stats.evidence import Evidence
from shaken._stats.logistic import Logistic, fit_logistic
from shaken._stats.scores import SCORES, Score, as_columns
from shaken._stats.votes import entropy


class Stage(Struct, frozen=True):
    draws: int  # seen by the end of this stage
    kind: str  # the name of its score
    model: Logistic
    unclear: tuple[float, float] = (0.0, 0.0)  # images whose log-odds lie inside go on

    @classmethod
    def fit(cls, score: Score, evidence: Evidence, right: Array, power: int) -> "Stage":
        model = fit_logistic(as_columns(score.features(evidence, power)), right)
        return cls(evidence.draws, score.name, model)

    def log_odds(self, evidence: Evidence, power: int) -> Array:
        seen = evidence.first(self.draws)
        features = SCORES[self.kind].features(seen, power)
        return np.where(seen.invalid, -np.inf, self.model(as_columns(features)))


@dataclass(frozen=True)
class Outcome:
    log_odds: Array  # that the answer is right; −inf where a vote is invalid
    draws: Array
    entropy: Array  # NaN for an image that wasn't shaken
    unclear: Array  # a mask of the images that want the next stage

    def __getitem__(self, rows: Array) -> "Outcome":
        return Outcome(
            self.log_odds[rows], self.draws[rows], self.entropy[rows], self.unclear[rows]
        )


class Procedure(Struct, frozen=True):
    power: int
    stages: tuple[Stage, ...]

    def __call__(self, evidence: Evidence) -> Outcome:
        """As far as the evidence reaches. It reads only the draws that an image gets to."""
        log_odds = np.zeros(len(evidence))
        draws = np.zeros(len(evidence), np.int64)
        entropies = np.full(len(evidence), np.nan)
        rows = np.arange(len(evidence))
        for stage in self.stages:
            if stage.draws > evidence.draws or not len(rows):
                break
            seen = evidence[rows].first(stage.draws)
            log_odds[rows] = stage.log_odds(seen, self.power)
            draws[rows] = stage.draws
            if stage.draws:
                entropies[rows] = entropy(seen.votes).terms
            low, high = stage.unclear
            rows = rows[(low < log_odds[rows]) & (log_odds[rows] < high)]
        return Outcome(log_odds, draws, entropies, np.isin(np.arange(len(evidence)), rows))
