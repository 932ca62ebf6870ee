"""The audit's reducer: each draw's vote, and the probability that it gives the label."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from shaken._engine.blocks import Block
from shaken._engine.engine import Cell, Engine
from shaken._models.outputs import Reading
from shaken._noise.settings import Setting
from shaken._stats import Array
from shaken._stats.votes import INVALID
from shaken._store.files import Arrays

CLEAN = Cell().name


def votes_of(logits: torch.Tensor) -> Array:
    values = logits.cpu().numpy()
    votes = values.argmax(1).astype(np.int32)
    finite = np.isfinite(values)
    return votes if finite.all() else np.where(finite.all(1), votes, np.int32(INVALID))


def probability_of(logits: torch.Tensor, classes: Array, votes: Array, reading: Reading) -> Array:
    """An invalid draw gives every class a probability of 0."""
    # With classes along the first axis, the softmax of a few classes is vectorised over images.
    shares = logits.T.sigmoid() if reading.independent else logits.T.contiguous().softmax(0)
    chosen = shares.cpu().numpy()[classes, np.arange(len(classes))]
    return np.where(votes == INVALID, np.float32(0), chosen)


@dataclass(frozen=True)
class CountVotes:
    settings: Sequence[Setting]
    draws: int
    labels: Array | None  # without them, the clean answer stands in

    @property
    def needs_pictures(self) -> bool:
        return any(setting.needs_pictures for setting in self.settings)

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        cells = [Cell(), *(Cell(s, draw) for s in self.settings for draw in range(self.draws))]
        missing = [cell for cell in cells if f"{cell.name}/vote" not in state]
        answers = engine.run(block, missing)
        for done, (cell, logits) in enumerate(answers, len(cells) - len(missing) + 1):
            name, votes = cell.name, votes_of(logits)
            if cell.setting is None:
                classes = votes
            else:
                classes = state[f"{CLEAN}/vote"] if self.labels is None else self.labels[block.rows]
            state[f"{name}/probability"] = probability_of(
                logits, classes, votes, engine.probed.reading
            )
            state[f"{name}/vote"] = votes
            yield done / len(cells)


def by_draw(state: Arrays, setting: Setting, draws: int, what: str) -> Array:
    """(images, draws)."""
    return np.stack([state[f"{Cell(setting, draw).name}/{what}"] for draw in range(draws)], 1)
