"""The engine as a policy's `Runtime`, and the gate's passes as jobs that resume."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch

from shaken._arrays import Array
from shaken._engine.blocks import Block
from shaken._engine.engine import Cell, Engine
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._engine.noise.settings import Setting
from shaken._engine.task import Reducer
from shaken._gate.policy.evidence import (
    ANSWER_FIELDS,
    CLEAN_FIELDS,
    CleanPass,
    Evidence,
    Shortlists,
    shortlist_fields,
    unobserved,
)
from shaken._gate.policy.neighbours import MOST_FEATURES
from shaken._gate.policy.ood import OodFindings
from shaken._gate.policy.policy import Policy
from shaken._models.modules import on_device
from shaken._models.probe import Probed
from shaken._models.structure import BLOCK, FEATURES, LOGITS
from shaken._store.files import Arrays

_MOST_VALUES_A_LAYER = 512
_FAINT = 1 / 255
_EDGE_GRID = 7
_MOST_BLOCKS = 5


def descriptors_of(pixels: torch.Tensor, *layers: torch.Tensor) -> list[torch.Tensor]:
    """The image statistics, some of each layer's values, and the edges."""
    grey = (pixels[:, 0] + pixels[:, pixels.shape[1] // 2] + pixels[:, -1]) / 3
    slopes = _down(grey), _across(grey)
    found = [_image_statistics(pixels, grey, slopes)]
    for layer in layers:
        values = layer.flatten(1)
        found.append(values[:, :: -(-int(values.shape[1]) // _MOST_VALUES_A_LAYER)])
    found.append(_edges(slopes))
    return found


def _down(values: torch.Tensor) -> torch.Tensor:
    return values[:, 1:] - values[:, :-1]


def _across(values: torch.Tensor) -> torch.Tensor:
    return values[:, :, 1:] - values[:, :, :-1]


def _edges(slopes: Sequence[torch.Tensor]) -> torch.Tensor:
    """Their strength in each cell of a grid. A layer's values don't say where things are."""
    strength = []
    for slope in slopes:
        rows, columns = (
            on_device(torch.from_numpy(_cell_means(int(side))), slope.device)
            for side in slope.shape[1:]
        )
        strength.append(rows @ (slope.abs() @ columns.T))
    return (strength[0] + strength[1]).flatten(1).sqrt()


@lru_cache
def _cell_means(side: int) -> Array:
    """The matrix that averages so many pixels into the grid's cells. An empty cell gets 0."""
    inside = np.linspace(0, _EDGE_GRID, side, False, dtype=int) == np.arange(_EDGE_GRID)[:, None]
    return np.asarray(inside / inside.sum(1, keepdims=True).clip(1), np.float32)


def _image_statistics(
    pixels: torch.Tensor, grey: torch.Tensor, slopes: Sequence[torch.Tensor]
) -> torch.Tensor:
    """`IMAGE_STATISTICS`, as logarithms. All but the first are ratios, which ignore exposure."""

    def size(values: torch.Tensor) -> torch.Tensor:
        norms: torch.Tensor = torch.linalg.vector_norm(values, dim=(1, 2))
        return norms / math.sqrt(max(int(values.shape[1] * values.shape[2]), 1))

    first, last = pixels[:, 0], pixels[:, -1]
    mean = grey.mean((1, 2))
    bends = size(_down(slopes[0])) + size(_across(slopes[1]))
    brightness = mean.abs() + _FAINT
    statistics = [
        brightness,
        size(grey - mean[:, None, None]) / brightness,
        bends / (size(slopes[0]) + size(slopes[1]) + _FAINT / 10),
        (size(first - grey) + size(last - grey)) / brightness,
    ]
    return (torch.stack(statistics, 1) + 0.05).log()


@dataclass(frozen=True)
class EngineRuntime:
    engine: Engine
    block: Block
    cells: Sequence[Cell]  # its draws
    renamed: Mapping[str, str] = field(default_factory=dict)  # a stored layer's name -> today's

    @property
    def independent(self) -> bool:
        return self.engine.probed.reading.independent

    def clean(self, features: bool, layers: Sequence[str] | None) -> CleanPass:
        names = [self.renamed.get(name, name) for name in layers or ()]
        outputs = self.engine.inspect(self.block, Cell(), {*names, *([FEATURES] * features)})
        described = []
        if layers is not None:
            described = descriptors_of(self.block.pixels, *(outputs[name] for name in names))
        return CleanPass(
            self.block.hashes.view(np.int64),
            outputs[LOGITS].cpu().numpy(),
            outputs[FEATURES].cpu().numpy() if features else None,
            tuple(values.cpu().contiguous().numpy() for values in described),
        )

    def shaken(self, draws: Sequence[int], rows: Array) -> Iterator[tuple[int, Array]]:
        block = self.block if len(rows) == len(self.block) else self.block.take(rows)
        numbers: dict[Cell, list[int]] = {}
        for draw in draws:
            numbers.setdefault(self.cells[draw], []).append(draw)
        for cell, logits in self.engine.run(block, list(numbers)):
            yield from ((draw, logits.cpu().numpy()) for draw in numbers[cell])

    def matmul(self, one: Array, other: Array, /) -> Array:
        """NumPy's own threads would go on spinning, and slow the next pass down."""
        kind = np.result_type(one, other)
        first, second = (torch.from_numpy(np.require(each, kind, "W")) for each in (one, other))
        return (first @ second).numpy()


def views_for(probed: Probed) -> dict[str, Cell]:
    height, width, _ = probed.input_shape
    fitting = [view for view in FIXED_VIEWS.values() if view.fits(height, width)]
    return {view.name: Cell(Setting(view, 1.0)) for view in fitting}


def shows_features(probed: Probed) -> bool:
    return FEATURES in probed.taps and probed.taps[FEATURES].width <= MOST_FEATURES


def ood_layers(probed: Probed) -> tuple[str, ...]:
    """Blocks from all depths, and what the head receives."""
    if probed.features_are_pixels:  # a gate holds no pictures
        return ()
    blocks = [name for name in probed.taps if name.startswith(BLOCK)]
    places = np.linspace(0, len(blocks) - 1, min(len(blocks), _MOST_BLOCKS)).round().astype(int)
    chosen = tuple(blocks[at] for at in places)
    return (*chosen, FEATURES) if FEATURES in probed.taps else chosen


Sources = Mapping[str, Sequence[Cell]]  # the ways of shaking, each with its draws in order
_CLEAN = "clean"
_SHORTLIST, _NEARNESS, _FEATURES = "clean/shortlist", "clean/nearness", "clean/features"
_DESCRIPTORS, _DRIFT_FEATURES, _FOREIGN = "clean/traits/{}", "clean/signs", "clean/foreign"
_OF_SHORTLIST = "{}/glance"


def in_turn(settings: Sequence[Setting], draws: int) -> list[Cell]:
    """The draws of one noise, or one of each fixed view."""
    return [Cell(settings[at % len(settings)], at // len(settings)) for at in range(draws)]


def settings_of(cells: Sequence[Cell]) -> list[Setting]:
    return list(dict.fromkeys(cell.setting for cell in cells if cell.setting is not None))


class _Gathers(Reducer[Evidence]):
    cells: Sequence[Cell]  # the evidence's draws

    @property
    def settings(self) -> list[Setting]:  # type: ignore[override]
        return settings_of(self.cells)

    @property
    def _names(self) -> list[str]:
        return [cell.name for cell in self.cells]

    def read(self, saved: Arrays) -> Evidence:
        evidence = read_evidence(saved, self._names)
        assert evidence is not None
        return evidence


@dataclass(frozen=True)
class Observe(_Gathers):
    """All these cells on every image."""

    cells: Sequence[Cell] = ()
    shortlist: int = 0
    features: bool = False
    layers: Sequence[str] | None = None  # whose descriptors are kept
    labels: Array | None = None  # to be on each shortlist, however unlikely
    known: Arrays = field(default_factory=dict)  # what another run has saved of these images

    def bytes_an_image(self, classes: int) -> int:
        return 8 * (self.shortlist + 3) * len(self.cells)

    def __call__(self, engine: Engine, block: Block, saved: Arrays) -> Iterator[float]:
        runtime, names = EngineRuntime(engine, block, self.cells), self._names
        saved |= {name: each[block.rows] for name, each in self.known.items() if name not in saved}
        evidence = read_evidence(saved, names)
        if evidence is None or self._lacks_a_column(evidence):
            clean = runtime.clean(self.features, self.layers)
            labels = None if self.labels is None else self.labels[block.rows]
            begun = Evidence.begun(clean, runtime.independent, len(names), self.shortlist, labels)
            add_evidence(saved, begun, names)
            yield 0.0
            evidence = _Gathers.read(self, saved)  # with the draws that were saved before
        rows = self.rows_to_shake(evidence, block)
        for _ in evidence.complete(len(names), rows, runtime):
            add_evidence(saved, evidence, names)
            yield float(evidence.observed[rows].mean())

    def rows_to_shake(self, evidence: Evidence, block: Block) -> Array:
        return np.arange(len(block))

    def _lacks_a_column(self, evidence: Evidence) -> bool:
        return (
            (self.shortlist > 0 and evidence.shortlists is None)
            or (self.features and evidence.features is None)
            or (self.layers is not None and len(evidence.descriptors) < len(self.layers) + 2)
        )


@dataclass(frozen=True)
class FollowPolicy(_Gathers):
    """Only the passes that the policy asks for."""

    policy: Policy
    cells: Sequence[Cell]
    # The OOD detector's layers as the model's library spells them now, where that has changed.
    renamed: Mapping[str, str] = field(default_factory=dict)

    @property
    def taps(self) -> set[str]:
        """The outputs that it needs of the model, besides logits."""
        layers = () if self.policy.ood_detector is None else self.policy.ood_detector.layers
        taps = {self.renamed.get(name, name) for name in layers}
        return taps if self.policy.neighbours is None else taps | {FEATURES}

    def runtime(self, engine: Engine, block: Block) -> EngineRuntime:
        return EngineRuntime(engine, block, self.cells, self.renamed)

    def __call__(self, engine: Engine, block: Block, saved: Arrays) -> Iterator[float]:
        runtime, names = self.runtime(engine, block), self._names
        evidence = read_evidence(saved, names)
        if evidence is None:
            evidence = self.policy.begin(runtime)
            add_evidence(saved, evidence, names)
            yield 0.0
        for _ in self.policy.steps(evidence, runtime):
            add_evidence(saved, evidence, names)
            yield float(evidence.observed.any(0).sum() / max(len(names), 1))


def add_evidence(saved: Arrays, evidence: Evidence, draws: Sequence[str]) -> None:
    """Add what `saved` lacks. `draws` names the evidence's."""
    shortlists, ood = evidence.shortlists, evidence.ood
    saved[_CLEAN] = _as_matrix(evidence.clean)
    columns = {_FEATURES: evidence.features}
    columns |= {_DESCRIPTORS.format(at): each for at, each in enumerate(evidence.descriptors)}
    if shortlists is not None:
        columns |= {_SHORTLIST: shortlists.classes, _NEARNESS: shortlists.nearness}
    if ood is not None:
        columns |= {_DRIFT_FEATURES: ood.drift_features, _FOREIGN: ood.foreign}
    saved |= {name: values for name, values in columns.items() if values is not None}

    def add(name: str, by_pass: Array, at: int) -> None:
        if name not in saved:
            saved[name] = _as_matrix(by_pass[:, at])

    observed = np.flatnonzero(evidence.observed.any(0)).tolist()
    for at in observed:
        add(draws[at], evidence.shaken, at)
    if shortlists is not None:
        add(_OF_SHORTLIST.format(_CLEAN), shortlists.passes, 0)
        for at in observed:
            add(_OF_SHORTLIST.format(draws[at]), shortlists.passes, 1 + at)


def read_evidence(saved: Arrays, draws: Sequence[str]) -> Evidence | None:
    """None if not even the clean pass was saved."""
    if _CLEAN not in saved:
        return None
    clean = _from_matrix(saved[_CLEAN], CLEAN_FIELDS)

    def side_by_side(names: Sequence[str], fields: np.dtype[np.void]) -> Array:
        found = unobserved(len(clean), len(names), fields)
        for at, name in enumerate(names):
            if name in saved:
                found[:, at] = _from_matrix(saved[name], fields)
        return found

    shaken, shortlists, descriptors = side_by_side(draws, ANSWER_FIELDS), None, list[Array]()
    if _SHORTLIST in saved:
        names = [_OF_SHORTLIST.format(name) for name in (_CLEAN, *draws)]
        passes = side_by_side(names, shortlist_fields(saved[_SHORTLIST].shape[1]))
        shortlists = Shortlists(saved[_SHORTLIST], passes, saved.get(_NEARNESS))
        # A draw counts only if it was saved with its shortlist's numbers.
        shaken["vote"][np.isnan(passes["log_p_of_the_rest"][:, 1:])] = np.nan
    while (name := _DESCRIPTORS.format(len(descriptors))) in saved:
        descriptors.append(saved[name])
    ood = OodFindings(saved[_DRIFT_FEATURES], saved[_FOREIGN]) if _DRIFT_FEATURES in saved else None
    return Evidence(
        saved["hashes"],
        clean,
        shaken,
        shortlists,
        saved.get(_FEATURES),
        tuple(descriptors),
        ood,
    )


def _as_matrix(fields: Array) -> Array:
    return np.ascontiguousarray(fields).view(np.float32).reshape(len(fields), -1)


def _from_matrix(matrix: Array, fields: np.dtype[np.void]) -> Array:
    return np.ascontiguousarray(matrix).view(fields)[:, 0]
