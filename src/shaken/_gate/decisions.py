"""What a gate decides, and the columns that say where a table of that comes from. No torch."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import structs

from shaken._arrays import Array
from shaken._data.classes import SEPARATOR
from shaken._data.images import Images
from shaken._gate.page.triage import TriagePictures, triage_page
from shaken._gate.records import GateRecord, TriageSummary
from shaken._report.page import Page
from shaken._report.result import Result
from shaken._store.identity import Preprocessing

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


class Decision(NamedTuple):
    """An unreadable image has no label and no `p_correct`; one that wasn't shaken, no entropy."""

    image: str
    label: str | None
    p_correct: float | None
    accepted: bool
    entropy: float | None = None
    passes: int = 0
    reason: str | None = None  # why it goes to review
    spot_check: bool = False
    candidates: list[str] | None = None  # from a gate made with `sets`


@dataclass(repr=False, eq=False)
class Decisions(Result):
    """A list of `Decision`, and a column for each of their fields, with NaN where one is empty."""

    image: list[str]
    label: list[str | None]
    p_correct: Array
    accepted: Array
    entropy: Array
    passes: Array
    reason: list[str | None]
    spot_check: Array | None  # where a share was asked for, or a queue written
    candidates: list[list[str]] | None  # from a gate made with `sets`
    _provenance: Provenance
    _figures: TriageSummary | None = None  # None until the gate has summed them up
    _pictures: TriagePictures = field(default_factory=TriagePictures)
    _explained: bool = False
    _images: Images | None = None  # of a triage, for `learn`

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_images": None}

    def __len__(self) -> int:
        return len(self.image)

    def __iter__(self) -> Iterator[Decision]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, key: int | slice | str) -> Any:
        """An image's `Decision` by its position, some `Decisions`, or a whole field by its name."""
        if isinstance(key, slice):
            return self._part(key)
        if isinstance(key, str):
            return self.reason if key == "reason" else self._columns[key]
        return Decision(
            self.image[key],
            self.label[key],
            _or_none(self.p_correct[key]),
            bool(self.accepted[key]),
            _or_none(self.entropy[key]),
            int(self.passes[key]),
            self.reason[key],
            self.spot_check is not None and bool(self.spot_check[key]),
            None if self.candidates is None else self.candidates[key],
        )

    def _part(self, rows: slice) -> "Decisions":
        """Its shares are its own. Drift and warnings remain those of the whole."""
        fields: dict[str, Any] = {"_provenance": self._provenance[rows]}
        for name in Decision._fields:
            fields[name] = None if getattr(self, name) is None else getattr(self, name)[rows]
        part, whole = replace(self, **fields, _pictures=TriagePictures()), self._summary
        unreadable = {name: why for name, why in whole.unreadable.items() if name in part.image}
        summary = structs.replace(
            TriageSummary(**{n: getattr(whole, n) for n in TriageSummary.__struct_fields__}),
            **figures_of(part),
            unreadable=unreadable,
        )
        return replace(part, _figures=summary)

    @property
    def _columns(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in Decision._fields}
        if not self._explained:
            del own["reason"]
        present = {name: cells for name, cells in own.items() if cells is not None}
        return present | self._provenance.columns()

    def _rows(self) -> Iterator[list[object]]:
        """As a file holds them, after its header."""
        columns = self._columns
        yield list(columns)
        cells = (
            each.tolist() if isinstance(each, np.ndarray) else each for each in columns.values()
        )
        for row in zip(*cells, strict=True):
            yield list(map(_cell, row))

    @property
    def _summary(self) -> TriageSummary:
        assert self._figures is not None
        return self._figures

    def to_arrow(self) -> pa.Table:
        return pa.table(
            {name: pa.array(cells, from_pandas=True) for name, cells in self._columns.items()}
        )

    def _queue(self, most: int) -> list[int]:
        """The positions of the least trusted among the images that go to review."""
        reviewed = np.flatnonzero(~self.accepted)
        order = np.argsort(np.nan_to_num(self.p_correct[reviewed], nan=-1), kind="stable")
        return list(reviewed[order[:most]].tolist())

    @property
    def _preprocessing(self) -> Preprocessing | None:
        return self._summary.preprocessing

    def _page(self) -> Page:
        return triage_page(self._summary, self._pictures)


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return SEPARATOR.join(value)
    return _or_none(round(value, 6)) if isinstance(value, float) else value


def figures_of(decisions: Decisions) -> dict[str, Any]:
    """The fields of a `TriageSummary` that follow from the rows alone."""
    read, sets = decisions.passes > 0, decisions.candidates
    answer, count = max(Counter(decisions.label).items(), key=itemgetter(1), default=(None, 0))
    return {
        "commonest_answer": answer,
        "commonest_share": count / max(len(decisions), 1),
        "images": len(decisions),
        "coverage": mean_of(decisions.accepted),
        "passes_per_image": mean_of(decisions.passes[read]) or 0.0,
        "estimated_accuracy": mean_of(decisions.p_correct[read]),
        "estimated_error": mean_of(1 - decisions.p_correct[decisions.accepted]),
        "sets_size": None if sets is None else mean_of(np.array(list(map(len, sets)))[read]),
        "foreign": decisions.reason.count("foreign"),
        "spot_checks": 0 if decisions.spot_check is None else int(decisions.spot_check.sum()),
    }


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def mean_of(values: Array) -> float | None:
    return float(values.mean()) if len(values) else None
