"""Does a gate's promise still hold? No torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import asdict

from shaken._data.images import Labels
from shaken._errors import ShakenError, warn
from shaken._gate.acceptance import lots
from shaken._gate.decisions import Decision, Decisions
from shaken._gate.drift import SCORE
from shaken._gate.drift_detector import changes_of, reference_of
from shaken._gate.gate import Gate, as_targets
from shaken._gate.records import DriftSign, GateManifest, GateModel, GateRecord
from shaken._gate.stored import read_gate
from shaken._page.page import Page
from shaken._page.result import Result
from shaken._review.batches import Batch, BatchFigures, MonitorSummary, read_batch
from shaken._review.betting import interval
from shaken._review.monitor_page import monitor_cautions, monitor_page
from shaken._review.standing import standing
from shaken._review.verdicts import Reviewed, answers, read_reviews
from shaken._stats import Array
from shaken._store.contents import Contents
from shaken._store.files import Location, as_dict
from shaken._store.output import REPORT_MARK, require_replaceable, write_report

BatchSource = Decisions | Location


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
    labels: Reviewed | Sequence[Reviewed],
    report: Location | None = None,
) -> Monitoring:
    """Judge a gate by the spot checks in its `decisions`: batches, from the oldest to the newest.

    Args:
        labels: What the reviewers said: tables `image,label`, exports of Label Studio's, or
            mappings. Where batches use the same names for other images, give one for each batch.
        report: An HTML file with coverage, drift and error over the batches.
    """
    if report is not None:
        require_replaceable(Path(report), REPORT_MARK)
    stored = gate._contents if isinstance(gate, Gate) else read_gate(Path(gate))
    record, promise = stored.manifest.record, stored.manifest.record.summary
    batches, reviews = _batches(decisions, record), read_reviews(labels)

    checks = answers(batches, reviews)
    wrong = [_wrong(own, record.model) for own in checks]
    found = standing(np.concatenate(wrong), promise.max_error, promise.confidence)
    summary = MonitorSummary(
        **asdict(found),
        max_error=promise.max_error,
        calibrated_coverage=promise.coverage,
        unanswered=sum(map(len, checks)) - found.spot_checks,
        other_labels=max(sum(map(len, reviews)) - found.spot_checks, 0),
        batches=_figures(stored, batches, checks, wrong, 1 - found.confidence),
        warnings=[],
    )
    result = Monitoring(msgspec.structs.replace(summary, warnings=monitor_cautions(summary)))
    for caution in result._page().cautions:
        warn(caution)
    if report is not None:
        write_report(Path(report), result.to_html())
    return result


def _batches(given: Sequence[BatchSource | Sequence[BatchSource]], gate: GateRecord) -> list[Batch]:
    each_one: list[BatchSource] = []
    for part in given:
        each_one += part if isinstance(part, Sequence) and not isinstance(part, str) else [part]
    if not each_one:
        raise ShakenError("There are no decisions to judge. Name the tables that triage wrote.")
    return [
        _as_batch(f"batch {at}", each)
        if isinstance(each, Decisions)
        else read_batch(Path(each), gate)
        for at, each in enumerate(each_one, 1)
    ]


def _as_batch(name: str, decisions: Decisions) -> Batch:
    rows = [
        Decision(d.image, d.label or "", d.p_correct, d.accepted, spot_check=d.spot_check)
        for d in decisions
    ]
    return Batch(name, rows, msgspec.convert(decisions.to_dict()["changes"], list[DriftSign]))


def _wrong(checks: dict[Decision, str | None], model: GateModel) -> Array:
    """For each answered check. They are shuffled, as a batch is often sorted by what it shows."""
    rows = [row for row, label in checks.items() if label is not None]
    if not rows:
        return np.zeros(0, bool)
    given = as_targets(Labels.of([row.label for row in rows]), model)
    true = as_targets(Labels.of([checks[row] for row in rows]), model)
    order = np.argsort(lots([row.image for row in rows], np.zeros(len(rows), int), "monitor"))
    return np.asarray(given != true)[order]


def _figures(
    gate: Contents[GateManifest],
    batches: Sequence[Batch],
    checks: Sequence[dict[Decision, str | None]],
    wrong: Sequence[Array],
    level: float,
) -> list[BatchFigures]:
    figures, errors, answered = [], 0, 0
    limit = gate.manifest.record.summary.max_error
    for batch, drawn, own in zip(batches, checks, wrong, strict=True):
        errors, answered = errors + int(own.sum()), answered + len(own)
        changes = _changes_in_rows(gate, batch) if batch.changes is None else batch.changes
        accepted = [row.accepted for row in batch.rows]
        figures.append(
            BatchFigures(
                batch=batch.name,
                images=len(accepted),
                coverage=float(np.mean(accepted)) if accepted else None,
                drift=bool(changes),
                changes=[change.what for change in changes],
                spot_checks=len(own),
                unanswered=len(drawn) - len(own),
                errors=int(own.sum()),
                interval=interval(errors, answered, limit, level),
            )
        )
    return figures


def _changes_in_rows(gate: Contents[GateManifest], batch: Batch) -> list[DriftSign]:
    """A table that has lost its note still shows its scores and its classes."""
    classes = gate.manifest.record.model.classes
    reference = reference_of(gate.table, classes, scores_only=True)
    rows = [row for row in batch.rows if row.p_correct is not None]
    numbers = {name: at for at, name in enumerate(classes)}
    new = reference.rank(
        {SCORE: np.array([row.p_correct for row in rows], float)},
        np.array([numbers.get(row.label or "", -1) for row in rows], int),
    )
    return changes_of(reference, reference.shifts(new), new, [row.image for row in rows], classes)
