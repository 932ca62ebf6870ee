"""Rating the scores by cross-validation, and taking one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shaken._arrays import Array
from shaken._errors import ShakenError, listed, warn
from shaken._gate.fitting.gains import aurc_gain_error
from shaken._gate.policy.evidence import POWERS, Evidence, LabelledEvidence
from shaken._gate.policy.policy import Stage
from shaken._gate.policy.scores import SCORES, PooledRefit, Score
from shaken.stats.selective import aurc
from shaken.stats.votes import fallback_classes

_LEAST_GAIN = 0.02  # of the simpler score's AURC
_SURE = 1.0  # standard errors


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


def choose(candidates: Sequence[Candidate], units: Array) -> Candidate:
    """Max softmax, unless another free score beats it; shaking only if it beats that."""
    free = [candidate for candidate in candidates if not candidate.score.shakes]
    shaken = [candidate for candidate in candidates if candidate.score.shakes]
    chosen = _better(free[0], free[1:], units)
    # The score that holds the others is taken unless one clearly beats it, and not by luck.
    widest = [candidate for candidate in shaken if isinstance(candidate.score, PooledRefit)]
    if not widest:
        return chosen
    rival = _better(min(widest, key=lambda each: each.aurc), shaken, units)
    return _better(chosen, [rival], units)


def _better(holder: Candidate, rivals: Sequence[Candidate], units: Array) -> Candidate:
    rival = min(rivals, key=lambda each: each.aurc, default=holder)
    gain = holder.aurc - rival.aurc
    if gain <= _LEAST_GAIN * holder.aurc:
        return holder
    error = aurc_gain_error(rival.held_out, rival.right, holder.held_out, holder.right, units)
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
