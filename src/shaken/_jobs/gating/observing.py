"""The gate's reducers: all candidates' evidence for fitting, and the chosen procedure itself."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shaken._engine.blocks import Block
from shaken._engine.engine import Cell, Engine
from shaken._engine.task import Reducer
from shaken._noise.settings import Setting
from shaken._stats import Array
from shaken._stats.evidence import CLEAN_SIGHTING, SIGHTING, Evidence, as_matrix, from_matrix, sight
from shaken._stats.procedure import Outcome, Procedure
from shaken._store.files import Arrays, encoded


def _observed(
    engine: Engine, block: Block, cells: Sequence[Cell], state: Arrays, rows: Array | None = None
) -> Iterator[None]:
    """Fill in the cells that `state` lacks, for these rows of the block only."""
    missing = [cell for cell in cells if cell.name not in state]
    chosen = slice(None) if rows is None else rows
    for cell, logits in engine.run(block if rows is None else block.take(rows), missing):
        answers = None if cell.setting is None else evidence_of(state).answers[chosen]
        seen = sight(logits.cpu().numpy(), answers, engine.probed.reading.independent)
        whole = np.zeros(len(block), seen.dtype)
        whole[chosen] = seen
        state[cell.name] = as_matrix(whole)
        yield


def evidence_of(state: Arrays, setting: Setting | None = None, draws: int = 0) -> Evidence:
    clean = from_matrix(state[Cell().name], CLEAN_SIGHTING)
    shaken = np.zeros((len(clean), draws), SIGHTING)
    for draw in range(draws):
        if (name := Cell(setting, draw).name) in state:  # else no image got that far
            shaken[:, draw] = from_matrix(state[name], SIGHTING)
    return Evidence(clean, shaken)


@dataclass(frozen=True)
class Observe(Reducer):
    settings: Sequence[Setting] = ()
    draws: int = 0

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        cells = [Cell()]
        for setting in self.settings:
            cells += [Cell(setting, draw) for draw in range(self.draws)]
        done = sum(cell.name in state for cell in cells)
        for at, _ in enumerate(_observed(engine, block, cells, state), done + 1):
            yield at / len(cells)


@dataclass(frozen=True)
class Decide(Reducer):
    procedure: Procedure
    settings: Sequence[Setting]

    @property
    def setting(self) -> Setting | None:
        return self.settings[0] if self.settings else None

    @property
    def key(self) -> str:
        """Saved work holds only the rows that one procedure shook, and serves no other."""
        return hashlib.sha256(encoded(self.procedure)).hexdigest()[:12]

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        for _ in _observed(engine, block, [Cell()], state):
            yield 0.0
        rows, stages = np.arange(len(block)), self.procedure.stages
        for at, stage in enumerate(stages):
            cells = [Cell(self.setting, draw) for draw in range(stage.draws)]
            if cells and len(rows):
                for _ in _observed(engine, block, cells, state, rows):
                    yield at / len(stages)
            rows = np.flatnonzero(
                self.procedure(evidence_of(state, self.setting, stage.draws)).unclear
            )

    def outcome(self, state: Arrays) -> tuple[Evidence, Outcome]:
        evidence = evidence_of(state, self.setting, self.procedure.stages[-1].draws)
        return evidence, self.procedure(evidence)
