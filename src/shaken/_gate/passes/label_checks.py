"""Refuses labels that can't certify: those of an unfair sample, and the model's own answers."""

import numpy as np
from scipy.stats import hypergeom

from shaken._errors import ShakenError
from shaken._stats import Array
from shaken._stats.bounds import binomial_p

_SHARES = (0.02, 0.05, 0.15, 0.5)  # of the least confident images
_FALSE_REFUSALS = 0.001
_NEAR_TIE = 0.15  # of the median lead
_LEAST_ERROR_AT_NEAR_TIES = 0.25
_HARDLY_ANY = 0.01  # of the labels differ from the model's answers


def require_a_fair_sample(labelled: Array, unlabelled: Array) -> None:
    """By the model's confidence, which a random choice of images to label would not follow."""
    both = np.append(labelled, unlabelled)
    for bar in np.quantile(both, _SHARES):
        by_chance = hypergeom(len(both), np.sum(both <= bar), len(labelled))
        found, level = np.sum(labelled <= bar), _FALSE_REFUSALS / (2 * len(_SHARES))
        lacks_hard_ones = by_chance.cdf(found) < level
        if lacks_hard_ones or by_chance.sf(found - 1) < level:
            kind = "easier" if lacks_hard_ones else "harder"
            cause = "hard ones are skipped" if lacks_hard_ones else "a review queue is labelled"
            raise ShakenError(
                f"The labelled images are {kind} for the model than the others, as happens when "
                f"{cause}. A certificate from them would not hold for your images. Have a random "
                "sample labelled whole: shaken triage GATE DATA --limit 500 --spot-check 1 "
                "--out sample.csv --report sample.html."
            )


def require_mistakes_at_near_ties(wrong: Array, leads: Array) -> None:
    """True labels often go against the model where its two likeliest classes nearly tie."""
    near_ties = leads < _NEAR_TIE * np.median(leads)
    by_chance = binomial_p(wrong[near_ties].sum(), near_ties.sum(), _LEAST_ERROR_AT_NEAR_TIES)
    if wrong.mean() <= _HARDLY_ANY and by_chance < _FALSE_REFUSALS:
        raise ShakenError(
            "The labels seem to be the model's own answers: they agree with it on "
            f"{np.sum(~wrong[near_ties]):,} of the {near_ties.sum():,} images on which it is all "
            "but undecided. Such labels hide its errors. Calibrate on labels that people gave."
        )
