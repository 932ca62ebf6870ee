"""A model's probabilities and features for many images, through the engine."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from shaken._arrays import Array
from shaken._data.images import Images, Rows
from shaken._engine.blocks import Block
from shaken._engine.choices import choose_precision
from shaken._engine.engine import Cell, Engine
from shaken._engine.hardware import has_fast_bf16
from shaken._engine.task import Reducer
from shaken._errors import ShakenError
from shaken._models.sources.loaded import Loaded
from shaken._models.taps import FEATURES, LOGITS
from shaken._noise.fixed_views import FIXED_VIEWS
from shaken._noise.keys import SAMPLER
from shaken._noise.settings import Setting
from shaken._run.inputs import probe_on
from shaken._run.options import RunOptions
from shaken._run.runner import Runner, start_engine
from shaken._store.files import Arrays

_LEAST_MULTIPLICATIONS_FOR_BF16 = 2e7
_MOST_FEATURES = 2048


class Seen(NamedTuple):
    """Of some images. One that can't be read or gets no finite answer is all zeros."""

    probabilities: Array
    features: Array


@dataclass(frozen=True)
class _Pooling(Reducer[Seen]):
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

    def read(self, saved: Arrays) -> Seen:
        return Seen(saved["probabilities"], saved["features"])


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

    def __call__(self, rows: Rows, views: Sequence[str] = ()) -> Seen:
        pooling = _Pooling([Setting(FIXED_VIEWS[name], 1.0) for name in views])
        order, whole = np.argsort(rows), None  # files are read fastest in their own order
        for block in self._runner.stream("", self._images.take(rows[order]), pooling):
            if len(block):
                whole = whole or Seen(
                    *(np.zeros((len(rows), p.shape[1]), p.dtype) for p in block.found)
                )
                for column, part in zip(whole, block.found, strict=True):
                    column[order[block.rows]] = part
        if whole is None:
            raise ShakenError("The images can no longer be read. Check the files.")
        return whole
