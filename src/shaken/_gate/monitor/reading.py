"""The arguments that `monitor` and `learn` share -> decisions, with a table of their labels."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from shaken._arrays import Array, first_of_each
from shaken._data.images import Labels
from shaken._data.reviews import ALONE, IN_A_GRID, Review, Reviewed, ReviewedLabel, read_reviews
from shaken._data.taxonomy import Taxonomy
from shaken._errors import ShakenError, listed
from shaken._gate.monitor.batches import Batch, BatchSource, Decided, read_batches
from shaken._gate.monitor.log import read_log
from shaken._gate.per_group import labels_differ
from shaken._gate.records import GateModel
from shaken._gate.stored import StoredGate, as_targets, with_more_classes
from shaken._labels.table import (
    UNSAMPLED,
    LabelTable,
    copied_labels,
    copied_stretch,
    once_a_run,
    stated_doubts,
)
from shaken._store.files import hash_of
from shaken._store.tables import NONE
from shaken.stats.votes import NO_CLASS

Place = tuple[int, int]  # a batch, and a row of it

_FEWEST_STRANGE_LABELS = 5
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
    gate: StoredGate,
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
            own, review = read_log(Path(source), at, gate, to_learn)
            batches, of_logs = batches + own, [*of_logs, review]
        else:
            batches += read_batches(source, at, gate, gate.record.ancestors if to_learn else ())
    if not batches:
        raise ShakenError("There are no decisions. Name the tables that triage wrote, or a log.")
    if to_learn and labels is None and len(of_logs) < len(sources):
        raise ShakenError("Tables of decisions hold no reviews. Pass those with --labels.")
    decided = {
        name for batch in batches for row in batch.rows for name in (row.image, row.group) if name
    }
    given = [] if labels is None else read_reviews(labels, label_column, decided)
    reviews, model = [*of_logs, *given], gate.record.model
    # Labels that name none of the classes are their numbers, or belong to another task.
    uses_names = to_learn and model.nodes.find(_labels_in(given))
    with_new_classes = reviews if uses_names or model.takes_confidences else of_logs
    model = with_more_classes(model, _labels_in(with_new_classes), keeps_others=not to_learn)
    reviewed_labels = _matched_labels(batches, reviews, model, gate.taxonomy)
    if gate.per_group:
        reviewed_labels = _of_whole_groups(batches, reviewed_labels)
    count = sum(
        bool(reviewed_label.label) for review in reviews for reviewed_label in review.labels
    )
    reviewed = ReviewedDecisions(batches, _label_table(batches, reviewed_labels), count)
    _require_no_copied_answers(reviewed)
    return reviewed


def _of_whole_groups(
    batches: Sequence[Batch], labels: Mapping[Place, ReviewedLabel]
) -> dict[Place, ReviewedLabel]:
    """A label of any of its pictures is the group's."""
    found: dict[tuple[int, str], ReviewedLabel] = {}
    for (at, number), given in labels.items():
        group = batches[at].rows[number].group or str(number)
        if (earlier := found.setdefault((at, group), given)).label != given.label:
            raise labels_differ(group, earlier.label, given.label)
    return {
        (at, number): found[key]
        for at, batch in enumerate(batches)
        for number, row in enumerate(batch.rows)
        if (key := (at, row.group or str(number))) in found
    }


def _label_table(
    batches: Sequence[Batch], reviewed_labels: Mapping[Place, ReviewedLabel]
) -> LabelTable:
    rows = [row for batch in batches for row in batch.rows]
    places = ((at, row) for at, batch in enumerate(batches) for row in range(len(batch.rows)))
    given = [reviewed_labels.get(place) or ReviewedLabel("", "") for place in places]
    table = LabelTable.of(
        [row.image for row in rows],
        **{name: [getattr(row, name) for row in rows] for name in ("picture", "asked", "chance")},
        **{name: [getattr(each, name) for each in given] for name in ("label", "judged")},
    )
    if any(row.group for row in rows):
        # A batch may number its groups anew. One row of a group stands for it in a sample.
        groups = [
            hash_of(f"{each.id}/{row.group}".encode()) for each in batches for row in each.rows
        ]
        is_member = np.array([not row.images for row in rows])
        asked = np.where(is_member & table.in_sample, UNSAMPLED, table.asked)
        table = replace(table, group=np.array(groups), asked=asked)
    is_open = table.in_sample & ~table.may_test  # as if it had been skipped
    labels, judged = np.where(is_open, "", table.label), np.where(is_open, ALONE, table.judged)
    return replace(table, label=labels, judged=judged)


def _require_no_copied_answers(reviewed: ReviewedDecisions) -> None:
    """A sheet may have begun as a copy of the decisions, or a reviewer may only have confirmed."""
    table = reviewed.table
    rows = np.flatnonzero((table.asked != "") & (table.label != "") & (table.judged == ALONE))
    rows = np.flatnonzero(first_of_each(table.picture, rows[reviewed["images"][rows] > 0]))
    suggested = reviewed["suggested"][rows]
    agrees = table.label[rows] == suggested
    doubts = once_a_run(stated_doubts(reviewed["p_correct"][rows]), suggested)
    if len(copied := copied_stretch(agrees, doubts)):
        way_out = "Have a person look at those pictures, or leave their labels out."
        raise copied_labels(agrees[copied].sum(), table.image[rows[copied[0]]], way_out)


def _labels_in(reviews: Sequence[Review]) -> list[str]:
    labels = (each.label for review in reviews for each in review.labels)
    return list(dict.fromkeys(filter(None, labels)))


class _Index:
    def __init__(self, batches: Sequence[Batch]) -> None:
        self.batches = batches
        self._by_name: dict[tuple[str, int | None], list[Place]] = defaultdict(list)
        self._by_picture: dict[tuple[str, str | None], list[Place]] = defaultdict(list)
        for at, batch in enumerate(batches):
            for number, row in enumerate(batch.rows):
                place, name = (at, number), row.image.casefold()
                self._by_name[name, at].append(place)
                self._by_name[name, None].append(place)
                if row.group and row.images:  # a label may name the group
                    self._by_name[row.group.casefold(), at].append(place)
                    self._by_name[row.group.casefold(), None].append(place)
                self._by_picture[row.picture, name].append(place)
                self._by_picture[row.picture, None].append(place)

    def places(self, reviewed_label: ReviewedLabel, batch: int | None = None) -> list[Place]:
        name, picture = reviewed_label.image, reviewed_label.picture
        if picture:  # Copies may have labels of their own. Otherwise a name may have changed.
            return self._by_picture[picture, name.casefold()] or self._by_picture[picture, None]
        found = self._by_name[name.casefold(), batch]  # unless the letter case tells images apart
        return [(at, row) for at, row in found if self.batches[at].rows[row].image == name] or found

    def is_ambiguous(self, reviewed_label: ReviewedLabel) -> bool:
        places = [] if reviewed_label.picture else self.places(reviewed_label)
        return len({self.batches[at].rows[row].picture for at, row in places}) > 1


def _matched_labels(
    batches: Sequence[Batch], reviews: Sequence[Review], model: GateModel, taxonomy: Taxonomy
) -> dict[Place, ReviewedLabel]:
    """What reviewers said of each row, with the label as the model spells it, or "none"."""
    index = _Index(batches)
    every = [each for review in reviews for each in review.labels]
    shared = sorted({each.image for each in set(every) if index.is_ambiguous(each)})
    if shared and len(reviews) != len(batches):
        raise ShakenError(
            f"Different pictures are named {listed(shared, 3)}, so their labels could mean any. "
            "Give --labels once for each batch, in the same order, or give the review page's "
            "exports, which name each picture by its content."
        )
    matches = [
        [
            (place, each)
            for each in review.labels
            if each.label
            for place in index.places(each, at if shared else None)
        ]
        for at, review in enumerate(reviews)
    ]
    labelled = [each for each in every if each.label]
    if labelled and not any(matches):
        if labelled[0].picture and not all(batch.id for batch in batches):
            raise ShakenError(
                "The labels name their pictures by content, and the decisions have lost their "
                "column 'picture'. Give the tables as triage wrote them."
            )
        raise ShakenError(
            f"None of the labelled images, such as {labelled[0].image!r}, is among the decisions"
            + (", though other pictures may have those names." if labelled[0].picture else ".")
            + " Give the labels of these very batches, named as the decisions name them."
        )
    labels = [reviewed_label.label for own in matches for _, reviewed_label in own]
    outputs = as_targets(Labels.of(labels), model).tolist() if labels else []
    targets = dict(zip(labels, outputs, strict=True))
    of_checks = {v.label for own in matches for (at, n), v in own if batches[at].rows[n].is_check}
    unknown = [name for name in of_checks if targets[name] == NO_CLASS and name.casefold() != NONE]
    if unknown:
        raise ShakenError(
            f"Spot checks are labelled {listed(sorted(unknown))}, which the gate has no class for. "
            f"Label images that no class fits as {NONE!r}, and leave undecided ones empty."
        )
    found: dict[Place, ReviewedLabel] = {}
    for review, own in zip(reviews, matches, strict=True):
        by_name = {place: targets[each.label] for place, each in own if not each.picture}
        _require_of_these_batches(batches, review, by_name, taxonomy)
        for (at, number), given in own:
            target = targets[given.label]
            reviewed_label = given._replace(
                label=NONE if target == NO_CLASS else model.nodes.ids[target]
            )
            earlier = found.setdefault((at, number), reviewed_label)
            if reviewed_label.judged == IN_A_GRID and earlier.judged != IN_A_GRID:
                continue  # a look of its own counts for more
            is_disputed = earlier.judged != IN_A_GRID and earlier.label != reviewed_label.label
            if is_disputed and batches[at].rows[number].is_check:
                raise ShakenError(
                    f"{review.name} labels {given.image!r} as {given.label!r}, and an earlier "
                    "row or file as something else. Keep one."
                )
            found[at, number] = reviewed_label
    return found


def _require_of_these_batches(
    batches: Sequence[Batch], review: Review, targets: dict[Place, int], taxonomy: Taxonomy
) -> None:
    """Another batch's review misses many checks, and contradicts answers that nobody asked for."""
    by_batch: dict[int, dict[int, int]] = defaultdict(dict)
    for (at, number), target in targets.items():
        by_batch[at][number] = target
    for at, own in by_batch.items():
        rows = batches[at].rows
        checks = [number in own for number, row in enumerate(rows) if row.is_check]
        pairs = [(rows[n].answer, target) for n, target in own.items() if not rows[n].asked]
        unasked = ~taxonomy.holds(*np.array(pairs, int).reshape(-1, 2).T)
        is_strange = unasked.sum() >= max(_FEWEST_STRANGE_LABELS, len(unasked) / 5)
        if is_strange and len(unasked) > len(own) / 4 and sum(checks) < 0.8 * len(checks):
            raise ShakenError(
                f"{review.name} seems to be about other pictures with the same names: it labels "
                f"{len(unasked):,} images of {batches[at].name} that were not in its queue, and "
                f"only {sum(checks):,} of its {len(checks):,} spot checks. Give that batch's own "
                "review."
            )
