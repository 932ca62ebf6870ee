"""Class frequencies from unlabelled scores, and cuts moved to suit them."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from shaken._stats import Array
from shaken._stats.cuts import FEWEST_POSITIVES
from shaken._stats.logistic import fit_logistic, log_odds

_PRIOR_PICTURES = 20  # the labelled pictures' frequencies count as much as this many new ones
_RAREST = 0.02  # a frequency moves at most this factor towards 0 or 1
_LEAST_CONTRAST = 0.02


@dataclass(frozen=True)
class Prevalence:
    """For each class: a logistic curve from score to presence, and its means on labelled data."""

    slope: Array
    bias: Array
    mean_if_present: Array
    mean_if_absent: Array
    frequency: Array

    @classmethod
    def fit(cls, scores: Array, present: Array) -> "Prevalence":
        def curve(values: Array, truth: Array) -> list[float]:
            odds = log_odds(values)[:, None]
            model = fit_logistic(odds, truth)
            chance = expit(model(odds))
            return [model.weights[0], model.bias, chance[truth].mean(), chance[~truth].mean()]

        pooled, counts = curve(scores.ravel(), present.ravel()), present.sum(0)
        common = np.minimum(counts, len(scores) - counts) >= FEWEST_POSITIVES
        slope, bias, high, low = np.transpose(
            [
                curve(scores[:, at], present[:, at]) if own else pooled
                for at, own in enumerate(common)
            ]
        )
        return cls(slope, bias, high, low, np.where(common, present.mean(0), present.mean()))

    def evidence(self, scores: Array) -> Array:
        """Each class's summed chance of presence. Sums of parts add up."""
        return np.asarray(expit(log_odds(scores) * self.slope + self.bias).sum(0))

    def estimate(self, evidence: Array, pictures: int) -> Array:
        """The mean chance mixes the two known means, in proportion to the frequency."""
        contrast = self.mean_if_present - self.mean_if_absent
        counts = (evidence - pictures * self.mean_if_absent) / contrast.clip(_LEAST_CONTRAST)
        found = (counts + _PRIOR_PICTURES * self.frequency) / (pictures + _PRIOR_PICTURES)
        found = found.clip(_RAREST * self.frequency, 1 - _RAREST * (1 - self.frequency))
        return np.where(contrast > _LEAST_CONTRAST, found, self.frequency)

    def move(self, cuts: Array, frequency: Array) -> Array:
        """The cuts at which presence is as likely as it was at `cuts`, by Bayes's rule."""
        shift = (log_odds(frequency) - log_odds(self.frequency)) / self.slope
        return np.asarray(expit(log_odds(cuts) - shift))
