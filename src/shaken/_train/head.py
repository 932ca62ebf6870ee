"""A logistic regression that is pulled towards an earlier head, and so keeps what that knew."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from shaken._arrays import Array

_LENGTH_OF_FEATURES = 20  # sets how hard it is pulled
_MOST_STEPS = 300


def fit_head(features: Array, codes: Array, weights: Array, biases: Array) -> tuple[Array, Array]:
    """New weights and biases: the earlier ones at a fitted temperature, and a change to them."""
    features = features.astype(np.float64)
    centre, earlier = features.mean(0), features @ weights.T + biases
    scale = _LENGTH_OF_FEATURES / max(np.sqrt(features.var(0).sum()), 1e-12)
    inputs = np.hstack([(features - centre) * scale, np.ones((len(features), 1))])
    rows, shape = np.arange(len(codes)), (len(biases), inputs.shape[1])

    def loss(values: Array) -> tuple[float, Array]:
        trust, change = values[0], values[1:].reshape(shape)
        log_p = log_softmax(trust * earlier + inputs @ change.T, 1)
        residual = np.exp(log_p)
        residual[rows, codes] -= 1
        slopes = np.append(np.sum(residual * earlier), residual.T @ inputs)
        moved = values - start
        return moved @ moved / 2 - log_p[rows, codes].sum(), slopes + moved

    start = np.append(1.0, np.zeros(shape))
    options = {"maxiter": _MOST_STEPS, "ftol": 1e-7}
    best = minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x
    trust, change = best[0], best[1:].reshape(shape)
    added = change[:, :-1] * scale
    return (
        (trust * weights + added).astype(np.float32),
        trust * biases + change[:, -1] - added @ centre,
    )
