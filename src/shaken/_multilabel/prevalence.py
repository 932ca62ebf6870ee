"""Class frequencies from unlabelled scores, and cuts moved to suit them."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from scipy.special import expit

from shaken._arrays import Array
from shaken.stats.logistic import fit_logistic, log_odds

_FEWEST_POSITIVES = 10
_PRIOR_PICTURES = 20  # the labelled pictures' frequencies count as much as this many new ones
_RAREST = 0.02  # a frequency moves at most this factor towards 0 or 1
_LEAST_CONTRAST = 0.02


class Prevalence(Struct, frozen=True):
    """For each class: a logistic curve from score to presence, and its means on labelled data."""

    slope: list[float]
    bias: list[float]
    mean_if_present: list[float]
    mean_if_absent: list[float]
    frequency: list[float]

    @classmethod
    def fit(cls, scores: Array, present: Array) -> "Prevalence":
        def curve(values: Array, truth: Array) -> list[float]:
            feature = log_odds(values)[:, None]
            model = fit_logistic(feature, truth)
            chance = expit(model(feature))
            return [model.weights[0], model.bias, chance[truth].mean(), chance[~truth].mean()]

        pooled, counts = curve(scores.ravel(), present.ravel()), present.sum(0)
        common = np.minimum(counts, len(scores) - counts) >= _FEWEST_POSITIVES
        curves = [
            curve(scores[:, at], present[:, at]) if own else pooled for at, own in enumerate(common)
        ]
        slope, bias, high, low = np.transpose(curves).tolist()
        frequency = np.where(common, present.mean(0), present.mean())
        return cls(slope, bias, high, low, frequency.tolist())

    def reordered(self, order: Sequence[int]) -> "Prevalence":
        return Prevalence(*np.array(astuple(self))[:, order].tolist())

    def evidence(self, scores: Array) -> Array:
        """Each class's summed chance of presence. Sums of parts add up."""
        return np.asarray(expit(log_odds(scores) * self.slope + self.bias).sum(0))

    def estimate(self, evidence: Array, pictures: int) -> Array:
        """The mean chance mixes the two known means, in proportion to the frequency."""
        known, if_absent = np.array(self.frequency), np.array(self.mean_if_absent)
        contrast = self.mean_if_present - if_absent
        counts = (evidence - pictures * if_absent) / contrast.clip(_LEAST_CONTRAST)
        found = (counts + _PRIOR_PICTURES * known) / (pictures + _PRIOR_PICTURES)
        found = found.clip(_RAREST * known, 1 - _RAREST * (1 - known))
        return np.where(contrast > _LEAST_CONTRAST, found, known)

    def move(self, cuts: Array, frequency: Array) -> Array:
        """The cuts at which presence is as likely as it was at `cuts`, by Bayes's rule."""
        shift = (log_odds(frequency) - log_odds(np.array(self.frequency))) / self.slope
        return np.asarray(expit(log_odds(cuts) - shift))
