"""Finite-sample tests and bounds."""

import math
from bisect import bisect_left
from itertools import pairwise

import numpy as np
from scipy.special import betainc, betaincinv, rel_entr

from shaken._arrays import Array
from shaken._errors import ShakenError, require_share


def binomial_p(errors: Array | int, trials: Array | int, rate: float) -> Array:
    """The chance of so few errors if their true rate were `rate`. Counts may be fractions."""
    spare = np.asarray(trials - errors, np.float64)
    return np.where(spare > 0, betainc(spare.clip(1e-9), errors + 1, 1 - rate), 1.0)


def images_needed(errors: int, rate: float, level: float) -> int:
    """The fewest images among which so many errors show that their rate is under `rate`."""
    counts = range(round((2 * errors + 50 - 2 * math.log(level)) / rate))
    return bisect_left(counts, True, key=lambda n: float(binomial_p(errors, n, rate)) <= level)


def upper_bound(errors: int, trials: int, confidence: float) -> float:
    """The highest error rate that these counts leave open (Clopper and Pearson, one-sided).

    >>> round(upper_bound(0, 100, 0.95), 4)
    0.0295
    """
    require_share("confidence", confidence)
    if not (0 <= errors <= trials and errors % 1 == 0):
        raise ShakenError(f"errors must be a count of at most {trials} trials, not {errors!r}.")
    return 1.0 if errors >= trials else float(betaincinv(errors + 1, trials - errors, confidence))


def bounded_mean_p(losses: Array, trials: Array, rate: float) -> Array:
    """As `binomial_p`, for a sum of losses in [0, 1]: Hoeffding–Bentkus (Bates et al., 2021)."""
    mean = np.minimum(losses / np.maximum(trials, 1), rate)
    hoeffding = np.exp(-trials * (rel_entr(mean, rate) + rel_entr(1 - mean, 1 - rate)))
    bentkus = np.e * binomial_p(np.ceil(losses - 1e-9).clip(0), trials, rate)
    return np.asarray(np.minimum(hoeffding, bentkus))


def passed_in_turn(p_values: Array, levels: Array) -> Array:
    """Which tests pass, with a chance of at most `levels.sum()` that any passes wrongly.

    Wiens's fallback procedure: a test that passes hands its level on to the next.
    """
    passed, level = np.zeros(len(p_values), bool), 0.0
    for start, end in pairwise([*np.flatnonzero(levels), len(levels)]):
        level += levels[start]
        passed[start:end] = np.logical_and.accumulate(p_values[start:end] <= level)
        level *= passed[end - 1]
    return passed


def wilson(hits: int, count: int) -> tuple[float, float]:
    """The 95% interval for a share."""
    z = 1.959963984540054
    centre, reach = hits + z**2 / 2, z * (hits * (count - hits) / count + z**2 / 4) ** 0.5
    return max((centre - reach) / (count + z**2), 0.0), min((centre + reach) / (count + z**2), 1.0)
