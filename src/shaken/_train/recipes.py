"""How each kind of model is trained: the views that its labels allow, its recipe and the loop."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from shaken._errors import ShakenError
from shaken._models.checkpoints import State, read_checkpoint
from shaken._models.modules import seeded_torch
from shaken._models.weights import fingerprint, state_bytes
from shaken._store.files import write_bytes

_SIDE, _CELLS, _DIRECTIONS = 24, 4, 4
# Mean cosines, in one class and over all. Below them lie a lamp's position and the like.
_IN_A_CLASS, _IN_ALL_CLASSES = 0.18, 0.07
_FEWEST_PAIRS = 200  # of pictures of one class, to tell anything
_DEVIATIONS = 4

_FIELDS_ALWAYS_STORED = 7
_MANY_WEIGHTS = 1_000_000
_CHECKSUM = "checksum/"
_LARGE_MODEL, _IMAGES_A_CHECKPOINT = 5_000_000, 2000


class Symmetries(NamedTuple):
    mirror: bool
    turns: bool  # by right angles


def shrunk_pixels(pixels: torch.Tensor) -> torch.Tensor:
    return F.interpolate(pixels, (_SIDE, _SIDE), mode="bilinear", antialias=True)


def symmetries_of(small: torch.Tensor, labels: torch.Tensor) -> Symmetries:
    """A view is ruled out if it changes the pictures of some class all in the same way."""
    plain = _outlines(small)

    def is_harmless(view: torch.Tensor) -> bool:
        changes = F.normalize(plain - _outlines(view))
        cosines = [_between_each_two(changes[labels == label]) for label in labels.unique()]
        every = torch.cat(cosines)
        if len(every) < _FEWEST_PAIRS or _agree(every, _IN_ALL_CLASSES):
            return False
        return not any(_agree(own, _IN_A_CLASS) for own in cosines)

    mirror = is_harmless(small.flip(3))
    return Symmetries(mirror, mirror and is_harmless(small.flip(2)) and is_harmless(small.mT))


def _outlines(pixels: torch.Tensor) -> torch.Tensor:
    """Where the picture is bright, and where its edges run in which direction."""
    grey = pixels.mean(1, keepdim=True)
    down, across = torch.gradient(grey, dim=(2, 3))
    angles = torch.arange(_DIRECTIONS).view(1, -1, 1, 1) * torch.pi / _DIRECTIONS
    edges = (down * angles.sin() + across * angles.cos()).abs()
    parts = edges - edges.mean(1, keepdim=True), pixels - pixels.mean((2, 3), keepdim=True)
    return torch.cat([F.normalize(F.adaptive_avg_pool2d(p, _CELLS).flatten(1)) for p in parts], 1)


def _between_each_two(changes: torch.Tensor) -> torch.Tensor:
    first, second = torch.triu_indices(len(changes), len(changes), 1)
    return (changes @ changes.T)[first, second]


def _agree(cosines: torch.Tensor, least: float) -> bool:
    """Under a true symmetry each change is as likely as its opposite, so their sum is near 0."""
    return bool(cosines.sum() > max(_DEVIATIONS * cosines.norm(), least * len(cosines)))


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
    turns: bool = False  # by right angles
    warp: float = 0.0  # the most that half the pictures are zoomed, and turned in radians
    decay: float = 0.0
    head_factor: float = 1.0  # on the rate of the head

    def to_record(self) -> dict[str, bool | int | float | None]:
        """Without the later fields where they do nothing, so that stored work still fits."""
        return {
            field.name: getattr(self, field.name)
            for at, field in enumerate(fields(self))
            if at < _FIELDS_ALWAYS_STORED or getattr(self, field.name) != field.default
        }

    def optimisers(self, module: nn.Module, head: nn.Module) -> list[torch.optim.Optimizer]:
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if self.decay:
            of_head = set(head.parameters())
            body = [each for each in trained.values() if each not in of_head]
            rates = self.learning_rate, self.learning_rate * self.head_factor
            return [
                torch.optim.AdamW(part, rate, weight_decay=self.decay, fused=True)
                for part, rate in zip((body, list(head.parameters())), rates, strict=True)
                if part
            ]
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
        if self.turns:
            flip = (torch.rand(2, count, 1, 1, 1) < 0.5).to(pixels.device)
            pixels = torch.where(flip[0], pixels.flip(2), pixels)
            pixels = torch.where(flip[1], pixels.mT, pixels) if height == width else pixels
        if self.warp:
            pixels = torch.cat([_warped(pixels[: count // 2], self.warp), pixels[count // 2 :]])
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


def _warped(pixels: torch.Tensor, most: float) -> torch.Tensor:
    if not len(pixels):
        return pixels
    zoom, angle = (2 * torch.rand(2, len(pixels)) - 1) * most
    cos, sin, still = zoom.exp() * angle.cos(), zoom.exp() * angle.sin(), 0 * zoom
    maps = torch.stack([cos, -sin, still, sin, cos, still], 1).view(-1, 2, 3)
    grid = F.affine_grid(maps.to(pixels), list(pixels.shape), align_corners=False)
    return F.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)


def views_recipe(module: nn.Module, is_trained: bool) -> Recipe:
    """Tunes a pretrained model under the kinds of views that a gate later shows it."""
    recipe = Recipe(2e-3, 32, annealed=True, smoothing=0.05, shift=1 / 16, warp=0.15, decay=0.01)
    has_batch_norm = any(isinstance(part, nn.BatchNorm2d) for part in module.modules())
    is_small = sum(each.numel() for each in module.parameters()) < _MANY_WEIGHTS
    if is_small and is_trained:  # it has no room to spare for what it knows
        return replace(recipe, learning_rate=5e-4)
    if has_batch_norm or is_small:
        return recipe
    # Transformers and their kin forget what they knew at such a rate.
    return replace(recipe, learning_rate=5e-5, head_factor=40)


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
