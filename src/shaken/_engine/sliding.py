"""A network that ends in pooling and a head can name every part of a picture in one pass."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from shaken._arrays import Array
from shaken._engine.network import failure_of, trial_inputs
from shaken._models.probe import Probed
from shaken._models.structure import FEATURE_MAP

STEPS = 7  # a window's side is given in sevenths of the model's own view
_WHOLE = 1000 * STEPS
_X_FIRST = [1, 0, 3, 2]


class Lattice(NamedTuple):
    """All windows of one size."""

    boxes: Array  # left, top, right and bottom, in shares of the picture
    logits: torch.Tensor  # (images, windows, classes)


@dataclass(frozen=True)
class Slide:
    layer: str  # gives the last feature map
    cells: float  # across that map, at the model's own input size
    rectified: bool  # DenseNets apply a last ReLU that is no layer

    def run(
        self, module: nn.Module, forward: Callable[[], torch.Tensor], sides: Sequence[int]
    ) -> list[Lattice]:
        """Each window's mean goes through the rest of the network as an image of its own."""
        boxes: list[Array] = []

        def to_windows(_: nn.Module, __: object, features: torch.Tensor) -> torch.Tensor:
            features = features.relu() if self.rectified else features
            shape, step, means = np.array(features.shape[2:]), self._in_cells(1), []
            for side in sides:
                size = shape.clip(max=self._in_cells(side))
                means.append(F.avg_pool2d(features, size.tolist(), step).flatten(2))
                starts = np.array(list(product(*(range(0, end + 1, step) for end in shape - size))))
                boxes.append((np.hstack([starts, starts + size]) / np.tile(shape, 2))[:, _X_FIRST])
            return torch.cat(means, 2).transpose(1, 2).flatten(0, 1)[..., None, None]

        with module.get_submodule(self.layer).register_forward_hook(to_windows):
            logits = forward()
        counts = list(map(len, boxes))
        parts = logits.reshape(-1, sum(counts), logits.shape[1]).split(counts, 1)
        return list(map(Lattice, boxes, parts))

    def _in_cells(self, steps: int) -> int:
        return max(round(steps * self.cells / STEPS), 1)


@torch.inference_mode()
def find_slide(probed: Probed) -> Slide | str:
    """Or why there is none. One window over the whole map must give the model's own answer."""
    if probed.preprocess.transform is not None:
        return "the model has a preprocess function of its own"
    if FEATURE_MAP not in probed.taps:
        return "the model shows no feature map"
    layer = probed.taps[FEATURE_MAP].layer
    shape = next(call.output_shape for call in probed.calls if call.name == layer)
    inputs = trial_inputs(probed)[:1]
    larger = F.interpolate(inputs, scale_factor=(1.0, 2.0))

    def forward() -> torch.Tensor:
        return probed.reading.logits(probed.module(larger.clone()))

    def trial(slide: Slide) -> tuple[torch.Tensor, torch.Tensor]:
        whole, cells = slide.run(probed.module, forward, [_WHOLE, STEPS])
        if len(cells.boxes) == 1:
            raise ValueError("its map does not grow with the picture")
        return whole.logits[:, 0], forward()

    for rectified in (False, True):
        slide = Slide(layer, math.sqrt(shape[2] * shape[3]), rectified)
        if failure_of(partial(trial, slide)) is None:
            return slide
    return "the model takes no other size, or doesn't end in a mean over its last map"
