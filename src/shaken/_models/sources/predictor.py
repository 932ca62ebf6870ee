"""The module that stands for a model which is none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shaken._data.arrays import to_numpy


class Predictor(nn.Module):
    """Gives a function the form of a module without weights."""

    def __init__(self, function: Callable[[Any], Any], takes_numpy: bool | None) -> None:
        super().__init__()
        self.function = function
        self.takes_numpy = takes_numpy

    def __deepcopy__(self, memo: object) -> "Predictor":
        return Predictor(self.function, self.takes_numpy)  # nothing in it is ever shaken

    def forward(self, pixels: torch.Tensor) -> Any:
        pixels = pixels.contiguous()
        if self.takes_numpy is None:
            try:
                answer = self.function(pixels)
                self.takes_numpy = False
                return answer
            except Exception:  # a function doesn't say which it takes
                self.takes_numpy = True
        return self.function(to_numpy(pixels) if self.takes_numpy else pixels)
