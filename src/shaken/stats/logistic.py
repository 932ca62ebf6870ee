"""A small logistic model that can only rise with its features."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from shaken._arrays import Array

_LEAST_FIRST_WEIGHT = 0.01  # keeps the first feature's ranking where the labels say nothing


def log_odds(shares: Array, margin: float = 1e-7) -> Array:
    return np.asarray(logit(np.clip(np.asarray(shares, np.float64), margin, 1 - margin)))


@dataclass(frozen=True)
class Logistic:
    weights: tuple[float, ...]
    bias: float

    def __call__(self, features: Array) -> Array:
        """The log-odds. Summed row by row, so that a row's value doesn't depend on the others."""
        total: Array = (features * np.array(self.weights)).sum(1) + self.bias
        return total


def fit_logistic(features: Array, positive: Array) -> Logistic:
    from scipy.optimize import minimize

    centre, deviation = features.mean(0), features.std(0)
    deviation = np.where(deviation > 1e-9, deviation, 1.0)
    scaled = (features - centre) / deviation
    # Platt's softened targets keep the fit finite when a class is rare or absent.
    hits = int(positive.sum())
    targets = np.where(positive, (hits + 1) / (hits + 2), 1 / (len(positive) - hits + 2))

    def loss(values: Array) -> tuple[float, Array]:
        weights = values[1:]
        predicted = scaled @ weights + values[0]
        residual = expit(predicted) - targets
        total = np.sum(np.logaddexp(0, predicted) - targets * predicted) + 0.25 * weights @ weights
        return float(total), np.append(residual.sum(), residual @ scaled + 0.5 * weights)

    others = features.shape[1] - 1
    bounds = [(None, None), (_LEAST_FIRST_WEIGHT, None), *[(0, None)] * others]
    best = minimize(loss, np.full(others + 2, 0.1), jac=True, method="L-BFGS-B", bounds=bounds).x
    weights = best[1:] / deviation
    return Logistic(tuple(weights.tolist()), float(best[0] - weights @ centre))
