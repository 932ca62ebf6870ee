"""What the engine gives a noise and gets back, and which parameters `--layers` names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shaken._engine.noise.keys import image_normal, pixel_normal, view_uniform
from shaken._models.cutting import Cutter
from shaken._models.probe import Probed
from shaken._models.structure import find_blocks, find_head


def parameters_by_part(probed: Probed, layers: str) -> dict[str, list[str]]:
    module = probed.module
    if layers == "each":
        return find_blocks(module)
    own = dict(module.named_parameters())
    if layers == "all":
        return {layers: list(own)}
    chosen = set()
    if layers.startswith("glob:"):
        pattern = layers.removeprefix("glob:")
        # A tied parameter goes by several names, and any of them selects it.
        for name, weight in module.named_parameters(remove_duplicate=False):
            if fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*"):
                chosen.add(id(weight))
    elif (head := find_head(module, probed.calls)) is not None:
        chosen = set(map(id, dict(module.named_modules())[head].parameters()))
    if layers == "backbone":
        chosen = set(map(id, own.values())) - chosen
    return {layers: [name for name, weight in own.items() if id(weight) in chosen]}


def share_shaken(probed: Probed, parameters: tuple[str, ...]) -> float:
    """Of all the model's weights, also those packed or kept as buffers, which noise can't reach."""
    own = dict(probed.module.named_parameters())
    known = set(map(id, own.values()))
    total = sum(weight.numel() for weight in own.values())
    for value in probed.module.state_dict(keep_vars=True).values():
        for tensor in value if isinstance(value, tuple) else (value,):
            if isinstance(tensor, torch.Tensor) and tensor.ndim > 1 and id(tensor) not in known:
                total += tensor.numel()
    return sum(own[name].numel() for name in parameters) / max(total, 1)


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
