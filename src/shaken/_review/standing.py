"""Spot checks in their order -> whether a promise still holds."""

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
    error: float | None
    interval: tuple[float, float]  # for the mean over all checks
    confidence: float
    checks_needed: int | None  # about so many more, if they go on like these
    worst_stretch: Stretch | None  # where it is broken, or in doubt


def standing(wrong: Array, limit: float, confidence: float) -> Standing:
    level, checks, errors = min(_HIGHEST_LEVEL, 1 - confidence), len(wrong), int(wrong.sum())
    found = alarm(wrong, limit, level)
    low, high = interval(errors, checks, limit, level)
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
    else:
        # The first few checks say little of the rate, so they are pulled towards half the limit.
        rate = (errors + 0.5) / (checks + 1 / limit)
        if rate < limit:
            needed = checks_to_hold(errors, checks, rate, limit, level)
        else:
            needed = checks_to_break(found, rate, limit, level)
    return Standing(
        status=status,
        spot_checks=checks,
        errors=errors,
        error=errors / checks if checks else None,
        # Only the alarm may say broken, so that there is one chance of a false one.
        interval=(low if found.rang else min(low, limit), high),
        confidence=1 - level,
        checks_needed=needed,
        worst_stretch=stretch,
    )
