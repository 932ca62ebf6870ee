"""The hidden note beside a table of decisions, with what its rows don't say."""

from pathlib import Path

from shaken._gate.records import GateRecord
from shaken._gate.triage_records import DriftSign, TriageSummary
from shaken._store.files import checksum_of, write_bytes
from shaken._store.manifest import Document, document_bytes
from shaken._store.output import batch_note_of, is_plain_file


class BatchNote(Document, frozen=True, kw_only=True, tag="batch"):
    """What `monitor` can't read from a table's rows."""

    table: str  # its checksum
    gate: str
    cut: float | None
    changes: list[DriftSign]
    drift_tested: bool = True
    spot_check_share: float | None = None


def write_note(table: Path, gate: GateRecord, summary: TriageSummary) -> None:
    if is_plain_file(table):
        note = BatchNote(
            table=checksum_of(table),
            gate=gate.key,
            cut=gate.cut,
            changes=summary.changes,
            drift_tested=summary.drift is not None,
            spot_check_share=summary.spot_check_share,
        )
        write_bytes(batch_note_of(table), document_bytes(note))
