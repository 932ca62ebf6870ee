"""Pixels and layers' outputs -> the numbers that a screen reads."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from shaken._arrays import Array
from shaken._models.devices import on_device

_MOST_VALUES_A_LAYER = 512
_FAINT = 1 / 255
_EDGE_GRID = 7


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
