"""A calibration's images after one clean pass, with their labels and groups."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shaken._arrays import Array, first_of_each
from shaken._data.classes import NO_LABEL
from shaken._data.images import Images, name_unreadable
from shaken._engine.blocks import Block
from shaken._engine.engine import Engine
from shaken._gate.passes.reducers import Observe
from shaken._gate.passes.sample import Sample
from shaken._labels.guards import (
    copied_labels,
    copied_stretch,
    doubts_at_near_ties,
    require_a_fair_sample,
)
from shaken._labels.overlap import trained_on_them
from shaken._labels.table import LabelTable
from shaken._run.diagnosis import warn_of_a_misfit
from shaken._run.inputs import Inputs
from shaken._run.runner import Runner
from shaken._store.files import Arrays
from shaken.stats.votes import INVALID, NO_CLASS

_EXCEEDS_8_BITS = "exceeds_8_bits"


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
    # Each group counts once, through a random image of it.
    shuffled = np.argsort(read.hashes)
    firsts = shuffled[first_of_each(table.group, shuffled)[shuffled]]
    agrees, leads = (usable.targets == answers)[firsts], clean["margin"][firsts]
    if len(copied := copied_stretch(agrees, doubts_at_near_ties(leads, np.median(leads)))):
        raise copied_labels(agrees[copied].sum(), "", "Calibrate on labels that people gave.")
    if sample.unlabelled is not None:
        others = runner.run("Reading unlabelled", sample.unlabelled, Observe(), name="others")
        if len(others):
            require_a_fair_sample(clean["log_odds"][firsts], others.found.clean["log_odds"])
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
