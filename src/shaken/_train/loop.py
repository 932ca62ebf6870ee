"""The training loop, which can stop and go on after any epoch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shaken._errors import ShakenError
from shaken._models.checkpoints import State, read_checkpoint
from shaken._models.randomness import seeded_torch
from shaken._models.weights import fingerprint, state_bytes
from shaken._store.files import write_bytes
from shaken._train.recipes import Recipe

_CHECKSUM = "checksum/"
_LARGE_MODEL, _IMAGES_A_CHECKPOINT = 5_000_000, 2000


def _checksum(state: State) -> torch.Tensor:
    return torch.tensor(list(fingerprint(state).encode()), dtype=torch.uint8)


@dataclass
class Trainer:
    module: nn.Module
    head: nn.Module
    logits: Callable[[torch.Tensor], torch.Tensor]  # of the training rows with these numbers
    targets: torch.Tensor
    recipe: Recipe
    epochs: int
    seed: int
    checkpoint: Path | None

    def __post_init__(self) -> None:
        self.optimisers = self.recipe.optimisers(self.module, self.head)
        self.losses: list[float] = []
        if self.checkpoint is not None and self.checkpoint.exists():
            self._restore(read_checkpoint(self.checkpoint).tensors)

    def run(self, advance: Callable[[int], None]) -> Iterator[int]:
        """Yields the number of each epoch that ends; the checkpoint is written after that."""
        advance(len(self.losses) * len(self.targets))
        for epoch in range(len(self.losses), self.epochs):
            with seeded_torch(self.seed * 100_003 + epoch), torch.enable_grad():
                self.losses.append(self._epoch(epoch, advance))
            yield epoch + 1
            if self.checkpoint is not None and (epoch + 1) % self._epochs_a_checkpoint == 0:
                write_bytes(self.checkpoint, state_bytes(self._state()))

    @property
    def _epochs_a_checkpoint(self) -> int:
        """After a short epoch, writing a large model would take as long as training it."""
        is_large = sum(each.numel() for each in self.module.parameters()) > _LARGE_MODEL
        return max(_IMAGES_A_CHECKPOINT // len(self.targets), 1) if is_large else 1

    def _epoch(self, epoch: int, advance: Callable[[int], None]) -> float:
        self.module.train()
        # Even batches: a last one of a single image would break batch norm.
        steps = math.ceil(len(self.targets) / self.recipe.batch_size)
        total = torch.zeros((), device=self.targets.device)
        for step, rows in enumerate(torch.randperm(len(self.targets)).tensor_split(steps)):
            loss = F.cross_entropy(
                self.logits(rows), self.targets[rows], label_smoothing=self.recipe.smoothing
            )
            self.module.zero_grad()
            loss.backward()
            factor = self.recipe.rate_factor((epoch + step / steps) / self.epochs)
            for optimiser in self.optimisers:
                optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * factor
                optimiser.step()
            total += loss.detach()
            advance(len(rows))
        self.module.eval()
        if not total.isfinite():
            raise ShakenError("Training diverged. Lower --learning-rate, and use a new folder.")
        return float(total) / steps

    def _state(self) -> State:
        state = {f"model/{name}": value for name, value in self.module.state_dict().items()}
        for which, optimiser in enumerate(self.optimisers):
            for index, slots in optimiser.state_dict()["state"].items():
                state |= {f"{which}/{index}/{slot}": value for slot, value in slots.items()}
        state["losses/"] = torch.tensor(self.losses, dtype=torch.float64)
        return state | {_CHECKSUM: _checksum(state)}

    def _restore(self, state: State) -> None:
        def under(prefix: str) -> State:
            return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

        stated = state.pop(_CHECKSUM, None)
        # A checkpoint that states no checksum is taken on trust.
        if stated is not None and not torch.equal(stated, _checksum(state)):
            raise ShakenError(f"{self.checkpoint} is damaged. Delete it, and training begins anew.")
        self.module.load_state_dict(under("model/"))
        self.losses = state["losses/"].tolist()
        for which, optimiser in enumerate(self.optimisers):
            slots: dict[int, Any] = {}
            for key, value in under(f"{which}/").items():
                index, slot = key.split("/")
                slots.setdefault(int(index), {})[slot] = value
            optimiser.load_state_dict(optimiser.state_dict() | {"state": slots})
