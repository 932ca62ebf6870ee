"""What spot checks say of an error rate, however often one looks (arXiv 2110.06177, 2506.16416).

Both tests bet against a rate. If it is true, the stake ever grows 1/α-fold with a chance under α.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaln, logsumexp, rel_entr, xlog1py, xlogy

from shaken._stats import Array

_PRIOR_ERRORS = 0.7
_MOST_CHECKS = 1_000_000
# The bets on a broken promise: the factor on the odds of an error, and the share of the stake.
_FACTORS, _SHARES = np.array([1.25, 2, 3.3, 8]), np.array([0.08, 0.14, 0.66, 0.12])
_AT_THE_FIRST_CHECK = 0.15
_PATIENCE = 2000  # checks, by which half of the remaining stake has been placed


def interval(errors: float, checks: float, limit: float, level: float) -> tuple[float, float]:
    """The rates that no mixture of bets has refuted. Its prior is a beta around `limit`."""
    from scipy.optimize import brentq

    if not checks:
        return 0.0, 1.0
    first, second = _PRIOR_ERRORS, _PRIOR_ERRORS * (1 - limit) / limit
    mixed = betaln(first + errors, second + checks - errors) - betaln(first, second)

    def excess(rate: float) -> float:
        own = xlogy(errors, rate) + xlog1py(checks - errors, -rate)
        return float(mixed - own + math.log(level))

    seen, edge = errors / checks, 1e-12
    low = brentq(excess, edge, seen) if excess(edge) > 0 else 0.0
    high = brentq(excess, seen, 1 - edge) if excess(1 - edge) > 0 else 1.0
    return float(low), float(high)


@dataclass(frozen=True)
class Alarm:
    """The bets that the error has lain above the limit since some check."""

    rang: bool
    log_wealth: float  # after the last check
    suspect: bool  # whether the checks since `start` would fail a single, ordinary test
    start: int  # of the worst stretch that ends at `end`
    end: int  # where it rang, or else the number of checks


def alarm(wrong: Array, limit: float, level: float) -> Alarm:
    """Each check starts bets of its own, so that those of a bad week owe nothing to a good year."""
    count = len(wrong)
    if not count:
        return Alarm(False, 0.0, False, 0, 0)
    rates = _FACTORS * limit / (1 + (_FACTORS - 1) * limit)
    gains = np.where(wrong[:, None], np.log(rates / limit), np.log((1 - rates) / (1 - limit)))
    totals = np.vstack([np.zeros(len(rates)), np.cumsum(gains, 0)])
    unplaced = (1 - _AT_THE_FIRST_CHECK) * _PATIENCE / (_PATIENCE + np.arange(1, count + 1))
    stakes = np.log(-np.diff(unplaced, prepend=1))
    placed = np.logaddexp.accumulate(stakes[:, None] - totals[:-1], 0) + totals[1:]
    wealth = np.logaddexp(logsumexp(placed + np.log(_SHARES), 1), np.log(unplaced))
    over = np.flatnonzero(wealth >= -math.log(level))
    end = int(over[0]) + 1 if len(over) else count
    stretches = (totals[end] - totals[:end]).max(1)
    suspect = bool(stretches.max() >= -math.log(level))
    return Alarm(bool(len(over)), float(wealth[-1]), suspect, int(stretches.argmax()), end)


def checks_to_hold(
    errors: float, checks: float, rate: float, limit: float, level: float
) -> int | None:
    """About how many more, if they err at this rate."""
    more = 1
    while more <= _MOST_CHECKS:
        if interval(errors + rate * more, checks + more, limit, level)[1] <= limit:
            return more
        more = math.ceil(1.1 * more)
    return None


def checks_to_break(found: Alarm, rate: float, limit: float, level: float) -> int | None:
    growth = rel_entr(rate, limit) + rel_entr(1 - rate, 1 - limit)
    more = (-math.log(level) - found.log_wealth) / max(float(growth), 1e-12)
    return max(math.ceil(more), 1) if more <= _MOST_CHECKS else None
