"""What the clean pass shows of an image besides its class."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from shaken._models.probe import Probed
from shaken._models.taps import BLOCK, FEATURES

_MOST_BLOCKS, _MOST_VALUES_A_LAYER = 5, 512
_FAINT = 1 / 255


def screened_layers(probed: Probed) -> tuple[str, ...]:
    """Blocks from all depths, and what the head receives."""
    blocks = [name for name in probed.taps if name.startswith(BLOCK)]
    places = np.linspace(0, len(blocks) - 1, min(len(blocks), _MOST_BLOCKS)).round().astype(int)
    chosen = tuple(blocks[at] for at in places)
    return (*chosen, FEATURES) if FEATURES in probed.taps else chosen


def traits_of(
    pixels: torch.Tensor, outputs: Mapping[str, torch.Tensor], layers: Sequence[str]
) -> list[torch.Tensor]:
    """The looks, and then some of each layer's values."""
    found = [_looks(pixels).cpu()]
    for name in layers:
        values = outputs[name].reshape(len(pixels), -1)
        found.append(values[:, :: -(-values.shape[1] // _MOST_VALUES_A_LAYER)].cpu())
    return found


def _looks(pixels: torch.Tensor) -> torch.Tensor:
    """`LOOKS`, as logarithms. All but the first are ratios, which the exposure leaves alone."""

    def size(values: torch.Tensor) -> torch.Tensor:
        norms: torch.Tensor = torch.linalg.vector_norm(values, dim=(1, 2))
        return norms / math.sqrt(max(values[0].numel(), 1))

    first, last = pixels[:, 0], pixels[:, -1]
    grey = (first + pixels[:, pixels.shape[1] // 2] + last) / 3
    mean = grey.mean((1, 2))
    slopes = grey.diff(dim=1), grey.diff(dim=2)
    bends = size(slopes[0].diff(dim=1)) + size(slopes[1].diff(dim=2))
    brightness = mean.abs() + _FAINT
    looks = [
        brightness,
        size(grey - mean[:, None, None]) / brightness,
        bends / (size(slopes[0]) + size(slopes[1]) + _FAINT / 10),
        (size(first - grey) + size(last - grey)) / brightness,
    ]
    return (torch.stack(looks, 1) + 0.05).log()
