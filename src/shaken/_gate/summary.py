"""The figures of a gate's policy, whatever its cut."""

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict
from scipy.special import expit

from shaken._arrays import Array
from shaken._gate.certificate import CalibrationSet, Promise, accepted_at
from shaken._gate.cut_figures import CutFigures
from shaken._gate.fitting.fit import Selection
from shaken._gate.policy.evidence import LabelledEvidence
from shaken._gate.policy.policy import Policy
from shaken._gate.policy.predictions import Predictions
from shaken._gate.policy.scores import VoteEntropy
from shaken._store.run_records import EntropyWindow, Line, entropy_windows
from shaken.stats.selective import Reliability, augrc, aurc, auroc, reliability, risk_coverage
from shaken.stats.votes import NO_CLASS, entropy


def log_p_of_label(policy: Policy, labelled: LabelledEvidence, predictions: Predictions) -> Array:
    """−inf for a label outside the shortlist, and NaN where no class fits."""
    assert labelled.evidence.shortlists is not None
    places = labelled.evidence.shortlists.place_of(labelled.labels)
    log_p = policy.posterior(labelled.evidence, predictions).log_p
    missing = np.where(labelled.labels == NO_CLASS, np.nan, -np.inf)
    return np.where(places < 0, missing, log_p[np.arange(len(places)), places])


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
    accuracy: float  # of the gate's
    aurc: float
    baseline_aurc: float
    fitting_images: int
    certifying_images: int
    reliability: Reliability
    candidates: list[RatedScore]
    entropy_map: EntropyMap | None
    best_would_give: BestAnswer | None = None


def gate_figures(
    at_the_cut: CutFigures,
    selection: Selection,
    fitting_images: int,
    fresh: LabelledEvidence,
    best: BestAnswer | None,
) -> GateFigures:
    """`fresh` holds each certifying image once."""
    predictions = selection.policy(fresh.evidence)
    log_odds, right = predictions.log_odds, predictions.answers == fresh.labels
    model_is_right = predictions.model_answers == fresh.labels
    return GateFigures(
        **asdict(at_the_cut),
        score=selection.chosen.name,
        passes_per_image=float(predictions.passes.mean()),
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
            for candidate in selection.candidates
        ],
        entropy_map=_entropy_map(selection),
        best_would_give=best,
    )


def best_answer(policy: Policy, fresh: LabelledEvidence, promise: Promise) -> BestAnswer:
    predictions, shortlists = policy(fresh.evidence), fresh.evidence.shortlists
    assert shortlists is not None
    posterior = policy.posterior(fresh.evidence, predictions)
    right = shortlists.place_of(fresh.labels) == posterior.choice
    log_odds = np.where(np.isfinite(predictions.scores), posterior.log_odds, -np.inf)
    cut = CalibrationSet(log_odds, ~right, fresh.labels).threshold(promise)
    coverage = float(accepted_at(log_odds, cut).mean())
    return BestAnswer(float(right.mean()), aurc(log_odds, right), coverage)


def _entropy_map(selection: Selection) -> EntropyMap | None:
    """For the best entropy score, if any was tried."""
    from sklearn.isotonic import IsotonicRegression

    entropies = [each for each in selection.candidates if isinstance(each.score, VoteEntropy)]
    best = min(entropies, key=lambda candidate: candidate.aurc, default=None)
    if best is None:
        return None
    votes, labels = selection.observed.under(best.source).votes, selection.observed.labels
    entropy_of_each, accuracy = entropy(votes).terms, (votes == labels[:, None]).mean(1)
    falling = IsotonicRegression(increasing=False).fit(entropy_of_each, accuracy)
    steps = np.stack([falling.X_thresholds_, falling.y_thresholds_], 1).tolist()
    return EntropyMap(best.name, *entropy_windows(entropy_of_each, accuracy), steps)
