"""The reducers of `predict`: one view, fixed views, or a search of the whole picture."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Picture, as_uint8
from shaken._engine.blocks import Block
from shaken._engine.engine import Engine
from shaken._engine.sliding import Slide
from shaken._engine.task import Reducer
from shaken._models.preprocess import Size, Window, resample, to_pixels
from shaken._models.probe import Probed
from shaken._multilabel.windows import (
    coarse_windows,
    dimming,
    filled,
    find_panels,
    pool,
    rough_boxes,
    windows,
)
from shaken._store.files import Arrays

MOST_WINDOWS = 1024  # about, of one picture

_AREAS = (2, 4)  # of the enlarged picture, in inputs of the model
_SIDES = (1, 2, 3, 5, 7)
_MOST_ASPECT = 4  # a longer picture is squashed
_MOST_LOGITS = 2**24
_FINE_VIEWS = 56
_INSETS = (0, 0.03, 0.06)  # of a panel's side
_PANEL_SKETCH, _BLANK_SKETCH = 96, (64, 64)  # the sizes at which panels and blanks are looked for
_MOST_BOXES = 20


class LocatedScores(NamedTuple):
    scores: Array  # (pictures, classes)
    best: Array | None  # each picture's best classes, if places were asked for
    corners: Array | None  # of their boxes, in the picture's own pixels


class WindowScores(NamedTuple):
    """Of one picture."""

    scores: Array
    windows: Array
    seen: Array  # (windows, classes)
    fullness: Array


@dataclass(frozen=True)
class FixedViews(Reducer[LocatedScores]):
    views: int
    locates: bool = False
    settings = ()

    @property
    def passes(self) -> float:
        return self.views

    @property
    def needs_pictures(self) -> bool:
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
        _make_room(state, len(block), reading.count, self.locates)
        for row, picture in enumerate(block.pictures):
            seen = np.stack([view[row] for view in by_view])
            _record(state, block, row, _pooled(engine, picture, boxes[shapes[row]], seen))

    def read(self, saved: Arrays) -> LocatedScores:
        return LocatedScores(saved["scores"], saved.get("boxed"), saved.get("boxes"))


@dataclass(frozen=True)
class WindowSearch(Reducer[LocatedScores]):
    """A collage is looked at panel by panel. Any other picture is searched as suits the model."""

    slide: Slide | None  # or else each window is cropped, and takes a pass
    coarse: bool
    settings = ()
    needs_pictures = True

    @property
    def passes(self) -> float:
        return sum(_AREAS) if self.slide else len(self._crops(1, 1))

    @property
    def method(self) -> str:
        """Stored with the scores, since thresholds hold for one method only."""
        return "sliding" if self.slide else f"{self.passes} crops"

    def _crops(self, height: int, width: int) -> Array:
        return coarse_windows(height, width) if self.coarse else windows(height, width, _FINE_VIEWS)

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        reading = engine.probed.reading
        if "done" not in state:
            _make_room(state, len(block), reading.count, locates=True)
            state["done"] = np.zeros(len(block), bool)
        room = _MOST_LOGITS // MOST_WINDOWS // (reading.own or reading).count
        step, waiting = max(min(engine.batch_size // 4, room), 1), np.flatnonzero(~state["done"])
        for start in range(0, len(waiting), step):
            rows = waiting[start : start + step].tolist()
            panels = {row: _panels_of(block.pictures[row]) for row in rows}
            collages = [row for row in rows if len(panels[row])]
            others = [row for row in rows if not len(panels[row])]
            found = chain(
                _by_panels(engine, [(block.pictures[row], panels[row]) for row in collages]),
                self._search(engine, [block.pictures[row] for row in others]),
            )
            for row, own in zip(collages + others, found, strict=True):
                _record(state, block, row, own)
            state["done"][rows] = True
            yield float(state["done"].mean())

    def _search(self, engine: Engine, pictures: Sequence[Picture]) -> Iterator[WindowScores]:
        if self.slide:
            yield from _by_sliding(engine, self.slide, pictures)
            return
        parts = [(picture, self._crops(*picture.shape[:2])) for picture in pictures]
        for (picture, boxes), seen in zip(parts, _look_at(engine, parts), strict=True):
            yield _pooled(engine, picture, boxes, seen)

    def read(self, saved: Arrays) -> LocatedScores:
        return LocatedScores(saved["scores"], saved["boxed"], saved["boxes"])


def _make_room(state: Arrays, pictures: int, classes: int, locates: bool) -> None:
    state["scores"] = np.full((pictures, classes), np.nan, np.float32)
    if locates:
        state["boxed"] = np.zeros((pictures, min(classes, _MOST_BOXES)), np.int64)
        state["boxes"] = np.zeros((*state["boxed"].shape, 4), np.float32)


def _record(state: Arrays, block: Block, row: int, found: WindowScores) -> None:
    if np.isnan(found.seen).any():
        return
    state["scores"][row] = found.scores
    if "boxes" in state:
        best = np.argsort(-state["scores"][row], kind="stable")[:_MOST_BOXES]
        corners = rough_boxes(found.windows, found.seen[:, best] * dimming(found.fullness)[:, None])
        state["boxed"][row], state["boxes"][row] = (
            best,
            corners * np.tile(block.sizes[row][::-1], 2),
        )


def _fullness(picture: Picture, boxes: Array) -> Array:
    return filled(resample(as_uint8(picture), _BLANK_SKETCH, "bilinear").mean(2), boxes)


def _pooled(engine: Engine, picture: Picture, boxes: Array, seen: Array) -> WindowScores:
    fullness, exclusive = _fullness(picture, boxes), not engine.probed.reading.independent
    return WindowScores(pool(boxes, seen, fullness, exclusive), boxes, seen, fullness)


def _panels_of(picture: Picture) -> Array:
    scale = min(_PANEL_SKETCH / max(picture.shape[:2]), 1)
    height, width = (max(round(scale * side), 1) for side in picture.shape[:2])
    return find_panels(resample(as_uint8(picture), (height, width), "box"))


def _look_at(engine: Engine, parts: Sequence[tuple[Picture, Array]]) -> list[Array]:
    """The scores of these windows of each picture."""
    if not parts:
        return []
    pictures = [picture for picture, boxes in parts for _ in boxes]
    logits = engine.look(pictures, [Window(*box) for _, boxes in parts for box in boxes.tolist()])
    seen = engine.probed.reading.probabilities(logits).cpu()
    return [each.numpy() for each in seen.split([len(boxes) for _, boxes in parts])]


def _by_panels(engine: Engine, collages: Sequence[tuple[Picture, Array]]) -> Iterator[WindowScores]:
    parts = []
    for picture, panels in collages:
        sides = panels[:, 2:] - panels[:, :2]
        shaken = [panels + inset * np.hstack([sides, -sides]) for inset in _INSETS]
        parts.append((picture, np.vstack(shaken)))
    for (_, panels), seen in zip(collages, _look_at(engine, parts), strict=True):
        mean = seen.reshape(len(_INSETS), len(panels), -1).mean(0)
        yield WindowScores(mean.max(0), panels, mean, np.ones(len(panels)))


def _by_sliding(
    engine: Engine, slide: Slide, pictures: Sequence[Picture]
) -> Iterator[WindowScores]:
    """Each class at its best place in each lattice of windows, averaged in square roots."""
    probed = engine.probed
    for sizes, alike in groupby(pictures, lambda picture: _enlarged_sizes(probed, slide, picture)):
        group, lattices = list(alike), []
        for size in sizes:
            enlarged = [resample(each, size, probed.preprocess.interpolation) for each in group]
            lattices += engine.slide(to_pixels(enlarged), slide, _SIDES)
        boxes = np.vstack([lattice.boxes for lattice in lattices])
        ends = np.cumsum([len(lattice.boxes) for lattice in lattices])[:-1]
        shares = [probed.reading.probabilities(each.logits).cpu() for each in lattices]
        for picture, seen in zip(group, np.concatenate(shares, 1), strict=True):
            fullness = _fullness(picture, boxes)
            dimmed = np.split(seen * dimming(fullness)[:, None], ends)
            scores = np.mean([np.sqrt(lattice.max(0)) for lattice in dimmed], 0) ** 2
            yield WindowScores(scores, boxes, seen, fullness)


def _enlarged_sizes(probed: Probed, slide: Slide, picture: Picture) -> list[Size]:
    """In the picture's proportions, and in whole cells of the map."""
    cell = math.sqrt(math.prod(probed.input_shape[:2])) / slide.cells
    aspect = np.clip(picture.shape[0] / picture.shape[1], 1 / _MOST_ASPECT, _MOST_ASPECT)

    def pixels(area: float) -> int:
        return round(cell * max(round(slide.cells * math.sqrt(area)), 1))

    return [(pixels(area * aspect), pixels(area / aspect)) for area in _AREAS]
