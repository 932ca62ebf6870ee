"""The random noises that every audit has: Gaussian on parameters or pixels, and crops."""

import math

import torch
from torch import nn

from shaken._engine.noise.kinds import PixelNoise, ViewNoise, WeightNoise
from shaken._models.preprocess import Window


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
