"""The engine as a policy's `Runtime`, whether torch or ONNX Runtime runs the network."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from shaken._arrays import Array
from shaken._engine.blocks import Block
from shaken._engine.engine import Cell, Engine
from shaken._gate.passes.descriptors import descriptors_of
from shaken._gate.policy.neighbours import MOST_FEATURES
from shaken._gate.policy.runtime import CleanPass
from shaken._models.probe import Probed
from shaken._models.taps import BLOCK, FEATURES, LOGITS
from shaken._noise.fixed_views import FIXED_VIEWS
from shaken._noise.settings import Setting

_MOST_BLOCKS = 5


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
