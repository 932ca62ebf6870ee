"""Which reviewed images may certify, and which may train. Pure functions of arrays."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import hypergeom

from shaken._stats import Array
from shaken._stats.bounds import binomial_p

_FEWEST_FOR_A_WHOLE_REVIEW = 50  # fewer may all have been refused by chance
_FEWEST_DRIFTED, _DRIFTED_SHARE, _LATEST = 30, 1 / 3, 500
_FALSE_RESTARTS = 0.01
_MOST_FOR_THE_SAMPLE = 0.4  # of the new labels


def equally_likely(
    drawn: Array,
    chances: Array,
    judged_alone: Array,
    random: np.random.Generator,
    is_stream: bool = False,
) -> Array:
    """A mask of one batch's random images, thinned so that a score had no bearing on any.

    `chances` are those of the drawn images, and of the accepted ones; the others' are 1.
    """
    # A stream may end anywhere. A folder may be sorted, so only all of it is fair.
    whole = np.logical_and.accumulate(judged_alone)
    if (is_stream or whole.all()) and whole.sum() >= max(_FEWEST_FOR_A_WHOLE_REVIEW, drawn.sum()):
        return whole
    return np.asarray(drawn & (random.random(len(drawn)) * chances < chances.min(initial=1)))


def lasting_drift(drifted: Array) -> int | None:
    """The row from which a stream has stayed changed. A stretch that has passed is no change."""
    if not drifted.any():
        return None
    excess_from_here_on = np.cumsum((drifted - _DRIFTED_SHARE)[::-1])[::-1]
    start = int(excess_from_here_on.argmax())
    latest = drifted[start:][-_LATEST:]
    lasts = latest.sum() >= max(_FEWEST_DRIFTED, _DRIFTED_SHARE * len(latest))
    return start if lasts and excess_from_here_on[start] > 0 else None


def errors_begin(wrong: Array, batches: Array, max_error: float) -> int | None:
    """The batch from which accepted answers err too often, by independent checks of them."""

    def by_chance(since: Array) -> float:
        return float(binomial_p(np.array(np.sum(since & ~wrong)), since.sum(), 1 - max_error))

    return _clearest_change(batches, by_chance)


def growth_begins(marked: Array, batches: Array) -> int | None:
    """The batch from which a kind of image is more common. Remembered images have the batch −1."""

    def by_chance(since: Array) -> float:
        counts = hypergeom(len(marked), marked.sum(), since.sum())
        return float(counts.sf(np.sum(marked & since) - 1))

    return _clearest_change(batches, by_chance)


def _clearest_change(batches: Array, by_chance: Callable[[Array], float]) -> int | None:
    """Each batch is tried as the start, since earlier ones would hide a change in the latest."""
    starts = np.unique(batches[batches >= 0]).tolist()
    p_values = {start: by_chance(batches >= start) for start in starts}
    start: int | None = min(p_values, key=p_values.__getitem__, default=None)
    return start if start is not None and p_values[start] * len(starts) < _FALSE_RESTARTS else None


class Roles(NamedTuple):
    """Masks. The other shots of a certifying scene do neither."""

    certifies: Array
    may_train: Array


def roles_of(
    scenes: Array,
    drawn: Array,
    trained: Array,
    is_new: Array,
    labelled: Array,
    random: np.random.Generator,
) -> Roles:
    """A scene certifies or trains as a whole, and one that has ever trained never certifies.

    In bursts the lot falls on nearly every scene. So that some are left to train, each new one
    joins the sample with the same chance, which therefore stays fair.
    """

    def touched(mask: Array) -> Array:
        return np.isin(scenes, scenes[mask])

    open_to_tests = touched(drawn) & ~touched(trained)
    from_before = touched(drawn & ~is_new)
    new_labels = labelled & is_new
    taken = np.sum(new_labels & open_to_tests & ~from_before) / max(new_labels.sum(), 1)
    lots = random.random(scenes.max(initial=0) + 1)[scenes]
    in_sample = open_to_tests & (from_before | (lots * taken < _MOST_FOR_THE_SAMPLE))
    return Roles(drawn & in_sample, ~in_sample)
