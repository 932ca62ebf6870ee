"""Batches of decisions: their tables read back, the note beside each, and their figures."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from shaken._errors import ShakenError
from shaken._gate.batch_note import BatchNote
from shaken._gate.decisions import Decision
from shaken._gate.records import GateRecord
from shaken._gate.triage_records import DriftSign
from shaken._review.standing import Standing
from shaken._store.files import checksum_of
from shaken._store.manifest import read_document
from shaken._store.output import batch_note_of
from shaken._store.tables import IMAGE_COLUMNS, image_key, open_table

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Batch:
    name: str
    rows: list[Decision]
    changes: list[DriftSign] | None  # None where only the rows are known
    drift_tested: bool = False
    spot_check_share: float | None = None  # as it was asked for

    @property
    def share_drawn(self) -> float:
        """The chance of each accepted image to be a spot check."""
        if self.spot_check_share is not None:
            return self.spot_check_share
        drawn = [row.spot_check for row in self.rows if row.accepted]
        return sum(drawn) / max(len(drawn), 1)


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
    other_labels: int  # of images that were no spot checks, which don't count
    batches: list[BatchFigures]
    warnings: list[str]


def read_batch(path: Path, gate: GateRecord) -> Batch:
    rows = _read_rows(path)
    beside = batch_note_of(path)
    note = read_document(beside, BatchNote) if beside.is_file() else None
    if note is None or note.table != checksum_of(path):
        return Batch(str(path), rows, None)
    if (note.gate, note.cut) != (gate.key, gate.cut):
        raise ShakenError(
            f"{path} holds another gate's decisions. Leave it out, or name that gate."
        )
    return Batch(str(path), rows, note.changes, note.drift_tested, note.spot_check_share)


def _read_rows(path: Path) -> list[Decision]:
    rows = []
    with open_table(path) as table:
        image = table.require(IMAGE_COLUMNS)
        if table.find(["accepted"]) is None:
            raise ShakenError(f"{path} has no column 'accepted'. Name a table that triage wrote.")
        label, accepted = table.require(["label"]), table.require(["accepted"])
        chance, checked = table.find(["p_correct"]), table.find(["spot_check"])
        for line, cells in table.rows:
            where = f"{path}, line {line}"
            if not cells[image]:
                raise ShakenError(f"{where} names no image. Mend or delete that row.")
            rows.append(
                Decision(
                    image_key(cells[image]),
                    cells[label],
                    None if chance is None else _number(cells[chance], where),
                    _truth(cells[accepted], where),
                    spot_check=checked is not None and _truth(cells[checked] or "false", where),
                )
            )
    return rows


def _truth(cell: str, where: str) -> bool:
    if cell.casefold() not in _TRUTHS:
        raise ShakenError(f"{where} has {cell!r} where true or false belongs. Mend that cell.")
    return _TRUTHS[cell.casefold()]


def _number(cell: str, where: str) -> float | None:
    try:
        return float(cell.replace(",", ".")) if cell else None
    except ValueError:
        raise ShakenError(f"{where} has {cell!r} for p_correct. Mend that cell.") from None
