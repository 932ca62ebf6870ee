"""Whether a sample shows a loss to be over its limit, within it, or neither."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from scipy.special import ndtri, stdtr, stdtrit

from shaken._stats.estimate import Estimate

PASSED, FAILED, UNDECIDED = "passed", "failed", "undecided"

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


class Doubt(Struct, frozen=True):
    """A criterion that is undecided at one setting, and the sample that would decide it."""

    line: str
    images: int | None = None  # None where no number is sure to
    draws: int | None = None  # None where there are enough


def outcomes(losses: Sequence[Loss]) -> list[str]:
    significant = iter(_beyond_chance([loss for loss in losses if loss.is_a_drop]))
    found = []
    for loss in losses:
        is_sure = next(significant) if loss.is_a_drop else True
        if loss.is_over:
            found.append(FAILED if is_sure else UNDECIDED)
        else:
            found.append(PASSED if _is_shown_within(loss) else UNDECIDED)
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


def _is_shown_within(loss: Loss) -> bool:
    """A pass needs this at every setting, so the settings need no correction for their number."""
    spread = loss.lost.spread(unseen=_UNSEEN)
    bound = loss.lost.value + stdtrit(spread.freedom, 1 - FALSE_PASSES) * spread.deviation
    return bool(bound <= RULED_OUT * loss.limit) and not loss.lacks_draws


def doubt_about(loss: Loss, line: str) -> Doubt:
    """With the sample on which the loss is decided, whatever it then turns out to be."""
    if loss.limit == 0:
        return Doubt(line)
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
    return Doubt(
        line, _rounded_up(needed if draws_needed else max(needed, 1.2 * images)), draws_needed
    )


def _rounded_up(count: float) -> int:
    """To two digits."""
    step: int = 10 ** max(len(str(int(count))) - 2, 0)
    return math.ceil(count / step) * step
