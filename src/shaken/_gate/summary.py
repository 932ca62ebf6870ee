"""The figures of a gate's procedure, whatever its cut."""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict
from scipy.special import expit

from shaken._gate.certify import Judged, Promise, accepted_at, certify, past_the_screen
from shaken._gate.cut_figures import CutFigures
from shaken._gate.evidence import Belief, Evidence
from shaken._gate.fit import Fit
from shaken._gate.policy import Outcome, Procedure
from shaken._gate.scores import VoteEntropy
from shaken._gate.screen import Screened
from shaken._gate.split import Parts
from shaken._stats import Array
from shaken._stats.entropy_map import EntropyWindow, Line, regression, windows
from shaken._stats.ranking import Reliability, augrc, aurc, auroc, reliability, risk_coverage
from shaken._stats.votes import NO_CLASS, entropy


@dataclass(frozen=True)
class Decided:
    """The fitting or the certifying images, after the gate's procedure."""

    procedure: Procedure
    labels: Array
    evidence: Evidence
    outcome: Outcome
    repeated: Array  # a mask of copies, and of groups' other shots
    screened: Screened

    @classmethod
    def by(
        cls,
        procedure: Procedure,
        evidence: Evidence,
        labels: Array,
        screened: Screened | None,
        repeated: Array | None = None,
    ) -> "Decided":
        mask = np.zeros(len(labels), bool) if repeated is None else repeated
        screened = screened or Screened.not_at_all(len(labels))
        return cls(procedure, labels, evidence, procedure(evidence), mask, screened)

    @property
    def right(self) -> Array:
        return np.asarray(self.outcome.answers == self.labels)

    @property
    def judged(self) -> Judged:
        log_odds = past_the_screen(self.outcome.log_odds, self.screened.foreign)
        return Judged(log_odds, ~self.right, self.labels, self.repeated)

    @property
    def belief(self) -> Belief:
        return self.procedure.likeliest(self.evidence, self.outcome)

    @property
    def log_p_of_label(self) -> Array:
        """−inf for a label outside the shortlist, and NaN where no class fits."""
        assert self.evidence.rivals is not None
        places = self.evidence.rivals.place_of(self.labels)
        missing = np.where(self.labels == NO_CLASS, np.nan, -np.inf)
        return np.where(places < 0, missing, self.belief.log_p[np.arange(len(places)), places])

    def without_repeats(self) -> "Decided":
        rows = ~self.repeated
        return Decided.by(
            self.procedure, self.evidence[rows], self.labels[rows], self.screened[rows]
        )


def decided_parts(fit: Fit, parts: Parts) -> tuple[Decided, Decided]:
    """For a fit whose evidence covers all of `parts.used`."""
    scouts = np.arange(len(parts.used)) < len(parts.fitting)

    def decided(rows: Array, repeated: Array | None) -> Decided:
        labels, screened = fit.observed.labels[rows], fit.screened and fit.screened[rows]
        return Decided.by(fit.procedure, fit.evidence[rows], labels, screened, repeated)

    return decided(scouts, None), decided(~scouts, parts.repeated)


class RatedScore(Struct, frozen=True):
    score: str
    free: bool
    aurc: float
    augrc: float
    auroc: float | None
    risk_coverage: list[list[float]]


class EntropyMap(Struct, frozen=True):
    """The paper's map from an image's entropy to its accuracy."""

    score: str
    windows: list[EntropyWindow]
    regression: Line | None
    monotone: list[list[float]]


class BestAnswer(Struct, frozen=True):
    """What the likeliest class would give from the same passes. An estimate, and not certified."""

    accuracy: float
    aurc: float
    coverage: float


class GateFigures(CutFigures, frozen=True, kw_only=True):
    score: str
    passes_per_image: float
    clean_accuracy: float  # of the model's own answers, as `baseline_aurc` is
    accuracy: float | None = None  # of the gate's; format 1 has none
    aurc: float
    baseline_aurc: float
    fitting_images: int
    certifying_images: int
    reliability: Reliability
    candidates: list[RatedScore]
    entropy_map: EntropyMap | None
    best_would_give: BestAnswer | None = None


def gate_figures(
    at_the_cut: CutFigures, fit: Fit, fitting_images: int, tested: Decided, best: BestAnswer | None
) -> GateFigures:
    fresh = tested.without_repeats()
    log_odds, right = fresh.outcome.log_odds, fresh.right
    model_is_right = fresh.evidence.answers == fresh.labels
    return GateFigures(
        **asdict(at_the_cut),
        score=fit.chosen.name,
        passes_per_image=float(1 + fresh.outcome.draws.mean()),
        clean_accuracy=float(model_is_right.mean()),
        accuracy=float(right.mean()),
        aurc=aurc(log_odds, right),
        baseline_aurc=aurc(fresh.evidence.clean["log_odds"], model_is_right),
        fitting_images=fitting_images,
        certifying_images=len(fresh.labels),
        reliability=reliability(expit(log_odds), right),
        candidates=[
            RatedScore(
                candidate.name,
                not candidate.score.shakes,
                candidate.aurc,
                augrc(candidate.held_out, candidate.right),
                auroc(candidate.held_out, candidate.right),
                risk_coverage(candidate.held_out, candidate.right),
            )
            for candidate in fit.candidates
        ],
        entropy_map=_entropy_map(fit),
        best_would_give=best,
    )


def best_answer(tested: Decided, promise: Promise) -> BestAnswer:
    fresh = tested.without_repeats()
    belief, rivals = fresh.belief, fresh.evidence.rivals
    assert rivals is not None
    right = rivals.place_of(fresh.labels) == belief.choice
    log_odds = np.where(np.isfinite(fresh.judged.log_odds), belief.log_odds, -np.inf)
    cut = certify(None, Judged(log_odds, ~right, fresh.labels), promise)
    coverage = float(accepted_at(log_odds, cut).mean())
    return BestAnswer(float(right.mean()), aurc(log_odds, right), coverage)


def _entropy_map(fit: Fit) -> EntropyMap | None:
    """For the best entropy score, if any was tried."""
    from sklearn.isotonic import IsotonicRegression

    entropies = [each for each in fit.candidates if isinstance(each.score, VoteEntropy)]
    best = min(entropies, key=lambda candidate: candidate.aurc, default=None)
    if best is None:
        return None
    votes, labels = fit.observed.under(best.source).votes, fit.observed.labels
    entropy_of_each, accuracy = entropy(votes).terms, (votes == labels[:, None]).mean(1)
    means = windows(entropy_of_each, accuracy)
    falling = IsotonicRegression(increasing=False).fit(entropy_of_each, accuracy)
    steps = np.stack([falling.X_thresholds_, falling.y_thresholds_], 1).tolist()
    return EntropyMap(best.name, means, regression(means), steps)
