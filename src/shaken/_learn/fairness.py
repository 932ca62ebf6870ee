"""Which reviewed images may certify, and which may train. Pure functions of arrays."""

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
    drawn: Array, chances: Array, judged_alone: Array, random: np.random.Generator
) -> Array:
    """A mask of one batch's random images, thinned so that a score had no bearing on any.

    `chances` are those of the drawn images, and of the accepted ones; the others' are 1.
    """
    if len(drawn) >= _FEWEST_FOR_A_WHOLE_REVIEW and judged_alone.all():
        return np.ones(len(drawn), bool)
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


def errs_too_often(wrong: Array, max_error: float) -> bool:
    """By independent checks of accepted answers."""
    right, checks = np.sum(~wrong), np.array(len(wrong))
    return bool(binomial_p(right, checks, 1 - max_error) < _FALSE_RESTARTS)


def has_grown(earlier: Array, now: Array) -> bool:
    """Whether a kind of image, marked in two fair samples, has become more common."""
    by_chance = hypergeom(len(earlier) + len(now), earlier.sum() + now.sum(), len(now))
    return bool(len(earlier) and len(now) and by_chance.sf(now.sum() - 1) < _FALSE_RESTARTS)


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
