"""How a gate scores an image: an OOD detector, and stages of passes that clear cases leave."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np
from msgspec import Struct, structs
from scipy.special import log_expit

from shaken._arrays import Array, Product, picked
from shaken._data.taxonomy import Taxonomy
from shaken._gate.policy.evidence import Evidence, Posterior, Runtime
from shaken._gate.policy.neighbours import Neighbours
from shaken._gate.policy.ood import IMAGE_STATISTICS, OodDetector
from shaken._gate.policy.scores import SCORES, Score, ViewPooling, as_columns, fit_pooling
from shaken._store.files import encoded
from shaken.stats.logistic import Logistic, fit_logistic
from shaken.stats.votes import INVALID, entropies

CHOICES = 5  # the same for every image, or their number would give a spot check away


@dataclass(frozen=True)
class Predictions:
    hashes: Array
    answers: Array
    log_odds: Array  # that the answer is right; −inf where a vote is invalid
    model_answers: Array
    model_log_odds: Array  # max softmax
    passes: Array  # 0 for an unreadable image
    entropy: Array  # of the votes; NaN for an image that wasn't shaken
    foreign: Array
    drift_features: Array  # (images, features)
    shortlists: Array  # (images, shortlist) of the likeliest classes, in any order
    log_p: Array  # of those, by all passes

    @classmethod
    def unread(cls, count: int, drift_features: int, shortlist: int) -> "Predictions":
        return cls(
            hashes=np.zeros(count, np.int64),
            answers=np.full(count, INVALID),
            log_odds=np.full(count, np.nan),
            model_answers=np.full(count, INVALID),
            model_log_odds=np.full(count, np.nan),
            passes=np.zeros(count, np.int64),
            entropy=np.full(count, np.nan),
            foreign=np.zeros(count, bool),
            drift_features=np.zeros((count, drift_features), np.float32),
            shortlists=np.full((count, max(shortlist, 1)), INVALID, np.int32),
            log_p=np.full((count, max(shortlist, 1)), -np.inf, np.float32),
        )

    def __len__(self) -> int:
        return len(self.answers)

    def __getitem__(self, rows: Array | slice) -> "Predictions":
        return Predictions(*(getattr(self, name)[rows] for name in _COLUMNS))

    def __setitem__(self, rows: Array | slice, others: "Predictions") -> None:
        for name in _COLUMNS:
            getattr(self, name)[rows] = getattr(others, name)

    @property
    def scores(self) -> Array:
        """What a threshold is tested on and applied to: the log-odds, or −inf if foreign."""
        return unless_foreign(self.log_odds, self.foreign)

    def shares(self, taxonomy: Taxonomy) -> Array:
        probabilities = np.exp(self.log_p, dtype=np.float64) if taxonomy else self.log_p
        return taxonomy.shares_above(self.answers, self.shortlists, probabilities)

    def likeliest(self, row: int, among: Array | slice = slice(None)) -> list[int]:
        """Of an image's shortlist, in order."""
        classes, log_p = self.shortlists[row, among], self.log_p[row, among]
        return [] if self.answers[row] == INVALID else classes[np.argsort(-log_p)].tolist()

    def choices(self, row: int) -> list[int]:
        """For a reviewer, with the answer first."""
        likeliest = self.likeliest(row)[:CHOICES]
        return list(dict.fromkeys([int(self.answers[row]), *likeliest]))[: len(likeliest)]


_COLUMNS = [column.name for column in fields(Predictions)]


def unless_foreign(log_odds: Array, foreign: Array) -> Array:
    return np.where(foreign, -np.inf, log_odds)


class Stage(Struct, frozen=True):
    draws: int  # seen by the end of this stage
    kind: str  # the name of its score
    model: Logistic
    unclear: tuple[float, float] = (0.0, 0.0)  # images whose log-odds lie inside go on
    pooling: ViewPooling = ViewPooling()
    best: bool = False  # whether it answers with the likeliest class, and not the model's own
    kept: tuple[int, ...] = ()  # where the model names one of these, its answer stands even so

    @classmethod
    def unfitted(cls, score: Score, draws: int, best: bool) -> "Stage":
        """For a score of one feature, which is then its log-odds."""
        return cls(draws, score.name, Logistic((1.0,), 0.0), best=best and score.pools)

    @classmethod
    def fit(
        cls,
        score: Score,
        evidence: Evidence,
        labels: Array,
        classes: int,
        power: int,
        best: bool,
        kept: tuple[int, ...] = (),
    ) -> "Stage":
        stage = structs.replace(cls.unfitted(score, evidence.draws, best), kept=kept)
        if score.pools and score.needs_fitting and evidence.shortlists is not None:
            pooling = fit_pooling(evidence.shortlists, labels, classes)
            stage = structs.replace(stage, pooling=pooling)
        answers, features = stage.read(evidence, power)
        return structs.replace(stage, model=fit_logistic(features, answers == labels))

    def posterior(self, evidence: Evidence, best: bool | Array) -> Posterior:
        shortlists = evidence.first(self.draws).shortlists
        assert shortlists is not None
        return self.pooling(shortlists, best)

    def read(self, evidence: Evidence, power: int) -> tuple[Array, Array]:
        """The answers, and the score's features."""
        seen, score = evidence.first(self.draws), SCORES[self.kind]
        answers = seen.answers
        if score.pools and seen.shortlists is not None:
            posterior = self.posterior(seen, self.best & ~np.isin(answers, self.kept))
            chosen = picked(seen.shortlists.classes, posterior.choice)
            answers = np.where(seen.invalid, answers, chosen)
            seen = replace(seen, posterior=posterior)
        return answers, as_columns(score.features(seen, power))

    def is_unclear(self, log_odds: Array) -> Array:
        return (self.unclear[0] < log_odds) & (log_odds < self.unclear[1])

    def __call__(self, evidence: Evidence, power: int) -> tuple[Array, Array]:
        """The answers, and the log-odds that each is right: −inf where a vote is invalid."""
        answers, features = self.read(evidence, power)
        invalid = evidence.first(self.draws).invalid
        return answers, np.where(invalid, -np.inf, self.model(features))


@dataclass(frozen=True)
class Policy:
    stages: tuple[Stage, ...]
    power: int  # the p of MaxLogit-pNorm
    shortlist: int  # how many classes it weighs; with 0, the model's answer alone
    neighbours: Neighbours | None = None
    ood_detector: OodDetector | None = None

    @property
    def draws(self) -> int:
        """The most that an image gets, besides its clean pass."""
        return self.stages[-1].draws

    @property
    def drift_features(self) -> int:
        return (
            0
            if self.ood_detector is None
            else len(IMAGE_STATISTICS) + len(self.ood_detector.arrays["widths"]) - 1
        )

    @property
    def key(self) -> str:
        """A hash of all that decides which passes an image gets. Saved work is named by it."""
        stages = {"power": self.power, "stages": self.stages, "shortlist": self.shortlist}
        digest = hashlib.sha256(encoded(stages))
        for values in self.ood_detector.arrays.values() if self.ood_detector else ():
            digest.update(values.tobytes())
        return digest.hexdigest()[:12]

    def unread(self, count: int) -> Predictions:
        return Predictions.unread(count, self.drift_features, self.shortlist)

    def begin(self, runtime: Runtime) -> Evidence:
        """The evidence of the clean pass."""
        layers = None if self.ood_detector is None else self.ood_detector.layers
        clean = runtime.clean(self.neighbours is not None, layers)
        evidence = Evidence.begun(clean, runtime.independent, self.draws, self.shortlist)
        return self._digested(evidence, runtime.matmul)

    def __call__(self, evidence: Evidence, runtime: Runtime | None = None) -> Predictions:
        """Passes that the evidence lacks come from the runtime, and are added to it."""
        *_, predictions = self.steps(evidence, runtime)
        return predictions

    def steps(self, evidence: Evidence, runtime: Runtime | None) -> Iterator[Predictions]:
        """The predictions so far, after each new pass and at the end.

        Fitting, certifying and every later decision go through this loop. Only an exported file
        has its own, around the same stages.
        """
        evidence = self._digested(evidence, np.matmul)
        predictions, rows = self._of_the_clean_pass(evidence), np.arange(len(evidence))
        for stage in self.stages:
            if not len(rows):
                break
            for _ in evidence.complete(stage.draws, rows, runtime):
                yield predictions
            seen = evidence.first(stage.draws)[rows]
            answers, log_odds = stage(seen, self.power)
            predictions.answers[rows], predictions.log_odds[rows] = answers, log_odds
            predictions.passes[rows] = 1 + stage.draws
            if seen.shortlists is not None:
                predictions.log_p[rows] = stage.posterior(seen, best=True).log_p
            if stage.draws:
                predictions.entropy[rows] = entropies(seen.votes)
            rows = rows[stage.is_unclear(log_odds)]
        yield predictions

    def _digested(self, evidence: Evidence, matmul: Product) -> Evidence:
        """With what the neighbours and the OOD detector say, in place of the columns they read."""
        shortlists = evidence.shortlists
        if self.neighbours and evidence.features is not None and shortlists is not None:
            nearness = self.neighbours.nearness(evidence.features, shortlists.classes, matmul)
            evidence = evidence.with_nearness(nearness)
        if self.ood_detector and evidence.descriptors:
            evidence = evidence.with_ood(self.ood_detector(np.hstack(evidence.descriptors), matmul))
        return evidence

    def _of_the_clean_pass(self, evidence: Evidence) -> Predictions:
        predictions = self.unread(len(evidence))
        predictions.hashes[:], predictions.model_answers[:] = evidence.hashes, evidence.answers
        predictions.model_log_odds[:], predictions.passes[:] = evidence.clean["log_odds"], 1
        if evidence.shortlists is None:
            predictions.shortlists[:, 0] = evidence.answers
            predictions.log_p[:, 0] = log_expit(evidence.clean["log_odds"])
        else:
            predictions.shortlists[:] = evidence.shortlists.classes
        if self.ood_detector is not None:
            assert evidence.ood is not None
            predictions.foreign[:] = evidence.ood.foreign
            predictions.drift_features[:] = evidence.ood.drift_features
        return predictions
