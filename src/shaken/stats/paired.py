"""Two models on the same images: which is better, and whether a loss is within its limit."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtr, stdtrit

from shaken._arrays import checked
from shaken._errors import require_share
from shaken.stats.estimate import Estimate, group_numbers

PASSED, FAILED, UNDECIDED = "passed", "failed", "undecided"
BETTER, WORSE, MIXED, SAME, UNCLEAR = "better", "worse", "mixed", "same", "too few images to tell"
CLEAR = (BETTER, WORSE, MIXED)

_SAME_WITHIN = 0.01  # of accuracy. Half of it is the least difference that is called one.

FALSE_FAILURES = FALSE_PASSES = 0.05
# No sample can tell a loss just under its limit from one just over it. So a pass must rule out a
# loss of this many times the limit.
RULED_OUT = 1.5
# With so many unseen images that differ, the bound holds also where few or none were seen.
_UNSEEN = 4


class Loss(NamedTuple):
    """A share of the images that should be small, such as a drop in accuracy."""

    lost: Estimate
    limit: float
    is_over: bool  # as it was measured
    is_a_drop: bool = True  # which fails only if it is also beyond chance
    shared_draws: bool = False  # whether a draw is the same for all images, as on weights

    @property
    def lacks_draws(self) -> bool:
        """One such draw says nothing of the next."""
        return self.shared_draws and self.lost.without.shape[1] < 2


def release_check(
    old_correct: ArrayLike, new_correct: ArrayLike, max_drop: float, groups: ArrayLike | None = None
) -> str:
    """Whether a new model loses over `max_drop` of accuracy on the same images, by paired t-tests.

    Equal models get "failed" in at most 5% of samples, and so seldom does one that loses 1.5 times
    the limit get "passed". All else is "undecided". The images of one of the `groups` count as one.

    >>> old = np.arange(2000) % 10 > 0
    >>> release_check(old, old, 0.02), release_check(old, old & (np.arange(2000) > 100), 0.02)
    ('passed', 'failed')
    """
    require_share("max_drop", max_drop)
    old = checked("old_correct", old_correct, bool, None)
    new = checked("new_correct", new_correct, bool, len(old))
    lost = Estimate.fixed(old).minus(Estimate.fixed(new)).merging(group_numbers(groups, len(old)))
    return outcomes([Loss(lost, max_drop, round(lost.value, 12) > max_drop)])[0]


def outcomes(losses: Sequence[Loss]) -> list[str]:
    significant = iter(_beyond_chance([loss for loss in losses if loss.is_a_drop]))
    found = []
    for loss in losses:
        is_sure = next(significant) if loss.is_a_drop else True
        if loss.is_over:
            found.append(FAILED if is_sure else UNDECIDED)
        else:
            found.append(PASSED if is_shown_within(loss) else UNDECIDED)
    return found


def _beyond_chance(drops: Sequence[Loss]) -> list[bool]:
    """Which drops are significant, such that equal models fail on any in at most 5% of runs.

    A drop fails if it is also over its limit. Where chance can hardly get there, its test needs
    none of the 5%, and leaves more for the others.
    """
    if not drops:
        return []
    # Without a true drop, the one that was seen is itself spread.
    spreads = [d.lost.spread(unseen=len(d.lost.terms) * d.lost.value**2 + 1e-9) for d in drops]
    freedom, deviation = np.array([(each.freedom, each.deviation) for each in spreads]).T
    seen, limits = np.array([(drop.lost.value, drop.limit) for drop in drops]).T
    p_values = stdtr(freedom, -seen / deviation.clip(1e-12))
    past_the_limit = stdtr(freedom, -limits / deviation.clip(1e-12))
    return [bool(np.minimum(p, past_the_limit).sum() <= FALSE_FAILURES) for p in p_values]


def is_shown_within(loss: Loss, skipped: float = 0.0) -> bool:
    """A pass needs this at every setting, so the settings need no correction for their number.

    A further share of the images was `skipped` by the labellers, and all of those may be lost.
    """
    spread = loss.lost.spread(unseen=_UNSEEN)
    bound = loss.lost.value + stdtrit(spread.freedom, 1 - FALSE_PASSES) * spread.deviation
    return bool((1 - skipped) * bound + skipped <= RULED_OUT * loss.limit) and not loss.lacks_draws


def sample_needed(loss: Loss) -> tuple[int | None, int | None]:
    """The groups and draws that decide the loss, whatever it then turns out to be.

    The first is None where no number is sure to, and the second where there are draws enough.
    """
    if loss.limit == 0:
        return None, None
    # At this variance, a loss just under its limit passes, and one just over it fails.
    allowed = ((RULED_OUT - 1) * loss.limit / ndtri(1 - FALSE_PASSES)) ** 2
    (images, draws), spread = loss.lost.without.shape, loss.lost.spread(unseen=1)
    draws_needed = 10 if loss.lacks_draws else None
    if spread.by_draws > allowed / 2:
        draws_needed = _rounded_up(max(draws * spread.by_draws / (allowed / 2), 10))
    allowed -= min(spread.by_draws, allowed / 2)
    # The n for which variance / n + unseen / n² is what is allowed.
    variance = images * spread.by_images
    needed = (variance + math.sqrt(variance**2 + 4 * _UNSEEN * allowed)) / (2 * allowed)
    return _rounded_up(needed if draws_needed else max(needed, 1.2 * images)), draws_needed


def _rounded_up(count: float) -> int:
    """To two digits."""
    step: int = 10 ** max(len(str(int(count))) - 2, 0)
    return math.ceil(count / step) * step


def verdict_on(gain: Estimate, chance: float = 0.05) -> str:
    """Equal models are called better or worse with at most this `chance`."""
    if not gain.terms.any():
        return SAME
    interval = gain.interval(cautious=True)
    if interval is None:
        return UNCLEAR
    spread = gain.spread(unseen=1)
    reach = stdtrit(spread.freedom, 1 - chance / 2) * spread.deviation
    if abs(gain.value) > max(reach, _SAME_WITHIN / 2):
        return BETTER if gain.value > 0 else WORSE
    return SAME if max(map(abs, interval)) <= _SAME_WITHIN else UNCLEAR


def overall_verdict(verdicts: Collection[str]) -> str:
    if MIXED in verdicts or (BETTER in verdicts and WORSE in verdicts):
        return MIXED
    return next(verdict for verdict in (BETTER, WORSE, UNCLEAR, SAME) if verdict in verdicts)
