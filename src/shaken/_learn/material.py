"""Remembered and new examples together, each with its part in the next version."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from shaken._data.images import Images, Labels, Rows
from shaken._data.related import find_related, linked
from shaken._data.selection import gathered
from shaken._data.sketches import Sketches, read_sketches
from shaken._data.training_images import TrainingImages
from shaken._gate.gate import Gate
from shaken._gate.page.learnt import CLASSES, DRIFT, ERRORS
from shaken._learn.fairness import errors_begin, growth_begins, roles_of
from shaken._learn.memory import LocatedExample, Remembered
from shaken._learn.offered import Offered
from shaken._stats import Array
from shaken._store.tables import NONE

_MOST_CERTIFYING, _MOST_TRAINING = 5000, 20_000  # the newest stay


@dataclass(frozen=True)
class Material:
    examples: Sequence[LocatedExample]
    images: Images  # without labels
    sketches: Sketches
    labels: Array  # people's, or ""
    answers: Array  # that the old gate accepted, or ""
    scenes: Rows
    is_new: Array
    was_trained: Array  # by an earlier version
    is_in_the_model: Array  # whether the old gate's model was trained on it
    is_outdated: Array  # from before the source changed
    certifies: Array
    may_train: Array
    restarted: str | None

    @property
    def trains(self) -> Array:
        return np.asarray(self.may_train & (self.labels != ""))

    def to_remember(self, random: np.random.Generator) -> list[LocatedExample]:
        versions = np.array([each.record.version for each in self.examples])
        kept = self.certifies | (~self.may_train & (self.labels != ""))
        kept |= _newest(self.trains, versions, _MOST_TRAINING, random)
        marks = {"drawn": self.certifies, "trained": self.trains, "outdated": self.is_outdated}
        return [
            LocatedExample(
                structs.replace(record, **{k: bool(v[at]) for k, v in marks.items()}), place
            )
            for at, (record, place) in enumerate(self.examples)
            if kept[at]
        ]


def material_of(
    gate: Gate,
    trained_on: TrainingImages,
    remembered: Sequence[LocatedExample],
    offered: Offered,
    finds_scenes: bool,
    random: np.random.Generator,
    progress: bool,
) -> Material:
    examples = [*remembered, *offered.examples]
    records = [each.record for each in examples]
    images = gathered([each.place for each in examples], [each.image for each in records])
    labels = np.array([each.label for each in records])
    answers = np.array([""] * len(remembered) + offered.answers)
    is_new = np.arange(len(examples)) >= len(remembered)
    classed = replace(images, labels=Labels.of(np.where(labels != "", labels, answers)))
    sketches = read_sketches(classed, progress)
    scenes = _scenes(classed, sketches, records, finds_scenes)

    in_the_model, new = np.isin(sketches.hashes, trained_on.hashes), np.flatnonzero(is_new)
    bursts = scenes[new] if finds_scenes else None
    in_the_model[new] = trained_on.seen(sketches[new], classed.label_codes[new], bursts)
    was_trained = np.array([each.trained for each in records]) | in_the_model
    drawn = np.array([each.drawn for each in records])
    batches = np.array([-1] * len(remembered) + offered.batches)
    change = (DRIFT, 0) if offered.has_drifted else None
    restarted, start = change or _unseen_change(gate, labels, answers, scenes, drawn, batches)
    outdated = np.array([each.outdated for each in records])
    if restarted in (DRIFT, ERRORS):
        outdated |= batches < start
    if restarted is not None:
        drawn &= batches >= start
        answers = answers if restarted == DRIFT else np.full(len(answers), "")
    drawn = _newest(drawn, np.array([each.version for each in records]), _MOST_CERTIFYING, random)
    roles = roles_of(scenes, drawn, was_trained, is_new, (labels != "") & ~outdated, random)
    return Material(
        examples, images, sketches, labels, answers, scenes, is_new, was_trained, in_the_model,
        outdated, *roles, restarted,
    )  # fmt: skip


def _scenes(images: Images, sketches: Sketches, records: Sequence[Remembered], finds: bool) -> Rows:
    groups = [each.group for each in records]
    batches = [each.image.partition("/")[0] if each.version else "" for each in records]
    found = np.unique(sketches.hashes, return_inverse=True)[1]
    found = (
        find_related(images, sketches, np.unique(batches, return_inverse=True)[1])
        if finds
        else found
    )
    firsts: dict[str, int] = {}
    pairs = [
        (own, firsts.setdefault(name, own)) for own, name in zip(found, groups, strict=True) if name
    ]
    return linked(found.max() + 1, np.array(pairs, np.int64).reshape(-1, 2))[found]


def _unseen_change(
    gate: Gate, labels: Array, answers: Array, scenes: Rows, drawn: Array, batches: Array
) -> tuple[str | None, int]:
    """A source can change in ways that only labels show. How, and from which batch on."""

    def one_a_scene(mask: Array) -> Rows:
        rows = np.flatnonzero(mask & drawn & (labels != ""))
        return rows[np.unique(scenes[rows], return_index=True)[1]]

    checks = one_a_scene(answers != "")
    wrong, limit = labels[checks] != answers[checks], gate._summary.max_error
    if (start := errors_begin(wrong, batches[checks], limit)) is not None:
        return ERRORS, start
    sample = np.append(one_a_scene(batches < 0), one_a_scene(batches >= 0))
    start = growth_begins(~np.isin(labels[sample], [*gate.classes, NONE]), batches[sample])
    return (None, 0) if start is None else (CLASSES, start)


def _newest(mask: Array, versions: Array, most: int, random: np.random.Generator) -> Array:
    """At random among those of one age."""
    rows = random.permutation(np.flatnonzero(mask))
    return np.isin(np.arange(len(mask)), rows[np.argsort(-versions[rows], kind="stable")[:most]])


def corrected(
    remembered: Sequence[LocatedExample], labels: Mapping[str, str]
) -> list[LocatedExample]:
    """With later verdicts on the same pictures."""
    return [
        LocatedExample(structs.replace(own, label=labels.get(own.picture, own.label)), place)
        for own, place in remembered
    ]
