"""The three kinds of noise that users subclass, and what all noises share.

The engine supplies all randomness, so a noise is a pure function of its arguments.
"""

import math
from abc import ABC, abstractmethod
from itertools import product

import numpy as np
import torch
from torch import nn

from shaken._engine.noise.draw import Change, Draw, Reach, empty_pixels, parameters_by_part
from shaken._engine.noise.keys import image_normal, pixel_normal, view_uniform, weight_normal
from shaken._errors import ShakenError, listed
from shaken._models.preprocess import Window
from shaken._models.probe import Probed

TRIAL_HASHES = np.array([1, 2], np.uint64)
_TRIAL_SHAPES, _TRIAL_DRAWS = 8, 16


class Noise(ABC):
    """`name` appears in results. The search for a σ ladder stays below `heaviest`."""

    heaviest: float = 10.0
    limit: float = math.inf  # a larger σ is refused
    is_random = True  # if not, one pass stands for all draws
    _meaning: str | None = None  # of σ, for a real harm
    _takes_layers = False  # whether --layers can aim it
    _needs_pictures = False  # whether it looks past the model's clean view of a picture

    @property
    def name(self) -> str:
        return type(self).__name__

    def _parts_reached(self, probed: Probed, layers: str | None) -> list[Reach]:
        """Each part of the network that it shakes alone."""
        return [Reach()]

    @abstractmethod
    def _change_for(self, draw: Draw, sigma: float) -> Change: ...

    def _trial_changes(self, probed: Probed, reach: Reach, sigma: float) -> list[torch.Tensor]:
        """What it does to fixed values, by which it is known again."""
        return [image_normal("trial", 0, 0, TRIAL_HASHES, torch.empty(2, 16, dtype=torch.float32))]


class WeightNoise(Noise):
    _takes_layers = True

    def touches(self, name: str, weight: torch.Tensor, layer: nn.Module) -> bool:
        """Whether this parameter of this layer is shaken at all."""
        return True

    @abstractmethod
    def shake(self, weight: torch.Tensor, normal: torch.Tensor, sigma: float) -> torch.Tensor:
        """The shaken parameter, given standard normal values of its shape. Change neither."""

    def shake_into(
        self, out: torch.Tensor, weight: torch.Tensor, normal: torch.Tensor, sigma: float
    ) -> torch.Tensor:
        """Override this too, to spare an allocation for each draw."""
        return out.copy_(self.shake(weight.clone(), normal.clone(), sigma))

    def _parts_reached(self, probed: Probed, layers: str | None) -> list[Reach]:
        owners = dict(probed.module.named_modules())  # TorchScript has no get_submodule
        open_to_noise = {
            name
            for name, weight in probed.module.named_parameters()
            if weight.is_floating_point()
            and weight.numel()
            and self.touches(name, weight, owners[name.rpartition(".")[0]])
        }
        if not open_to_noise:
            raise ShakenError(
                f"The model has no weights that {self.name} can shake: they are quantised, frozen "
                "or hidden. Use --noise pixels or --noise views."
            )
        parts = []
        for part, names in parameters_by_part(probed, layers or "all").items():
            if chosen := tuple(name for name in names if name in open_to_noise):
                parts.append(Reach(part, chosen))
        if not parts:
            raise ShakenError(
                f"--layers {layers} matches no layer that {self.name} shakes. Name some of "
                f"{listed(sorted(open_to_noise), 6)}."
            )
        return parts

    def _change_for(self, draw: Draw, sigma: float) -> Change:
        def write(name: str, out: torch.Tensor) -> None:
            self.shake_into(out, draw.weights[name], draw.weight_normals[name], sigma)

        return Change(weight=write)

    def _trial_changes(self, probed: Probed, reach: Reach, sigma: float) -> list[torch.Tensor]:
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
            self.shake_into(shaken, clean, normal, sigma)
            changes.append(shaken - clean)
        return changes


class PixelNoise(Noise):
    @abstractmethod
    def shake(self, pixels: torch.Tensor, normal: torch.Tensor, sigma: float) -> torch.Tensor:
        """Shaken (images, channels, height, width) in [0, 1], given normal values of that shape."""

    def shake_into(
        self, out: torch.Tensor, pixels: torch.Tensor, normal: torch.Tensor, sigma: float
    ) -> torch.Tensor:
        """Override this too, to spare an allocation for each batch."""
        return out.copy_(self.shake(pixels.clone(), normal.clone(), sigma))

    def _change_for(self, draw: Draw, sigma: float) -> Change:
        def shaken(rows: slice) -> torch.Tensor:
            out = empty_pixels(draw.pixels[rows])
            self.shake_into(out, draw.pixels[rows], draw.pixel_normal[rows], sigma)
            return out

        return Change(pixels=shaken)

    def _trial_changes(self, probed: Probed, reach: Reach, sigma: float) -> list[torch.Tensor]:
        like = probed.example[:2]
        clean = pixel_normal(0, 0, TRIAL_HASHES, empty_pixels(like)).sigmoid()
        normal, shaken = pixel_normal(0, 1, TRIAL_HASHES, empty_pixels(like)), empty_pixels(like)
        self.shake_into(shaken, clean, normal, sigma)
        return list(shaken - clean)


class ViewNoise(Noise):
    _needs_pictures = True

    @abstractmethod
    def shake(self, clean: Window, uniform: tuple[float, ...], sigma: float) -> Window:
        """The part of the picture to show, given the usual part and eight values in [0, 1)."""

    def _change_for(self, draw: Draw, sigma: float) -> Change:
        preprocess, uniform = draw.probed.preprocess, draw.uniform
        windows = {
            shape: self.shake(preprocess.clean_window(shape), uniform, sigma)
            for shape in {picture.shape for picture in draw.cutter.pictures}
        }
        own = [windows[picture.shape] for picture in draw.cutter.pictures]
        return Change(pixels=lambda rows: draw.cutter(rows, own[rows]))

    def _trial_changes(self, probed: Probed, reach: Reach, sigma: float) -> list[torch.Tensor]:
        usual = Window(), Window(0.2, 0.05, 0.8, 0.95)
        draws = [view_uniform(0, draw) for draw in range(_TRIAL_DRAWS)]
        windows = [self.shake(clean, uniform, sigma) for clean, uniform in product(usual, draws)]
        return list(torch.tensor(windows, dtype=torch.float64))
