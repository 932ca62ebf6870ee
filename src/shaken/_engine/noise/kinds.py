"""The three kinds of noise that users subclass, and the random noises that are built in.

The engine supplies all randomness, so a noise is a pure function of its arguments.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import nn

from shaken._models.preprocess import Window


class Noise:
    """What all noises share. `draw.py` applies each kind to a pass."""

    heaviest: float = 10.0  # the search for a grid of σ starts here
    limit: float = math.inf  # a larger σ is refused
    is_random = True  # if not, one pass stands for all draws

    @property
    def name(self) -> str:
        """As it appears in results."""
        return type(self).__name__


class WeightNoise(Noise, ABC):
    """A noise on the model's parameters. Override `shake`."""

    def touches(self, name: str, weight: torch.Tensor, layer: nn.Module) -> bool:
        """Whether the parameter `weight`, which `layer` holds, is shaken. `name` is its path."""
        return True

    @abstractmethod
    def shake(self, weight: torch.Tensor, normal: torch.Tensor, sigma: float) -> torch.Tensor:
        """`weight` shaken by `sigma`, given standard `normal` values of its shape.

        Change neither tensor.
        """

    def shake_into(
        self, out: torch.Tensor, weight: torch.Tensor, normal: torch.Tensor, sigma: float
    ) -> torch.Tensor:
        """Write `shake(weight, normal, sigma)` into `out`. Override it to spare an allocation."""
        return out.copy_(self.shake(weight.clone(), normal.clone(), sigma))


class PixelNoise(Noise, ABC):
    """A noise on the model's input, before it is normalised. Override `shake`."""

    @abstractmethod
    def shake(self, pixels: torch.Tensor, normal: torch.Tensor, sigma: float) -> torch.Tensor:
        """`pixels` shaken by `sigma`, given standard `normal` values of their shape.

        They are (images, channels, height, width), in [0, 1].
        """

    def shake_into(
        self, out: torch.Tensor, pixels: torch.Tensor, normal: torch.Tensor, sigma: float
    ) -> torch.Tensor:
        """Write `shake(pixels, normal, sigma)` into `out`. Override it to spare an allocation."""
        return out.copy_(self.shake(pixels.clone(), normal.clone(), sigma))


class ViewNoise(Noise, ABC):
    """A noise that shows the model another part of the picture. Override `shake`."""

    @abstractmethod
    def shake(self, clean: Window, uniform: tuple[float, ...], sigma: float) -> Window:
        """The part to show at `sigma`, from the `clean` one and 8 `uniform` values in [0, 1)."""


class Views(ViewNoise):
    """The side shrinks by up to a factor e^σ; the centre moves by up to σ/2 of the side."""

    name = "views"
    heaviest = 2.0
    limit = 10.0

    def shake(self, clean: Window, uniform: tuple[float, ...], sigma: float) -> Window:
        scale = math.exp(-sigma * uniform[0])

        def moved(start: float, end: float, chance: float) -> tuple[float, float]:
            centre, half = (start + end) / 2, scale * (end - start) / 2
            reach = sigma / 2 * (end - start)
            low, high = max(centre - reach, half), min(centre + reach, 1 - half)
            centre = low + chance * (high - low)
            return centre - half, centre + half

        left, right = moved(clean.left, clean.right, uniform[1])
        top, bottom = moved(clean.top, clean.bottom, uniform[2])
        return Window(left, top, right, bottom)


class MirroredViews(Views):
    """As `views`, with about every second one mirrored. Wrong for digits and text."""

    name = "views-mirrored"

    def shake(self, clean: Window, uniform: tuple[float, ...], sigma: float) -> Window:
        return super().shake(clean, uniform, sigma)._replace(mirrored=uniform[3] < 0.5)


class Weights(WeightNoise):
    """W + σN on every parameter."""

    name = "weights"
    heaviest = 100.0

    def shake(self, weight: torch.Tensor, normal: torch.Tensor, sigma: float) -> torch.Tensor:
        return self.shake_into(torch.empty_like(weight), weight, normal, sigma)

    def shake_into(
        self, out: torch.Tensor, weight: torch.Tensor, normal: torch.Tensor, sigma: float
    ) -> torch.Tensor:
        return torch.add(weight, normal, alpha=sigma, out=out)


class RelativeWeights(Weights):
    """W + σ·rms·N, with the RMS of each output filter. Biases and gains stay as they are."""

    name = "weights-relative"

    def touches(self, name: str, weight: torch.Tensor, layer: nn.Module) -> bool:
        # Gains can have several dimensions: LayerNorm over a map, or a layer scale of (C, 1, 1).
        gain = isinstance(layer, nn.LayerNorm | nn.RMSNorm) or weight.shape[1:] == (1, 1)
        return weight.ndim > 1 and not gain and not name.endswith(("bias", "gamma", "beta"))

    def shake_into(
        self, out: torch.Tensor, weight: torch.Tensor, normal: torch.Tensor, sigma: float
    ) -> torch.Tensor:
        length = torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.ndim)), keepdim=True)
        return torch.addcmul(weight, normal, length * (sigma / weight[0].numel() ** 0.5), out=out)


class Pixels(PixelNoise):
    """clamp(x + σN, 0, 1)."""

    name = "pixels"

    def shake(self, pixels: torch.Tensor, normal: torch.Tensor, sigma: float) -> torch.Tensor:
        return self.shake_into(torch.empty_like(pixels), pixels, normal, sigma)

    def shake_into(
        self, out: torch.Tensor, pixels: torch.Tensor, normal: torch.Tensor, sigma: float
    ) -> torch.Tensor:
        return torch.add(pixels, normal, alpha=sigma, out=out).clamp_(0, 1)


class Dropout(Noise):
    """Monte Carlo dropout (Gal and Ghahramani, arXiv 1506.02142).

    At the rate σ, in the model's own dropout layers or, if it has none, ahead of its head.
    """

    name = "dropout"
    heaviest = 0.95
    limit = 0.99
