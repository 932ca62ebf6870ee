"""What each kind of noise does: which part of a network it reaches, and what one draw changes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from shaken._engine.noise.corruptions import Corruption
from shaken._engine.noise.fixed_views import FixedView
from shaken._engine.noise.keys import image_normal, pixel_normal, view_uniform, weight_normal
from shaken._engine.noise.kinds import Dropout, Noise, PixelNoise, ViewNoise, WeightNoise
from shaken._errors import ShakenError, listed
from shaken._models.cutting import Cutter
from shaken._models.preprocess import Window
from shaken._models.probe import Probed
from shaken._models.structure import find_blocks, find_head

_DROPS_CHANNELS = nn.Dropout1d | nn.Dropout2d | nn.Dropout3d
_TRIAL_HASHES = np.array([1, 2], np.uint64)
_TRIAL_SHAPES, _TRIAL_DRAWS = 8, 16


class Reach(NamedTuple):
    """The part of the network that a noise changes. For noise on the input it is empty."""

    layers: str | None = None  # the part's name, as in --layers
    parameters: tuple[str, ...] = ()
    inputs_of: tuple[str, ...] = ()  # these layers


def reaches_of(noise: Noise, probed: Probed, layers: str | None) -> list[Reach]:
    """Each part of the network that it shakes alone."""
    if isinstance(noise, WeightNoise):
        return _weights_reached(noise, probed, layers or "all")
    if isinstance(noise, Dropout):
        if not probed.calls or (head := find_head(probed.module, probed.calls)) is None:
            raise ShakenError("The model hides its layers from dropout. Use --noise pixels.")
        own = [
            call.name
            for call in probed.calls
            if isinstance(call.module, nn.Dropout | _DROPS_CHANNELS) and call.module.p > 0
        ]
        return [Reach(inputs_of=tuple(dict.fromkeys(own or [head])))]
    height, width, channels = probed.input_shape
    if isinstance(noise, Corruption) and (channels not in (1, 3) or min(height, width) < 2):
        raise ShakenError(f"{noise.name} needs grey or colour pictures. Use --noise pixels.")
    return [Reach()]


def _weights_reached(noise: WeightNoise, probed: Probed, layers: str) -> list[Reach]:
    owners = dict(probed.module.named_modules())  # TorchScript has no get_submodule
    open_to_noise = {
        name
        for name, weight in probed.module.named_parameters()
        if weight.is_floating_point()
        and weight.numel()
        and noise.touches(name, weight, owners[name.rpartition(".")[0]])
    }
    if not open_to_noise:
        raise ShakenError(
            f"The model has no weights that {noise.name} can shake: they are quantised, frozen "
            "or hidden. Use --noise pixels or --noise views."
        )
    parts = []
    for part, names in _parameters_by_part(probed, layers).items():
        if chosen := tuple(name for name in names if name in open_to_noise):
            parts.append(Reach(part, chosen))
    if not parts:
        raise ShakenError(
            f"--layers {layers} matches no layer that {noise.name} shakes. Name some of "
            f"{listed(sorted(open_to_noise), 6)}."
        )
    return parts


def _parameters_by_part(probed: Probed, layers: str) -> dict[str, list[str]]:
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
    def _pixel_normal(self) -> torch.Tensor:
        return pixel_normal(self.seed, self.number, self.hashes, _empty_pixels(self.pixels))

    def _normal(self, purpose: str, rows: slice, size: int) -> torch.Tensor:
        """`size` standard normal values for each of these images."""
        hashes = self.hashes[rows]
        out = torch.empty(len(hashes), size, dtype=torch.float32, device=self.pixels.device)
        return image_normal(purpose, self.seed, self.number, hashes, out)

    def change(self, noise: Noise, sigma: float) -> Change:
        if isinstance(noise, WeightNoise):
            weights, normals = self.weights, self.weight_normals
            return Change(
                weight=lambda name, out: noise.shake_into(out, weights[name], normals[name], sigma)
            )
        if isinstance(noise, Dropout):
            return Change(layer_input=partial(self._dropped, sigma))
        if isinstance(noise, ViewNoise):
            preprocess, uniform = self.probed.preprocess, view_uniform(self.seed, self.number)
            windows = {
                shape: noise.shake(preprocess.clean_window(shape), uniform, sigma)
                for shape in {picture.shape for picture in self.cutter.pictures}
            }
            own = [windows[picture.shape] for picture in self.cutter.pictures]
            return Change(pixels=lambda rows: self.cutter(rows, own[rows]))
        return Change(pixels=partial(self._shaken_pixels, noise, sigma))

    def _shaken_pixels(self, noise: Noise, sigma: float, rows: slice) -> torch.Tensor:
        clean = self.pixels[rows]
        if isinstance(noise, FixedView):
            return noise.show(clean)
        if isinstance(noise, Corruption):
            return noise.apply(clean, sigma, torch.atan2(*self._normal(noise.name, rows, 2).T))
        assert isinstance(noise, PixelNoise)
        noise.shake_into(out := _empty_pixels(clean), clean, self._pixel_normal[rows], sigma)
        return out

    def _dropped(
        self, rate: float, rows: slice, layer: str, run: int, values: torch.Tensor
    ) -> torch.Tensor:
        call = [call for call in self.probed.calls if call.name == layer][run]
        # The images lie along the axis that is longer than in a pass of one.
        lengths = zip(values.shape, call.input_shape, strict=True)
        axis = next((at for at, (now, alone) in enumerate(lengths) if now != alone), 0)
        shape = values.movedim(axis, 0).shape
        if isinstance(call.module, _DROPS_CHANNELS):
            shape = torch.Size([*shape[:2], *[1] * (values.ndim - 2)])
        size = shape.numel() // len(self.hashes[rows])
        kept = self._normal(f"dropout/{layer}/{run}", rows, size) > NormalDist().inv_cdf(rate)
        return values * kept.view(shape).movedim(0, axis) / (1 - rate)


def trial_changes(noise: Noise, sigma: float, reach: Reach, probed: Probed) -> list[torch.Tensor]:
    """What a noise does to fixed values. Stored work knows it by these, so they never change."""
    if isinstance(noise, WeightNoise):
        return _trial_on_weights(noise, sigma, reach, probed)
    if isinstance(noise, Dropout):
        return [image_normal("trial", 0, 0, _TRIAL_HASHES, torch.empty(2, 16, dtype=torch.float32))]
    if isinstance(noise, ViewNoise):
        usual = Window(), Window(0.2, 0.05, 0.8, 0.95)
        draws = [view_uniform(0, draw) for draw in range(_TRIAL_DRAWS)]
        windows = [noise.shake(clean, uniform, sigma) for clean, uniform in product(usual, draws)]
        return list(torch.tensor(windows, dtype=torch.float64))
    clean = pixel_normal(0, 0, _TRIAL_HASHES, _empty_pixels(probed.example[:2])).sigmoid()
    if isinstance(noise, FixedView):
        return list(noise.show(clean) - clean)
    if isinstance(noise, Corruption):
        return list(noise.apply(clean, sigma, torch.tensor([1.0, -2.0])) - clean)
    assert isinstance(noise, PixelNoise)
    normal, shaken = pixel_normal(0, 1, _TRIAL_HASHES, _empty_pixels(clean)), _empty_pixels(clean)
    noise.shake_into(shaken, clean, normal, sigma)
    return list(shaken - clean)


def _trial_on_weights(
    noise: WeightNoise, sigma: float, reach: Reach, probed: Probed
) -> list[torch.Tensor]:
    weights = dict(probed.module.named_parameters())
    reached = set(reach.parameters)
    changes = [torch.tensor([float(name in reached) for name in weights])]
    one_of_each_shape = {weights[name].shape: name for name in reach.parameters}
    for shape in sorted(one_of_each_shape, key=math.prod)[:_TRIAL_SHAPES]:
        name = one_of_each_shape[shape]
        clean = weights[name].to(torch.promote_types(weights[name].dtype, torch.float32))
        key = probed.stored_names.get(name, name)
        normal = weight_normal(0, 0, key, torch.empty(shape, dtype=torch.float32), sampler=1)
        shaken = torch.empty_like(clean)
        noise.shake_into(shaken, clean, normal, sigma)
        changes.append(shaken - clean)
    return changes


def _empty_pixels(like: torch.Tensor) -> torch.Tensor:
    """Channels last, also where there is only one."""
    count, channels, height, width = like.shape
    return like.new_empty(count, height, width, channels).permute(0, 3, 1, 2)
