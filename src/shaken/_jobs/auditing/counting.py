"""The audit's reducer: each draw's vote, and the probability that it gives the label."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from shaken._data.images import Rows
from shaken._engine.blocks import Block
from shaken._engine.engine import Cell, Engine
from shaken._engine.task import Reducer
from shaken._errors import ShakenError, warn
from shaken._models.outputs import Reading
from shaken._noise.settings import Setting
from shaken._stats import Array
from shaken._stats.stability import Votes
from shaken._stats.votes import INVALID
from shaken._store.files import Arrays
from shaken._workspace.workspace import Workspace

CLEAN = Cell().name

_FEW_COPIES = 0.05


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
class CountVotes(Reducer):
    settings: Sequence[Setting]
    draws: int
    labels: Array | None  # without them, the clean answer stands in

    def bytes_an_image(self, classes: int) -> int:
        return 8 * len(self.settings) * self.draws

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        cells = [Cell()]
        for setting in self.settings:
            cells += [Cell(setting, draw) for draw in range(self.draws)]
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


def count_votes(
    work: Workspace, settings: Sequence[Setting], draws: int
) -> tuple[Rows, Array, Votes]:
    """The images that have votes, their hashes and their votes."""
    shaken = sum(setting.sigma > 0 for setting in settings)
    work.announce(len(work.images) * (1 + draws * shaken), settings)
    state = work.run("Shaking", CountVotes(settings, draws, work.targets))
    broken = state[f"{CLEAN}/vote"] == INVALID
    if broken.all():
        raise ShakenError(
            "The model gives NaN or infinity on every clean image. Pass --dtype fp32."
        )
    state = work.drop(state, broken)
    rows, clean = state["rows"], state[f"{CLEAN}/vote"]
    work.warn_if_at_chance(rows, clean)
    copies = len(rows) - len(np.unique(state["hashes"]))
    if copies > _FEW_COPIES * len(rows):
        warn(
            f"{copies:,} of the {len(rows):,} images are copies of others, and count as often as "
            "they come. If they are accidental, the intervals are too narrow: remove them."
        )

    def by_draw(setting: Setting, what: str) -> Array:
        return np.stack([state[f"{Cell(setting, draw).name}/{what}"] for draw in range(draws)], 1)

    return (
        rows,
        state["hashes"],
        Votes(
            list(work.images.take(rows).ids),
            None if work.targets is None else work.targets[rows],
            clean,
            state[f"{CLEAN}/probability"],
            [by_draw(setting, "vote") for setting in settings],
            [by_draw(setting, "probability").mean(1, dtype=np.float64) for setting in settings],
        ),
    )
