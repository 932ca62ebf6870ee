"""Spot checks in their order -> whether a promise still holds."""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from shaken._review.betting import alarm, checks_to_break, checks_to_hold, interval
from shaken._stats import Array

HOLDS, BROKEN, UNKNOWN = "holds", "broken", "unknown"

_HIGHEST_LEVEL = 0.05


class Stretch(Struct, frozen=True):
    """The checks that speak most against the promise."""

    start: int
    checks: int
    errors: int


class Standing(Struct, frozen=True, kw_only=True):
    status: str
    spot_checks: int
    errors: int
    error: float | None  # each check stands for the accepted images that it was drawn from
    interval: tuple[float, float]
    confidence: float
    checks_needed: int | None  # about so many more, if they go on like these
    worst_stretch: Stretch | None  # where it is broken, or in doubt


@dataclass(frozen=True)
class WeightedChecks:
    """Checks that count as if all batches had been checked as seldom as the least checked one.

    A weight below 1 keeps the bets valid, since it is the mean of dropping checks at random.
    """

    errors: float
    checks: float
    unchecked: float = 0.0  # the share of the accepted images that no check speaks for

    @classmethod
    def of(cls, errors: Array, checks: Array, shares: Array, accepted: Array) -> "WeightedChecks":
        """From each batch's figures. `shares` are its accepted images' chances to be checked."""
        checked = shares > 0
        weights = shares[checked].min(initial=1) / shares[checked]
        unchecked = accepted[~checked].sum() / max(accepted.sum(), 1)
        return cls(*map(float, (weights @ errors[checked], weights @ checks[checked], unchecked)))

    def interval(self, limit: float, level: float) -> tuple[float, float]:
        """Unchecked images may be all right or all wrong."""
        ends = (1 - self.unchecked) * np.array(interval(self.errors, self.checks, limit, level))
        return float(ends[0]), float(ends[1] + self.unchecked)


def standing(
    wrong: Array, limit: float, confidence: float, weighted: WeightedChecks | None = None
) -> Standing:
    """Without a `weighted`, all checks were drawn with the same chance."""
    level, checks, errors = min(_HIGHEST_LEVEL, 1 - confidence), len(wrong), int(wrong.sum())
    found, weighted = alarm(wrong, limit, level), weighted or WeightedChecks(errors, checks)
    low, high = weighted.interval(limit, level)
    stretch = None
    if found.rang or found.suspect:
        worst = wrong[found.start : found.end]
        stretch = Stretch(found.start, len(worst), int(worst.sum()))
    status, needed = UNKNOWN, None
    if found.rang:
        status = BROKEN
    elif stretch is not None:
        needed = checks_to_break(found, stretch.errors / stretch.checks, limit, level)
    elif high <= limit:
        status = HOLDS
    elif not weighted.unchecked:
        # The first few checks say little of the rate, so they are pulled towards half the limit.
        rate = (weighted.errors + 0.5) / (weighted.checks + 1 / limit)
        if rate < limit:
            needed = checks_to_hold(weighted.errors, weighted.checks, rate, limit, level)
        else:
            needed = checks_to_break(found, rate, limit, level)
    return Standing(
        status=status,
        spot_checks=checks,
        errors=errors,
        error=weighted.errors / weighted.checks if weighted.checks else None,
        # Only the alarm may say broken, so that there is one chance of a false one.
        interval=(low if found.rang else min(low, limit), high),
        confidence=1 - level,
        checks_needed=needed,
        worst_stretch=stretch,
    )
