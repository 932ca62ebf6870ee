"""Kneedle (Satopää et al., 2011) on each row's sorted scores, for all rows at once."""

import numpy as np
from numpy.typing import ArrayLike

from shaken._arrays import Array, checked
from shaken._errors import ShakenError

NO_KNEE = -1
TRUSTED_TOP_SCORE = 0.35

_CELLS_AT_ONCE = 2**16


def knee(scores: ArrayLike) -> Array:
    """Method 3: the knee of each picture's scores, as an index into them when sorted ascending.

    The classes after that index are present, and -1 means that there is no knee. `scores` is
    (pictures, classes), or one picture's. This is kneed's convex, increasing curve with S = 1 and
    `online=True`.

    >>> int(knee([0, 0, 0, 0, 0, 0, 0.25, 0.25, 0.25, 0.25]))
    5
    """
    given = checked("the scores", scores, float)
    table = np.atleast_2d(given)
    if table.ndim != 2 or table.shape[1] < 2:
        raise ShakenError(f"Scores must be (rows, two or more classes), not {given.shape}.")
    if not np.isfinite(table).all():
        row = np.flatnonzero(~np.isfinite(table).all(1))[0]
        raise ShakenError(f"Row {row} of the scores holds infinity. Fix or drop it.")
    parts = np.array_split(table, table.size // _CELLS_AT_ONCE + 1)
    return np.concatenate([_knees(np.sort(part, 1)) for part in parts]).reshape(given.shape[:-1])


def _knees(ranked: Array) -> Array:
    count = ranked.shape[1]
    span = ranked[:, -1:] - ranked[:, :1]
    height = (ranked - ranked[:, :1]) / np.where(span > 0, span, 1)
    # Turned half round, the curve is concave, and its knee is a peak above the diagonal.
    along = (1 - np.arange(count) / (count - 1))[::-1]
    lead = (1 - height)[:, ::-1] - along
    padded = np.concatenate([lead[:, :1], lead, lead[:, -1:]], 1)
    peak = (lead >= padded[:, :-2]) & (lead >= padded[:, 2:])
    trough = (lead <= padded[:, :-2]) & (lead <= padded[:, 2:])
    last_peak = np.maximum.accumulate(np.where(peak, np.arange(count), -1), 1)
    last_trough = np.maximum.accumulate(np.where(trough, np.arange(count), -1), 1)
    # A peak is a knee if the lead falls a whole step below it before the next trough.
    floor = np.take_along_axis(lead, last_peak, 1) - np.abs(np.diff(along).mean())
    fallen = (last_peak > last_trough)[:, :-1] & (lead[:, 1:] < floor[:, :-1])
    found = np.where(fallen, last_peak[:, :-1], -1).max(1, initial=-1)
    return np.where((found >= 0) & (span[:, 0] > 0), count - 1 - found, NO_KNEE)


def above_knee(scores: Array, knees: Array) -> Array:
    """Which classes Method 3 names. A score that ties with the knee's is not above it."""
    return np.asarray(scores > np.take_along_axis(np.sort(scores, 1), knees[:, None], 1))
