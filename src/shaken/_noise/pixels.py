"""Gaussian noise on the model's input, before its normalisation."""

import torch

from shaken._noise.kinds import PixelNoise


class Pixels(PixelNoise):
    """clamp(x + σN, 0, 1)."""

    name = "pixels"

    def shake(self, pixels: torch.Tensor, normal: torch.Tensor, sigma: float) -> torch.Tensor:
        return self.shake_into(torch.empty_like(pixels), pixels, normal, sigma)

    def shake_into(
        self, out: torch.Tensor, pixels: torch.Tensor, normal: torch.Tensor, sigma: float
    ) -> torch.Tensor:
        return torch.add(pixels, normal, alpha=sigma, out=out).clamp_(0, 1)
