"""What the engine gives a noise, and what it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shaken._models.cutting import Cutter
from shaken._models.probe import Probed
from shaken._noise.keys import image_normal, pixel_normal, view_uniform


class Reach(NamedTuple):
    """The part of the network that a noise changes. For noise on the input it is empty."""

    layers: str | None = None  # the part's name, as in --layers
    parameters: tuple[str, ...] = ()
    inputs_of: tuple[str, ...] = ()  # these layers


@dataclass(frozen=True)
class Change:
    """What one draw does to a pass. Whatever is None stays clean. Slices choose images."""

    # Writes the named parameter, shaken, into a tensor.
    weight: Callable[[str, torch.Tensor], object] | None = None
    pixels: Callable[[slice], torch.Tensor] | None = None
    # Takes a layer's name, how often it has run before in this pass, and its input.
    layer_input: Callable[[slice, str, int, torch.Tensor], torch.Tensor] | None = None


@dataclass(frozen=True)
class Draw:
    """A block of clean images and the clean weights, with one draw's random values for them."""

    seed: int
    number: int
    probed: Probed
    pixels: torch.Tensor
    hashes: NDArray[np.uint64]
    cutter: Cutter
    weights: Mapping[str, torch.Tensor]
    weight_normals: Mapping[str, torch.Tensor]

    @cached_property
    def pixel_normal(self) -> torch.Tensor:
        return pixel_normal(self.seed, self.number, self.hashes, empty_pixels(self.pixels))

    @property
    def uniform(self) -> tuple[float, ...]:
        return view_uniform(self.seed, self.number)

    def normal(self, purpose: str, rows: slice, size: int) -> torch.Tensor:
        """`size` standard normal values for each of these images."""
        hashes = self.hashes[rows]
        out = torch.empty(len(hashes), size, dtype=torch.float32, device=self.pixels.device)
        return image_normal(purpose, self.seed, self.number, hashes, out)


def empty_pixels(like: torch.Tensor) -> torch.Tensor:
    """Channels last, also where there is only one."""
    count, channels, height, width = like.shape
    return like.new_empty(count, height, width, channels).permute(0, 3, 1, 2)
