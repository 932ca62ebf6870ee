"""A calibration's sample: which of the given images it takes, and their one clean pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from shaken._arrays import Array, first_of_each
from shaken._data.classes import NO_LABEL
from shaken._data.images import (
    MOST_LEFT_OPEN,
    UNLABELLED,
    Images,
    Rows,
    name_unreadable,
    sample_rows,
    sampling_order,
)
from shaken._data.selection import ALL_SPLITS
from shaken._data.sketches import picture_id, read_sketches
from shaken._engine.blocks import Block
from shaken._engine.diagnosis import warn_of_a_misfit
from shaken._engine.engine import Engine
from shaken._engine.inputs import Inputs
from shaken._engine.options import DataOptions
from shaken._engine.runner import Runner
from shaken._errors import ShakenError
from shaken._gate.passes.reducers import Observe
from shaken._labels.groups import Grouping
from shaken._labels.guards import (
    copied_labels,
    count_copied,
    require_a_fair_sample,
)
from shaken._labels.overlap import label_table, trained_on_them
from shaken._labels.table import LabelTable, require_peoples_labels
from shaken._models.sources.loaded import Loaded
from shaken._store.files import Arrays
from shaken.stats.votes import INVALID, NO_CLASS

_UNLABELLED_COMPARED = 1000
_FEWEST_UNSEEN = 30
_DRAW_A_SAMPLE = (
    ": shaken triage GATE DATA --limit 500 --spot-check 1 --out sample.csv --report sample.html"
)
_EXCEEDS_8_BITS = "exceeds_8_bits"


@dataclass(frozen=True)
class Sample:
    images: Images  # those without a label were skipped, and may be the hardest
    table: LabelTable
    grouping: Grouping
    groups: Rows | None  # as numbers, or None where only exact copies are related
    seen_in_training: int = 0  # so many were left out
    unlabelled: Images | None = None  # some of those that nobody was asked about
    is_divided: bool = False  # already: the table says which rows certify, and the others fit


def open_data(data: object, options: DataOptions) -> Images:
    """A table of labels may cover a small part of the data, so `--limit` has to wait."""
    has_table = options.labels not in (None, "none", "folders")
    return (replace(options, limit=None) if has_table else options).open(data)


def choose_sample(
    data: object, images: Images, options: DataOptions, group: object, model: Loaded, progress: bool
) -> Sample:
    trained, sketched = model.trained_on, None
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
    asked, unlabelled = _asked_about(images, options.seed)
    asked = asked[sample_rows(len(asked), options.limit, options.seed)]
    images = images.take(asked)
    sketches = read_sketches(images, progress) if sketched is None else sketched[asked]
    grouping = Grouping.of(group, [options.labels, data, images.pictures], trained.grouping)
    table = label_table(images, sketches, grouping, trained)
    rows, seen = np.flatnonzero(table.may_test), int(table.trained.sum())
    if seen and len(rows) < _FEWEST_UNSEEN:
        raise trained_on_them(seen, len(images))
    images, table = images.take(rows), table[rows]
    pictures = np.array([picture_id(images, row) for row in range(len(images))], object)
    related = len(np.unique(table.group)) < len(np.unique(sketches.hashes[rows]))
    groups = grouping.numbered(images, table.group) if related else None
    return Sample(images, replace(table, picture=pictures), grouping, groups, seen, unlabelled)


def _asked_about(images: Images, seed: int) -> tuple[Rows, Images | None]:
    """The rows that were put before a labeller, and some of the other images."""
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

    images: Images
    sample: Sample  # of which they are the readable part
    targets: Array  # an output of the model, `NO_CLASS`, or `NO_LABEL` if the image was skipped
    answers: Array  # the model's own, before any quantising
    classes: int
    hashes: Array
    groups: Array | None
    table: LabelTable
    unreadable: dict[str, str]  # the others, with the reasons
    exceed_8_bits: bool

    @property
    def labels(self) -> Array:
        """For a fit, to which no answer is right for a skipped image."""
        return np.where(self.targets == NO_LABEL, NO_CLASS, self.targets)

    @property
    def units(self) -> Array:
        return self.hashes if self.groups is None else self.groups


class _ObserveWithBitDepth(Observe):
    def __call__(self, engine: Engine, block: Block, saved: Arrays) -> Iterator[float]:
        saved[_EXCEEDS_8_BITS] = np.full(len(block), block.exceeds_8_bits)
        return super().__call__(engine, block, saved)


def read_labelled(runner: Runner, exact: Engine, inputs: Inputs, sample: Sample) -> LabelledImages:
    read = runner.run("Reading", inputs.images, _ObserveWithBitDepth(), name="reading")
    read = read.without_invalid(read.found.answers == INVALID)
    if inputs.loaded.trained_on.includes_whole(read.hashes):
        raise trained_on_them(len(read), len(read))
    usable, answers, clean = inputs.take(read.rows), read.found.answers, read.found.clean
    assert usable.targets is not None
    labelled = np.flatnonzero(usable.targets != NO_LABEL)
    table = sample.table[read.rows]
    if not sample.is_divided:  # else a gate has settled how to read the model
        warn_of_a_misfit(exact, usable.take(labelled), answers[labelled])
    if copied := count_copied(usable.targets == answers, clean["margin"], table.group, read.hashes):
        raise copied_labels(copied, "", "Calibrate on labels that people gave.")
    if sample.unlabelled is not None:
        others = runner.run("Reading unlabelled", sample.unlabelled, Observe(), name="others")
        if len(others):
            own = clean["log_odds"][first_of_each(table.group, np.argsort(read.hashes))]
            require_a_fair_sample(own, others.found.clean["log_odds"], _DRAW_A_SAMPLE)
    return LabelledImages(
        usable.images,
        sample,
        usable.targets,
        answers,
        len(inputs.classes),
        read.hashes,
        None if sample.groups is None else sample.groups[read.rows],
        table,
        name_unreadable(inputs.images, read.unreadable),
        bool(read.saved[_EXCEEDS_8_BITS].any()),
    )
