"""The columns by which a table of decisions says where it comes from, wherever it is taken."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shaken._arrays import Array
from shaken._gate.records import GateRecord

COLUMNS = ("picture", "gate", "batch", "class_index", "asked", "chance", "drift")
SOURCE = "source"  # where the pictures lay, as seen from the table; only a hint
UNTESTED = "untested"  # in `drift`

# A row's picture, class_index, accepted, asked, chance, and whether it has anything in `drift`.
# Spreadsheets leave these alone.
Sealed = tuple[str, int, bool, str, float, bool]


def gate_id(record: GateRecord) -> str:
    return "g" + hashlib.sha256(f"{record.key}/{record.cut}".encode()).hexdigest()[:10]


def batch_id(gate: str, draw: str, rows: Iterable[Sealed]) -> str:
    """It names the draw of lots, and is a checksum of the rows in any order."""
    lines = sorted("{}/{}/{:d}/{}/{:.3g}/{:d}".format(*row) for row in rows)
    return f"b{hashlib.sha256(' '.join([gate, draw, *lines]).encode()).hexdigest()[:10]}-{draw}"


def draw_of(batch: str) -> str:
    """Within one draw, a picture that comes again under its name gets the same lot."""
    return batch.partition("-")[2]


@dataclass(frozen=True)
class Provenance:
    gate: str
    draw: str
    pictures: Array
    answers: Array
    accepted: Array
    asked: Array  # why the image goes to a person, or ""
    chances: Array  # of being asked for that reason
    drift: Array  # in words, or ""
    source: str = ""

    def __getitem__(self, rows: slice) -> "Provenance":
        arrays = {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        parts: dict[str, Any] = {name: each[rows] for name, each in arrays.items()}
        return replace(self, **parts)

    @property
    def batch(self) -> str:
        sealed = (
            self.pictures,
            self.answers,
            self.accepted,
            self.asked,
            self.chances,
            self.drift != "",
        )
        return batch_id(self.gate, self.draw, zip(*(each.tolist() for each in sealed), strict=True))

    def columns(self) -> dict[str, list[Any]]:
        count = len(self.pictures)
        cells = (
            self.pictures.tolist(),
            [self.gate] * count,
            [self.batch] * count,
            *(each.tolist() for each in (self.answers, self.asked, self.chances, self.drift)),
        )
        return dict(zip(COLUMNS, cells, strict=True)) | {SOURCE: [self.source] * count}
