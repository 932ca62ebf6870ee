"""Remembered and new pictures together, each with its part in the next version."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from shaken._arrays import Array, first_of_each
from shaken._data.images import Images, Labels, Rows
from shaken._data.selection import gathered
from shaken._data.sketches import Sketches, read_sketches
from shaken._gate.fitting.search import MOST_FITTING_IMAGES
from shaken._gate.learn.fairness import errors_begin, growth_begins, sample_and_training
from shaken._gate.learn.memory import KnownPictures
from shaken._gate.learn.new_pictures import NewPictures
from shaken._gate.policy.scores import MaxSoftmax
from shaken._gate.records import CLASSES, DRIFT, ERRORS
from shaken._gate.sample import GateRequest, Sample
from shaken._gate.stored import StoredGate
from shaken._labels.groups import Grouping
from shaken._labels.overlap import TrainingImages, label_table
from shaken._labels.table import RANDOM, LabelTable
from shaken._store.tables import NONE
from shaken.stats.estimate import group_numbers

_MOST_CERTIFYING, _MOST_TRAINING = 5000, 20_000  # the newest stay

SCORE, HEAD, NETWORK = "score", "head", "network"


@dataclass(frozen=True)
class Refitted:
    what: str
    added_classes: list[str]


@dataclass(frozen=True)
class LearningSet:
    known: KnownPictures  # its sample is the one that certifies the new version
    images: Images  # without labels
    sketches: Sketches
    answers: Array  # that the old gate accepted, or ""
    is_new: Array
    is_in_the_model: Array  # whether the old gate's model was trained on that very picture
    is_unseen: Array  # by that model, with its whole group, and of today's source
    may_train: Array
    restarted: str | None

    @property
    def table(self) -> LabelTable:
        return self.known.table

    @property
    def trains(self) -> Array:
        return np.asarray(self.may_train & (self.table.label != ""))

    def sample(
        self, fitting: Array, grouping: Grouping, classes: Iterable[str], request: GateRequest
    ) -> Sample:
        """For a calibration. `fitting` marks the reviews that may shape the score."""
        whole, in_sample = self.table, self.table.in_sample
        if request.search.per_group:
            in_sample = whole.in_groups_of(in_sample)
            whole = replace(whole, asked=np.where(in_sample, RANDOM, whole.asked))
        fit = np.flatnonzero(fitting & ~in_sample)[-MOST_FITTING_IMAGES:]
        rows = np.union1d(fit, np.flatnonzero(in_sample))
        coarser = () if request.taxonomy is None else request.taxonomy.rank_of
        table, known = whole[rows], {*classes, *coarser, ""}
        labels = np.array([each if each in known else NONE for each in table.label], object)
        images = replace(self.images.take(rows), labels=replace(Labels.of(labels), numbers=None))
        groups = group_numbers(table.group, len(rows))
        return Sample(None, images, replace(table, label=labels), grouping, groups, is_divided=True)

    def to_remember(self, random: np.random.Generator) -> KnownPictures:
        kept = self.table.in_sample | (~self.may_train & (self.table.label != ""))
        return self.known[kept | _newest(self.trains, self.known.versions, _MOST_TRAINING, random)]


def learning_set(
    gate: StoredGate,
    model: TrainingImages,
    remembered: KnownPictures,
    new: NewPictures,
    grouping: Grouping,
    random: np.random.Generator,
    progress: bool,
) -> LearningSet:
    known, earlier = remembered + new.pictures, len(remembered.table)
    answers, batches = (
        np.append([""] * earlier, new.answers),
        np.append([-1] * earlier, new.batches),
    )
    images, labels = gathered(known.places, known.table.image.tolist()), known.table.label
    classed = replace(images, labels=Labels.of(np.where(labels != "", labels, answers)))
    sketches = read_sketches(classed, progress)
    if gate.per_group:  # each decision has named its own
        named = replace(grouping, by_row=[""] * len(images))
        found = label_table(classed, sketches, named, model, known.table.group)
        found = replace(found, group=known.table.group)
    else:
        is_regrouped = grouping.stored != gate.facts.group
        found = _with_groups(known.table, classed, sketches, batches, grouping, is_regrouped, model)
    table = replace(known.table, group=found.group).after_training_on(found.trained)

    restarted, start = (
        (DRIFT, 0) if new.has_drifted else _unseen_change(gate, table, answers, batches)
    )
    is_earlier = batches < start
    outdated = known.outdated | (is_earlier & (restarted in (DRIFT, ERRORS)))
    recent = _newest(table.in_sample & ~is_earlier, known.versions, _MOST_CERTIFYING, random)
    known = replace(known, table=table, outdated=outdated).outside_the_sample(~recent)

    is_labelled = labels != ""
    if gate.reads_tables and gate.identity.score == MaxSoftmax.name:  # with nothing to fit
        sample, may_train = known.table.in_sample, np.zeros(len(table), bool)
    else:
        useful = is_labelled & ~outdated
        sample, may_train = sample_and_training(known.table, batches >= 0, useful, random)
    known = known.outside_the_sample(~sample)
    return LearningSet(
        replace(known, table=known.table.after_training_on(may_train)),
        images,
        sketches,
        answers if restarted in (None, DRIFT) else np.full(len(answers), ""),
        batches >= 0,
        np.isin(sketches.hashes, model.hashes),
        ~found.trained & ~outdated,
        may_train,
        restarted,
    )


def _with_groups(
    table: LabelTable,
    images: Images,
    sketches: Sketches,
    batches: Array,
    grouping: Grouping,
    is_regrouped: bool,
    model: TrainingImages,
) -> LabelTable:
    """Remembered pictures keep their groups, since a new table's names may mean other pictures."""
    sources, _, names = zip(*(name.partition("/") for name in table.image), strict=True)
    # The calibration comes first, and a log puts a number after each upload's name.
    order = np.unique([each.removeprefix("calibration") for each in sources], return_inverse=True)
    own, is_new = np.array([re.sub(r"#\d+$", "", name) for name in names], object), batches >= 0
    is_reused = np.isin(own.astype(str), own[is_new].astype(str))
    groups = np.array(grouping.names(own.tolist(), images.rows), object)
    groups[(table.group != 0) & (is_reused | (not is_regrouped))] = ""
    groups[is_new] = grouping.in_batches(own[is_new], table.picture[is_new], batches[is_new])
    images, grouping = replace(images, ids=own.tolist()), replace(grouping, by_row=groups.tolist())
    return label_table(images, sketches, grouping, model, table.group, order[1])


def _unseen_change(
    gate: StoredGate, table: LabelTable, answers: Array, batches: Array
) -> tuple[str | None, int]:
    """A source can change in ways that only labels show. How, and from which batch on."""

    def one_of_each_group(mask: Array) -> Rows:
        rows = np.flatnonzero(mask & table.in_sample & (table.label != ""))
        return np.flatnonzero(first_of_each(table.group, rows))

    checks = one_of_each_group(answers != "")
    wrong, limit = ~gate.are_right(answers[checks], table.label[checks]), gate.promise.error_limit
    if limit is not None and (start := errors_begin(wrong, batches[checks], limit)) is not None:
        return ERRORS, start
    if gate.record.model.takes_confidences:  # it never knew all of its model's classes
        return None, -1
    sample = np.append(one_of_each_group(batches < 0), one_of_each_group(batches >= 0))
    start = growth_begins(~np.isin(table.label[sample], [*gate.names, NONE]), batches[sample])
    return (None, -1) if start is None else (CLASSES, start)


def _newest(mask: Array, versions: Array, most: int, random: np.random.Generator) -> Array:
    """At random among those of one age."""
    rows = random.permutation(np.flatnonzero(mask))
    return np.isin(np.arange(len(mask)), rows[np.argsort(-versions[rows], kind="stable")[:most]])
