"""What `monitor` finds."""

from msgspec import Struct

from shaken._review.standing import MissStanding, Standing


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


class MonitorSummary(Standing, frozen=True, kw_only=True):
    max_error: float
    calibrated_coverage: float
    unanswered: int
    unchecked: int  # the accepted images of batches without an answered check
    drifted_unchecked: list[str]  # such batches whose images had drifted
    other_labels: int  # of images that were no spot checks, which don't count towards the error
    misses: list[MissStanding]
    batches: list[BatchFigures]
    warnings: list[str]
