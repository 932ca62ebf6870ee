"""The three kinds of noise that users subclass, and what all noises share.

The engine supplies all randomness, so a noise is a pure function of its arguments.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import nn

from shaken._errors import ShakenError, listed
from shaken._models.preprocess import Window, view_pixels
from shaken._models.probe import Probed
from shaken._noise.draw import Change, Draw, Reach, empty_pixels
from shaken._noise.parts import parameters_by_part


class Noise(ABC):
    """`name` appears in results. The search for a σ ladder stays below `heaviest`."""

    heaviest: float = 10.0
    limit: float = math.inf  # a larger σ is refused
    takes_layers = False  # whether --layers can aim it
    needs_pictures = False  # whether it looks past the model's clean view of a picture

    @property
    def name(self) -> str:
        return type(self).__name__

    def parts_reached(self, probed: Probed, layers: str | None) -> list[Reach]:
        """Each part of the network that it shakes alone."""
        return [Reach()]

    @abstractmethod
    def change_for(self, draw: Draw, sigma: float) -> Change: ...


class WeightNoise(Noise):
    takes_layers = True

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

    def parts_reached(self, probed: Probed, layers: str | None) -> list[Reach]:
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

    def change_for(self, draw: Draw, sigma: float) -> Change:
        def write(name: str, out: torch.Tensor) -> None:
            self.shake_into(out, draw.weights[name], draw.weight_normals[name], sigma)

        return Change(weight=write)


class PixelNoise(Noise):
    @abstractmethod
    def shake(self, pixels: torch.Tensor, normal: torch.Tensor, sigma: float) -> torch.Tensor:
        """Shaken (images, channels, height, width) in [0, 1], given normal values of that shape."""

    def shake_into(
        self, out: torch.Tensor, pixels: torch.Tensor, normal: torch.Tensor, sigma: float
    ) -> torch.Tensor:
        """Override this too, to spare an allocation for each batch."""
        return out.copy_(self.shake(pixels.clone(), normal.clone(), sigma))

    def change_for(self, draw: Draw, sigma: float) -> Change:
        def shaken(rows: slice) -> torch.Tensor:
            out = empty_pixels(draw.pixels[rows])
            self.shake_into(out, draw.pixels[rows], draw.pixel_normal[rows], sigma)
            return out

        return Change(pixels=shaken)


class ViewNoise(Noise):
    needs_pictures = True

    @abstractmethod
    def shake(self, clean: Window, uniform: tuple[float, ...], sigma: float) -> Window:
        """The part of the picture to show, given the usual part and eight values in [0, 1)."""

    def change_for(self, draw: Draw, sigma: float) -> Change:
        preprocess, uniform = draw.probed.preprocess, draw.uniform
        windows = {
            shape: self.shake(preprocess.clean_window(shape), uniform, sigma)
            for shape in {picture.shape for picture in draw.pictures}
        }

        def shaken(rows: slice) -> torch.Tensor:
            pictures = draw.pictures[rows]
            return view_pixels(preprocess, pictures, [windows[each.shape] for each in pictures])

        return Change(pixels=shaken)
