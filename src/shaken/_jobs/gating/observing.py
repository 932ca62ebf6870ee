"""The gate's reducers: all candidates' evidence for fitting, and the chosen procedure itself."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shaken._engine.blocks import Block
from shaken._engine.engine import Cell, Engine
from shaken._noise.settings import Setting
from shaken._stats import Array
from shaken._stats.procedure import Outcome, Procedure
from shaken._stats.scores import NORMED, VOTE, Evidence, observe
from shaken._store.files import Arrays


def _observed(
    engine: Engine, block: Block, cells: Sequence[Cell], state: Arrays, rows: Array | None = None
) -> Iterator[None]:
    """Fill in the cells that `state` lacks, for these rows of the block only."""
    missing = [cell for cell in cells if cell.name not in state]
    chosen = slice(None) if rows is None else rows
    for cell, logits in engine.run(block if rows is None else block.take(rows), missing):
        answers = None if cell.setting is None else state[Cell().name][chosen, VOTE].astype(int)
        seen = observe(logits.cpu().numpy(), answers, engine.probed.reading.independent)
        values = np.zeros((len(block), seen.shape[1]), np.float32)
        values[chosen] = seen
        state[cell.name] = values
        yield


def evidence_of(state: Arrays, setting: Setting | None = None, draws: int = 0) -> Evidence:
    clean = state[Cell().name]
    shaken = np.zeros((len(clean), draws, NORMED), np.float32)
    for draw in range(draws):
        shaken[:, draw] = state.get(Cell(setting, draw).name, 0)
    return Evidence(clean, shaken)


@dataclass(frozen=True)
class Observe:
    settings: Sequence[Setting] = ()
    draws: int = 0
    key = ""  # its cells hold whole blocks, so any saved work serves

    @property
    def needs_pictures(self) -> bool:
        return any(setting.needs_pictures for setting in self.settings)

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        cells = [Cell(), *(Cell(s, draw) for s in self.settings for draw in range(self.draws))]
        done = sum(cell.name in state for cell in cells)
        for at, _ in enumerate(_observed(engine, block, cells, state), done + 1):
            yield at / len(cells)


@dataclass(frozen=True)
class Decide:
    procedure: Procedure
    setting: Setting | None

    @property
    def key(self) -> str:
        """Saved work holds only the rows that one procedure shook, and serves no other."""
        return "-" + hashlib.sha256(repr(self.procedure).encode()).hexdigest()[:12]

    @property
    def needs_pictures(self) -> bool:
        return self.setting is not None and self.setting.needs_pictures

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        yield from (0.0 for _ in _observed(engine, block, [Cell()], state))
        rows, stages = np.arange(len(block)), self.procedure.stages
        for at, stage in enumerate(stages):
            cells = [Cell(self.setting, draw) for draw in range(stage.draws)]
            if cells and len(rows):
                yield from (at / len(stages) for _ in _observed(engine, block, cells, state, rows))
            rows = self.procedure(evidence_of(state, self.setting, stage.draws)).unclear

    def outcome(self, state: Arrays) -> tuple[Evidence, Outcome]:
        evidence = evidence_of(state, self.setting, self.procedure.stages[-1].draws)
        return evidence, self.procedure(evidence)
