"""The gate's reducers: all candidates' evidence for fitting, and the chosen procedure itself."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from shaken._engine.blocks import Block
from shaken._engine.engine import Cell, Engine
from shaken._engine.task import Reducer
from shaken._gate.evidence import (
    CLEAN_SIGHTING,
    SIGHTING,
    Evidence,
    Rivals,
    as_matrix,
    from_matrix,
    glance,
    glance_fields,
    shortlist_of,
    sight,
)
from shaken._gate.neighbours import MOST_FEATURES, Neighbours
from shaken._gate.policy import Procedure
from shaken._gate.runtime import traits_of
from shaken._gate.screen import Screen, Screened
from shaken._models.probe import Probed
from shaken._models.taps import FEATURES, LOGITS
from shaken._noise.fixed_views import FIXED_VIEWS
from shaken._noise.settings import Setting
from shaken._stats import Array
from shaken._store.files import Arrays, encoded

CLEAN = Cell().name
HEAD_FEATURES = f"{CLEAN}/{FEATURES}"
_SHORTLIST, _NEARNESS = f"{CLEAN}/shortlist", f"{CLEAN}/nearness"
_TRAITS, _SIGNS, _FOREIGN = f"{CLEAN}/traits", f"{CLEAN}/signs", f"{CLEAN}/foreign"


def in_turn(settings: Sequence[Setting], draws: int) -> list[Cell]:
    """The draws of one noise, or one of each fixed view."""
    return [Cell(settings[at % len(settings)], at // len(settings)) for at in range(draws)]


def views_for(probed: Probed) -> dict[str, Cell]:
    height, width, _ = probed.input_shape
    fitting = [view for view in FIXED_VIEWS.values() if view.fits(height, width)]
    return {view.name: Cell(Setting(view, 1.0)) for view in fitting}


def shows_features(probed: Probed) -> bool:
    return FEATURES in probed.taps and probed.taps[FEATURES].width <= MOST_FEATURES


def settings_of(cells: Sequence[Cell]) -> list[Setting]:
    return list(dict.fromkeys(cell.setting for cell in cells if cell.setting is not None))


def _glance_name(cell: Cell) -> str:
    return f"{cell.name}/glance"


def _product(one: Array, other: Array) -> Array:
    """In torch's threads. NumPy's own would go on spinning, and slow the next pass down."""
    kind = np.result_type(one, other)
    first, second = (torch.from_numpy(np.require(each, kind, "W")) for each in (one, other))
    return (first @ second).numpy()


def _see_clean(
    engine: Engine,
    block: Block,
    state: Arrays,
    shortlist: int,
    taps: Collection[str],
    labels: Array | None = None,
) -> dict[str, torch.Tensor]:
    """Returns these outputs of the pass."""
    outputs = engine.inspect(block, Cell(), taps)
    logits = outputs[LOGITS].cpu().numpy()
    state[CLEAN] = as_matrix(sight(logits, None, engine.probed.reading.independent))
    if shortlist:
        state[_SHORTLIST] = classes = shortlist_of(logits, shortlist)
        if labels is not None:
            unlisted = (classes != labels[:, None]).all(1)
            classes[unlisted, -1] = labels[unlisted]
        state[_glance_name(Cell())] = as_matrix(glance(logits, state[_SHORTLIST]))
    return outputs


def _taps(features: bool, layers: Sequence[str] | None) -> set[str]:
    return {*(layers or ()), *([FEATURES] if features else [])}


def _see_shaken(
    engine: Engine, block: Block, cells: Sequence[Cell], state: Arrays, rows: Array | None = None
) -> Iterator[None]:
    """Fill in the cells that `state` lacks, for these rows of the block only."""
    glances = _SHORTLIST in state
    missing = [
        cell for cell in cells if (_glance_name(cell) if glances else cell.name) not in state
    ]
    chosen = slice(None) if rows is None else rows
    answers = evidence_of(state).answers[chosen]

    def keep(name: str, seen: Array) -> None:
        whole = np.zeros(len(block), seen.dtype)
        whole[chosen] = seen
        state[name] = as_matrix(whole)

    for cell, output in engine.run(block if rows is None else block.take(rows), missing):
        logits = output.cpu().numpy()
        keep(cell.name, sight(logits, answers, engine.probed.reading.independent))
        if glances:
            keep(_glance_name(cell), glance(logits, state[_SHORTLIST][chosen]))
        yield


def evidence_of(state: Arrays, cells: Sequence[Cell] = ()) -> Evidence:
    clean = from_matrix(state[CLEAN], CLEAN_SIGHTING)

    def side_by_side(names: Sequence[str], fields: np.dtype[np.void]) -> Array:
        found = np.zeros((len(clean), len(names)), fields)
        for at, name in enumerate(names):
            if name in state:  # else no image got that far
                found[:, at] = from_matrix(state[name], fields)
        return found

    rivals = None
    if _SHORTLIST in state:
        fields = glance_fields(state[_SHORTLIST].shape[1])
        glances = side_by_side([_glance_name(cell) for cell in (Cell(), *cells)], fields)
        rivals = Rivals(state[_SHORTLIST], glances, state.get(_NEARNESS))
    return Evidence(clean, side_by_side([cell.name for cell in cells], SIGHTING), rivals)


@dataclass(frozen=True)
class Observe(Reducer):
    """All these cells on every image."""

    settings: Sequence[Setting] = ()
    cells: Sequence[Cell] = ()
    shortlist: int = 0
    features: bool = False
    layers: Sequence[str] | None = None  # whose traits are kept, after the looks
    labels: Array | None = None  # to be on each shortlist, however unlikely

    def bytes_an_image(self, classes: int) -> int:
        return 8 * (self.shortlist + 3) * len(self.cells)

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        needed = {CLEAN: True, _SHORTLIST: self.shortlist, HEAD_FEATURES: self.features}
        needed[f"{_TRAITS}/0"] = self.layers is not None
        if any(wanted and name not in state for name, wanted in needed.items()):
            taps = _taps(self.features, self.layers)
            labels = None if self.labels is None else self.labels[block.rows]
            outputs = _see_clean(engine, block, state, self.shortlist, taps, labels)
            if self.features:
                state[HEAD_FEATURES] = outputs[FEATURES].cpu().numpy()
            if self.layers is not None:
                for at, values in enumerate(traits_of(block.pixels, outputs, self.layers)):
                    state[f"{_TRAITS}/{at}"] = values.contiguous().numpy()
            yield 0.0
        done = sum(_glance_name(cell) in state for cell in self.cells)
        for at, _ in enumerate(_see_shaken(engine, block, self.cells, state), done + 1):
            yield at / len(self.cells)

    def traits(self, state: Arrays) -> list[Array]:
        count = 0 if self.layers is None else 1 + len(self.layers)
        return [state[f"{_TRAITS}/{at}"] for at in range(count)]


@dataclass(frozen=True)
class Decide(Reducer):
    """Only the passes that the procedure asks for."""

    procedure: Procedure
    settings: Sequence[Setting]
    neighbours: Neighbours | None
    screen: Screen | None

    @property
    def taps(self) -> set[str]:
        return _taps(self.neighbours is not None, self.screen.layers if self.screen else None)

    @property
    def key(self) -> str:
        """Saved work holds only the rows that one procedure shook, and serves no other."""
        digest = hashlib.sha256(encoded(self.procedure))
        for values in self.screen.arrays.values() if self.screen else ():
            digest.update(values.tobytes())
        return digest.hexdigest()[:12]

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        if CLEAN not in state:
            outputs = _see_clean(engine, block, state, self.procedure.shortlist, self.taps)
            if self.neighbours is not None:
                features = outputs[FEATURES].cpu().numpy()
                state[_NEARNESS] = self.neighbours.nearness(features, state[_SHORTLIST], _product)
            if self.screen is not None:
                traits = traits_of(block.pixels, outputs, self.screen.layers)
                screened = self.screen(torch.cat(traits, 1).numpy(), _product)
                state[_SIGNS], state[_FOREIGN] = screened.signs, screened.foreign
            yield 0.0
        rows, stages = np.arange(len(block)), self.procedure.stages
        for at, stage in enumerate(stages):
            cells = in_turn(self.settings, stage.draws)
            if cells:
                for _ in _see_shaken(engine, block, cells, state, rows):
                    yield at / len(stages)
            if stage is stages[-1]:
                break
            verdict = stage(evidence_of(state, cells)[rows], self.procedure.power)
            rows = rows[stage.is_unclear(verdict.log_odds)]
            if not len(rows):
                break

    def evidence(self, state: Arrays) -> Evidence:
        return evidence_of(state, in_turn(self.settings, self.procedure.stages[-1].draws))

    def screened(self, state: Arrays) -> Screened:
        if self.screen is None:
            return Screened.not_at_all(len(state[CLEAN]))
        return Screened(state[_SIGNS], state[_FOREIGN])
