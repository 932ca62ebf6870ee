"""The audit's reducer: each draw's vote, and the probability that it gives the label."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from shaken._arrays import Array
from shaken._audit.stability import Votes
from shaken._data.images import Rows, sampling_order
from shaken._data.sketches import read_sketches, source_hashes
from shaken._engine.blocks import Block
from shaken._engine.diagnosis import warn_of_a_misfit
from shaken._engine.engine import Cell, Engine
from shaken._engine.inputs import Inputs
from shaken._engine.noise.settings import Setting
from shaken._engine.runner import Reduced, Runner
from shaken._engine.task import Reducer
from shaken._errors import ShakenError
from shaken._labels.groups import INDEPENDENT, Grouping
from shaken._labels.guards import count_copied
from shaken._labels.overlap import TrainingImages, label_table
from shaken._models.devices import on_device
from shaken._models.outputs import Reading
from shaken._store.files import Arrays
from shaken.stats.estimate import Estimate, group_numbers
from shaken.stats.votes import INVALID, agreeing, share_of

CLEAN = Cell().name

# A GPU is asked for its results seldom, since each time it must finish and then stand idle.
_SECONDS_BETWEEN_COPIES, _SECONDS_BETWEEN_COPIES_ON_CPU = 2, 0
_STEP = 256
_FEWEST_OF_THE_RARER = 15  # right or wrong answers; with fewer, their spread is mostly luck


def _counted(logits: torch.Tensor, classes: torch.Tensor | None, reading: Reading) -> torch.Tensor:
    """Two rows: the votes, and the probability of `classes` or the vote; 0 if it is invalid."""
    # With classes along the first axis, the softmax of a few classes is vectorised over images.
    by_class, votes = logits.T.contiguous(), logits.argmax(1)
    invalid = (0 * by_class).sum(0).isnan()
    shares = by_class.sigmoid() if reading.independent else by_class.softmax(0)
    chosen = shares.gather(0, (votes if classes is None else classes.clamp_min(0))[None])[0]
    return torch.stack([votes.masked_fill_(invalid, INVALID), chosen.masked_fill_(invalid, 0)])


@dataclass(frozen=True)
class VoteCounts:
    clean: Array  # each image's answer
    confidence: Array
    leads: Array  # over the runner-up; NaN in work that was saved without them
    votes: list[Array]  # for each setting, (images, draws)
    certainty: list[Array]


@dataclass(frozen=True)
class CountVotes(Reducer[VoteCounts]):
    settings: Sequence[Setting]
    draws: int
    labels: Array | None  # without them, the clean answer stands in

    def bytes_an_image(self, classes: int) -> int:
        return 8 * len(self.settings) * self.draws

    def __call__(self, engine: Engine, block: Block, saved: Arrays) -> Iterator[float]:
        cells = [Cell()]
        for setting in self.settings:
            cells += [Cell(setting, draw) for draw in range(setting.passes(self.draws))]
        missing = [cell for cell in cells if f"{cell.name}/vote" not in saved]
        known = saved.get(f"{CLEAN}/vote") if self.labels is None else self.labels[block.rows]
        classes = None if known is None else on_device(torch.tensor(known).long(), engine.device)
        patience = (
            _SECONDS_BETWEEN_COPIES_ON_CPU if block.pixels.is_cpu else _SECONDS_BETWEEN_COPIES
        )
        waiting, copied = dict[str, torch.Tensor](), time.monotonic()
        answers = engine.run(block, missing)
        for done, (cell, logits) in enumerate(answers, len(cells) - len(missing) + 1):
            of_these = None if cell.setting is None else classes
            waiting[cell.name] = _counted(logits, of_these, engine.probed.reading)
            if cell.setting is None:
                best = logits.topk(2).values
                waiting[CLEAN] = torch.vstack([waiting[CLEAN], best[:, 0] - best[:, 1]])
            if classes is None:
                classes = waiting[CLEAN][0].long()
            if done == len(cells) or time.monotonic() - copied >= patience:
                found = iter(torch.cat(list(waiting.values())).cpu().numpy())
                for name in waiting:
                    votes, saved[f"{name}/probability"] = next(found), next(found).copy()
                    if name == CLEAN:
                        saved[f"{name}/lead"] = next(found).copy()
                    saved[f"{name}/vote"] = votes.astype(np.int32)
                waiting, copied = {}, time.monotonic()
                yield done / len(cells)

    def read(self, saved: Arrays) -> VoteCounts:
        def by_draw(setting: Setting, what: str) -> Array:
            # One pass of a harm without randomness fills all draws.
            cells = [Cell(setting, draw % setting.passes(self.draws)) for draw in range(self.draws)]
            return np.stack([saved[f"{cell.name}/{what}"] for cell in cells], 1)

        return VoteCounts(
            saved[f"{CLEAN}/vote"],
            saved[f"{CLEAN}/probability"],
            saved.get(f"{CLEAN}/lead", np.full(len(saved[f"{CLEAN}/vote"]), np.nan)),
            [by_draw(setting, "vote") for setting in self.settings],
            [by_draw(each, "probability").mean(1, dtype=np.float64) for each in self.settings],
        )


@dataclass(frozen=True)
class StoppingRule:
    """An audit that stops: once its accuracies are known `within` this, but not before `least`."""

    within: float | None
    least: int


@dataclass(frozen=True)
class Counted:
    rows: Rows  # of the images that have votes
    hashes: Array  # of those that any rerun has too
    votes: Votes
    unreadable: dict[int, str]
    copied: int  # labels that merely repeat the model's answers
    taken: int | None = None


def count_votes(
    runner: Runner,
    exact: Engine,
    inputs: Inputs,
    settings: Sequence[Setting],
    draws: int,
    stopping: StoppingRule | None,
    grouping: Grouping,
) -> Counted:
    images, targets = inputs.images, inputs.targets

    def groups_of(reduced: Reduced[VoteCounts]) -> Array:
        if grouping.stored == INDEPENDENT:
            return reduced.hashes.view(np.int64)
        read = images.take(reduced.rows)
        sketches = read_sketches(read, runner.options.progress)
        return label_table(read, sketches, grouping, TrainingImages()).group

    each = 1 + sum(setting.passes(draws) for setting in settings if setting.sigma > 0)
    if stopping is None:
        runner.announce(images, len(images) * each, settings)
        reduced = runner.run("Shaking", images, CountVotes(settings, draws, targets))
        return _counted_votes(exact, inputs, reduced, groups_of(reduced))
    most = max(stopping.least, 0 if stopping.within is None else round(1.2 / stopping.within**2))
    runner.announce(images, min(len(images), most) * each, settings, at_most=True)
    parts, taken = list[Reduced[VoteCounts]](), 0
    for rows in stages(len(images), runner.engine.blueprint.seed):
        reducer = CountVotes(settings, draws, None if targets is None else targets[rows])
        title = f"Shaking images {taken + 1:,} to {taken + len(rows):,}"
        parts.append(runner.run(title, images, reducer, rows, f"from-{taken}"))
        reduced, taken = Reduced.joined(parts), taken + len(rows)
        if len(reduced) and taken >= stopping.least:
            accuracies = _accuracies(reduced, targets, settings)
            if stopping.within is None:
                break
            if is_enough(accuracies, stopping.within):  # and so worth a search for their groups
                groups = group_numbers(groups_of(reduced), len(reduced))
                if is_enough([each.merging(groups) for each in accuracies], stopping.within):
                    break
    first = next(filter(len, parts))
    counted = _counted_votes(exact, inputs, reduced, groups_of(reduced))
    return replace(counted, hashes=first.hashes, taken=taken)


def _accuracies(
    reduced: Reduced[VoteCounts], targets: Array | None, settings: Sequence[Setting]
) -> list[Estimate]:
    """Without labels, the shares of clean answers that stay."""
    tally = reduced.found
    labels = tally.clean if targets is None else targets[reduced.rows]
    return [Estimate.fixed(tally.clean == labels)] + [
        share_of(agreeing(votes, labels), setting.noise.is_random)
        for setting, votes in zip(settings, tally.votes, strict=True)
    ]


def _counted_votes(
    engine: Engine, inputs: Inputs, reduced: Reduced[VoteCounts], groups: Array
) -> Counted:
    """An image on which the model gives NaN stays, and counts against the model."""
    read, tally = inputs.take(reduced.rows), reduced.found
    answered = tally.clean != INVALID
    if not answered.any():
        raise ShakenError(
            "The model gives NaN or infinity on every clean image. Pass --dtype fp32."
        )
    warn_of_a_misfit(engine, read, tally.clean)
    ids, hashes = list(read.images.ids), np.stack([reduced.hashes, source_hashes(read.images)], 1)
    votes = Votes(
        ids,
        read.targets,
        tally.clean,
        tally.confidence,
        tally.votes,
        tally.certainty,
        hashes,
        groups,
    )
    copied = 0
    if read.targets is not None:
        copied = count_copied(tally.clean == read.targets, tally.leads, groups, reduced.hashes)
    return Counted(reduced.rows, reduced.hashes[answered], votes, reduced.unreadable, copied)


def stages(images: int, seed: int) -> Iterator[Array]:
    """The rows that each stage adds. They grow, so that looking costs little."""
    order, start = sampling_order(images, seed), 0
    while start < images:
        size = _STEP * max(start // (8 * _STEP), 1)
        yield np.sort(order[start : start + size])
        start += size


def is_enough(accuracies: Sequence[Estimate], within: float) -> bool:
    """More images can't narrow what the draws leave open, so that part isn't waited for."""
    for accuracy in accuracies:
        images, spread = len(accuracy.terms), accuracy.spread(unseen=2)
        rarer = images * min(accuracy.value, 1 - accuracy.value)
        if rarer < _FEWEST_OF_THE_RARER and images * within**2 < 1:
            return False
        hopeless = spread._replace(by_images=0).reach > 0.9 * within
        if (1.96 * spread.by_images**0.5 if hopeless else spread.reach) > within:
            return False
    return True
