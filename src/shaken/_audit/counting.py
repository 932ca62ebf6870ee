"""The audit's reducer: each draw's vote, and the probability that it gives the label."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from shaken._arrays import Array
from shaken._data.images import sampling_order
from shaken._data.sketches import read_sketches
from shaken._engine.blocks import Block
from shaken._engine.engine import Cell, Engine
from shaken._engine.job import Inputs
from shaken._engine.noise.settings import Setting
from shaken._engine.runner import Reduced, Runner
from shaken._engine.task import Reducer
from shaken._labels.groups import INDEPENDENT, Grouping
from shaken._labels.overlap import TrainingImages, label_table
from shaken._models.modules import on_device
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
    votes: Array  # (settings, images, draws)
    certainty: Array  # (settings, images)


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
            # One pass of a noise without randomness fills all draws.
            cells = [Cell(setting, draw % setting.passes(self.draws)) for draw in range(self.draws)]
            return np.stack([saved[f"{cell.name}/{what}"] for cell in cells], 1)

        return VoteCounts(
            saved[f"{CLEAN}/vote"],
            saved[f"{CLEAN}/probability"],
            saved.get(f"{CLEAN}/lead", np.full(len(saved[f"{CLEAN}/vote"]), np.nan)),
            np.stack([by_draw(setting, "vote") for setting in self.settings]),
            np.stack([by_draw(s, "probability").mean(1, dtype=np.float64) for s in self.settings]),
        )


@dataclass(frozen=True)
class Counted:
    reduced: Reduced[VoteCounts]
    groups: Array
    hashes: Array  # of the images that any rerun has too
    taken: int | None = None  # how many images an audit that stops early has tried


def count_votes(
    runner: Runner,
    inputs: Inputs,
    settings: Sequence[Setting],
    draws: int,
    grouping: Grouping,
    within: float | None,
    least: int,
) -> Counted:
    """On all images; or on `least` of them, and more until the accuracies are known `within`."""
    images, targets = inputs.images, inputs.targets

    def groups_of(reduced: Reduced[VoteCounts]) -> Array:
        if grouping.stored == INDEPENDENT:
            return reduced.hashes.view(np.int64)
        read = images.take(reduced.rows)
        sketches = read_sketches(read, runner.options.progress)
        return label_table(read, sketches, grouping, TrainingImages()).group

    def is_known(reduced: Reduced[VoteCounts], within: float) -> bool:
        found = reduced.found
        labels = found.clean if targets is None else targets[reduced.rows]
        accuracies = [Estimate.fixed(found.clean == labels)] + [
            share_of(agreeing(votes, labels), setting.noise.is_random)
            for setting, votes in zip(settings, found.votes, strict=True)
        ]
        if not is_enough(accuracies, within):  # and so not worth a search for their groups
            return False
        groups = group_numbers(groups_of(reduced), len(reduced))
        return is_enough([each.merging(groups) for each in accuracies], within)

    passes = 1 + sum(setting.passes(draws) for setting in settings if setting.sigma > 0)
    if within is None and not least:
        runner.announce(images, len(images) * passes, settings)
        reduced = runner.run("Shaking", images, CountVotes(settings, draws, targets))
        return Counted(reduced, groups_of(reduced), reduced.hashes[reduced.found.clean != INVALID])
    most = max(least, 0 if within is None else most_images(within))
    runner.announce(images, min(len(images), most) * passes, settings, at_most=True)
    parts, taken = list[Reduced[VoteCounts]](), 0
    for rows in stages(len(images), runner.engine.blueprint.seed):
        reducer = CountVotes(settings, draws, None if targets is None else targets[rows])
        title = f"Shaking images {taken + 1:,} to {taken + len(rows):,}"
        parts.append(runner.run(title, images, reducer, rows, f"from-{taken}"))
        reduced, taken = Reduced.joined(parts), taken + len(rows)
        if len(reduced) and taken >= least and (within is None or is_known(reduced, within)):
            break
    return Counted(reduced, groups_of(reduced), next(filter(len, parts)).hashes, taken)


def most_images(within: float) -> int:
    """That it takes to know an accuracy this well."""
    return round(1.2 / within**2)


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
