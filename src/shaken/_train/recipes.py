"""How each kind of model is trained."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Recipe:
    """The defaults are the first paper's: Adam and cross-entropy at a constant rate."""

    learning_rate: float = 1e-3
    batch_size: int = 64
    orthogonal_rate: float | None = None  # the hidden matrices go to Muon, at this rate
    annealed: bool = False
    smoothing: float = 0.0
    shift: float = 0.0  # the most that a picture is moved, as a share of its side
    mirror: bool = False

    def optimisers(self, module: nn.Module) -> list[torch.optim.Optimizer]:
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if self.orthogonal_rate is None:
            return [torch.optim.Adam(trained.values(), self.learning_rate)]
        hidden = [
            trained.pop(name)
            for name, parameter in list(trained.items())
            if parameter.ndim > 1 and name.startswith(("tokenizer", "blocks"))
        ]
        adam = torch.optim.Adam(trained.values(), self.learning_rate)
        return [adam, Muon(hidden, self.orthogonal_rate)]

    def rate_factor(self, done: float) -> float:
        """A short warm-up and then a straight line to zero, over `done` from 0 to 1."""
        return min(0.05 + done / 0.03, (1 - done) / 0.8, 1) if self.annealed else 1.0

    def augment(self, pixels: torch.Tensor) -> torch.Tensor:
        count, _, height, width = pixels.shape
        if self.mirror:
            flip = (torch.rand(count, 1, 1, 1) < 0.5).to(pixels.device)
            pixels = torch.where(flip, pixels.flip(3), pixels)
        if margin := int(self.shift * min(height, width)):
            padded = F.pad(pixels, (margin,) * 4, "reflect")
            corners = torch.randint(2 * margin + 1, (count, 2)).tolist()
            pixels = torch.stack(
                [
                    one[:, y : y + height, x : x + width]
                    for one, (y, x) in zip(padded, corners, strict=True)
                ]
            )
        return pixels


CCT_RECIPE = Recipe(3e-3, 128, orthogonal_rate=0.015, annealed=True, smoothing=0.1, shift=0.1)


class Muon(torch.optim.Optimizer):
    """Momentum whose update is made orthogonal (Jordan et al., 2024).

    torch.optim.Muon needs torch 2.9, takes no convolutions, and works in bf16, which is slow on
    processors without it.
    """

    _MOMENTUM = 0.9
    _DECAY = 0.03

    def __init__(self, parameters: Iterable[nn.Parameter], rate: float) -> None:
        super().__init__(parameters, {"lr": rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(self._MOMENTUM).add_(weight.grad)
                ahead = weight.grad.add(velocity, alpha=self._MOMENTUM).flatten(1)
                rate = group["lr"] * max(1, ahead.shape[0] / ahead.shape[1]) ** 0.5
                weight.mul_(1 - group["lr"] * self._DECAY)
                weight.sub_(orthogonalised(ahead).view(weight.shape), alpha=rate)


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Newton-Schulz steps that bring every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T.contiguous()
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix
