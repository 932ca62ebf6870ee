"""The engine as a policy's `Runtime`, whether torch or ONNX Runtime runs the network."""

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
from shaken._gate.policy.neighbours import MOST_FEATURES
from shaken._gate.policy.runtime import CleanPass
from shaken._models.devices import on_device
from shaken._models.probe import Probed
from shaken._models.taps import BLOCK, FEATURES, LOGITS

_MOST_VALUES_A_LAYER = 512
_FAINT = 1 / 255
_EDGE_GRID = 7
_MOST_BLOCKS = 5


def descriptors_of(pixels: torch.Tensor, *layers: torch.Tensor) -> list[torch.Tensor]:
    """The looks, some of each layer's values, and the edges."""
    grey = (pixels[:, 0] + pixels[:, pixels.shape[1] // 2] + pixels[:, -1]) / 3
    slopes = _down(grey), _across(grey)
    found = [_looks(pixels, grey, slopes)]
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


def _looks(
    pixels: torch.Tensor, grey: torch.Tensor, slopes: Sequence[torch.Tensor]
) -> torch.Tensor:
    """`LOOKS`, as logarithms. All but the first are ratios, which the exposure leaves alone."""

    def size(values: torch.Tensor) -> torch.Tensor:
        norms: torch.Tensor = torch.linalg.vector_norm(values, dim=(1, 2))
        return norms / math.sqrt(max(int(values.shape[1] * values.shape[2]), 1))

    first, last = pixels[:, 0], pixels[:, -1]
    mean = grey.mean((1, 2))
    bends = size(_down(slopes[0])) + size(_across(slopes[1]))
    brightness = mean.abs() + _FAINT
    looks = [
        brightness,
        size(grey - mean[:, None, None]) / brightness,
        bends / (size(slopes[0]) + size(slopes[1]) + _FAINT / 10),
        (size(first - grey) + size(last - grey)) / brightness,
    ]
    return (torch.stack(looks, 1) + 0.05).log()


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


def screened_layers(probed: Probed) -> tuple[str, ...]:
    """Blocks from all depths, and what the head receives."""
    if probed.features_are_pixels:  # a gate holds no pictures
        return ()
    blocks = [name for name in probed.taps if name.startswith(BLOCK)]
    places = np.linspace(0, len(blocks) - 1, min(len(blocks), _MOST_BLOCKS)).round().astype(int)
    chosen = tuple(blocks[at] for at in places)
    return (*chosen, FEATURES) if FEATURES in probed.taps else chosen
