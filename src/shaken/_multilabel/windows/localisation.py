"""Rough boxes, from the scores of the windows that were looked at."""

import numpy as np
from scipy import ndimage

from shaken._multilabel.windows.pooling import areas
from shaken._stats import Array

_GRID = 32
_LEAST_SHARE_OF_PEAK = 0.5


def rough_boxes(windows: Array, seen: Array) -> Array:
    """One for each class of `seen`, which is (windows, classes).

    A place's heat is the mean score of the windows over it, in which small ones count more. The
    box surrounds the hottest place, as far as the heat stays near its peak.
    """
    centres = (np.arange(_GRID) + 0.5) / _GRID
    across, down = ((windows[:, [a]] <= centres) & (centres <= windows[:, [a + 2]]) for a in (0, 1))
    weights = (down[:, :, None] & across[:, None]).reshape(len(windows), -1).T / areas(windows)
    heat = (weights @ seen) / (weights.sum(1, keepdims=True) + 1e-12)
    return np.asarray(np.divide([_around_peak(h.reshape(_GRID, _GRID)) for h in heat.T], _GRID))


def _around_peak(heat: Array) -> tuple[int, int, int, int]:
    patches, _ = ndimage.label(heat >= _LEAST_SHARE_OF_PEAK * heat.max())
    rows, columns = ndimage.find_objects(patches)[patches.flat[heat.argmax()] - 1]
    return columns.start, rows.start, columns.stop, rows.stop
