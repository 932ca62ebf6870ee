"""A calibration's sample: which of the given images it takes, and what they prove. No torch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from shaken._arrays import Array, first_of_each
from shaken._data.classes import NO_LABEL, Classes
from shaken._data.images import (
    MOST_LEFT_OPEN,
    UNLABELLED,
    Images,
    Rows,
    sample_rows,
    sampling_order,
)
from shaken._data.open import DataOptions
from shaken._data.selection import ALL_SPLITS
from shaken._data.sketches import picture_id, read_sketches
from shaken._data.taxonomy import TaxonomyTable
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError
from shaken._gate.certificate import Promise
from shaken._gate.fitting.search import Parts, Search, split, split_as_given, split_whole_groups
from shaken._gate.per_group import group_names, numbered, with_one_label_a_group
from shaken._gate.policy.evidence import Evidence
from shaken._labels.groups import Grouping
from shaken._labels.overlap import label_table, trained_on_them
from shaken._labels.table import (
    LabelTable,
    copied_labels,
    count_copied,
    require_a_fair_sample,
    require_peoples_labels,
)
from shaken._store.files import hash_of
from shaken.stats.votes import NO_CLASS

if TYPE_CHECKING:
    from shaken._models.loaded import Loaded

_UNLABELLED_COMPARED = 1000
_FEWEST_UNSEEN = 30
_DRAW_A_SAMPLE = (
    ": `shaken triage GATE DATA --limit 500 --spot-check 1 --out sample.csv --report sample.html`"
)


@dataclass(frozen=True)
class GateRequest:
    promise: Promise
    misses: dict[str, float]  # by name, besides those of the promise
    search: Search
    foreign: object
    seed: int
    run: RunOptions
    taxonomy: TaxonomyTable | None = None

    def fine_labelled(self, images: Images) -> Images:
        return images if self.taxonomy is None else self.taxonomy.without_coarse_labels(images)


@dataclass(frozen=True)
class Sample:
    data: object  # as the user gave it
    images: Images  # those without a label were skipped, and may be the hardest
    table: LabelTable
    grouping: Grouping
    groups: Rows | None  # as numbers, or None where only exact copies are related
    seen_in_training: int = 0  # so many were left out
    unlabelled: Images | None = None  # some of those that nobody was asked about
    is_divided: bool = False  # already: the table says which rows certify, and the others fit


def in_whole_groups(sample: Sample) -> Sample:
    """For one decision a group, where a copy of a picture must not join two of them."""
    names = group_names(sample.images, sample.grouping)
    groups = np.array([hash_of(name.encode()) for name in names.tolist()], np.int64)
    return replace(sample, table=replace(sample.table, group=groups), groups=numbered(names))


def open_data(data: object, options: DataOptions) -> Images:
    """A table of labels may cover a small part of the data, so `--limit` has to wait."""
    has_table = options.labels not in (None, "none", "folders")
    return (replace(options, limit=None) if has_table else options).open(data)


def choose_sample(
    data: object,
    images: Images,
    options: DataOptions,
    group: object,
    model: "Loaded",
    request: GateRequest,
) -> Sample:
    trained, sketched, progress = model.trained_on, None, request.run.progress
    if (
        options.split is None
        and images.splits
        and model.held_out_split in (*images.splits, ALL_SPLITS)
    ):
        own = open_data(data, replace(options, split=model.held_out_split))
        of_own = read_sketches(own, progress)
        if np.isin(of_own.hashes, trained.held_out).any():
            images, sketched = own, of_own
    require_peoples_labels(images)
    grouping = Grouping.of(group, [options.labels, data, images.pictures], trained.grouping)
    if request.search.per_group:
        images = with_one_label_a_group(images, group_names(images, grouping))
    asked, unlabelled = asked_about(images, options)
    images = images.take(asked)
    sketches = read_sketches(images, progress) if sketched is None else sketched[asked]
    table = label_table(images, sketches, grouping, trained)
    pictures = np.array([picture_id(images, row) for row in range(len(images))], object)
    table = replace(table, picture=pictures)
    sample = untrained_sample(data, images, table, sketches.hashes, grouping, unlabelled)
    return in_whole_groups(sample) if request.search.per_group else sample


def untrained_sample(
    data: object,
    images: Images,
    table: LabelTable,
    hashes: Array,
    grouping: Grouping,
    unlabelled: Images | None,
) -> Sample:
    """Of the images that may test. Copies have equal `hashes`."""
    rows, seen = np.flatnonzero(table.may_test), int(table.trained.sum())
    if seen and len(rows) < _FEWEST_UNSEEN:
        raise trained_on_them(seen, len(images))
    images, table = images.take(rows), table[rows]
    related = len(np.unique(table.group)) < len(np.unique(hashes[rows]))
    groups = grouping.numbered(images, table.group) if related else None
    return Sample(data, images, table, grouping, groups, seen, unlabelled)


def asked_about(images: Images, options: DataOptions) -> tuple[Rows, Images | None]:
    """The rows that were put before a labeller, within `--limit`, and some of the other images."""
    rows, others = _asked_about(images, options.seed)
    return rows[sample_rows(len(rows), options.limit, options.seed)], others


def _asked_about(images: Images, seed: int) -> tuple[Rows, Images | None]:
    if images.labels is None:
        raise ShakenError(
            "Calibration needs labels. Use one folder a class, or pass --labels FILE."
        )
    mentioned = (images.labels.codes != UNLABELLED) | images.labels.skipped
    if np.mean(~mentioned) <= MOST_LEFT_OPEN:
        return np.arange(len(images)), None
    # If they all lie in a sample that `--limit` takes, that sample was the labeller's task.
    places = np.argsort(sampling_order(len(images), seed))
    drawn = sample_rows(len(images), places[mentioned].max() + 1, seed)
    if len(drawn) < 2 * mentioned.sum() and len(drawn) < 0.9 * len(images):
        return drawn, None
    others = images.take(np.flatnonzero(~mentioned)).sample(_UNLABELLED_COMPARED, seed)
    return np.flatnonzero(mentioned), replace(others, labels=None)


@dataclass(frozen=True)
class LabelledImages:
    """Those that the model has an answer for. `Parts` count among these."""

    model: str  # its name
    images: Images
    sample: Sample  # of which they are the readable part
    targets: Array  # an output of the model, a coarser class, `NO_CLASS`, or `NO_LABEL` if skipped
    answers: Array  # the model's own, before any quantising
    classes: int
    hashes: Array
    group_numbers: Array
    table: LabelTable
    unreadable: dict[str, str]  # the others, with the reasons
    unknown_classes: dict[str, int]
    exceed_8_bits: bool = False

    @property
    def labels(self) -> Array:
        """For a fit, to which no answer is right for a skipped image or a coarse label."""
        labels = np.where(self.targets >= self.classes, NO_LABEL, self.targets)
        return np.where(self.targets == NO_LABEL, NO_CLASS, labels)

    def with_coarse_labels(self, nodes: Classes) -> "LabelledImages":
        if len(nodes) == self.classes:
            return self
        found = nodes.find(set(self.table.label[self.targets < 0].tolist()))
        targets = np.array(list(map(found.get, self.table.label, self.targets.tolist())), int)
        unknown = {name: n for name, n in self.unknown_classes.items() if name not in found}
        return replace(self, targets=targets, unknown_classes=unknown)

    def divided(self, search: Search, seed: int, gradually: bool) -> "tuple[LabelledImages, Parts]":
        """Into the images that fit and those that certify, as its table then says too."""
        if self.sample.is_divided:
            parts = split_as_given(self.table, search, seed)
        elif search.per_group:
            parts = split_whole_groups(self.hashes, self.group_numbers, search, seed)
        else:
            parts = split(self.hashes, self.group_numbers, search, seed, gradually)
        is_fitting = np.isin(np.arange(len(self.table)), parts.fitting)
        return replace(self, table=self.table.after_training_on(is_fitting)), parts


def require_independent_labels(
    targets: Array, clean: Evidence, table: LabelTable, of_unlabelled: Array
) -> None:
    """They must neither repeat the model nor be picked by its confidence, given as log-odds."""
    agrees = targets == clean.answers
    if copied := count_copied(agrees, clean.clean["margin"], table.group, clean.hashes):
        raise copied_labels(copied, "", "Calibrate on labels that people gave.")
    if len(of_unlabelled):
        own = clean.clean["log_odds"][first_of_each(table.group, np.argsort(clean.hashes))]
        require_a_fair_sample(own, of_unlabelled, _DRAW_A_SAMPLE)
