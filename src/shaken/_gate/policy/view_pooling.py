"""All passes over an image, and its neighbours, -> a probability for each of its likely classes."""

import numpy as np
from msgspec import Struct

from shaken._arrays import Array, log_softmax, looked_up, picked, replaced
from shaken._gate.policy.evidence import Posterior, Shortlists, tamed
from shaken._gate.policy.neighbours import KINDS

_MOST_OFFSETS = 100  # with more classes, none has the labels for an offset of its own
_PULL_ON_WEIGHTS, _PULL_ON_OFFSETS = 1.0, 20.0  # towards the plain mean


class ViewPooling(Struct, frozen=True):
    """log p(class) = Σ weight · feature(class) + offset(class), normalised over the shortlist.

    Without weights it is the plain mean of the passes' probabilities.
    """

    weights: dict[str, float] = {}
    offsets: list[float] = []

    def __call__(self, shortlists: Shortlists, best: bool | Array) -> Posterior:
        """The answer is the likeliest class where `best` is true, and else the model's own."""
        if self.weights:
            features = _features(shortlists)
            first, *others = (weight * features[name] for name, weight in self.weights.items())
            total = sum(others, first)
            if self.offsets:
                total = total + looked_up(np.array(self.offsets), shortlists.classes)
            log_p, rest = log_softmax(total), np.zeros(1)
        else:
            log_p = _log_of_mean(shortlists.passes["log_p"])
            rest = np.exp(_log_of_mean(shortlists.passes["log_p_of_the_rest"]))
        choice = np.where(best, log_p.argmax(1), 0)
        against = replaced(np.exp(log_p), choice[:, None], 0).sum(1) + rest + 1e-30
        return Posterior(log_p, choice, picked(log_p, choice) - np.log(against))


def _log_of_mean(log_p: Array) -> Array:
    mean: Array = np.log(np.exp(log_p.astype(np.float64)).mean(1))
    return mean


def _features(shortlists: Shortlists) -> dict[str, Array]:
    """(images, shortlist) for each name."""
    log_p = shortlists.passes["log_p"]
    found = {
        "mean_probability": tamed(_log_of_mean(log_p)),
        "mean_normed_logit": shortlists.passes["normed_logits"].mean(1, np.float64),
    }
    if log_p.shape[1] > 1:
        found["mean_logit"] = tamed(log_p).mean(1)
        found["clean_logit"] = tamed(log_p[:, 0])
    if shortlists.nearness is not None:
        found |= zip(KINDS, np.moveaxis(shortlists.nearness.astype(np.float64), 2, 0), strict=True)
    return found


def fit_pooling(shortlists: Shortlists, labels: Array, classes: int) -> ViewPooling:
    """By the likelihood of the labels: a conditional logit model with a ridge."""
    from scipy.optimize import minimize

    places = shortlists.place_of(labels)
    shortlists, places = shortlists[places >= 0], places[places >= 0]
    if not len(places):
        return ViewPooling()
    named, rows = _features(shortlists), np.arange(len(places))
    features = np.stack(list(named.values()), 2)
    features -= features.mean(1, keepdims=True)
    deviation = features.std((0, 1)).clip(1e-6)
    features /= deviation
    count, offsets = len(named), classes if classes <= _MOST_OFFSETS else 0
    plain = np.zeros(count + offsets)
    plain[0] = deviation[0]
    pull = np.repeat([_PULL_ON_WEIGHTS, _PULL_ON_OFFSETS], [count, offsets])

    def loss(values: Array) -> tuple[float, Array]:
        total = features @ values[:count]
        if offsets:
            total += values[count:][shortlists.classes]
        log_p = log_softmax(total)
        residual = np.exp(log_p)
        residual[rows, places] -= 1
        gradient = pull * (values - plain)
        value = gradient @ (values - plain) / 2 - log_p[rows, places].sum()
        gradient[:count] += residual.ravel() @ features.reshape(-1, count)
        if offsets:
            gradient[count:] += np.bincount(shortlists.classes.ravel(), residual.ravel(), offsets)
        return float(value), gradient

    best = minimize(loss, plain, jac=True, method="L-BFGS-B", options={"ftol": 1e-7}).x
    weights = dict(zip(named, (best[:count] / deviation).tolist(), strict=True))
    return ViewPooling(weights, best[count:].tolist())
