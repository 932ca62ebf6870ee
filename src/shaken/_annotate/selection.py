"""Which images are worth a person's time, and whether hard cases or checks end the work sooner.

Nothing here bears on the guarantee. A poor choice or a wrong forecast only costs labels.
"""

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from shaken._arrays import Array
from shaken.stats.sequential import Inspection, boldness_for

_MOST_CLUSTERED, _COMPONENTS = 10_000, 32
_CANDIDATES_A_QUESTION, _MOST_SPREAD = 3, 1000
# Before any label: an error's log-odds at a tie, and the logs of the slope and of floor / limit.
_EXPECTED, _DOUBT = np.array([0.0, 0.25, -2.5]), np.array([0.7, 0.35, 1.2])
_COST_OF_MIXING = 0.4  # nats, since the stake is spread over several bets
_SIZES_TRIED = 60
UNCHECKED = Inspection(0, np.zeros(0, bool), np.zeros(0, bool))


def diverse_sample(sketches: Array, count: int, seed: int) -> Array:
    """The rows nearest to the centres of so many clusters, in a random order."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    random = np.random.default_rng(seed)
    rows = random.permutation(len(sketches))[:_MOST_CLUSTERED]
    points = sketches[rows].astype(np.float32)
    points = _directions(points - points.mean(1, keepdims=True))  # whatever their exposure
    points -= points.mean(0)
    points = points @ np.linalg.eigh(points.T @ points)[1][:, -_COMPONENTS:]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # copies
        clusters = KMeans(min(count, len(rows)), n_init=1, max_iter=20, random_state=seed)
        nearest = clusters.fit_transform(points).argmin(0)
    return np.asarray(random.permutation(np.unique(rows[nearest])))


def question_order(margins: Array, features: Array | None, count: int) -> Array:
    """The least sure first. Among the first `count`, near copies of an earlier one have to wait."""
    order = np.argsort(margins, kind="stable")
    count = min(count, _MOST_SPREAD, len(order) // _CANDIDATES_A_QUESTION)
    if features is None or count < 2:
        return order
    candidates = order[: _CANDIDATES_A_QUESTION * count]
    points = _directions(features[candidates].astype(np.float32) - features[candidates].mean(0))
    distances = (1 - points @ points.T).clip(1e-6)
    # About as far as an image's neighbours lie once all these questions are spread evenly.
    usual = np.median(np.sort(distances, 1)[:, min(4 * _CANDIDATES_A_QUESTION, count)])
    worth = np.exp(-margins[candidates].clip(max=30) / 2)
    novelty, picked = np.ones(len(candidates)), []
    for _ in range(count):
        picked.append(int(np.argmax(worth * novelty)))
        novelty = np.minimum(novelty, distances[picked[-1]] / usual)
        novelty[picked[-1]] = -1
    return np.append(candidates[picked], order[~np.isin(order, candidates[picked])])


def _directions(points: Array) -> Array:
    return np.asarray(points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-12))


@dataclass(frozen=True)
class ErrorCurve:
    """The chance that an answer is wrong falls with its margin, but only to a floor."""

    offset: float
    slope: float
    floor: float

    def __call__(self, margins: Array) -> Array:
        return np.asarray(self.floor + (1 - self.floor) * expit(self.offset - self.slope * margins))

    def after(self, before: Array, now: Array, differs: Array) -> "ErrorCurve":
        """For a later model, from both models' margins, and where their answers differ.

        The floor is made of sure errors. The later one has mended those on which it is sure too.
        """
        both_sure = self.floor**2 / (self(before) * self(now))
        return replace(self, floor=max(self.floor - float(np.mean(both_sure * differs)), 0.0))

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
    boldness: float = 1.0  # that suits the bets on those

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
        lacking = _COST_OF_MIXING - math.log(level) - so_far.log_wealths(totals)
        claimed = (allowed - rates * checks / 2) / (rest - checks / 2)
        gains = so_far.growth(rates, claimed.clip(max=1)).clip(1e-9)
        checks = np.clip(lacking / gains, 1, rest)
    costs = hard + checks
    if not count or costs.min() >= 0.95 * count:
        return Plan(count, 0)
    at = costs.argmin()
    return Plan(int(hard[at]), math.ceil(checks[at]), boldness_for(rates[at], claimed[at]))
