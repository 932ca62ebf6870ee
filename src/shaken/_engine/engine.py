"""A block of images and a list of draws -> logits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch

from shaken._engine.blocks import Block
from shaken._engine.network import Network
from shaken._engine.normals import Normals
from shaken._engine.prefix import Cut, find_cut
from shaken._engine.shortcuts import Shortcuts, agree, trial_inputs
from shaken._engine.sizes import batch_size, draws_at_once
from shaken._errors import ShakenError
from shaken._models.outputs import scores_of
from shaken._models.preprocess import Window, normalise, to_pixels
from shaken._models.probe import Probed
from shaken._noise.keys import pixel_normal, view_uniform
from shaken._noise.kinds import PixelNoise, ViewNoise, WeightNoise
from shaken._noise.settings import Setting

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Cell(NamedTuple):
    """One pass over a block. Without a setting it is the clean pass."""

    setting: Setting | None = None
    draw: int = 0

    @property
    def name(self) -> str:
        return "clean" if self.setting is None else f"{self.setting.key}/{self.draw}"


Answers = Iterator[tuple[Cell, torch.Tensor]]


@dataclass(frozen=True)
class Blueprint:
    """All that decides an engine's answers. It can be sent to another machine."""

    probed: Probed
    shortcuts: Shortcuts
    seed: int
    dtype: str = "fp32"
    batch_size: int | None = None


class Engine:
    @torch.inference_mode()
    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        self.blueprint, self.device = blueprint, device
        self.probed = probed = blueprint.probed
        dtype = probed.dtype if blueprint.dtype == "fp32" else DTYPES[blueprint.dtype]
        self.network = Network(probed, blueprint.shortcuts, device, dtype)
        self.batch_size = blueprint.batch_size or batch_size(probed, device, dtype)
        self._normals = Normals(blueprint.seed, self.network.clean, device)
        self._cuts: dict[tuple[str, ...], Cut | None] = {}

    @torch.inference_mode()
    def run(self, block: Block, cells: Sequence[Cell]) -> Answers:
        """Each cell with its logits: clean ones and σ = 0 first, the rest in the cheapest order."""
        pixels = self._on_device(block.pixels)
        still = [cell for cell in cells if cell.setting is None or not cell.setting.sigma]
        shaken = [cell for cell in cells if cell.setting is not None and cell.setting.sigma]
        by_layers: dict[str | None, list[Cell]] = {}
        for cell in sorted(shaken, key=lambda cell: cell.draw):
            by_layers.setdefault(_setting(cell).layers, []).append(cell)
        on_input = by_layers.pop(None, [])
        if still or by_layers:
            inputs = self._inputs(pixels)
            for group in by_layers.values() or [[]]:
                yield from self._on_weights(inputs, still, group)
                still = []
        for draw, same_draw in groupby(on_input, lambda cell: cell.draw):
            yield from self._on_input(block, pixels, draw, list(same_draw))

    def clean(self, block: Block) -> torch.Tensor:
        return next(self.run(block, [Cell()]))[1]

    @torch.inference_mode()
    def look(self, block: Block, windows: Sequence[Window]) -> torch.Tensor:
        """The logits for one part of each picture."""
        preprocess = self.probed.preprocess

        def part(rows: slice) -> torch.Tensor:
            views = list(map(preprocess.view, block.pictures[rows], windows[rows]))
            return self.network(self._inputs(self._on_device(to_pixels(views))))

        self.network.load()
        return self._batched(part, len(block))

    def _on_weights(self, inputs: torch.Tensor, still: list[Cell], cells: list[Cell]) -> Answers:
        names = tuple(
            dict.fromkeys(n for s in {_setting(c): 0 for c in cells} for n in s.parameters)
        )
        forward = self._from_first_change(inputs, names)
        if still:
            clean = self._batched(forward, len(inputs))
            yield from ((cell, clean) for cell in still)
        if cells and self._stacks:
            yield from self._stacked(inputs, names, cells)
            return
        for draw, same_draw in groupby(cells, lambda cell: cell.draw):
            normals = self._normals.of(draw, names)
            for cell in same_draw:
                self.network.load(_setting(cell).parameters, self._shaker(cell, normals))
                yield cell, self._batched(forward, len(inputs))

    def _from_first_change(
        self, inputs: torch.Tensor, names: tuple[str, ...]
    ) -> Callable[[slice], torch.Tensor]:
        """Rows -> logits, where all that precedes the named parameters is computed just once."""
        if names and names not in self._cuts and not self.probed.is_tiny:
            trial = self.network.prepare(trial_inputs(self.probed).to(self.device))
            self._cuts[names] = find_cut(self.network, self.probed.calls, names, trial)
        self.network.load()

        def fresh(rows: slice) -> torch.Tensor:
            return inputs[rows].clone() if self.probed.writes_into_input else inputs[rows]

        cut = self._cuts.get(names)
        if cut is None:
            return lambda rows: self.network(fresh(rows))
        features = self._batched(lambda rows: cut.features(fresh(rows)), len(inputs))
        return lambda rows: cut(features[rows])

    def _shaker(
        self, cell: Cell, normals: dict[str, torch.Tensor]
    ) -> Callable[[str, torch.Tensor], torch.Tensor]:
        noise, sigma = _setting(cell).noise, _setting(cell).sigma
        assert isinstance(noise, WeightNoise)
        return lambda name, out: noise.shake_into(
            out, self.network.clean[name], normals[name], sigma
        )

    def _stacked(self, inputs: torch.Tensor, names: tuple[str, ...], cells: list[Cell]) -> Answers:
        """Many draws of a tiny model in one pass."""
        clean, step = self.network.clean, min(draws_at_once(self.probed, len(inputs)), len(cells))
        stack = {name: clean[name].new_empty(step, *clean[name].shape) for name in names}
        for start in range(0, len(cells), step):
            chunk = cells[start : start + step]
            for at, cell in enumerate(chunk):
                shake = self._shaker(cell, self._normals.of(cell.draw, names))
                for name in names:
                    if name in _setting(cell).parameters:
                        shake(name, stack[name][at])
                    else:
                        stack[name][at] = clean[name]
            weights = {name: values[: len(chunk)] for name, values in stack.items()}
            parts = [self._all_at_once(weights, part) for part in inputs.split(self.batch_size)]
            yield from zip(chunk, parts[0] if len(parts) == 1 else torch.cat(parts, 1), strict=True)

    def _all_at_once(self, stack: dict[str, torch.Tensor], inputs: torch.Tensor) -> torch.Tensor:
        def scores(weights: dict[str, torch.Tensor]) -> torch.Tensor:
            return scores_of(torch.func.functional_call(self.network.module, weights, inputs))

        answers = torch.vmap(scores)(stack)
        logits = self.probed.reading.logits(answers.flatten(0, 1))
        return logits.reshape(*answers.shape[:2], -1)

    @cached_property
    def _stacks(self) -> bool:
        probed, network = self.probed, self.network
        if probed.is_tiny and network.dtype == torch.float32 and not probed.writes_into_input:
            with suppress(Exception):  # vmap rejects many kinds of code
                trial = trial_inputs(probed).to(self.device)
                twice = {name: torch.stack([w, w]) for name, w in network.clean.items()}
                return agree(self._all_at_once(twice, trial)[1], network(trial))
        return False

    def _on_input(
        self, block: Block, pixels: torch.Tensor, draw: int, cells: list[Cell]
    ) -> Answers:
        normal = None
        for cell in cells:
            noise, sigma = _setting(cell).noise, _setting(cell).sigma
            if isinstance(noise, PixelNoise):
                if normal is None:
                    normal = pixel_normal(self.blueprint.seed, draw, block.hashes, _like(pixels))
                yield cell, self._noisy(noise, pixels, normal, sigma)
            else:
                assert isinstance(noise, ViewNoise)
                uniform = view_uniform(self.blueprint.seed, draw)
                shapes = [picture.shape for picture in block.pictures]
                usual = self.probed.preprocess.clean_window
                moved = {shape: noise.shake(usual(shape), uniform, sigma) for shape in set(shapes)}
                yield cell, self.look(block, [moved[shape] for shape in shapes])

    def _noisy(
        self, noise: PixelNoise, pixels: torch.Tensor, normal: torch.Tensor, sigma: float
    ) -> torch.Tensor:
        scratch = _like(pixels[: self.batch_size])

        def part(rows: slice) -> torch.Tensor:
            out = scratch[: len(pixels[rows])]
            noise.shake_into(out, pixels[rows], normal[rows], sigma)
            return self.network(self._inputs(out))

        self.network.load()
        return self._batched(part, len(pixels))

    def _inputs(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.network.prepare(normalise(pixels, self.probed.preprocess))

    def _on_device(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.device.type == "cuda":
            return pixels.pin_memory().to(self.device, non_blocking=True)
        return pixels.to(self.device)

    def _batched(self, part: Callable[[slice], torch.Tensor], count: int) -> torch.Tensor:
        while True:
            try:
                # Cloned as they come, since a model may reuse its output buffer.
                return torch.cat([part(rows).clone() for rows in _slices(count, self.batch_size)])
            except torch.OutOfMemoryError as error:
                if min(self.batch_size, count) == 1:
                    raise ShakenError(
                        "The device has no memory for even one image. Pass --device cpu."
                    ) from error
                self.batch_size = min(self.batch_size, count) // 2


def _setting(cell: Cell) -> Setting:
    assert cell.setting is not None
    return cell.setting


def _slices(count: int, step: int) -> Iterable[slice]:
    return (slice(start, start + step) for start in range(0, count, step))


def _like(pixels: torch.Tensor) -> torch.Tensor:
    count, channels, height, width = pixels.shape
    return pixels.new_empty(count, height, width, channels).permute(0, 3, 1, 2)
