"""The arguments that `monitor` and `learn` share -> decisions, with a table of their labels."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec import structs

from shaken._arrays import Array, first_of_each
from shaken._data.classes import Classes
from shaken._data.verdicts import ALONE, Review, Reviewed, Verdict, read_reviews
from shaken._errors import ShakenError
from shaken._gate.provenance import gate_id
from shaken._gate.records import GateModel, GateRecord
from shaken._labels.guards import copied_labels, copied_stretch, once_a_run, stated_doubts
from shaken._labels.table import RANDOM, LabelTable
from shaken._review.batches import Batch, BatchSource, Decided, read_batches
from shaken._review.log import kept_images, open_log
from shaken._review.matching import Place, matched_labels
from shaken._store.tables import NONE

GivenBatches = Sequence[BatchSource | Sequence[BatchSource]]
GivenLabels = Reviewed | Sequence[Reviewed] | None


@dataclass(frozen=True)
class ReviewedDecisions:
    """The table and each array have a row for each decision, batch after batch."""

    batches: Sequence[Batch]
    table: LabelTable  # a random check has a label only if that may test
    labels_given: int

    def __getitem__(self, field: str) -> Array:
        """One of `Decided`."""
        values = [getattr(row, field) for batch in self.batches for row in batch.rows]
        return np.array(values, Decided.__annotations__[field])

    @cached_property
    def batch(self) -> Array:
        return np.repeat(np.arange(len(self.batches)), [len(each.rows) for each in self.batches])


def read_reviewed(
    gate: GateRecord,
    decisions: GivenBatches,
    labels: GivenLabels,
    label_column: str | None,
    to_learn: bool = False,
) -> ReviewedDecisions:
    sources: list[BatchSource] = []
    for part in decisions:
        sources += part if isinstance(part, Sequence) and not isinstance(part, str) else [part]
    batches, of_logs = list[Batch](), list[Review]()
    for at, source in enumerate(sources, 1):
        if isinstance(source, str | os.PathLike) and Path(source).is_dir():
            own, review = _read_log(Path(source), at, gate, to_learn)
            batches, of_logs = batches + own, [*of_logs, review]
        else:
            batches += read_batches(source, at, gate, gate.ancestors if to_learn else ())
    if not batches:
        raise ShakenError("There are no decisions. Name the tables that triage wrote, or a log.")
    if labels is None and len(of_logs) < len(sources):
        raise ShakenError("Tables of decisions hold no reviews. Pass those with --labels.")
    decided = {row.image for batch in batches for row in batch.rows}
    given = [] if labels is None else read_reviews(labels, label_column, decided)
    naming = [*of_logs, *given] if to_learn and _uses_names(gate.model, given) else of_logs
    reviews = [*of_logs, *given]
    verdicts = matched_labels(batches, reviews, _with_named_classes(gate.model, naming))
    count = sum(bool(verdict.label) for review in reviews for verdict in review.verdicts)
    reviewed = ReviewedDecisions(batches, _label_table(batches, verdicts), count)
    _require_no_copied_answers(reviewed)
    return reviewed


def _label_table(batches: Sequence[Batch], verdicts: Mapping[Place, Verdict]) -> LabelTable:
    rows = [row for batch in batches for row in batch.rows]
    places = ((at, row) for at, batch in enumerate(batches) for row in range(len(batch.rows)))
    given = [verdicts.get(place) or Verdict("", "") for place in places]
    table = LabelTable.of(
        [row.image for row in rows],
        **{name: [getattr(row, name) for row in rows] for name in ("picture", "asked", "chance")},
        **{name: [getattr(each, name) for each in given] for name in ("label", "judged")},
    )
    is_open = table.in_sample & ~table.may_test  # as if it had been skipped
    labels, judged = np.where(is_open, "", table.label), np.where(is_open, ALONE, table.judged)
    return replace(table, label=labels, judged=judged)


def _require_no_copied_answers(reviewed: ReviewedDecisions) -> None:
    """A sheet may have begun as a copy of the decisions, or a reviewer may only have confirmed."""
    table = reviewed.table
    rows = np.flatnonzero((table.asked != "") & (table.label != "") & (table.judged == ALONE))
    rows = np.flatnonzero(first_of_each(table.picture, rows))
    suggested = reviewed["suggested"][rows]
    agrees = table.label[rows] == suggested
    doubts = once_a_run(stated_doubts(reviewed["p_correct"][rows]), suggested)
    if len(copied := copied_stretch(agrees, doubts)):
        way_out = "Have a person look at those pictures, or leave their labels out."
        raise copied_labels(agrees[copied].sum(), table.image[rows[copied[0]]], way_out)


def _read_log(
    folder: Path, at: int, gate: GateRecord, to_learn: bool
) -> tuple[list[Batch], Review]:
    with open_log(folder) as log:
        batches = log.batches(str(folder), at, gate_id(gate), whole=to_learn)
        review, waiting = log.review(str(folder)), log.waiting_checks()
    if not any(batch.is_own for batch in batches):
        raise ShakenError(f"{folder} holds no decisions of this gate. Name the one that served.")
    known = {row.picture for batch in batches for row in batch.rows}
    review = replace(review, verdicts=[each for each in review.verdicts if each.picture in known])
    if not to_learn:
        return batches, review
    return [
        replace(batch, data=(kept_images(folder, [row for row in batch.rows if row.asked]),))
        for batch in _with_backlogs(batches, waiting)
    ], review


def _with_backlogs(batches: list[Batch], waiting: set[str]) -> Iterator[Batch]:
    """A waiting check is no error, but those answered ahead of it may be the easy ones."""
    is_late = False
    for batch in batches:
        open_rows = (
            number
            for number, row in enumerate(batch.rows)
            if row.asked == RANDOM and row.picture in waiting
        )
        backlog = 0 if is_late else next(open_rows, len(batch.rows))
        is_late |= backlog < len(batch.rows)
        yield replace(batch, backlog=backlog)


def _labels_in(reviews: Sequence[Review]) -> list[str]:
    labels = (each.label for review in reviews for each in review.verdicts)
    return list(dict.fromkeys(filter(None, labels)))


def _uses_names(model: GateModel, reviews: Sequence[Review]) -> bool:
    """If not, the labels are the classes' numbers, or belong to another task."""
    return bool(Classes(model.classes, model.aliases).find(_labels_in(reviews)))


def _with_named_classes(model: GateModel, reviews: Sequence[Review]) -> GateModel:
    names = _labels_in(reviews)
    known = Classes(model.classes, model.aliases).find(names)
    added: dict[str, str] = {}
    for name in names:
        if name not in known and name.casefold() != NONE:
            added.setdefault(name.casefold(), name)
    if not added:
        return model
    aliases = model.aliases and (*model.aliases, *[()] * len(added))
    classes = (*model.classes, *added.values())
    return structs.replace(model, classes=classes, aliases=aliases, named=True)
