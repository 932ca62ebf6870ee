"""Does a gate's promise still hold? No torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict, replace

from shaken._arrays import Array, first_of_each
from shaken._data.reviews import Reviewed
from shaken._errors import warn
from shaken._gate.acceptance import draw_of
from shaken._gate.gate import Gate, live_gate
from shaken._gate.monitor.batches import Batch, BatchSource
from shaken._gate.monitor.promise import (
    BROKEN,
    HOLDS,
    UNKNOWN,
    BatchFigures,
    Checks,
    MonitorSummary,
    PromiseStatus,
    Status,
    miss_status,
    promise_status,
)
from shaken._gate.monitor.reading import ReviewedDecisions, read_reviewed
from shaken._gate.monitor.report import monitor_cautions, monitor_page
from shaken._gate.stored import StoredGate
from shaken._options import documented
from shaken._report.page import Page
from shaken._report.result import Result
from shaken._store.files import Location, as_dict
from shaken._store.output import REPORT_MARK, require_replaceable, write_report
from shaken.stats.sequential import Lots

_HIGHEST_LEVEL = 0.05
_WORST_FIRST = [BROKEN, UNKNOWN, HOLDS]


@dataclass(repr=False)
class Monitoring(Result):
    """The result of `shaken.monitor`. Its table has a row for each batch."""

    _figures: MonitorSummary

    @property
    def _summary(self) -> MonitorSummary:
        return self._figures

    @property
    def status(self) -> Status:
        """Whether the promise "holds", is "broken", or is still "unknown"."""
        return self._figures.status

    @property
    def spot_checks(self) -> int:
        """How many were answered."""
        return self._figures.spot_checks

    @property
    def error(self) -> float | None:
        """Its estimate among the accepted images."""
        return self._figures.error

    @property
    def interval(self) -> tuple[float, float]:
        """For the error among accepted images. It is valid however often one looks."""
        return self._figures.interval

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist(list(map(as_dict, self._figures.batches)))

    def _page(self) -> Page:
        return monitor_page(self._figures)


@documented
def monitor(
    gate: Gate | Location,
    *decisions: BatchSource | Sequence[BatchSource],
    labels: Reviewed | Sequence[Reviewed] | None = None,
    label_column: str | None = None,
    report: Location | None = None,
) -> Monitoring:
    """Judge a gate by the spot checks in its decisions.

    Args:
        gate: A gate, or the folder of one.
        decisions: Batches from the oldest to the newest, or a service's log, which holds their
            labels too.
        labels: What the reviewers said: exports of the review page or of Label Studio, tables
            `image,label`, or mappings. Where batches use the same names for other pictures, give
            plain tables and mappings once for each batch.
        label_column: The column or the question that holds the labels, where several could.
        report: An HTML file with coverage, drift and error over the batches.
    """
    if report is not None:
        require_replaceable(Path(report), REPORT_MARK)
    stored = live_gate(gate).stored
    summary = judged(stored, read_reviewed(stored, decisions, labels, label_column))
    result = Monitoring(summary)
    for caution in summary.warnings:
        warn(caution)
    if report is not None:
        write_report(Path(report), result.to_html())
    return result


class _Counter:
    """Counts the checks of each batch.

    An image that was triaged again has the same lot, so it counts once: where it was accepted, with
    the highest chance of a check.
    """

    def __init__(self, reviewed: ReviewedDecisions, gate: StoredGate) -> None:
        table, batches, batch = reviewed.table, reviewed.batches, reviewed.batch
        ids = [each.id or str(at) for at, each in enumerate(batches)]
        draws = np.array([draw_of(each.id) for each in batches], object)
        lots = draws[batch] + "/" + table.picture + "/" + table.image
        is_a_copy = np.array([own in ids[:at] for at, own in enumerate(ids)])  # renamed, perhaps
        order = np.lexsort((-table.chance, ~reviewed["accepted"]))
        rows = first_of_each(lots, order[~is_a_copy[batch[order]]])
        known = {lot: label for lot, label in zip(lots, table.label, strict=True) if label}
        self._table = table[rows]
        self._truth = np.array([known.get(lot, "") for lot in lots[rows]], object)
        self._batches, self._batch = len(batches), batch[rows]
        self._accepted, answers, self._images = (
            reviewed[field][rows] for field in ("accepted", "suggested", "images")
        )
        self._taxonomy, self._wrong = gate.taxonomy, ~gate.are_right(answers, self._truth)
        self._answer, self._label = gate.numbers(answers), gate.numbers(self._truth)

    def errors(self, coarse: bool | None = None) -> Checks:
        """Of all accepted answers, or of the fine or the coarse ones alone."""
        among = coarse is None or self._taxonomy.is_coarse(self._answer) == coarse
        return self._checks(self._accepted & among, self._wrong)

    def missed(self, node: int) -> Checks:
        would_miss = self._taxonomy.would_miss(self._answer, node)
        return self._checks(self._accepted & would_miss, self._taxonomy.holds(node, self._label))

    def caught(self, node: int) -> Checks:
        """Accepted as that class, or refused. The refused are one more batch, asked about whole."""
        is_its = self._taxonomy.holds(node, self._label)
        own = self._checks(self._accepted & ~self._taxonomy.would_miss(self._answer, node), is_its)
        truth, refused = self._truth[~self._accepted], self._images[~self._accepted]
        return Checks(
            Lots(np.append(own.accepted.images, refused.sum()), np.append(own.accepted.chances, 1)),
            np.append(own.answered, refused[truth != ""].sum()),
            np.append(own.errors, refused[is_its[~self._accepted]].sum()),
            np.append(own.unanswered, refused[truth == ""].sum()),
        )

    def _checks(self, among: Array, of_the_kind: Array) -> Checks:
        def count(mask: Array) -> Array:
            rows = among & mask
            return np.bincount(self._batch[rows], self._images[rows], self._batches).astype(int)

        chances, known = np.zeros(self._batches), self._truth != ""
        chances[self._batch[among]] = self._table.chance[among]
        asked = self._table.asked != ""
        answered = asked & known
        return Checks(
            Lots(count(among), chances),
            count(answered),
            count(answered & of_the_kind),
            count(asked & ~known),
        )


def judged(gate: StoredGate, reviewed: ReviewedDecisions) -> MonitorSummary:
    batches, counter = reviewed.batches, _Counter(reviewed, gate)
    promise, checks, rates = gate.promise, counter.errors(), gate.identity.max_miss
    level = min(_HIGHEST_LEVEL, 1 - promise.confidence)
    # The error and the misses share the chance of a false alarm.
    found, ranks = _of_errors(checks, counter, gate, level, level / 2 if rates else level)
    misses = [
        miss_status(gate.names[at], rate, counter.missed(at), counter.caught(at), level, len(rates))
        for at, rate in rates
    ]
    unchecked = checks.answered == 0
    # The last table is what the gate faces now, even if it accepted nothing.
    is_last = [batch.source == batches[-1].source for batch in batches]
    counts = (checks.accepted.images > 0) | is_last
    counts &= [bool(batch.changes) for batch in batches]
    drifted = [batches[at].name for at in np.flatnonzero(unchecked & counts).tolist()]
    statuses: set[Status] = {
        found.status,
        *(miss.status for miss in misses),
        UNKNOWN if drifted else HOLDS,
    }
    status = min(statuses, key=_WORST_FIRST.index)
    summary = MonitorSummary(
        **asdict(replace(found, status=status)),
        max_error=promise.error_limit,
        ranks=ranks,
        per_group=gate.per_group,
        calibrated_coverage=float(gate.rule(*gate.tested.seen).accepted.mean()),
        unanswered=int(checks.unanswered.sum()),
        unchecked=int(checks.accepted.images[unchecked].sum()),
        drifted_unchecked=drifted,
        other_labels=max(reviewed.labels_given - found.spot_checks, 0),
        misses=misses,
        batches=list(_figures(batches, checks, level)),
    )
    return replace(summary, warnings=monitor_cautions(summary))


def _of_errors(
    of_all: Checks, counter: _Counter, gate: StoredGate, level: float, alarm_level: float
) -> tuple[PromiseStatus, dict[str, PromiseStatus]]:
    """Of all accepted answers. With a taxonomy, the worse of two kinds gives the status."""
    limit = gate.promise.error_limit
    found = promise_status(of_all, limit or 0.5, level, alarm_level)
    if limit is None:
        return replace(found, status=HOLDS, checks_needed=None, worst_stretch=None), {}
    kinds = {"fine": False, "coarse": True} if gate.taxonomy else {}
    ranks = {
        name: promise_status(checks, limit, level, alarm_level / len(kinds))
        for name, coarse in kinds.items()
        if (checks := counter.errors(coarse)).accepted.images.any()
    }
    worst = min(ranks.values(), key=lambda each: _WORST_FIRST.index(each.status), default=found)
    stretch, needed = worst.worst_stretch, worst.checks_needed
    return replace(found, status=worst.status, worst_stretch=stretch, checks_needed=needed), ranks


def _figures(batches: Sequence[Batch], checks: Checks, level: float) -> Iterator[BatchFigures]:
    for at, (low, high) in enumerate(checks.intervals(level).tolist()):
        batch = batches[at]
        accepted = sum(row.images for row in batch.rows if row.accepted)
        yield BatchFigures(
            batch=batch.name,
            images=batch.images,
            coverage=accepted / batch.images if batch.rows else None,
            drift=None if batch.changes is None else bool(batch.changes),
            changes=batch.changes or [],
            spot_checks=int(checks.answered[at]),
            unanswered=int(checks.unanswered[at]),
            errors=int(checks.errors[at]),
            interval=(low, high),
        )
