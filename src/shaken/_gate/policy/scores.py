"""The gate's candidate scores. Each is a few named features; higher is more confident.

Stored gates hold a weight for each feature, so other features need a score of another name.
`export` traces this code, so it may use only the NumPy functions in `_export/operations.py`.
"""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import log_expit

from shaken._arrays import Array, log_sum_exp, picked
from shaken._gate.policy.evidence import POWERS, Evidence, tamed
from shaken._gate.policy.view_pooling import ViewPooling
from shaken.stats.votes import entropies, majority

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
