"""The reducer of `predict`: one look at each picture, or many views that are pooled."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shaken._engine.blocks import Block
from shaken._engine.engine import Engine
from shaken._models.preprocess import Window
from shaken._multilabel.windows.boxes import (
    ScoreReducer,
    fullness_of,
    make_room_for_boxes,
    record_boxes,
)
from shaken._multilabel.windows.pooling import pool, windows
from shaken._store.files import Arrays


@dataclass(frozen=True)
class Look(ScoreReducer):
    views: int
    locates: bool = False
    settings = ()

    @property
    def passes(self) -> float:
        return self.views

    @property
    def _needs_pictures(self) -> bool:
        return self.views > 1

    def bytes_an_image(self, classes: int) -> int:
        return 8 * self.views * classes  # twice, while it is saved

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        if ("boxes" if self.locates else "scores") in state:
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
                parts = [Window(*boxes[shape][view].tolist()) for shape in shapes]
                logits = engine.look(block.pictures, parts)
                state[name] = reading.probabilities(logits).cpu().numpy()
                yield (view + 1) / self.views
        by_view = [state.pop(name) for name in names]
        state["scores"] = np.full((len(block), reading.count), np.nan, np.float32)
        if self.locates:
            make_room_for_boxes(state)
        for row, picture in enumerate(block.pictures):
            own, seen = boxes[shapes[row]], np.stack([view[row] for view in by_view])
            if not np.isnan(seen).any():
                fullness = fullness_of(picture, own)
                state["scores"][row] = pool(own, seen, fullness, not reading.independent)
                if self.locates:
                    record_boxes(state, block, row, own, seen, fullness)
