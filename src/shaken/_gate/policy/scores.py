"""The gate's candidate scores. Each is a few named features; higher is more confident.

Stored gates hold a weight for each feature, so other features need a score of another name.
`export` traces this code, so it may use only the NumPy functions in `_export/operations.py`.
"""

from abc import ABC, abstractmethod

import numpy as np
from msgspec import Struct
from scipy.special import log_expit

from shaken._arrays import Array, log_softmax, log_sum_exp, looked_up, picked, replaced
from shaken._gate.policy.evidence import POWERS, Evidence, Posterior, Shortlists, tamed
from shaken._gate.policy.neighbours import KINDS
from shaken.stats.votes import entropies, majority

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


Features = dict[str, Array]

_DRAWS_WEIGHED = 12


class Score(ABC):
    name: str
    shakes = True  # if not, the clean pass is all that it needs
    needs_fitting = False  # if not, its one feature ranks the images as it is
    pools = False  # whether it rests on the evidence's `posterior`, and so may change the answer

    @abstractmethod
    def features(self, evidence: Evidence, power: int) -> Features:
        """One value an image for each name. `power` is the p of MaxLogit-pNorm."""


class MaxSoftmax(Score):
    name = "max-softmax"
    shakes = False

    def features(self, evidence: Evidence, power: int) -> Features:
        return {"log_odds": tamed(evidence.clean["log_odds"])}


class MaxLogitNorm(Score):
    """Cattelan and Silva, arXiv 2305.15508."""

    name = "max-logit-pnorm"
    shakes = False
    needs_fitting = True

    def features(self, evidence: Evidence, power: int) -> Features:
        return {"normed_logit": evidence.clean["normed_logit"][:, POWERS.index(power)]}


class FreeFusion(Score):
    name = "free-fusion"
    shakes = False
    needs_fitting = True

    def features(self, evidence: Evidence, power: int) -> Features:
        return {
            **MaxSoftmax().features(evidence, power),
            **MaxLogitNorm().features(evidence, power),
            "margin": tamed(evidence.clean["margin"]),
            "scaled_margin": evidence.clean["scaled_margin"],
        }


class VoteEntropy(Score):
    name = "entropy"

    def features(self, evidence: Evidence, power: int) -> Features:
        # Votes that agree on another class are no sign of confidence in the clean answer.
        loyal = majority(evidence.votes) == evidence.answers
        worst = np.log(evidence.draws + 1)
        return {"agreement": -np.where(loyal, entropies(evidence.votes), worst)}


class MeanProbability(Score):
    name = "probability"

    def features(self, evidence: Evidence, power: int) -> Features:
        each = evidence.shaken["log_odds"].astype(np.float64)
        of_the_mean = log_sum_exp(log_expit(each)) - log_sum_exp(log_expit(-each))
        return {"mean_probability": tamed(of_the_mean)}


class MeanMargin(Score):
    name = "margin"

    def features(self, evidence: Evidence, power: int) -> Features:
        return {"mean_scaled_margin": evidence.shaken["scaled_margin"].mean(1, np.float64)}


class Fusion(Score):
    name = "fusion"
    needs_fitting = True

    def features(self, evidence: Evidence, power: int) -> Features:
        found: Features = {}
        for part in (FreeFusion(), VoteEntropy(), MeanProbability(), MeanMargin()):
            found |= part.features(evidence, power)
        found["mean_margin"] = tamed(evidence.shaken["margin"].mean(1, np.float64))
        found["least_margin"] = tamed(evidence.shaken["margin"].min(1))
        # A draw is the same for all images, so one that tells more can be given more weight.
        for draw in range(min(evidence.draws, _DRAWS_WEIGHED)):
            found[f"log_odds_{draw}"] = tamed(evidence.shaken["log_odds"][:, draw])
        return found


class Pooled(Score):
    """The mean probability over the clean pass and the draws."""

    name = "pooled"
    pools = True

    def features(self, evidence: Evidence, power: int) -> Features:
        assert evidence.posterior is not None
        return {"pooled_log_odds": tamed(evidence.posterior.log_odds)}


class PooledRefit(Score):
    """A posterior that is fitted to the labels, from all passes and the image's neighbours."""

    name = "pooled-refit"
    needs_fitting = True
    pools = True

    def features(self, evidence: Evidence, power: int) -> Features:
        posterior, shortlists = evidence.posterior, evidence.shortlists
        assert posterior is not None and shortlists is not None
        plain = picked(ViewPooling()(shortlists, best=False).log_p, posterior.choice)
        mean_normed = shortlists.passes["normed_logits"].mean(1, np.float64)
        normed = MaxLogitNorm().features(evidence, power)["normed_logit"]
        return {
            "fitted_log_odds": tamed(posterior.log_odds),
            "pooled_log_p": tamed(plain),
            "mean_normed_logit": picked(mean_normed, posterior.choice),
            "normed_logit": np.where(posterior.choice == 0, normed, 0),
        }


class Refit(PooledRefit):
    """The same from the clean pass alone."""

    name = "refit"
    shakes = False


SCORES: dict[str, Score] = {
    score.name: score
    for score in (
        MaxSoftmax(),
        MaxLogitNorm(),
        FreeFusion(),
        Refit(),
        VoteEntropy(),
        MeanProbability(),
        MeanMargin(),
        Fusion(),
        Pooled(),
        PooledRefit(),
    )
}


def as_columns(features: Features) -> Array:
    return np.stack(list(features.values()), 1, dtype=np.float64)
