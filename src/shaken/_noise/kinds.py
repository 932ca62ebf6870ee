"""The three kinds of noise. Subclass one to write your own.

The engine supplies all randomness, so a noise is a pure function of its arguments.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import nn

from shaken._models.preprocess import Window


class Noise:
    """`name` appears in results. The search for a σ ladder stays below `heaviest`."""

    heaviest: float = 10.0
    limit: float = math.inf  # a larger σ is refused

    @property
    def name(self) -> str:
        return type(self).__name__


class WeightNoise(Noise, ABC):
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


class PixelNoise(Noise, ABC):
    @abstractmethod
    def shake(self, pixels: torch.Tensor, normal: torch.Tensor, sigma: float) -> torch.Tensor:
        """Shaken (images, channels, height, width) in [0, 1], given normal values of that shape."""

    def shake_into(
        self, out: torch.Tensor, pixels: torch.Tensor, normal: torch.Tensor, sigma: float
    ) -> torch.Tensor:
        """Override this too, to spare an allocation for each batch."""
        return out.copy_(self.shake(pixels.clone(), normal.clone(), sigma))


class ViewNoise(Noise, ABC):
    @abstractmethod
    def shake(self, clean: Window, uniform: tuple[float, ...], sigma: float) -> Window:
        """The part of the picture to show, given the usual part and eight values in [0, 1)."""
