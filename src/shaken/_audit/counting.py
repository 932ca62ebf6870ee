"""The audit's reducer: each draw's vote, and the probability that it gives the label."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from shaken._audit.sample_size import is_enough, stages
from shaken._audit.stability import Votes, share_of
from shaken._data.images import Rows
from shaken._engine.blocks import Block
from shaken._engine.engine import Cell, Engine
from shaken._engine.task import Reducer
from shaken._errors import ShakenError, warn
from shaken._models.devices import on_device
from shaken._models.outputs import Reading
from shaken._noise.settings import Setting
from shaken._run.workspace import Workspace
from shaken._stats import Array
from shaken._stats.estimate import Estimate
from shaken._stats.votes import INVALID
from shaken._store.files import Arrays

CLEAN = Cell().name

_FEW_COPIES = 0.05
# A GPU is asked for its results seldom, since each time it must finish and then stand idle.
_SECONDS_BETWEEN_COPIES, _SECONDS_BETWEEN_COPIES_ON_CPU = 2, 0


def _counted(logits: torch.Tensor, classes: torch.Tensor | None, reading: Reading) -> torch.Tensor:
    """Two rows: the votes, and the probability of `classes` or the vote; 0 if it is invalid."""
    # With classes along the first axis, the softmax of a few classes is vectorised over images.
    by_class, votes = logits.T.contiguous(), logits.argmax(1)
    invalid = (0 * by_class).sum(0).isnan()
    shares = by_class.sigmoid() if reading.independent else by_class.softmax(0)
    chosen = shares.gather(0, (votes if classes is None else classes.clamp_min(0))[None])[0]
    return torch.stack([votes.masked_fill_(invalid, INVALID), chosen.masked_fill_(invalid, 0)])


@dataclass(frozen=True)
class CountVotes(Reducer):
    settings: Sequence[Setting]
    draws: int
    labels: Array | None  # without them, the clean answer stands in

    def bytes_an_image(self, classes: int) -> int:
        return 8 * len(self.settings) * self.draws

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        cells = [Cell()]
        for setting in self.settings:
            cells += [Cell(setting, draw) for draw in range(setting.passes(self.draws))]
        missing = [cell for cell in cells if f"{cell.name}/vote" not in state]
        known = state.get(f"{CLEAN}/vote") if self.labels is None else self.labels[block.rows]
        classes = None if known is None else on_device(torch.tensor(known).long(), engine.device)
        patience = (
            _SECONDS_BETWEEN_COPIES_ON_CPU if block.pixels.is_cpu else _SECONDS_BETWEEN_COPIES
        )
        waiting, copied = dict[str, torch.Tensor](), time.monotonic()
        answers = engine.run(block, missing)
        for done, (cell, logits) in enumerate(answers, len(cells) - len(missing) + 1):
            of_these = None if cell.setting is None else classes
            waiting[cell.name] = _counted(logits, of_these, engine.probed.reading)
            if classes is None:
                classes = waiting[CLEAN][0].long()
            if done == len(cells) or time.monotonic() - copied >= patience:
                found = torch.stack(list(waiting.values())).cpu().numpy()
                for name, (votes, probabilities) in zip(waiting, found, strict=True):
                    state[f"{name}/probability"] = probabilities.copy()
                    state[f"{name}/vote"] = votes.astype(np.int32)
                waiting, copied = {}, time.monotonic()
                yield done / len(cells)


@dataclass(frozen=True)
class Enough:
    """An audit that stops: once its accuracies are known `within` this, but not before `least`."""

    within: float | None
    least: int


@dataclass(frozen=True)
class Counted:
    rows: Rows  # of the images that have votes
    hashes: Array  # of those that any rerun has too
    votes: Votes
    taken: int | None


def count_votes(
    work: Workspace, settings: Sequence[Setting], draws: int, enough: Enough | None
) -> Counted:
    each = 1 + sum(setting.passes(draws) for setting in settings if setting.sigma > 0)
    if enough is None:
        work.announce(len(work.images) * each, settings)
        state = work.run("Shaking", CountVotes(settings, draws, work.targets))
        rows, hashes, votes = _votes(work, state, settings, draws)
        return Counted(rows, hashes, votes, None)
    most = max(enough.least, 0 if enough.within is None else round(1.2 / enough.within**2))
    work.announce(min(len(work.images), most) * each, settings, at_most=True)
    states, taken = list[Arrays](), 0
    for rows in stages(len(work.images), work.options.data.seed):
        labels = None if work.targets is None else work.targets[rows]
        title = f"Shaking images {taken + 1:,} to {taken + len(rows):,}"
        if state := work.run(title, CountVotes(settings, draws, labels), rows, f"from-{taken}"):
            states.append(state | {"rows": rows[state["rows"]]})
        taken += len(rows)
        if states and taken >= enough.least:
            accuracies = _accuracies(_joined(states), work.targets, settings, draws)
            if enough.within is None or is_enough(accuracies, enough.within):
                break
    rows, _, votes = _votes(work, _joined(states), settings, draws)
    return Counted(rows, states[0]["hashes"], votes, taken)


def _joined(states: Sequence[Arrays]) -> Arrays:
    order = np.argsort(np.concatenate([state["rows"] for state in states]))
    shared = [name for name in states[0] if all(name in state for state in states)]
    return {name: np.concatenate([state[name] for state in states])[order] for name in shared}


def _by_draw(state: Arrays, setting: Setting, draws: int, what: str) -> Array:
    """One pass of a harm without randomness fills all draws."""
    cells = [Cell(setting, draw % setting.passes(draws)) for draw in range(draws)]
    return np.stack([state[f"{cell.name}/{what}"] for cell in cells], 1)


def _accuracies(
    state: Arrays, targets: Array | None, settings: Sequence[Setting], draws: int
) -> list[Estimate]:
    """Without labels, the shares of clean answers that stay."""
    clean = state[f"{CLEAN}/vote"]
    labels = clean if targets is None else targets[state["rows"]]
    return [Estimate.fixed(clean == labels)] + [
        share_of(_by_draw(state, each, draws, "vote") == labels[:, None], each.noise.is_random)
        for each in settings
    ]


def _votes(
    work: Workspace, state: Arrays, settings: Sequence[Setting], draws: int
) -> tuple[Rows, Array, Votes]:
    broken = state[f"{CLEAN}/vote"] == INVALID
    if broken.all():
        raise ShakenError(
            "The model gives NaN or infinity on every clean image. Pass --dtype fp32."
        )
    state = work.drop(state, broken)
    rows, clean = state["rows"], state[f"{CLEAN}/vote"]
    work.warn_of_a_misfit(rows, clean)
    copies = len(rows) - len(np.unique(state["hashes"]))
    if copies > _FEW_COPIES * len(rows):
        warn(
            f"{copies:,} of the {len(rows):,} images are copies of others, and count as often as "
            "they come. If they are accidental, the intervals are too narrow: remove them."
        )
    return (
        rows,
        state["hashes"],
        Votes(
            list(work.images.take(rows).ids),
            None if work.targets is None else work.targets[rows],
            clean,
            state[f"{CLEAN}/probability"],
            [_by_draw(state, setting, draws, "vote") for setting in settings],
            [_by_draw(state, s, draws, "probability").mean(1, dtype=np.float64) for s in settings],
        ),
    )
