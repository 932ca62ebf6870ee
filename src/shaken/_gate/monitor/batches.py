"""Tables of decisions, read back and checked against their gate."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from msgspec import field
from scipy.special import expit

from shaken._data.classes import SEPARATOR
from shaken._data.images import Labels
from shaken._errors import ShakenError, warn
from shaken._gate.acceptance import (
    COLUMNS,
    GROUP,
    SOURCE,
    UNTESTED,
    batch_id,
    draw_of,
    index_of_a_new_class,
)
from shaken._gate.decisions import Decisions, images_of
from shaken._gate.drift import DriftChange
from shaken._gate.stored import StoredGate, as_targets
from shaken._labels.table import RANDOM
from shaken._store.files import Location, checksum_of
from shaken._store.manifest import Document, read_document
from shaken._store.model import absolute_path
from shaken._store.output import batch_note_of
from shaken._store.tables import IMAGE_COLUMNS, InputTable, from_arrow, image_key, open_table

BatchSource: TypeAlias = Decisions | pa.Table | Location

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_SCORES_THAT_TELL = 3  # fewer may lie on the wrong side of a threshold by rounding or chance


class Decided(NamedTuple):
    image: str
    picture: str
    answer: int
    accepted: bool
    asked: str
    chance: float
    has_drift: bool = False  # or was not tested for it
    drifted: bool = False
    images: int = 1  # a log sums up like rows that have no verdict
    p_correct: float = 1.0  # where a table gives it
    suggested: str = ""  # the name of its answer
    group: str = ""  # where each gets one decision. All of its rows but one stand for no image.

    @property
    def is_check(self) -> bool:
        return self.accepted and self.asked == RANDOM


@dataclass(frozen=True)
class Batch:
    name: str
    id: str  # "" where its table doesn't say
    source: int  # the position of that table
    rows: list[Decided]
    changes: list[str] | None  # how its images had drifted; None if that is not known
    is_own: bool = True  # if not, an earlier version of the gate decided it
    data: tuple[object, ...] = ()  # where its pictures may be
    backlog: int | None = None  # in a log: from this row on, checks are still waiting

    @property
    def images(self) -> int:
        return sum(row.images for row in self.rows)


class BatchNote(Document, frozen=True, kw_only=True, tag="batch"):
    """What format 2 kept in a hidden file beside a table."""

    table: str  # its checksum
    gate: str
    threshold: float | None = field(name="cut")
    changes: list[DriftChange]


def read_batches(
    source: BatchSource, at: int, gate: StoredGate, others: Collection[str]
) -> list[Batch]:
    """Of the table in place `at`. `others` are the ids of further gates that may have made it."""
    if isinstance(source, Decisions | pa.Table):
        rows = source.to_arrow() if isinstance(source, Decisions) else source
        found = _sealed(from_arrow(f"batch {at}", rows), at, gate, others, Path())
        images = images_of(source) if isinstance(source, Decisions) else None
        return [each if images is None else replace(each, data=(images,)) for each in found]
    with open_table(Path(source)) as table:
        if table.find(["accepted"]) is None:
            raise ShakenError(f"{source} has no column 'accepted'. Name a table that triage wrote.")
        if sum(table.find([name]) is not None for name in COLUMNS) > 2:
            return list(_sealed(table, at, gate, others, Path(source).parent))
        return [_unsealed(table, at, gate)]


def _sealed(
    table: InputTable, source: int, gate: StoredGate, others: Collection[str], folder: Path
) -> Iterator[Batch]:
    """Its column `label` is not read, since people correct it. One file may join many batches."""
    needed = [*COLUMNS, GROUP] if gate.per_group else COLUMNS
    if lacking := [name for name in needed if table.find([name]) is None]:
        raise ShakenError(f"{table.name} has lost its column {lacking[0]!r}. Give the whole table.")
    columns = [table.require(IMAGE_COLUMNS), *(table.require([n]) for n in ("accepted", *COLUMNS))]
    rows, drifts, own = dict[str, list[Decided]](), dict[str, dict[str, None]](), gate.id
    makers, hints, hint = dict[str, str](), dict[str, str](), table.find([SOURCE])
    score, names = table.find(["p_correct"]), dict(enumerate(gate.names))
    label, group = table.find(["label"]), table.find([GROUP]) if gate.per_group else None
    for line, cells in table.rows:
        where = f"{table.name}, line {line}"
        image, accepted, picture, made_by, batch, answer, asked, chance, drift = (
            cells[at] for at in columns
        )
        if not batch:
            raise ShakenError(f"{where} is no row that triage wrote. Delete that row.")
        if made_by.lower() not in (own, *others):
            raise _of_another_gate(table.name)
        row = Decided(
            image_key(image),
            picture.lower(),
            int(_number(answer, where)),
            _truth(accepted, where),
            asked.lower(),
            _number(chance, where),
            bool(drift),
            drifted=drift not in ("", UNTESTED),
            p_correct=1.0 if score is None else _share(cells[score]),
        )
        stated = "" if label is None else cells[label]
        # A name that was corrected since no longer fits, and then no review agrees with it.
        new_class = stated if index_of_a_new_class(stated) == row.answer else ""
        row = row._replace(
            suggested=names.get(row.answer, new_class), group="" if group is None else cells[group]
        )
        makers[batch.lower()] = made_by.lower()
        hints[batch.lower()] = "" if hint is None else cells[hint]
        rows.setdefault(batch.lower(), []).append(row)
        drifts.setdefault(batch.lower(), {}).update(dict.fromkeys(drift.split(SEPARATOR)))
    for batch, own_rows in rows.items():
        if batch != batch_id(makers[batch], draw_of(batch), (row[1:7] for row in own_rows)):
            raise ShakenError(
                f"Rows of {table.name} were removed, repeated or changed after triage wrote them, "
                "so its spot checks are no fair sample. Give the table as it was written, and "
                "any corrections with --labels."
            )
        name = table.name if len(rows) == 1 else f"{table.name} ({batch})"
        changes = None if UNTESTED in drifts[batch] else list(filter(None, drifts[batch]))
        data = (Path(absolute_path(hints[batch], folder)),) if hints[batch] else ()
        own_rows = _counted_by_group(own_rows) if gate.per_group else own_rows
        yield Batch(name, batch, source, own_rows, changes, makers[batch] == own, data)


def _counted_by_group(rows: list[Decided]) -> list[Decided]:
    """One row stands for each group, the same one however the table is sorted."""
    leaders = {row.group: row for row in sorted(rows, reverse=True)}
    return [row if leaders[row.group] is row else row._replace(images=0) for row in rows]


def _unsealed(table: InputTable, source: int, gate: StoredGate) -> Batch:
    """A table of format 1 or 2. Only its answer and its score tell one picture from another."""
    columns = [table.require(names) for names in (IMAGE_COLUMNS, ["label"], ["accepted"])]
    score, checked = table.find(["p_correct"]), table.find(["spot_check"])
    images, labels, accepted, scores, drawn = [], [], [], [], []
    for line, cells in table.rows:
        where = f"{table.name}, line {line}"
        image, label, is_accepted = (cells[at] for at in columns)
        if not image:
            raise ShakenError(f"{where} names no image. Fix or delete that row.")
        images.append(image_key(image))
        labels.append(label)
        accepted.append(_truth(is_accepted, where))
        scores.append(np.nan if score is None else _number(cells[score] or "nan", where))
        drawn.append(checked is not None and _truth(cells[checked] or "false", where))
    changes = _noted_changes(Path(table.name), gate)
    if changes is None and _has_another_threshold(np.array(scores), np.array(accepted), gate):
        raise _of_another_gate(table.name)
    if changes is None:
        warn(
            "A table without the columns from 'picture' on can't show that it is as triage wrote "
            "it. If its rows or labels were changed, the result is wrong."
        )
    share = sum(drawn) / max(sum(accepted), 1)
    answers = as_targets(Labels.of(labels), gate.record.model).tolist() if labels else []
    asked = np.select([drawn, accepted], [RANDOM, ""], "uncertain").tolist() if labels else []
    own = table.name if len(set(scores)) < len(scores) / 2 else ""  # such scores tell nothing
    pictures = [f"{own}/{answer}/{score}" for answer, score in zip(answers, scores, strict=True)]
    chances = [share if is_accepted else 1.0 for is_accepted in accepted]
    rows = list(map(Decided, images, pictures, answers, accepted, asked, chances))
    names = dict(enumerate(gate.classes))
    rows = [row._replace(suggested=names.get(row.answer, "")) for row in rows]
    return Batch(table.name, "", source, rows, changes)


def _noted_changes(path: Path, gate: StoredGate) -> list[str] | None:
    beside = batch_note_of(path)
    if not beside.is_file():
        return None
    note = read_document(beside, BatchNote)
    if (note.gate, note.threshold) != (gate.record.key, gate.threshold):
        raise _of_another_gate(str(path))
    if note.table != checksum_of(path):
        raise ShakenError(
            f"{path} was changed after triage wrote it, so it may no longer hold the gate's own "
            f"answers. Give it as it was written. If it was only saved again, delete {beside}."
        )
    return [change.what for change in note.changes]


def _has_another_threshold(scores: np.ndarray, accepted: np.ndarray, gate: StoredGate) -> bool:
    if not accepted.any():
        return False
    low, high = sorted(
        [scores[accepted].min(), 1 if gate.threshold is None else expit(gate.threshold)]
    )
    return len(np.unique(scores[(low < scores) & (scores < high)])) >= _SCORES_THAT_TELL


def _of_another_gate(name: str) -> ShakenError:
    return ShakenError(f"{name} holds another gate's decisions. Leave it out, or name that gate.")


def _truth(cell: str, where: str) -> bool:
    if cell.casefold() not in _TRUTHS:
        raise ShakenError(f"{where} has {cell!r} where true or false belongs. Fix that cell.")
    return _TRUTHS[cell.casefold()]


def _share(cell: str) -> float:
    """It only serves a test of the labels, so a cell that was reformatted counts as certain."""
    with suppress(ShakenError):
        return min(_number(cell, ""), 1.0)
    return 1.0


def _number(cell: str, where: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise ShakenError(f"{where} has {cell!r} where a number belongs. Fix that cell.") from None
