"""How much work is left, and whether hard cases or random checks get it done sooner.

Nothing here bears on the guarantee. A wrong forecast only costs labels.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from shaken._arrays import Array
from shaken.stats.sequential import Inspection, growth

# Before any verdict: an error's log-odds at a tie, and the logs of the slope and of floor / limit.
_EXPECTED, _DOUBT = np.array([0.0, 0.25, -2.5]), np.array([0.7, 0.35, 1.2])
_COST_OF_MIXING = 0.4  # nats, since the stake is spread over several bets
_SIZES_TRIED = 60


@dataclass(frozen=True)
class ErrorCurve:
    """The chance that an answer is wrong falls with its margin, but only to a floor."""

    offset: float
    slope: float
    floor: float

    def __call__(self, margins: Array) -> Array:
        return np.asarray(self.floor + (1 - self.floor) * expit(self.offset - self.slope * margins))

    @classmethod
    def fit(cls, margins: Array, wrong: Array, weights: Array, limit: float) -> "ErrorCurve":
        def curve(values: Array) -> ErrorCurve:
            return cls(values[0], math.exp(values[1]), float(expit(values[2] + math.log(limit))))

        def loss(values: Array) -> float:
            chances = curve(values)(margins).clip(1e-9, 1 - 1e-9)
            fit = weights @ np.log(np.where(wrong, chances, 1 - chances))
            return float(np.square((values - _EXPECTED) / _DOUBT).sum() / 2 - fit)

        return curve(minimize(loss, _EXPECTED, method="L-BFGS-B", bounds=[(-12, 12)] * 3).x)


@dataclass(frozen=True)
class Plan:
    hard_cases: int
    checks: int

    @property
    def cost(self) -> int:
        return self.hard_cases + self.checks


def cheapest_plan(chances: Array, so_far: Inspection, limit: float, level: float) -> Plan:
    """`chances` of an error are those of the open images, in the order in which they are asked."""
    count = len(chances)
    hard = np.unique(np.geomspace(1, count + 1, _SIZES_TRIED).astype(int) - 1)
    hard = hard[hard < count]
    caught, rest = np.append(0, np.cumsum(chances))[hard], count - hard
    rates = (chances.sum() - caught) / rest
    checks = np.zeros(len(hard))
    for _ in range(4):  # each check leaves one image less to the model, and so allows fewer errors
        allowed = np.maximum(limit * (rest - checks) + 0.5, 1) + rates * checks
        totals = so_far.wrong.sum() + caught + allowed
        lacking = _COST_OF_MIXING - math.log(level) - np.array(list(map(so_far.log_wealth, totals)))
        claimed = (allowed - rates * checks / 2) / (rest - checks / 2)
        gains = growth(rates, claimed.clip(max=1)).clip(1e-9)
        checks = np.clip(lacking / gains, 1, rest)
    costs = hard + checks
    if not count or costs.min() >= 0.95 * count:
        return Plan(count, 0)
    return Plan(int(hard[costs.argmin()]), math.ceil(checks[costs.argmin()]))
