"""Each batch's counts -> whether a promise holds of the images that were accepted."""

import math
from dataclasses import dataclass
from typing import Final, Literal

import numpy as np
from msgspec import Struct

from shaken._arrays import Array
from shaken.stats.bounds import binomial_p
from shaken.stats.sequential import ABOVE, BELOW, Alarm, Lots, alarm, checks_to_break

Status = Literal["holds", "broken", "unknown"]
HOLDS: Final = "holds"
BROKEN: Final = "broken"
UNKNOWN: Final = "unknown"

_MOST_CHECKS = 1_000_000
_LEVEL_OF_BLAME = 0.01


@dataclass(frozen=True)
class Checks:
    """Each field has a number for each batch."""

    accepted: Lots
    answered: Array
    errors: Array
    unanswered: Array  # wrong when it comes to `holds`, and right when it comes to `broken`

    def intervals(self, level: float) -> Array:
        return self.accepted.intervals(self.errors, self.unanswered, level)

    @property
    def error(self) -> float | None:
        """Each answered check stands for the accepted images that it was drawn from."""
        rows = np.flatnonzero(self.answered)
        answered = self.answered[rows]
        weights = (answered + self.unanswered[rows]) / answered / self.accepted.chances[rows]
        if not len(rows):
            return None
        weights /= weights.max()
        return float(weights @ self.errors[rows] / (weights @ answered))


class Stretch(Struct, frozen=True):
    """The batches that speak most against the promise, with their answered checks."""

    start: int  # so many checks came before
    checks: int
    errors: int
    batches: list[int]  # their positions
    each_alone: bool  # whether each of them is over the limit by itself, or only all together


class PromiseStatus(Struct, frozen=True, kw_only=True):
    status: Status
    spot_checks: int
    errors: int
    error: float | None
    interval: tuple[float, float]
    confidence: float
    checks_needed: int | None  # about so many more, if they go on like these
    worst_stretch: Stretch | None  # where it is broken, or in doubt


def promise_status(checks: Checks, limit: float, level: float, alarm_level: float) -> PromiseStatus:
    lots, drawn = checks.accepted, checks.answered + checks.unanswered
    found = alarm(checks.errors, drawn, lots.images * lots.chances, limit, alarm_level)
    low, high = checks.intervals(level)[-1].tolist()
    stretch = _stretch(checks, found, limit) if found.rang or found.suspect else None
    status: Status = UNKNOWN
    needed = math.inf
    if found.rang:
        status = BROKEN
    elif stretch is not None:
        needed = checks_to_break(found, stretch.errors / stretch.checks, limit, alarm_level)
    elif high <= limit:
        status = HOLDS
    elif checks.answered.any():
        # The first few checks say little of the rate, so they are pulled towards half the limit.
        count = checks.answered.sum()
        rate = ((checks.error or 0) * count + 0.5) / (count + 1 / limit)
        if rate < limit:
            needed = _checks_to_hold(checks, rate, limit, level)
        else:
            needed = checks_to_break(found, rate, limit, alarm_level)
    return PromiseStatus(
        status=status,
        spot_checks=int(checks.answered.sum()),
        errors=int(checks.errors.sum()),
        error=checks.error,
        # Only the alarm may say broken, so that there is one chance of a false one.
        interval=(low if found.rang else min(low, limit), high),
        confidence=1 - level,
        checks_needed=math.ceil(needed) if needed <= _MOST_CHECKS else None,
        worst_stretch=stretch,
    )


def _stretch(checks: Checks, found: Alarm, limit: float) -> Stretch:
    """A sound batch may lie among bad ones, so only those are named that fail by themselves."""
    drawn = checks.answered + checks.unanswered
    so_many = binomial_p(drawn - checks.errors, drawn, 1 - limit)
    guilty = np.flatnonzero(so_many <= _LEVEL_OF_BLAME / np.count_nonzero(drawn))
    each_alone = bool(np.isin(guilty, found.stretch).any())
    rows = guilty if each_alone else np.array(found.stretch)
    answered, errors = checks.answered[rows].sum(), checks.errors[rows].sum()
    start = checks.answered[: rows[0]].sum()
    return Stretch(int(start), int(answered), int(errors), rows.tolist(), each_alone)


def _checks_to_hold(checks: Checks, rate: float, limit: float, level: float) -> float:
    """With all checks so far answered, and more batches like the last one that was checked."""
    chances, groups = np.unique(checks.accepted.chances, return_inverse=True)
    order = np.argsort(np.unique(groups, return_index=True)[1])  # the first batch's comes first
    images = np.bincount(groups, checks.accepted.images)[order]
    errors = np.bincount(groups, checks.errors + rate * checks.unanswered)[order]
    last = checks.accepted.chances[np.flatnonzero(checks.answered)[-1]]
    more = np.diff(np.geomspace(1, _MOST_CHECKS, 150), prepend=0)
    ahead = Lots(np.append(images, more / last), np.append(chances[order], np.full(150, last)))
    bounds = ahead.at_most(np.append(errors, rate * more), ABOVE * level) / np.cumsum(
        ahead.images
    ).clip(1)
    enough = np.flatnonzero(bounds[len(images) :] <= limit)
    return float(checks.unanswered.sum() + more.cumsum()[enough[0]]) if len(enough) else math.inf


class MissStatus(Struct, frozen=True):
    """Of one class with a `--max-miss`."""

    label: str
    max_miss: float
    status: Status
    missed: int  # spot checks of this class that were accepted as another
    interval: tuple[float, float]


def miss_status(
    label: str, rate: float, missed: Checks, caught: Checks, level: float, classes: int
) -> MissStatus:
    """Of the share of a class that passed as another. In each, `errors` counts those of its kind.

    Any of so many `classes` may raise the alarm, so their lower ends share one level.
    """
    below, above = BELOW * level / 2, ABOVE * level / 2

    def least(checks: Checks, own: float) -> float:
        return float(checks.accepted.at_least(checks.errors, own)[-1])

    def most(checks: Checks, own: float) -> float:
        return float(checks.accepted.at_most(checks.errors + checks.unanswered, own)[-1])

    few_missed, many_caught = least(missed, below / classes), most(caught, below / classes)
    many_missed, few_caught = most(missed, above), least(caught, above)
    low = few_missed and few_missed / (few_missed + many_caught)
    high = many_missed and many_missed / (many_missed + few_caught)
    status: Status = BROKEN if low > rate else HOLDS if high <= rate else UNKNOWN
    return MissStatus(label, rate, status, int(missed.errors.sum()), (low, high))


class BatchFigures(Struct, frozen=True):
    batch: str
    images: int
    coverage: float | None
    drift: bool | None  # None where it was not tested
    changes: list[str]
    spot_checks: int  # the answered ones
    unanswered: int
    errors: int
    interval: tuple[float, float]  # over all batches so far


class MonitorSummary(PromiseStatus, frozen=True, kw_only=True):
    max_error: float | None
    per_group: bool  # if so, its images are groups
    ranks: dict[str, PromiseStatus]  # with a taxonomy: of the fine answers, and of the coarse ones
    calibrated_coverage: float
    unanswered: int
    unchecked: int  # the accepted images of batches without an answered check
    drifted_unchecked: list[str]  # such batches whose images had drifted
    other_labels: int  # of images that were no spot checks, which don't count towards the error
    misses: list[MissStatus]
    batches: list[BatchFigures]
    warnings: list[str] = []
