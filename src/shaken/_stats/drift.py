"""Whether new scores still look like those of the calibration images."""

import numpy as np
from scipy.special import kolmogorov

from shaken._stats import Array

FEWEST_IMAGES = 30

_LEVEL = 0.001
_LEAST_DISTANCE = 0.05  # with enough images, any harmless difference is significant


def distance(new: Array, known: Array) -> float:
    """Kolmogorov and Smirnov's, on scores rounded so that float noise breaks no tie."""
    new, known = np.sort(new.round(4)), np.sort(known.round(4))
    both = np.concatenate([new, known])
    below = [np.searchsorted(sample, both, "right") / len(sample) for sample in (new, known)]
    return float(np.abs(below[0] - below[1]).max())


def has_drifted(new: Array, known: Array) -> bool:
    if len(new) < FEWEST_IMAGES:
        return False
    apart = distance(new, known)
    size = len(new) * len(known) / (len(new) + len(known))
    return bool(apart > _LEAST_DISTANCE and kolmogorov(size**0.5 * apart) < _LEVEL)
