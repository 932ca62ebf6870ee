"""What spot checks say of the images that they were drawn from, however often one looks.

Each image is drawn by a lot of its own, and the lots are all that is random here. So bursts, order
and drift don't matter. Each test bets against a claim: if that is true, the stake ever grows
1/α-fold with a chance under α (Ville's inequality; arXiv 2110.06177, 2506.16416).
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, rel_entr

from shaken._stats import Array

# The bets on a count. They are scaled by the first batch's chance, and most of the stake lies near
# that. The rest serves batches that are checked far more or less often.
_BOLDEST, _STEPS = 0.9, np.arange(-14, 50)
_STAKES = np.where(_STEPS < 0, 0.1 / 14, 2.7 / ((abs(_STEPS) + 3) * (abs(_STEPS) + 4)))
# The bets on a broken promise: the factor on the odds of an error, and the share of the stake.
_FACTORS, _SHARES = np.array([1.25, 2, 3.3, 8]), np.array([0.08, 0.14, 0.66, 0.12])
_AT_THE_FIRST_BATCH = 0.15
_PATIENCE = 2000  # checks, by which half of the remaining stake has been placed
_HALVINGS = 40


@dataclass(frozen=True)
class Lots:
    """Batches of images, each of which was drawn with its batch's chance."""

    images: Array
    chances: Array

    @property
    def _bets(self) -> Array:
        first = next((chance for chance in self.chances[self.images > 0] if chance), 1.0)
        return np.asarray(_BOLDEST * first * 2.0 ** (-_STEPS / 2))

    def at_most(self, found: Array, level: float) -> Array:
        """After each batch: a bound on how many images so far are of a kind that was `found`."""
        chances = self.chances[:, None]
        # Where a bet is too bold for a batch, the rest of it takes every image to be of the kind.
        placed = np.minimum(self._bets, _BOLDEST * chances)
        costs = -np.log1p(-placed / chances.clip(1e-300)) * found[:, None]
        lost = np.cumsum(costs + (self._bets - placed) * self.images[:, None], 0)
        total = np.cumsum(self.images)
        return _first_refuted(-lost, self._bets, level, np.cumsum(found), total)

    def at_least(self, found: Array, level: float) -> Array:
        gains = np.log1p(3 * self._bets / self.chances[:, None].clip(1e-300)) * found[:, None]
        total = np.cumsum(self.images)
        return _first_refuted(np.cumsum(gains, 0), -3 * self._bets, level, total, np.cumsum(found))


def _first_refuted(
    log_wealth: Array, slopes: Array, level: float, near: Array, far: Array
) -> Array:
    """The count from which on the bets win, on the way from `near` to `far`, or else `far`."""
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        wealth = np.exp((log_wealth + slopes * middle[:, None]).clip(-100, 100)) @ _STAKES
        refuted = wealth >= 1 / level
        near, far = np.where(refuted, near, middle), np.where(refuted, middle, far)
    return far


@dataclass(frozen=True)
class Alarm:
    """The bets that the error has lain above the limit since some batch."""

    rang: bool
    log_wealth: float  # after the last batch
    suspect: bool  # whether the worst stretch would fail a single, ordinary test
    stretch: range  # of batches: the worst of all if it rang, and else of those that end last


def alarm(errors: Array, checks: Array, expected: Array, limit: float, level: float) -> Alarm:
    """Each batch starts bets of its own, so that a long good run can't hide a short bad one.

    Their stake follows the `expected` numbers of checks, which are known before the lots are.
    """
    rates = _FACTORS * limit / (1 + (_FACTORS - 1) * limit)
    gains = np.outer(errors, np.log(rates / limit))
    gains += np.outer(checks - errors, np.log((1 - rates) / (1 - limit)))
    totals = np.vstack([np.zeros(len(rates)), np.cumsum(gains, 0)])
    so_far = np.cumsum(expected)
    unplaced = np.where(so_far > 0, (1 - _AT_THE_FIRST_BATCH) * _PATIENCE / (_PATIENCE + so_far), 1)
    stakes = np.log(-np.diff(unplaced, prepend=1) + 1e-300)
    placed = np.logaddexp.accumulate(stakes[:, None] - totals[:-1], 0) + totals[1:]
    wealth = np.logaddexp(logsumexp(placed + np.log(_SHARES), 1), np.log(unplaced))
    rang = bool(wealth.max() >= -math.log(level))
    rises = (totals[1:] - np.minimum.accumulate(totals[:-1])).max(1)
    end = 1 + int(rises.argmax()) if rang else len(errors)
    start = end - 1 - int((totals[end] - totals[:end]).max(1)[::-1].argmax())
    suspect = bool(rises[end - 1] >= -math.log(level))
    return Alarm(rang, float(wealth[-1]), suspect, range(start, end))


def checks_to_break(found: Alarm, rate: float, limit: float, level: float) -> float:
    """About how many more, if they err at this rate."""
    growth = rel_entr(rate, limit) + rel_entr(1 - rate, 1 - limit)
    return max((-math.log(level) - found.log_wealth) / max(float(growth), 1e-12), 1)
