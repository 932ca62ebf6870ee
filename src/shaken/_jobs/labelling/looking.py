"""The reducer of `predict`: one look at each picture, or many views that are pooled."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shaken._data.images import as_uint8
from shaken._engine.blocks import Block
from shaken._engine.engine import Engine
from shaken._engine.task import Reducer
from shaken._models.preprocess import Window, resample
from shaken._stats.pooling import filled, pool, windows
from shaken._store.files import Arrays

_SKETCH = (64, 64)  # the size at which a picture is searched for blank parts


@dataclass(frozen=True)
class Look(Reducer):
    views: int
    settings = ()

    @property
    def needs_pictures(self) -> bool:
        return self.views > 1

    def bytes_an_image(self, classes: int) -> int:
        return 8 * self.views * classes  # twice, while it is saved

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        if "scores" in state:
            return
        reading = engine.probed.reading
        if self.views == 1:
            state["scores"] = reading.probabilities(engine.clean(block)).cpu().numpy()
            return
        shapes = [picture.shape[:2] for picture in block.pictures]
        boxes = {shape: windows(shape[0], shape[1], self.views) for shape in set(shapes)}
        names = [f"view/{view}" for view in range(self.views)]
        for view, name in enumerate(names):
            if name not in state:
                logits = engine.look(block, [Window(*boxes[s][view].tolist()) for s in shapes])
                state[name] = reading.probabilities(logits).cpu().numpy()
                yield (view + 1) / self.views
        by_view = [state.pop(name) for name in names]
        state["scores"] = np.zeros((len(block), reading.count), np.float32)
        for row, picture in enumerate(block.pictures):
            own, seen = boxes[shapes[row]], np.stack([view[row] for view in by_view])
            if np.isnan(seen).any():
                state["scores"][row] = np.nan
                continue
            fullness = filled(resample(as_uint8(picture), _SKETCH, "bilinear").mean(2), own)
            state["scores"][row] = pool(own, seen, fullness, not reading.independent)
