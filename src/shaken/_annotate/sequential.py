"""How many of a frozen model's answers can still be wrong, by checks without replacement.

The total of its errors is one fixed number. Each claim about that total says how likely the next
random check is to be wrong, given all that people have found, by whatever way. We bet against each
claim (arXiv 2305.06884), so people may stop at any time, and may label hard cases in between.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from shaken._stats import Array

# A bet of 0.75 wins most where the errors are a quarter of what is claimed.
_BETS, _STAKES = np.array([0.3, 0.55, 0.75, 0.92]), np.array([0.05, 0.2, 0.45, 0.3])
_LEVEL, _FIRST_SHARE = 0.05, 0.8


def level_of(attempt: int) -> float:
    """The chance of a false certificate that this attempt may take. They count from 1."""
    return _LEVEL * (
        _FIRST_SHARE if attempt == 1 else (1 - _FIRST_SHARE) / (attempt * (attempt - 1))
    )


@dataclass(frozen=True)
class Inspection:
    """The answered questions about a frozen model, in the order in which they were asked."""

    images: int  # that it answered for
    wrong: Array
    random: Array  # whether it was drawn evenly from all that had not been asked

    def log_wealth(self, total: float) -> float:
        """Against the claim that there are so many errors. It grows with the claim."""
        found_before = np.cumsum(self.wrong) - self.wrong
        chances = ((total - found_before) / (self.images - np.arange(len(self.wrong)))).clip(0)
        gains = np.log1p(np.outer((chances - self.wrong)[self.random], _BETS)).sum(0)
        return float(logsumexp(gains, b=_STAKES))

    def most_errors(self, level: float) -> int:
        """The largest total that is not refuted."""
        found = int(self.wrong.sum())
        totals = range(found + 1, found + self.images - len(self.wrong) + 1)
        return found + bisect_left(totals, -np.log(level), key=self.log_wealth)


def growth(rate: Array, claimed: Array) -> Array:
    """What the bets gain in a check, in nats, where errors come at this rate."""
    bets, rate, claimed = _BETS[:, None], rate[None], claimed[None]
    gains = rate * np.log1p(bets * (claimed - 1)) + (1 - rate) * np.log1p(bets * claimed)
    return np.asarray(gains.max(0))
