"""The figures of a calibration and of a triage."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct, field
from scipy.special import expit

from shaken._stats import Array
from shaken._stats.bounds import upper_bound
from shaken._stats.certify import Judged, Promise, accepted_at, certify, images_needed, lowest_error
from shaken._stats.evidence import Evidence
from shaken._stats.fitting import Fit, Observed
from shaken._stats.procedure import Outcome
from shaken._stats.ranking import Reliability, augrc, aurc, auroc, reliability, risk_coverage
from shaken._stats.scores import VoteEntropy
from shaken._stats.stability import EntropyWindow, Line, regression, windows
from shaken._stats.votes import entropy


@dataclass(frozen=True)
class Decided:
    """The fitting or the certifying images, after the gate's procedure."""

    labels: Array
    evidence: Evidence
    outcome: Outcome
    repeated: Array | None = None  # a mask of copies, and of groups' other shots

    @property
    def right(self) -> Array:
        return np.asarray(self.evidence.answers == self.labels)

    @property
    def judged(self) -> Judged:
        return Judged(self.outcome.log_odds, ~self.right, self.labels, self.repeated)

    def without_repeats(self) -> "Decided":
        if self.repeated is None:
            return self
        rows = ~self.repeated
        return Decided(self.labels[rows], self.evidence[rows], self.outcome[rows])


class ClassMisses(Struct, frozen=True):
    """A miss is an image of the class that is accepted as another class."""

    name: str = field(name="class")
    images: int
    coverage: float | None
    misses: int
    miss_rate: float | None
    miss_bound: float
    max_miss: float | None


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


class Repeats(Struct, frozen=True):
    """What each reading of repeated images would accept by itself, of the distinct ones."""

    images: int
    coverage_if_accidental: float
    coverage_if_traffic: float


class GateFigures(Struct, frozen=True, kw_only=True):
    certified: bool
    max_error: float
    max_miss: dict[str, float]
    confidence: float
    coverage: float
    score: str
    accepted: int
    error: float | None
    least_p_correct: float | None
    passes_per_image: float
    clean_accuracy: float
    aurc: float
    baseline_aurc: float
    fitting_images: int
    certifying_images: int
    lowest_certifiable_error: float | None
    labels_needed: int | None
    reliability: Reliability
    classes: list[ClassMisses]
    candidates: list[RatedScore]
    entropy_map: EntropyMap | None
    repeats: Repeats | None = None


def gate_figures(
    observed: Observed,
    fit: Fit,
    fitted: Decided,
    tested: Decided,
    cut: float | None,
    promise: Promise,
    names: Sequence[str],
) -> GateFigures:
    fresh = tested.without_repeats()
    log_odds, right = fresh.outcome.log_odds, fresh.right
    accepted = accepted_at(log_odds, cut)
    lowest = needed = None
    if cut is None:
        lowest = lowest_error(fitted.judged, tested.judged, promise)
        needed = _labels_needed(fitted.judged, fresh.judged, promise)
    return GateFigures(
        certified=cut is not None,
        max_error=promise.max_error,
        max_miss={names[label]: rate for label, rate in promise.max_miss.items()},
        confidence=promise.confidence,
        coverage=float(accepted.mean()),
        score=fit.chosen.name,
        accepted=int(accepted.sum()),
        error=float(1 - right[accepted].mean()) if accepted.any() else None,
        least_p_correct=None if cut is None else float(expit(cut)),
        passes_per_image=float(1 + fresh.outcome.draws.mean()),
        clean_accuracy=float(right.mean()),
        aurc=aurc(log_odds, right),
        baseline_aurc=aurc(fresh.evidence.clean["log_odds"], right),
        fitting_images=len(fitted.labels),
        certifying_images=len(fresh.labels),
        lowest_certifiable_error=lowest,
        labels_needed=needed,
        reliability=reliability(expit(log_odds), right),
        classes=_class_misses(fresh, accepted, promise, names),
        candidates=[
            RatedScore(
                candidate.name,
                not candidate.score.shakes,
                candidate.aurc,
                augrc(candidate.held_out, fitted.right),
                auroc(candidate.held_out, fitted.right),
                risk_coverage(candidate.held_out, fitted.right),
            )
            for candidate in fit.candidates
        ],
        entropy_map=_entropy_map(observed, fit),
        repeats=_repeats(fitted.judged, tested.judged, promise),
    )


def _repeats(fitted: Judged, tested: Judged, promise: Promise) -> Repeats | None:
    if len(readings := tested.readings()) < 2:
        return None
    distinct, traffic = readings
    shares = [accepted_at(distinct.log_odds, certify(fitted, each, promise)) for each in readings]
    return Repeats(len(traffic.labels) - len(distinct.labels), *np.mean(shares, 1).tolist())


def _labels_needed(fitted: Judged, fresh: Judged, promise: Promise) -> int | None:
    both = fitted.joined(fresh)
    certifying = images_needed(both, promise, len(fresh.labels))
    if certifying is None:
        return None
    return int(float(f"{certifying * len(both.labels) / len(fresh.labels):.2g}"))


def _class_misses(
    fresh: Decided, accepted: Array, promise: Promise, names: Sequence[str]
) -> list[ClassMisses]:
    images = np.bincount(fresh.labels, minlength=len(names)).tolist()
    passed = np.bincount(fresh.labels[accepted], minlength=len(names)).tolist()
    missed = np.bincount(fresh.labels[accepted & ~fresh.right], minlength=len(names)).tolist()
    return [
        ClassMisses(
            name,
            images[at],
            passed[at] / images[at] if images[at] else None,
            missed[at],
            missed[at] / images[at] if images[at] else None,
            upper_bound(missed[at], images[at], promise.confidence),
            promise.max_miss.get(at),
        )
        for at, name in enumerate(names)
    ]


def _entropy_map(observed: Observed, fit: Fit) -> EntropyMap | None:
    """For the best entropy score, if any was tried."""
    from sklearn.isotonic import IsotonicRegression

    entropies = [each for each in fit.candidates if isinstance(each.score, VoteEntropy)]
    best = min(entropies, key=lambda candidate: candidate.aurc, default=None)
    if best is None or best.setting is None:
        return None
    votes = observed.shaken[best.setting].votes
    entropy_of_each, accuracy = entropy(votes).terms, (votes == observed.labels[:, None]).mean(1)
    means = windows(entropy_of_each, accuracy)
    falling = IsotonicRegression(increasing=False).fit(entropy_of_each, accuracy)
    steps = np.stack([falling.X_thresholds_, falling.y_thresholds_], 1).tolist()
    return EntropyMap(best.name, means, regression(means), steps)
