"""A block of images and a list of draws -> logits."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import groupby, islice
from typing import NamedTuple, TypeVar

import torch

from shaken._data.images import Picture
from shaken._engine.blocks import Block
from shaken._engine.hardware import batch_size, draws_at_once
from shaken._engine.network import Network, Shortcuts, trial_inputs
from shaken._engine.noise.draw import Change, Draw, Reach
from shaken._engine.noise.settings import Setting
from shaken._engine.runtimes import Unshaken
from shaken._engine.sliding import Lattice, Slide
from shaken._engine.weight_draws import Cut, Normals, StackedDraws, find_cut, why_not_stacked
from shaken._errors import ShakenError
from shaken._models.cutting import Cutter
from shaken._models.modules import on_device
from shaken._models.preprocess import CPU, Window
from shaken._models.probe import Probed
from shaken._models.structure import Outputs
from shaken._store.identity import Response
from shaken._store.run_records import FastPath

_Result = TypeVar("_Result")
_Forward = Callable[[slice], torch.Tensor]  # some of a block's rows -> their logits


class Cell(NamedTuple):
    """One pass over a block. Without a setting it is the clean pass."""

    setting: Setting | None = None
    draw: int = 0

    @property
    def name(self) -> str:
        return "clean" if self.setting is None else f"{self.setting.key}/{self.draw}"

    @property
    def is_clean(self) -> bool:
        return self.setting is None or not self.setting.sigma

    @property
    def reach(self) -> Reach:
        return Reach() if self.setting is None or self.is_clean else self.setting.reach


Answers = Iterator[tuple[Cell, torch.Tensor]]


@dataclass(frozen=True)
class Blueprint:
    """All that decides an engine's answers. It can be sent to another machine."""

    probed: Probed
    shortcuts: Shortcuts
    seed: int
    dtype: str = "fp32"
    batch_size: int | None = None
    exported: tuple[str, ...] | None = None  # if ONNX Runtime runs the clean weights: its taps
    quantised: bytes | None = None  # the graph, if the dtype is int8


class Engine:
    @torch.inference_mode()
    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        device = device if blueprint.quantised is None else CPU
        self.blueprint, self.device = blueprint, device
        self.probed = probed = blueprint.probed
        dtype = torch.bfloat16 if blueprint.dtype == "bf16" else probed.dtype
        self.network = Network(probed, blueprint.shortcuts, device, dtype)
        self.batch_size = blueprint.batch_size or batch_size(probed, device, dtype)
        self._normals = Normals(blueprint.seed, probed, device)
        self._cuts: dict[Reach, Cut | str] = {}
        self._responses: dict[Setting, Response] = {}
        self._unshaken = Unshaken(self.network, probed, blueprint.exported, blueprint.quantised)

    def __reduce__(self) -> tuple[object, ...]:
        """Another process builds its own working copy of the weights."""
        return Engine, (self.blueprint, self.device)

    @torch.inference_mode()
    def expect(self, passes: float, taps: Collection[str] = (), alone: bool = False) -> None:
        """Choose the runtime for so many passes with clean weights, in batches or `alone`."""
        self._unshaken.choose_runtime(passes, taps, 1 if alone else self.batch_size)
        self.blueprint = replace(self.blueprint, exported=self._unshaken.exported_taps)

    @torch.inference_mode()
    def run(self, block: Block, cells: Sequence[Cell]) -> Answers:
        """Each cell with its logits: clean ones and σ = 0 first, the rest in the cheapest order."""
        pixels = on_device(block.pixels, self.device)
        still = [cell for cell in cells if cell.is_clean]
        groups = _grouped([cell for cell in cells if not cell.is_clean])
        for reach, group in groups or [(Reach(), [])]:
            from_clean = self._from_clean_input(pixels, reach)
            if still:
                self.network.load()
                clean = self._logits(from_clean(), len(block))
                yield from ((cell, clean) for cell in still)
                still = []
            changes = self._changes(block, pixels, reach, group)
            if reach == Reach():
                yield from self._side_by_side(changes, len(block))
            elif reach.parameters and not self._why_not_stacked:
                yield from self._stacked(self.network.inputs_of(pixels), reach, changes, len(group))
            else:
                for cell, change in changes:
                    yield cell, self._logits(self._forward(cell, change, from_clean), len(block))

    def response(self, setting: Setting) -> Response:
        """What this noise does to fixed values, by which stored work knows it."""
        if setting not in self._responses:
            self._responses[setting] = setting.response(self.probed)
        return self._responses[setting]

    def clean(self, block: Block) -> torch.Tensor:
        return next(self.run(block, [Cell()]))[1]

    @torch.inference_mode()
    def inspect(self, block: Block, cell: Cell, names: Collection[str]) -> Outputs:
        """One pass's logits, and these of the outputs that `probed.taps` offers."""
        pixels = on_device(block.pixels, self.device)
        _, change = next(self._changes(block, pixels, cell.reach, [cell]))
        forward = self._forward(cell, change, self._from_clean_input(pixels, Reach()))

        def outputs(rows: slice) -> Outputs:
            if cell.is_clean:
                return self._unshaken(pixels[rows], names)
            return self.network.tapping(partial(forward, rows), names)

        batches = self._in_batches(outputs, len(block))
        return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}

    @torch.inference_mode()
    def look(self, pictures: Sequence[Picture], windows: Sequence[Window]) -> torch.Tensor:
        """The logits for one part of each picture."""

        def forward(rows: slice) -> torch.Tensor:
            cutter = Cutter(self.probed.preprocess, pictures[rows], self.device)
            return self._unshaken.logits(cutter(slice(None), windows[rows]))

        return self._logits(forward, len(pictures))

    @torch.inference_mode()
    def slide(self, pixels: torch.Tensor, slide: Slide, sides: Sequence[int]) -> list[Lattice]:
        """The logits of each window of these sides, from one pass over pixels of any size."""
        self.network.load()
        return slide.run(
            self.network.module, lambda: self.network(self.network.inputs_of(pixels)), sides
        )

    @torch.inference_mode()
    def shown(self, block: Block, cell: Cell) -> torch.Tensor | None:
        """The pixels that this cell shows the model, if they are not the clean ones."""
        _, change = next(self._changes(block, block.pixels, Reach(), [cell]))
        return None if change.pixels is None else change.pixels(slice(None))

    @torch.inference_mode()
    def fast_paths(self, settings: Sequence[Setting]) -> list[FastPath]:
        """Which ones these settings run on, and why not on the others."""
        paths = list(self.blueprint.shortcuts.paths)
        if self._unshaken.path is not None:
            paths.append(self._unshaken.path)
        reaches = [reach for reach, _ in _grouped([Cell(s) for s in settings if s.sigma])]
        if any(reach.parameters for reach in reaches):
            paths.append(
                FastPath("stacked draws", not self._why_not_stacked, self._why_not_stacked)
            )
        for reach in reaches:
            if reach.parameters or reach.inputs_of:
                cut, part = self._cut(reach), reach.layers or reach.inputs_of[0]
                reason = cut if isinstance(cut, str) else None
                paths.append(FastPath(f"cached layers ahead of {part}", reason is None, reason))
        return paths

    def _changes(
        self, block: Block, pixels: torch.Tensor, reach: Reach, cells: Sequence[Cell]
    ) -> Iterator[tuple[Cell, Change]]:
        """Each is valid until the next. Neighbouring cells of one draw share its random values."""
        for number, same_draw in groupby(cells, lambda cell: cell.draw):
            draw = Draw(
                self.blueprint.seed,
                number,
                self.probed,
                pixels,
                block.hashes,
                block.cutter,
                self.network.clean,
                self._normals.of(number, reach.parameters),
            )
            for cell in same_draw:
                if cell.setting is None or cell.is_clean:
                    yield cell, Change()
                else:
                    yield cell, draw.change(cell.setting.noise, cell.setting.sigma)

    def _forward(self, cell: Cell, change: Change, from_clean: Callable[[], _Forward]) -> _Forward:
        """Set the network up for this change."""
        shaken_pixels = change.pixels

        def from_shaken(rows: slice) -> torch.Tensor:
            assert shaken_pixels is not None
            return self.network(self.network.inputs_of(shaken_pixels(rows)))

        start = from_clean() if shaken_pixels is None else from_shaken
        self.network.load(cell.reach.parameters, change.weight)

        def forward(rows: slice) -> torch.Tensor:
            with self.network.changing_inputs(cell.reach.inputs_of, change, rows):
                return start(rows)

        return forward

    def _side_by_side(self, changes: Iterator[tuple[Cell, Change]], images: int) -> Answers:
        """Changes of the input alone. Those of a few images share a batch."""
        while some := list(islice(changes, max(self.batch_size // max(images, 1), 1))):
            shows = [change.pixels for _, change in some if change.pixels is not None]
            show = shows[0]
            if len(shows) > 1:
                shown = [on_device(each(slice(None)), self.device) for each in shows]
                show = torch.cat(shown).__getitem__
            logits = self._logits(partial(self._logits_of_shown, show), images * len(some))
            yield from zip((cell for cell, _ in some), logits.split(images), strict=True)

    def _logits_of_shown(self, show: _Forward, rows: slice) -> torch.Tensor:
        return self._unshaken.logits(show(rows))

    def _from_clean_input(self, pixels: torch.Tensor, reach: Reach) -> Callable[[], _Forward]:
        """All that lies ahead of `reach` is computed just once, when it is first needed."""

        @cache
        def prepared() -> _Forward:
            if reach == Reach():
                return partial(self._logits_of_shown, pixels.__getitem__)
            inputs, cut = self.network.inputs_of(pixels), self._cut(reach)

            def batch(rows: slice) -> torch.Tensor:
                return inputs[rows].clone() if self.probed.writes_into_input else inputs[rows]

            if isinstance(cut, str):
                return lambda rows: self.network(batch(rows))
            self.network.load()
            ahead = torch.cat(self._in_batches(lambda rows: cut.features(batch(rows)), len(inputs)))
            return lambda rows: cut(ahead[rows])

        return prepared

    def _cut(self, reach: Reach) -> Cut | str:
        """Or why there is none."""
        if reach not in self._cuts:
            trial = self.network.prepare(trial_inputs(self.probed).to(self.device))
            self._cuts[reach] = find_cut(self.network, self.probed, reach, trial)
            self.network.load()
        return self._cuts[reach]

    @cached_property
    def _why_not_stacked(self) -> str | None:
        return why_not_stacked(self.network, self.probed, self.device)

    def _stacked(
        self, inputs: torch.Tensor, reach: Reach, changes: Iterator[tuple[Cell, Change]], count: int
    ) -> Answers:
        """Many draws of a tiny model in one pass."""
        size = min(draws_at_once(self.probed, len(inputs)), count)
        stack, waiting = StackedDraws(self.network, reach.parameters, size), list[Cell]()
        self.network.load()
        for done, (cell, change) in enumerate(changes, 1):
            stack.put(len(waiting), cell.reach.parameters, change)
            waiting.append(cell)
            if len(waiting) == size or done == count:
                parts = [stack(len(waiting), part) for part in inputs.split(self.batch_size)]
                logits = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
                yield from zip(waiting, logits, strict=True)
                waiting = []

    def _logits(self, forward: _Forward, count: int) -> torch.Tensor:
        # Cloned as they come, since a model may reuse its output buffer.
        return torch.cat(self._in_batches(lambda rows: forward(rows).clone(), count))

    def _in_batches(self, compute: Callable[[slice], _Result], count: int) -> list[_Result]:
        while True:
            step = self.batch_size
            try:
                return [compute(slice(start, start + step)) for start in range(0, count, step)]
            except torch.OutOfMemoryError as error:
                if min(step, count) == 1:
                    raise ShakenError(
                        "The device has no memory for even one image. Pass --device cpu."
                    ) from error
                self.batch_size = min(step, count) // 2


def _grouped(cells: Sequence[Cell]) -> list[tuple[Reach, list[Cell]]]:
    """Cells that reach the same part of the network, by draw, with all that they reach.

    Those that change only the input come last, so that the clean pass shares another's work.
    """
    groups: dict[Reach, list[Cell]] = {}
    for cell in sorted(cells, key=lambda cell: cell.draw):
        groups.setdefault(cell.reach._replace(parameters=()), []).append(cell)
    found = []
    for part in sorted(groups, key=lambda part: part == Reach()):
        names: dict[str, None] = {}
        for setting in dict.fromkeys(cell.setting for cell in groups[part] if cell.setting):
            names |= dict.fromkeys(setting.reach.parameters)
        found.append((part._replace(parameters=tuple(names)), groups[part]))
    return found
