"""What a change gains on labelled images, and where a gate may overrule the model.

A group of related images counts as one piece of evidence.
"""

from dataclasses import dataclass

import numpy as np

from shaken._arrays import Array
from shaken._gate.policy.evidence import LabelledEvidence
from shaken.stats.selective import aurc

_RESAMPLES = 200
_SURE = 1.0  # standard errors
_FEWEST_OF_A_CLASS = 3
_BEARABLE_LOSS = 0.05  # of a class's recall


def weights_of(units: Array) -> Array:
    """Each image's, such that a unit weighs 1."""
    return np.asarray(1 / np.bincount(units)[units])


def z_score(gains: Array, units: Array) -> float:
    """The mean gain in standard errors. For gains of 1, 0 and −1 this is the sign test."""
    of_units = np.bincount(units, gains * weights_of(units))
    return float(of_units.sum() / max(np.linalg.norm(of_units), 1e-12))


@dataclass(frozen=True)
class ClassGains:
    """A value for each class. A unit weighs 1 in each class that it has images of."""

    units: Array
    summed: Array
    error: Array  # the sum's standard error

    @classmethod
    def of(cls, gains: Array, units: Array, labels: Array, classes: int) -> "ClassGains":
        known = labels >= 0
        pairs, pair_of = np.unique((units * classes + labels)[known], return_inverse=True)
        means, owners = np.bincount(pair_of, gains[known] * weights_of(pair_of)), pairs % classes
        return cls(
            np.bincount(owners, minlength=classes),
            np.bincount(owners, means, classes),
            np.sqrt(np.bincount(owners, means**2, classes)),
        )


def aurc_gain_error(
    scores: Array, right: Array, baseline: Array, baseline_right: Array, units: Array
) -> float:
    """The standard error of the difference between two AURCs, by a paired bootstrap of units."""
    random, count, gains = np.random.default_rng(0), int(units.max()) + 1, []
    for _ in range(_RESAMPLES):
        times = np.bincount(random.integers(count, size=count), minlength=count)
        rows = np.arange(len(units)).repeat(times[units])
        gains.append(aurc(baseline[rows], baseline_right[rows]) - aurc(scores[rows], right[rows]))
    return float(np.std(gains))


def beats_the_model(observed: LabelledEvidence, answers: Array, by: float = _SURE) -> bool:
    """By so many standard errors."""
    return z_score(_gains(observed, answers), observed.units) > by


def classes_to_keep(observed: LabelledEvidence, answers: Array) -> tuple[int, ...]:
    """Those that were hardly seen, or that suffer. A class loses only where it is overruled."""
    gains, units, classes = _gains(observed, answers), observed.units, observed.classes
    recall = ClassGains.of(gains, units, observed.labels, classes)
    overruled = ClassGains.of(gains, units, observed.evidence.answers, classes)
    kept = recall.units < _FEWEST_OF_A_CLASS
    kept |= recall.summed + _SURE * recall.error < -_BEARABLE_LOSS * recall.units
    kept |= overruled.summed + _SURE * overruled.error < 0
    return tuple(np.flatnonzero(kept).tolist())


def _gains(observed: LabelledEvidence, answers: Array) -> Array:
    model_is_right = observed.evidence.answers == observed.labels
    return np.asarray((answers == observed.labels).astype(float) - model_is_right)
