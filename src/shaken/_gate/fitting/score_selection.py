"""Rating the scores by cross-validation, and what a change gains on labelled images.

A group of related images counts as one piece of evidence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shaken._arrays import Array
from shaken._errors import ShakenError, listed, warn
from shaken._gate.policy.evidence import POWERS, Evidence, LabelledEvidence
from shaken._gate.policy.policy import Stage
from shaken._gate.policy.scores import SCORES, PooledRefit, Score
from shaken.stats.selective import aurc
from shaken.stats.votes import fallback_classes

_RESAMPLES = 200
_SURE = 1.0  # standard errors
_FEWEST_OF_A_CLASS = 3
_BEARABLE_LOSS = 0.05  # of a class's recall
_LEAST_GAIN = 0.02  # of the simpler score's AURC


def weights_of(groups: Array) -> Array:
    """Each image's, such that a group weighs 1."""
    return np.asarray(1 / np.bincount(groups)[groups])


def z_score(gains: Array, groups: Array) -> float:
    """The mean gain in standard errors. For gains of 1, 0 and −1 this is the sign test."""
    of_groups = np.bincount(groups, gains * weights_of(groups))
    return float(of_groups.sum() / max(np.linalg.norm(of_groups), 1e-12))


@dataclass(frozen=True)
class ClassGains:
    """A value for each class. A group weighs 1 in each class that it has images of."""

    groups: Array
    summed: Array
    error: Array  # the sum's standard error

    @classmethod
    def of(cls, gains: Array, groups: Array, labels: Array, classes: int) -> "ClassGains":
        known = labels >= 0
        pairs, pair_of = np.unique((groups * classes + labels)[known], return_inverse=True)
        means, owners = np.bincount(pair_of, gains[known] * weights_of(pair_of)), pairs % classes
        return cls(
            np.bincount(owners, minlength=classes),
            np.bincount(owners, means, classes),
            np.sqrt(np.bincount(owners, means**2, classes)),
        )


def aurc_gain_error(
    scores: Array, right: Array, baseline: Array, baseline_right: Array, groups: Array
) -> float:
    """The standard error of the difference between two AURCs, by a paired bootstrap of groups."""
    random, count, gains = np.random.default_rng(0), int(groups.max()) + 1, []
    for _ in range(_RESAMPLES):
        times = np.bincount(random.integers(count, size=count), minlength=count)
        rows = np.arange(len(groups)).repeat(times[groups])
        gains.append(aurc(baseline[rows], baseline_right[rows]) - aurc(scores[rows], right[rows]))
    return float(np.std(gains))


def beats_the_model(observed: LabelledEvidence, answers: Array, by: float = _SURE) -> bool:
    """By so many standard errors."""
    return z_score(_gains(observed, answers), observed.groups) > by


def classes_to_keep(observed: LabelledEvidence, answers: Array) -> tuple[int, ...]:
    """Those that were hardly seen, or that suffer. A class loses only where it is overruled."""
    gains, groups, classes = _gains(observed, answers), observed.groups, observed.classes
    recall = ClassGains.of(gains, groups, observed.labels, classes)
    overruled = ClassGains.of(gains, groups, observed.evidence.answers, classes)
    kept = recall.groups < _FEWEST_OF_A_CLASS
    kept |= recall.summed + _SURE * recall.error < -_BEARABLE_LOSS * recall.groups
    kept |= overruled.summed + _SURE * overruled.error < 0
    return tuple(np.flatnonzero(kept).tolist())


def _gains(observed: LabelledEvidence, answers: Array) -> Array:
    model_is_right = observed.evidence.answers == observed.labels
    return np.asarray((answers == observed.labels).astype(float) - model_is_right)


@dataclass(frozen=True)
class Candidate:
    score: Score
    source: str | None  # the way of shaking
    held_out: Array  # each image's score, from a fit that did not see it
    answers: Array  # from the same fits
    right: Array

    @property
    def name(self) -> str:
        return self.score.name if self.source is None else f"{self.score.name}:{self.source}"

    @property
    def aurc(self) -> float:
        return aurc(self.held_out, self.right)


def best_power(evidence: Evidence, labels: Array) -> int:
    right = evidence.answers == labels
    areas = [aurc(scores, right) for scores in evidence.clean["normed_logit"].T]
    return POWERS[int(np.argmin(areas))]


def rate(observed: LabelledEvidence, folds: Array, best: bool) -> list[Candidate]:
    clean = observed.under(None)
    powers = {
        fold: best_power(clean[folds != fold], observed.labels[folds != fold])
        for fold in np.unique(folds).tolist()
    }
    candidates = []
    for source in (None, *_not_collapsed(observed)):
        for score in SCORES.values():
            if score.shakes == (source is not None):
                candidates.append(_rated(score, source, observed, folds, powers, best))
    return candidates


def _not_collapsed(observed: LabelledEvidence) -> list[str]:
    collapsed = [
        source
        for source in observed.sources
        if fallback_classes(
            observed.under(source).votes, observed.evidence.answers, observed.classes
        )
    ]
    if collapsed:
        warn(
            f"No score is taken from {listed(collapsed)}: the votes collapse onto a fallback class."
        )
    return [source for source in observed.sources if source not in collapsed]


def _rated(
    score: Score,
    source: str | None,
    observed: LabelledEvidence,
    folds: Array,
    powers: dict[int, int],
    best: bool,
) -> Candidate:
    # Without the wide columns, which each fold would copy.
    evidence = replace(observed.under(source), features=None, descriptors=())
    labels = observed.labels
    if not score.needs_fitting:
        answers, log_odds = Stage.unfitted(score, evidence.draws, best)(evidence, POWERS[0])
        return Candidate(score, source, log_odds, answers, answers == labels)
    scores, answers = np.zeros(len(labels)), np.zeros(len(labels), np.int64)
    for fold, power in powers.items():
        held = folds == fold
        stage = Stage.fit(score, evidence[~held], labels[~held], observed.classes, power, best)
        answers[held], scores[held] = stage(evidence[held], power)
    return Candidate(score, source, scores, answers, answers == labels)


def choose(candidates: Sequence[Candidate], groups: Array) -> Candidate:
    """Max softmax, unless another free score beats it; shaking only if it beats that."""
    free = [candidate for candidate in candidates if not candidate.score.shakes]
    shaken = [candidate for candidate in candidates if candidate.score.shakes]
    chosen = _better(free[0], free[1:], groups)
    # The score that holds the others is taken unless one clearly beats it, and not by luck.
    widest = [candidate for candidate in shaken if isinstance(candidate.score, PooledRefit)]
    if not widest:
        return chosen
    rival = _better(min(widest, key=lambda each: each.aurc), shaken, groups)
    return _better(chosen, [rival], groups)


def _better(holder: Candidate, rivals: Sequence[Candidate], groups: Array) -> Candidate:
    rival = min(rivals, key=lambda each: each.aurc, default=holder)
    gain = holder.aurc - rival.aurc
    if gain <= _LEAST_GAIN * holder.aurc:
        return holder
    error = aurc_gain_error(rival.held_out, rival.right, holder.held_out, holder.right, groups)
    return rival if gain > _SURE * error else holder


def find(candidates: Sequence[Candidate], forced: str) -> Candidate:
    """A noise and a σ in its name have already narrowed the candidates."""
    kind, layers = forced.partition(":")[0], forced.partition("@")[2]
    matching = [
        candidate
        for candidate in candidates
        if candidate.score.name == kind and layers in ("", candidate.name.partition("@")[2])
    ]
    if not matching:
        raise ShakenError(
            f"The score {forced!r} is not among the candidates: no view suits these images, or "
            "its votes collapse onto a fallback class. Lower σ, or use one of "
            f"{listed(c.name for c in candidates)}."
        )
    return min(matching, key=lambda candidate: candidate.aurc)
