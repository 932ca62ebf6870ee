"""Does a gate's promise still hold? No torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import asdict
from scipy.special import logit

from shaken._data.images import Labels
from shaken._errors import ShakenError, warn
from shaken._gate.acceptance import lots
from shaken._gate.calibration_table import SIGN
from shaken._gate.decisions import Decision, Decisions
from shaken._gate.drift_detector import DriftDetector, Traffic
from shaken._gate.gate import Gate, as_targets
from shaken._gate.records import GateModel, GateRecord
from shaken._gate.stored import StoredGate, read_gate
from shaken._page.page import Page
from shaken._page.result import Result
from shaken._review.batches import Batch, BatchFigures, MonitorSummary, read_batch
from shaken._review.monitor_page import monitor_cautions, monitor_page
from shaken._review.standing import WeightedChecks, standing
from shaken._review.verdicts import Reviewed, answers, read_reviews
from shaken._stats import Array
from shaken._store.files import Location, as_dict
from shaken._store.output import REPORT_MARK, require_replaceable, write_report

BatchSource = Decisions | Location

_SUREST_IN_A_TABLE = 12  # log-odds, beyond which six digits of p_correct tell nothing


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
    batches = [_with_drift(stored, batch) if batch.changes is None else batch for batch in batches]

    checks = answers(batches, reviews)
    wrong = [_wrong(own, record.model) for own in checks]
    counts = np.array(list(map(_counts, batches, checks, wrong)))
    so_far = [WeightedChecks.of(*counts[: at + 1].T) for at in range(len(batches))]
    found = standing(np.concatenate(wrong), promise.max_error, promise.confidence, so_far[-1])
    intervals = [weighted.interval(promise.max_error, 1 - found.confidence) for weighted in so_far]
    summary = MonitorSummary(
        **asdict(found),
        max_error=promise.max_error,
        calibrated_coverage=promise.coverage,
        unanswered=sum(map(len, checks)) - found.spot_checks,
        unchecked=round(so_far[-1].unchecked * counts[:, -1].sum()),
        other_labels=max(sum(map(len, reviews)) - found.spot_checks, 0),
        batches=list(map(_figures, batches, checks, wrong, intervals)),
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
    summary = decisions._summary
    return Batch(name, rows, summary.changes, summary.drift is not None, summary.spot_check_share)


def _wrong(checks: dict[Decision, str | None], model: GateModel) -> Array:
    """For each answered check. They are shuffled, as a batch is often sorted by what it shows."""
    rows = [row for row, label in checks.items() if label is not None]
    if not rows:
        return np.zeros(0, bool)
    given = as_targets(Labels.of([row.label for row in rows]), model)
    true = as_targets(Labels.of([checks[row] for row in rows]), model)
    order = np.argsort(lots([row.image for row in rows], np.zeros(len(rows), int), "monitor"))
    return np.asarray(given != true)[order]


def _counts(batch: Batch, checks: dict[Decision, str | None], wrong: Array) -> list[float]:
    """What `WeightedChecks.of` takes. An unanswered check lowers the share that was checked."""
    answered = len(wrong) / len(checks) if checks else 1
    accepted = sum(row.accepted for row in batch.rows)
    return [wrong.sum(), len(wrong), batch.share_drawn * answered if accepted else 0, accepted]


def _figures(
    batch: Batch, checks: dict[Decision, str | None], wrong: Array, so_far: tuple[float, float]
) -> BatchFigures:
    accepted = [row.accepted for row in batch.rows]
    return BatchFigures(
        batch=batch.name,
        images=len(accepted),
        coverage=float(np.mean(accepted)) if accepted else None,
        drift=bool(batch.changes) if batch.drift_tested else None,
        changes=[change.what for change in batch.changes or ()],
        spot_checks=len(wrong),
        unanswered=len(checks) - len(wrong),
        errors=int(wrong.sum()),
        interval=so_far,
    )


def _with_drift(gate: StoredGate, batch: Batch) -> Batch:
    """A table that has lost its note still shows its scores and its classes."""
    record, rows = gate.manifest.record, [row for row in batch.rows if row.p_correct is not None]
    limits = -_SUREST_IN_A_TABLE, _SUREST_IN_A_TABLE
    table = gate.table.select([n for n in gate.table.column_names if not n.startswith(SIGN)])
    clipped = pa.array(np.clip(table["log_odds"].to_numpy(), *limits))
    table = table.drop_columns("log_odds").append_column("log_odds", clipped)
    numbers = {name: at for at, name in enumerate(record.model.classes)}
    traffic = Traffic(
        images=[row.image for row in rows],
        hashes=np.arange(len(rows)),
        signs={},
        log_odds=logit(np.array([row.p_correct for row in rows], float).clip(0, 1)).clip(*limits),
        answers=np.array([numbers.get(row.label or "", -1) for row in rows], int),
        foreign=np.zeros(len(rows), bool),
        accepted=np.array([row.accepted for row in rows], bool),
    )
    detector = DriftDetector(table, record.model.classes, record.summary.max_error)
    found = detector.follow(traffic, pictures=lambda names: [])
    return replace(batch, changes=found.changes, drift_tested=found.tested)
