"""Finite-sample tests and bounds."""

import numpy as np
from scipy.special import betainc, betaincinv, rel_entr

from shaken._stats import Array


def binomial_p(errors: Array, trials: Array, rate: float) -> Array:
    """The chance of so few errors if their true rate were `rate`. Counts may be fractions."""
    spare = np.asarray(trials - errors, np.float64)
    return np.where(spare > 0, betainc(spare.clip(1e-9), errors + 1, 1 - rate), 1.0)


def upper_bound(errors: int, trials: int, confidence: float) -> float:
    """Clopper and Pearson's, one-sided."""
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
    for at, p_value in enumerate(p_values):
        level += levels[at]
        passed[at] = level > 0 and p_value <= level
        level *= passed[at]
    return passed


def wilson(hits: int, count: int) -> tuple[float, float]:
    """The 95% interval for a share."""
    z = 1.959963984540054
    centre, reach = hits + z**2 / 2, z * (hits * (count - hits) / count + z**2 / 4) ** 0.5
    return max((centre - reach) / (count + z**2), 0.0), min((centre + reach) / (count + z**2), 1.0)
