"""Refuses labels that can't certify: those of an unfair sample, and copies of suggestions."""

import numpy as np
import scipy  # whose parts load on first use

from shaken._arrays import Array, first_of_each
from shaken._errors import ShakenError

_SHARES = (0.02, 0.05, 0.15, 0.5)  # of the least confident images
_FALSE_REFUSALS = 0.001
_NEAR_TIE = 0.15  # of the median lead
_LEAST_ERROR_AT_NEAR_TIES = 0.25
_SURE_ENOUGH, _OF_A_STATED_DOUBT = 0.9, 0.5
_CORRECTED = 0.1  # of the mistakes, by someone who only confirms


def require_a_fair_sample(labelled: Array, unlabelled: Array, way_out: str) -> None:
    """By the model's confidence, which a random choice of images to label would not follow."""
    both = np.append(labelled, unlabelled)
    for bar in np.quantile(both, _SHARES):
        by_chance = scipy.stats.hypergeom(len(both), np.sum(both <= bar), len(labelled))
        found, level = np.sum(labelled <= bar), _FALSE_REFUSALS / (2 * len(_SHARES))
        lacks_hard_ones = by_chance.cdf(found) < level
        if lacks_hard_ones or by_chance.sf(found - 1) < level:
            kind = "easier" if lacks_hard_ones else "harder"
            cause = "hard ones are skipped" if lacks_hard_ones else "a review queue is labelled"
            raise ShakenError(
                f"The labelled images are {kind} for the model than the others, as happens when "
                f"{cause}. A certificate from them would not hold for your images. Have a random "
                f"sample labelled whole{way_out}."
            )


def doubts_at_near_ties(leads: Array, usual_lead: float) -> Array:
    """However a model is calibrated, it often errs where its two likeliest classes nearly tie."""
    return np.asarray(_LEAST_ERROR_AT_NEAR_TIES * (leads < _NEAR_TIE * usual_lead))


def stated_doubts(p_correct: Array) -> Array:
    """A gate's estimates carry no guarantee, so only a part of its clear doubts is believed."""
    return np.asarray(_OF_A_STATED_DOUBT * (_SURE_ENOUGH - p_correct).clip(0))


def once_a_run(doubts: Array, suggested: Array) -> Array:
    """The frames of a burst are right together, so a run of one suggestion shares its doubt."""
    runs = np.cumsum(np.append(True, suggested[1:] != suggested[:-1]))[: len(doubts)]
    return np.asarray(doubts / np.bincount(runs)[runs])


def copied_stretch(agrees: Array, doubts: Array) -> Array:
    """The rows of a stretch in which labels merely repeat a model's suggestions, if there is one.

    `doubts` are the least chances that each suggestion is wrong. This is Page's cumulative sum of
    the log-likelihood ratio, which starts afresh at most once for each correction.
    """
    ratios = np.where(agrees, (1 - _CORRECTED * doubts) / (1 - doubts), _CORRECTED)
    evidence = np.append(0, np.cumsum(np.log(ratios)))
    rises = evidence - np.minimum.accumulate(evidence)
    if rises.max() < np.log((np.sum(~agrees) + 1) / _FALSE_REFUSALS):
        return np.arange(0)
    end = rises.argmax()
    return np.arange(evidence[:end].argmin(), end)


def count_copied(agrees: Array, leads: Array, groups: Array, hashes: Array) -> int:
    """How many labels merely repeat the model's answers, where the labels have no order.

    Each group counts once, through a random image of it.
    """
    shuffled = np.argsort(hashes)
    firsts = shuffled[first_of_each(groups, shuffled)[shuffled]]
    doubts = doubts_at_near_ties(leads[firsts], np.median(leads[firsts]))
    return int(agrees[firsts][copied_stretch(agrees[firsts], doubts)].sum())


def copied_labels(count: int, first: str, way_out: str) -> ShakenError:
    """Of such a stretch, which begins at the image `first` if the labels have an order."""
    where = f"from {first!r} on, " if first else ""
    return ShakenError(
        f"The labels seem to be the model's own answers: {where}{count:,} of them repeat it, "
        f"even where it is undecided. That hides its errors. {way_out}"
    )
