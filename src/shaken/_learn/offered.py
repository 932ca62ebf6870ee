"""Reviewed batches -> the images that are new to a gate, and which of them are a fair sample."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from statistics import fmean

import numpy as np
from msgspec import structs
from scipy.ndimage import distance_transform_cdt

from shaken._data.groups import group_names
from shaken._data.selection import gathered
from shaken._data.verdicts import IN_A_GRID, Review
from shaken._errors import ShakenError, listed, warn
from shaken._gate.gate import Gate
from shaken._gate.provenance import RANDOM
from shaken._learn.fairness import equally_likely, lasting_drift
from shaken._learn.finding import Located, PictureFinder
from shaken._learn.memory import MOST_LOST, LocatedExample, Remembered
from shaken._review.batches import Batch, Decided
from shaken._review.matching import Place, true_classes
from shaken._review.reading import GivenBatches, GivenLabels, read_reviewed
from shaken._stats import Array
from shaken._stats.votes import NO_CLASS
from shaken._store.origins import without_folder
from shaken._store.tables import NONE

# The unlabelled images around the labelled ones show which of those belong to one burst.
_NEIGHBOURS_OF_A_LABEL, _NEIGHBOURS_OF_A_BATCH = 5, 2000
_FEWEST_FOR_A_SYNONYM = 5
_MISTAKES_THAT_MUST_SHOW = 25
_MOST_MET_BEFORE = 0.05  # of a batch's distinct pictures


@dataclass
class Offered:
    examples: list[LocatedExample] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)  # the gate's, or "" where it accepted none
    batches: list[int] = field(default_factory=list)  # each example's position among them
    has_drifted: bool = False


@dataclass(frozen=True)
class Reviews:
    batches: Sequence[Batch]
    labels: Mapping[Place, str]
    given: Sequence[Review]

    def by_picture(self) -> dict[str, str]:
        """The latest batch's verdict stands."""
        return {
            self.batches[at].rows[n].picture: each for (at, n), each in sorted(self.labels.items())
        }


def labelled_batches(
    gate: Gate, decisions: GivenBatches, labels: GivenLabels, label_column: str | None
) -> Reviews:
    batches, reviews, model = read_reviewed(gate._record, decisions, labels, label_column, True)
    if unsealed := [batch.name for batch in batches if not batch.id]:
        raise ShakenError(
            f"{unsealed[0]} lacks the columns from 'picture' on, which say what may certify. Give "
            "the table as triage wrote it. If an earlier release did, run triage again."
        )
    targets = true_classes(batches, reviews, model)
    names = {place: NONE if at == NO_CLASS else model.classes[at] for place, at in targets.items()}
    if not names:
        raise ShakenError("None of these decisions has been reviewed. Give the reviewers' labels.")
    _require_no_synonyms(gate.classes, batches, names)
    _require_no_copied_answers(batches, targets)
    return Reviews(batches, names, reviews)


def _require_no_copied_answers(batches: Sequence[Batch], targets: Mapping[Place, int]) -> None:
    """A sheet that began as a copy of the decisions may have been corrected only in part."""
    for at, batch in enumerate(batches):
        asked = [
            (row, targets[at, n])
            for n, row in enumerate(batch.rows)
            if row.asked and (at, n) in targets
        ]
        for agrees, pairs in groupby(asked, lambda pair: pair[0].answer == pair[1]):
            rows = [row for row, _ in pairs]
            # The frames of a burst are right together, so a run of one answer counts once.
            runs = groupby(rows, lambda row: row.answer)
            expected = sum(fmean(1 - row.p_correct for row in run) for _, run in runs)
            if agrees and expected >= _MISTAKES_THAT_MUST_SHOW:
                raise ShakenError(
                    f"From {rows[0].image!r} on, {len(rows):,} labels in a row repeat the gate's "
                    f"own answers in {batch.name}, of which about {expected:.0f} should be wrong. "
                    "Leave a label empty unless a person has looked at the picture."
                )


def _require_no_synonyms(
    classes: Sequence[str], batches: Sequence[Batch], labels: Mapping[Place, str]
) -> None:
    """A new name that has taken all of an old class's images is that class, spelt otherwise."""
    answers = ((batches[at], batches[at].rows[n].answer, each) for (at, n), each in labels.items())
    pairs = Counter((classes[at], label) for b, at, label in answers if b.is_own and at >= 0)
    used = set(labels.values())
    for (answer, label), count in pairs.items():
        if answer not in used and label not in (*classes, NONE):
            of_label = sum(each for pair, each in pairs.items() if pair[1] == label)
            if count >= max(_FEWEST_FOR_A_SYNONYM, of_label / 3):
                raise ShakenError(
                    f"The reviews never say {answer!r}, and say {label!r} where the gate does. "
                    "If that is one class, give it the gate's name in the labels. If it is not, "
                    f"add a review of a true {answer!r}."
                )


class Offering:
    def __init__(
        self,
        reviews: Reviews,
        classes: Sequence[str],
        known: set[str],
        finder: PictureFinder,
        group: object,
        version: int,
        random: np.random.Generator,
    ) -> None:
        """`known` are the pictures that the gate remembers."""
        self._reviews, self._classes, self._known = reviews, classes, known
        self._finder, self._group, self._version, self._random = finder, group, version, random
        grid = [v for each in reviews.given for v in each.verdicts if v.judged == IN_A_GRID]
        self._in_a_grid = {verdict.picture or verdict.image for verdict in grid}
        self._lost: list[str] = []

    def offered(self) -> Offered:
        batches, found = self._reviews.batches, Offered()
        # Drift is measured against one gate, so another version's marks say nothing of this one.
        marks = [np.array([row.drifted for row in b.rows] * b.is_own, bool) for b in batches]
        start = lasting_drift(np.concatenate(marks))
        found.has_drifted, seen = start is not None, set[str]()
        for at, end in enumerate(accumulate(map(len, marks))):
            of_today = np.zeros(len(batches[at].rows), bool)
            if batches[at].is_own:
                places = np.arange(end - len(marks[at]), end)
                of_today = ~marks[at] if start is None else places >= start
            if batches[at].id not in seen:
                self._add(found, at, of_today)
            seen.add(batches[at].id)
        if self._lost:
            lost = f"{len(self._lost):,} reviewed pictures, such as {listed(self._lost, 2)}"
            if not any(each.record.label for each in found.examples):
                raise ShakenError(f"Could not find {lost}. Name their folder with --data.")
            warn(f"Could not find {lost}. To use them, name their folder with --data.")
        return found

    def _add(self, found: Offered, at: int, of_today: Array) -> None:
        batch = self._reviews.batches[at]
        labels = [self._label(at, number, row) for number, row in enumerate(batch.rows)]
        is_new = np.array([row.picture not in self._known for row in batch.rows], bool)
        is_read = np.array([row.asked != "unreadable" for row in batch.rows], bool)
        labelled = np.array(list(map(bool, labels)), bool) & is_new & is_read
        if not labelled.any():
            return
        drawn = np.zeros(len(labels), bool)
        if self._is_fresh(batch):
            among = of_today & is_read
            among[len(among) if batch.backlog is None else batch.backlog :] = False
            drawn[among] = self._fair(batch, labels, among)
        drawn &= is_new
        places = self._places(batch, labelled | drawn, is_new & is_read)
        lost = [row for row in np.flatnonzero(labelled | drawn) if row not in places]
        self._lost += [batch.rows[row].image for row in lost]
        if drawn[lost].sum() > MOST_LOST * drawn.sum():
            drawn[:] = False
        names = without_folder([row.image for row in batch.rows])
        for (number, place), group in zip(places.items(), self._groups(batch, places), strict=True):
            row, name = batch.rows[number], f"batch {self._version}.{at + 1}/{names[number]}"
            record = Remembered(
                name, row.picture, labels[number], self._version, bool(drawn[number]), False, group
            )
            if found.has_drifted and not of_today[number]:
                record = structs.replace(record, outdated=True)
            found.examples.append(LocatedExample(record, place))
            is_trusted = row.accepted and of_today[number]
            found.batches.append(at)
            found.answers.append(self._classes[row.answer] if is_trusted else "")

    def _label(self, at: int, number: int, row: Decided) -> str:
        """Where nobody was asked, a label that agrees may be the gate's own answer, copied."""
        label = self._reviews.labels.get((at, number), "")
        return "" if not row.asked and label == self._classes[row.answer] else label

    def _is_fresh(self, batch: Batch) -> bool:
        """Of images that were triaged before, only the easy ones would be new."""
        pictures = {row.picture for row in batch.rows}
        if len(pictures & self._known) <= _MOST_MET_BEFORE * len(pictures):
            return True
        if batch.is_own:
            warn(f"The gate knows many pictures of {batch.name} already, so it only trains on it.")
        return False

    def _fair(self, batch: Batch, labels: Sequence[str], among: Array) -> Array:
        own = [(batch.rows[at], labels[at]) for at in np.flatnonzero(among).tolist()]
        alone = [
            bool(row.asked and label) and not {row.picture, row.image} & self._in_a_grid
            for row, label in own
        ]
        return equally_likely(
            np.array([row.asked == RANDOM for row, _ in own], bool),
            np.array([row.chance for row, _ in own]),
            np.array(alone, bool),
            self._random,
            is_stream=batch.backlog is not None,
        )

    def _places(self, batch: Batch, needed: Array, usable: Array) -> dict[int, Located]:
        nearest_first = np.argsort(distance_transform_cdt(~needed), kind="stable")
        most = (1 + _NEIGHBOURS_OF_A_LABEL) * needed.sum() + _NEIGHBOURS_OF_A_BATCH
        places = {}
        for number in np.sort(nearest_first[usable[nearest_first]][:most]).tolist():
            row = batch.rows[number]
            if place := self._finder.find(row.image, row.picture, batch.data):
                places[number] = place
        return places

    def _groups(self, batch: Batch, places: Mapping[int, Located]) -> list[str]:
        if self._group in (None, "none") or not places:
            return [""] * len(places)
        names = [batch.rows[number].image for number in places]
        return group_names(self._group, gathered(list(places.values()), names), [])
