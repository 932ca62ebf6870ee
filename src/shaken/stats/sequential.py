"""Bounds on the errors among the images at hand, from random checks, however often one looks.

We draw the checks ourselves, and they are all that is random here. So bursts, order and drift don't
matter. Each test bets against a claim: if that is true, the stake ever grows 1/α-fold with a chance
under α (Ville's inequality).
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, rel_entr

from shaken._arrays import Array

# The bets on a count. They are scaled by the first batch's chance, and most of the stake lies near
# that. The rest serves batches that are checked far more or less often.
_BOLDEST, _STEPS = 0.9, np.arange(-14, 50)
_STAKES = np.where(_STEPS < 0, 0.1 / 14, 2.7 / ((abs(_STEPS) + 3) * (abs(_STEPS) + 4)))
# The bets on a broken promise: the factor on the odds of an error, and the share of the stake.
_FACTORS, _SHARES = np.array([1.25, 2, 3.3, 8]), np.array([0.08, 0.14, 0.66, 0.12])
_AT_THE_FIRST_BATCH = 0.15
_PATIENCE = 2000  # checks, by which half of the remaining stake has been placed
_HALVINGS = 40
# Of an interval's chance to be wrong. The upper end gets most, as it says that a promise holds.
ABOVE, BELOW = 0.8, 0.2
# The bets of an inspection. That of 0.75 wins most where the errors are a quarter of the claim.
_BETS, _STAKES_ON_BETS = np.array([0.3, 0.55, 0.75, 0.92]), np.array([0.05, 0.2, 0.45, 0.3])
_MOST_TIMID = 0.3
_LEVEL_OF_A_POOL, _FIRST_ATTEMPT = 0.05, 0.8


def share_of_test(number: int) -> float:
    """Of the chance of a false certificate. These add up to 1, however many tests follow."""
    return 1 / (number * (number + 1))


def level_of(attempt: int) -> float:
    """The chance of a false certificate that this attempt at a pool may take. They count from 1."""
    share = _FIRST_ATTEMPT if attempt == 1 else (1 - _FIRST_ATTEMPT) * share_of_test(attempt - 1)
    return _LEVEL_OF_A_POOL * share


@dataclass(frozen=True)
class Lots:
    """`monitor`'s bound: batches whose images are each checked by a lot (arXiv 2110.06177).

    >>> lots = Lots(images=np.array([2000, 2000]), chances=np.array([0.1, 0.1]))
    >>> lots.intervals(errors=np.array([3, 1])).round(3).tolist()
    [[0.002, 0.059], [0.001, 0.034]]
    """

    images: Array
    chances: Array

    def intervals(self, errors: Array, unanswered: Array | int = 0, level: float = 0.05) -> Array:
        """After each batch, for the error among all images so far, from the errors in its checks.

        Any of them is wrong with a chance of at most `level`, whatever the `unanswered` checks are.
        """
        total = np.cumsum(self.images)
        ends = (
            self.at_least(errors, BELOW * level),
            self.at_most(errors + unanswered, ABOVE * level),
        )
        return np.where(total > 0, np.array(ends) / total.clip(1), [[0.0], [1.0]]).T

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


@dataclass(frozen=True)
class Inspection:
    """`annotate`'s bound: the answered questions about a frozen model, in the order of asking.

    The total of its errors is one fixed number. Each claim about that total says how likely the
    next random check is to be wrong, given all that people have found (arXiv 2305.06884). So people
    may stop at any time, and may label hard cases in between.

    >>> Inspection(5000, wrong=np.zeros(200, bool), random=np.ones(200, bool)).most_errors(0.05)
    94
    """

    images: int  # that it answered for
    wrong: Array
    random: Array  # whether it was drawn evenly from all that had not been asked
    boldness: float = 1.0  # scales the bets. It is at most 1, and is chosen before any check.

    def log_wealth(self, total: float) -> float:
        """Against the claim that there are so many errors. It grows with the claim."""
        return float(self.log_wealths(np.array([total]))[0])

    def log_wealths(self, totals: Array) -> Array:
        """The same for several claims."""
        found_before = (np.cumsum(self.wrong) - self.wrong)[self.random]
        unasked = self.images - np.flatnonzero(self.random)
        chances = ((totals[:, None] - found_before) / unasked).clip(0)
        bets = self.boldness * _BETS[:, None, None]
        gains = np.log1p(bets * (chances - self.wrong[self.random])).sum(2)
        return np.asarray(logsumexp(gains, 0, b=_STAKES_ON_BETS[:, None]))

    def most_errors(self, level: float) -> int:
        """The largest total that is not refuted."""
        found = int(self.wrong.sum())
        totals = range(found + 1, found + self.images - len(self.wrong) + 1)
        return found + bisect_left(totals, -np.log(level), key=self.log_wealth)

    def growth(self, rate: Array, claimed: Array) -> Array:
        """What its bets gain in a check, in nats, where errors come at this rate."""
        bets, rate, claimed = self.boldness * _BETS[:, None], rate[None], claimed[None]
        gains = rate * np.log1p(bets * (claimed - 1)) + (1 - rate) * np.log1p(bets * claimed)
        return np.asarray(gains.max(0))


def boldness_for(rate: float, claimed: float) -> float:
    """Of an inspection. Bold bets lose where the errors come nearly as often as claimed."""
    return float(np.clip((1 - rate / claimed) / _BETS[_STAKES_ON_BETS.argmax()], _MOST_TIMID, 1))
