"""The hidden note beside a table of decisions, with what its rows don't say."""

from pathlib import Path

from shaken._gate.records import DriftSign, GateRecord
from shaken._store.files import checksum_of, write_bytes
from shaken._store.manifest import Document, document_bytes
from shaken._store.output import is_plain_file


class BatchNote(Document, frozen=True, kw_only=True, tag="batch"):
    """What `monitor` can't read from a table's rows."""

    table: str  # its checksum
    gate: str
    cut: float | None
    changes: list[DriftSign]


def note_path(table: Path) -> Path:
    return table.with_name(f".{table.name}.batch")


def write_note(table: Path, gate: GateRecord, changes: list[DriftSign]) -> None:
    if is_plain_file(table):
        note = BatchNote(table=checksum_of(table), gate=gate.key, cut=gate.cut, changes=changes)
        write_bytes(note_path(table), document_bytes(note))
