"""What a learner reads: pixels that are decoded once, features, and a model's answers."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from shaken._arrays import Array
from shaken._data.images import Images, Rows, name_unreadable
from shaken._engine.blocks import Block, read_block
from shaken._engine.choices import choose_precision
from shaken._engine.engine import Cell, Engine
from shaken._engine.hardware import has_fast_bf16
from shaken._engine.job import probe_on
from shaken._engine.network import Shortcuts, failure_of
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._engine.noise.keys import SAMPLER
from shaken._engine.noise.settings import Setting
from shaken._engine.options import RunOptions
from shaken._engine.runner import Runner, start_engine
from shaken._engine.task import Reducer
from shaken._errors import ShakenError
from shaken._models.loaded import Loaded
from shaken._models.modules import private_copy
from shaken._models.preprocess import Preprocess, normalise
from shaken._models.structure import FEATURES, LOGITS
from shaken._progress import progress_bar
from shaken._store.files import Arrays, writing
from shaken._store.run_records import FastPath

_LEAST_MULTIPLICATIONS_FOR_BF16 = 2e7
_MOST_FEATURES = 2048


def compact_pixels(pixels: torch.Tensor) -> np.ndarray:
    return (pixels.clamp(0, 1) * 65535).round().numpy().astype(np.uint16)


class TwoHeads(nn.ModuleList):
    """A distilled model's, whose answers it averages. Their features come side by side."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        halves = features.chunk(2, 1)
        return torch.stack([head(half) for head, half in zip(self, halves, strict=True)]).mean(0)


class HeadFeatures:
    """What the head receives, from a faster copy of the model if that gives the same."""

    def __init__(
        self, module: nn.Module, head: nn.Module, preprocess: Preprocess, dtype: torch.dtype
    ) -> None:
        self._module, self._preprocess, self._dtype = module, preprocess, dtype
        layers = list(head) if isinstance(head, TwoHeads) else [head]
        names = {part: name for name, part in module.named_modules()}
        self._heads = [names[layer] for layer in layers]
        self._device = next(head.parameters()).device
        self._chosen: Callable[[torch.Tensor], torch.Tensor] | None = None
        self.fast_paths: list[FastPath] = []

    def __call__(self, pixels: torch.Tensor) -> np.ndarray:
        self._chosen = self._chosen or self._fastest(pixels[:2])
        return self._chosen(pixels).numpy()

    def _fastest(self, trial: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        plain = partial(self._features, self._module, torch.contiguous_format)
        copy = Shortcuts(channels_last=True, onednn=True).rewritten(self._module)
        fast = partial(self._features, copy, torch.channels_last)
        failure = failure_of(lambda: (fast(trial), plain(trial)))
        self.fast_paths.append(FastPath("channels last", failure is None, failure))
        if self._dtype != torch.float32:
            lowered = private_copy(self._module) if failure else copy
            layout = torch.contiguous_format if failure else torch.channels_last
            return partial(self._features, lowered.to(self._dtype), layout)
        return plain if failure else fast

    @torch.no_grad()
    def _features(
        self, module: nn.Module, layout: torch.memory_format, pixels: torch.Tensor
    ) -> torch.Tensor:
        seen: dict[nn.Module, list[torch.Tensor]] = {
            module.get_submodule(n): [] for n in self._heads
        }

        def keep(head: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            seen[head].append(inputs[0].float().cpu())

        dtype = next(module.parameters()).dtype
        with ExitStack() as hooks:
            for head in seen:
                hooks.enter_context(head.register_forward_pre_hook(keep))
            for batch in pixels.split(8 if self._device.type == "cpu" else 64):
                normalised = normalise(batch.to(self._device), self._preprocess)
                module(normalised.to(dtype).contiguous(memory_format=layout))
        return torch.cat([torch.cat(batches) for batches in seen.values()], 1)


def in_blocks(images: Images, preprocess: Preprocess, strict: bool) -> Iterator[Block]:
    for start in range(0, len(images), 64):
        rows = range(start, min(start + 64, len(images)))
        while rows:
            block = read_block(images, rows, preprocess, views=False, strict=strict)
            rows = rows[block.rows_read :]
            yield block


def _checksum(rows: Rows, hashes: np.ndarray) -> str:
    """As stored folders have it: each 64 rows' hashes are summed in 64 bits."""
    sums = np.zeros(rows[-1] // 64 + 1, np.uint64)
    np.add.at(sums, rows // 64, hashes)
    return f"{sum(sums.tolist()):x}"


@dataclass(frozen=True)
class TrainingInputs:
    values: np.ndarray  # pixels or features, mapped from the file
    rows: Rows  # of the readable images
    unreadable: dict[str, str]
    checksum: str  # of the pixels


@contextmanager
def stored_inputs(
    images: Images,
    preprocess: Preprocess,
    keep: Callable[[torch.Tensor], np.ndarray],
    strict: bool,
    progress: bool,
) -> Iterator[TrainingInputs]:
    rows, hashes, unreadable = [], [], dict[int, str]()
    with tempfile.TemporaryFile() as file:
        with progress_bar("Reading", len(images), progress) as advance:
            for block in in_blocks(images, preprocess, strict):
                unreadable |= block.unreadable
                if len(block):
                    kept = keep(block.pixels)
                    with writing(Path(tempfile.gettempdir())):
                        file.write(kept.tobytes())
                        file.flush()
                    rows += block.rows.tolist()
                    hashes.append(block.hashes)
                advance(block.rows_read)
        inputs = np.memmap(file, kept.dtype, "r", shape=(len(rows), *kept.shape[1:]))
        yield TrainingInputs(
            np.asarray(inputs),
            np.array(rows),
            name_unreadable(images, unreadable),
            _checksum(np.array(rows), np.concatenate(hashes)),
        )


class Predicted(NamedTuple):
    """Of some images. One that can't be read or gets no finite answer is all zeros."""

    probabilities: Array
    features: Array


@dataclass(frozen=True)
class _Pooling(Reducer[Predicted]):
    settings: Sequence[Setting]  # the views; without any, the clean pass and its features

    def __call__(self, engine: Engine, block: Block, saved: Arrays) -> Iterator[float]:
        if self.settings:
            logits = [each for _, each in engine.run(block, list(map(Cell, self.settings)))]
            features = logits[0][:, :0]
        else:
            outputs = engine.inspect(block, Cell(), {FEATURES} if has_features(engine) else ())
            logits = [outputs[LOGITS]]
            features = outputs.get(FEATURES, logits[0].log_softmax(1).clamp(-30))
        pooled = torch.stack(logits).float().softmax(2).mean(0)
        saved["probabilities"] = pooled.nan_to_num().cpu().numpy()
        saved["features"] = features.half().nan_to_num().cpu().numpy()
        yield 1.0

    def read(self, saved: Arrays) -> Predicted:
        return Predicted(saved["probabilities"], saved["features"])


def has_features(engine: Engine) -> bool:
    """If not, its outputs serve as its features."""
    taps = engine.probed.taps
    return FEATURES in taps and taps[FEATURES].width <= _MOST_FEATURES


class Passes:
    def __init__(self, model: Loaded, images: Images, run: RunOptions) -> None:
        self._images = replace(images, labels=None)
        probed = probe_on(model, self._images, SAMPLER, progress=False)
        self.engine = start_engine(probed, 0, run)
        is_large = probed.multiplications >= _LEAST_MULTIPLICATIONS_FOR_BF16
        if run.dtype == "bf16" or (
            run.dtype == "auto" and is_large and has_fast_bf16(self.engine.device)
        ):
            with suppress(ShakenError):  # an exported model runs in no other precision
                self.engine = choose_precision(self.engine, self._images, [], "bf16")[0]
        self._runner = Runner(self.engine, replace(run, progress=False))

    def __call__(self, rows: Rows, views: Sequence[str] = ()) -> Predicted:
        pooling = _Pooling([Setting(FIXED_VIEWS[name], 1.0) for name in views])
        order, whole = np.argsort(rows), None  # files are read fastest in their own order
        for block in self._runner.stream("", self._images.take(rows[order]), pooling):
            if len(block):
                whole = whole or Predicted(
                    *(np.zeros((len(rows), p.shape[1]), p.dtype) for p in block.found)
                )
                for column, part in zip(whole, block.found, strict=True):
                    column[order[block.rows]] = part
        if whole is None:
            raise ShakenError("The images can no longer be read. Check the files.")
        return whole
