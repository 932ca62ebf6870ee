"""Does a gate's promise still hold? No torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict, replace

from shaken._data.verdicts import Review, Reviewed
from shaken._errors import warn
from shaken._gate.gate import Gate
from shaken._gate.records import GateManifest, GateModel
from shaken._gate.stored import read_gate
from shaken._page.page import Page
from shaken._page.result import Result
from shaken._review.batches import Batch, BatchSource
from shaken._review.counting import Reviewing
from shaken._review.matching import true_classes
from shaken._review.monitor_page import monitor_cautions, monitor_page
from shaken._review.reading import read_reviewed
from shaken._review.records import BatchFigures, MonitorSummary
from shaken._review.standing import (
    BROKEN,
    HOLDS,
    UNKNOWN,
    Checks,
    MissStanding,
    miss_interval,
    standing,
)
from shaken._store.files import Location, as_dict
from shaken._store.output import REPORT_MARK, require_replaceable, write_report

_HIGHEST_LEVEL = 0.05


@dataclass(repr=False)
class Monitoring(Result):
    """The result of `shaken.monitor`. Its table has a row for each batch."""

    _figures: MonitorSummary

    @property
    def _summary(self) -> MonitorSummary:
        return self._figures

    @property
    def status(self) -> str:
        """One of "holds", "broken" and "unknown"."""
        return self._figures.status

    @property
    def spot_checks(self) -> int:
        """How many were answered."""
        return self._figures.spot_checks

    @property
    def error(self) -> float | None:
        return self._figures.error

    @property
    def interval(self) -> tuple[float, float]:
        """For the error among accepted images. It is valid however often one looks."""
        return self._figures.interval

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist(list(map(as_dict, self._figures.batches)))

    def _page(self) -> Page:
        return monitor_page(self._figures)


def monitor(
    gate: Gate | Location,
    *decisions: BatchSource | Sequence[BatchSource],
    labels: Reviewed | Sequence[Reviewed] | None = None,
    label_column: str | None = None,
    report: Location | None = None,
) -> Monitoring:
    """Judge a gate by the spot checks in its `decisions`: batches, from the oldest to the newest.

    The folder of a service holds both its decisions and their labels.

    Args:
        labels: What the reviewers said: exports of the review page or of Label Studio, tables
            `image,label`, or mappings. Where batches use the same names for other pictures, give
            plain tables and mappings once for each batch.
        label_column: The column or the question that holds the labels, where several could.
        report: An HTML file with coverage, drift and error over the batches.
    """
    if report is not None:
        require_replaceable(Path(report), REPORT_MARK)
    manifest = (gate._contents if isinstance(gate, Gate) else read_gate(Path(gate))).manifest
    batches, reviews, model = read_reviewed(manifest.record, decisions, labels, label_column)
    summary = judged(manifest, batches, reviews, model)
    result = Monitoring(replace(summary, warnings=monitor_cautions(summary)))
    for caution in result._summary.warnings:
        warn(caution)
    if report is not None:
        write_report(Path(report), result.to_html())
    return result


def judged(
    gate: GateManifest, batches: list[Batch], reviews: Sequence[Review], model: GateModel
) -> MonitorSummary:
    reviewing = Reviewing.of(batches, true_classes(batches, reviews, model))
    labelled = sum(bool(verdict.label) for review in reviews for verdict in review.verdicts)
    promise, checks, rates = gate.record.summary, reviewing.errors(), gate.identity.max_miss
    level = min(_HIGHEST_LEVEL, 1 - promise.confidence)
    # The error and the misses share the chance of a false alarm.
    found = standing(checks, promise.max_error, level, level / 2 if rates else level)
    misses = [
        _miss_standing(reviewing, label, gate.record.model.classes[label], rate, level, len(rates))
        for label, rate in rates
    ]
    unchecked = checks.answered == 0
    # The last table is what the gate faces now, even if it accepted nothing.
    counts = (checks.accepted.images > 0) | [
        batch.source == batches[-1].source for batch in batches
    ]
    counts &= [bool(batch.changes) for batch in batches]
    drifted = [batches[at].name for at in np.flatnonzero(unchecked & counts)]
    statuses = {found.status, *(miss.status for miss in misses), UNKNOWN if drifted else HOLDS}
    status = min(statuses, key=[BROKEN, UNKNOWN, HOLDS].index)
    return MonitorSummary(
        **asdict(replace(found, status=status)),
        max_error=promise.max_error,
        calibrated_coverage=promise.coverage,
        unanswered=int(checks.unanswered.sum()),
        unchecked=int(checks.accepted.images[unchecked].sum()),
        drifted_unchecked=drifted,
        other_labels=max(labelled - found.spot_checks, 0),
        misses=misses,
        batches=_figures(batches, checks, level),
        warnings=[],
    )


def _miss_standing(
    reviewing: Reviewing, label: int, name: str, rate: float, level: float, classes: int
) -> MissStanding:
    missed, caught = reviewing.missed(label), reviewing.caught(label)
    low = miss_interval(missed, caught, level / 2 / classes)[0]
    high = miss_interval(missed, caught, level)[1]
    status = BROKEN if low > rate else HOLDS if high <= rate else UNKNOWN
    return MissStanding(name, rate, status, int(missed.errors.sum()), (low, high))


def _figures(batches: list[Batch], checks: Checks, level: float) -> list[BatchFigures]:
    intervals = checks.intervals(level).tolist()
    return [
        BatchFigures(
            batch=batch.name,
            images=batch.images,
            coverage=sum(row.images for row in batch.rows if row.accepted) / batch.images
            if batch.rows
            else None,
            drift=None if batch.changes is None else bool(batch.changes),
            changes=batch.changes or [],
            spot_checks=int(checks.answered[at]),
            unanswered=int(checks.unanswered[at]),
            errors=int(checks.errors[at]),
            interval=(intervals[at][0], intervals[at][1]),
        )
        for at, batch in enumerate(batches)
    ]
