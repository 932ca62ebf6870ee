"""A score that is computed in stages, so that clear cases stop early."""

from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct, structs

from shaken._gate.evidence import Belief, Evidence
from shaken._gate.scores import SCORES, Score, as_columns
from shaken._gate.view_pooling import Pooling, fit_pooling
from shaken._stats import Array
from shaken._stats.logistic import Logistic, fit_logistic
from shaken._stats.votes import INVALID, entropy


@dataclass(frozen=True)
class Verdict:
    answers: Array
    log_odds: Array  # that the answer is right; −inf where a vote is invalid


class Stage(Struct, frozen=True):
    draws: int  # seen by the end of this stage
    kind: str  # the name of its score
    model: Logistic
    unclear: tuple[float, float] = (0.0, 0.0)  # images whose log-odds lie inside go on
    pooling: Pooling = Pooling()
    best: bool = False  # whether it answers with the likeliest class, and not the model's own

    @classmethod
    def unfitted(cls, score: Score, draws: int, best: bool) -> "Stage":
        """For a score of one feature, which is then its log-odds."""
        return cls(draws, score.name, Logistic((1.0,), 0.0), best=best and score.pools)

    @classmethod
    def fit(
        cls, score: Score, evidence: Evidence, labels: Array, classes: int, power: int, best: bool
    ) -> "Stage":
        stage = cls.unfitted(score, evidence.draws, best)
        if score.pools and score.needs_fitting and evidence.rivals is not None:
            stage = structs.replace(stage, pooling=fit_pooling(evidence.rivals, labels, classes))
        answers, features = stage.read(evidence, power)
        return structs.replace(stage, model=fit_logistic(features, answers == labels))

    def belief(self, evidence: Evidence, best: bool) -> Belief:
        rivals = evidence.first(self.draws).rivals
        assert rivals is not None
        return self.pooling(rivals, best)

    def read(self, evidence: Evidence, power: int) -> tuple[Array, Array]:
        """The answers, and the score's features."""
        seen, score = evidence.first(self.draws), SCORES[self.kind]
        answers = seen.answers
        if score.pools and seen.rivals is not None:
            belief = self.belief(seen, self.best)
            chosen = seen.rivals.classes[np.arange(len(seen)), belief.choice]
            answers, seen = np.where(seen.invalid, answers, chosen), replace(seen, belief=belief)
        return answers, as_columns(score.features(seen, power))

    def is_unclear(self, log_odds: Array) -> Array:
        return (self.unclear[0] < log_odds) & (log_odds < self.unclear[1])

    def __call__(self, evidence: Evidence, power: int) -> Verdict:
        answers, features = self.read(evidence, power)
        invalid = evidence.first(self.draws).invalid
        return Verdict(answers, np.where(invalid, -np.inf, self.model(features)))


@dataclass(frozen=True)
class Outcome:
    answers: Array
    log_odds: Array
    draws: Array
    entropy: Array  # NaN for an image that wasn't shaken


class Procedure(Struct, frozen=True):
    power: int
    stages: tuple[Stage, ...]
    shortlist: int = 0  # how many classes it weighs; format 1 looked at the answer alone

    def __call__(self, evidence: Evidence) -> Outcome:
        """As far as the evidence reaches. It reads only the draws that an image gets to."""
        count = len(evidence)
        answers, log_odds = np.full(count, INVALID), np.zeros(count)
        draws, entropies = np.zeros(count, np.int64), np.full(count, np.nan)
        unclear = np.ones(count, bool)
        for stage in self.stages:
            if stage.draws > evidence.draws or not unclear.any():
                break
            seen = evidence[unclear].first(stage.draws)
            verdict = stage(seen, self.power)
            answers[unclear], log_odds[unclear] = verdict.answers, verdict.log_odds
            draws[unclear] = stage.draws
            if stage.draws:
                entropies[unclear] = entropy(seen.votes).terms
            unclear &= stage.is_unclear(log_odds)
        return Outcome(answers, log_odds, draws, entropies)

    def likeliest(self, evidence: Evidence, outcome: Outcome) -> Belief:
        """Each image's belief at the stage where it stopped, about its likeliest class."""
        assert evidence.rivals is not None
        log_p = np.zeros(evidence.rivals.classes.shape)
        choice, log_odds = np.zeros(len(evidence), np.int64), np.zeros(len(evidence))
        for stage in self.stages:
            if (rows := outcome.draws == stage.draws).any():
                belief = stage.belief(evidence[rows], best=True)
                log_p[rows], choice[rows] = belief.log_p, belief.choice
                log_odds[rows] = belief.log_odds
        return Belief(log_p, choice, log_odds)
