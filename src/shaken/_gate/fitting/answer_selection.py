"""Where a gate may overrule the model, judged by `answers` from fits that did not see the image."""

import numpy as np

from shaken._arrays import Array
from shaken._gate.fitting.gains import ClassGains, z_score
from shaken._gate.policy.evidence import LabelledEvidence

_SURE = 1.0  # standard errors
_FEWEST_OF_A_CLASS = 3
_BEARABLE_LOSS = 0.05  # of a class's recall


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
