"""The reducers of `predict`: one look, fixed views, or a search of the whole picture."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Picture, as_uint8
from shaken._engine.blocks import Block
from shaken._engine.engine import Engine
from shaken._engine.sliding import Slide, find_slide
from shaken._models.preprocess import Size, Window, resample, to_pixels
from shaken._models.probe import Probed
from shaken._multilabel.windows.pooling import (
    ScoreReducer,
    areas,
    coarse_windows,
    detail_of,
    dimming,
    fullness_of,
    make_room_for_boxes,
    pool,
    pool_lattices,
    record_boxes,
    shared,
    windows,
)
from shaken._store.files import Arrays
from shaken._store.run_records import FastPath

SKETCH_SIDE = 96

_LINES = 16  # tried in each direction
_FAINT = 2.0  # in grey levels
_LEAST_EDGE, _BORDER = 0.55, 0.75  # any texture gives 0.5, and a blank 0
_SHORTEST_SIDE, _LARGEST_AREA, _WIDEST_PANEL = 0.15, 0.45, 1.8
_MOST_OVERLAP = 0.1
_BLANK, _MOST_LEFT_OUT = 0.3, 0.05
_RIM = 2  # pixels, over which an edge is spread
MOST_WINDOWS = 1024  # about, of one picture

_SLIDING = "windows on the feature map"
_AREAS = (2, 4)  # of the enlarged picture, in inputs of the model
_SIDES = (1, 2, 3, 5, 7)
_MOST_ASPECT = 4  # a longer picture is squashed
_MOST_LOGITS = 2**24
_FINE_VIEWS = 56
_INSETS = (0, 0.03, 0.06)  # of a panel's side


def find_panels(sketch: Array) -> Array:
    """Their boxes, or none unless they hold nearly all that the picture shows."""
    height, width, _ = sketch.shape
    if min(height, width) * _SHORTEST_SIDE < 2:
        return np.zeros((0, 4))
    corners, detail = _framed(sketch), detail_of(sketch.mean(2))
    boxes, outside, panels = corners / [width, height, width, height], detail.copy(), []
    waiting = areas(boxes) <= _LARGEST_AREA
    while waiting.any():
        best = int(waiting.argmax())
        left, top, right, bottom = corners[best]
        if detail[top:bottom, left:right].mean() < _BLANK:  # a gap between panels
            waiting[best] = False
            continue
        panels.append(best)
        outside[max(top - _RIM, 0) : bottom + _RIM, max(left - _RIM, 0) : right + _RIM] = 0
        smaller = np.minimum(areas(boxes), areas(boxes)[best])
        waiting &= shared(boxes, boxes[[best]])[:, 0] <= _MOST_OVERLAP * smaller
    return np.asarray(boxes[panels if outside.sum() < _MOST_LEFT_OUT * detail.sum() else []])


def _framed(sketch: Array) -> Array:
    """The corners of rectangles with an edge all round, the likeliest panel first."""
    upright, level = _edges(sketch), _edges(sketch.swapaxes(0, 1))
    (left, right), (top, bottom) = _spans(upright), _spans(level)
    left, right = left[:, None], right[:, None]
    wide, tall = right - left, bottom - top
    sides = [(upright[bottom, x] - upright[top, x]) / tall for x in (left, right)]
    sides += [(level[right, y] - level[left, y]) / wide for y in (top, bottom)]
    shorter = np.minimum(wide, tall)
    fits = (np.maximum(wide, tall) <= _WIDEST_PANEL * shorter) & (np.min(sides, 0) >= _LEAST_EDGE)
    # A horizon inside a panel frames a strip too, so large and square ones are preferred.
    likeliness = np.prod(sides, 0) * shorter**1.6 / np.maximum(wide, tall) ** 0.8
    corners = np.stack(np.broadcast_arrays(left, top, right, bottom), 2)
    return np.asarray(corners[fits][np.argsort(-likeliness[fits], kind="stable")])


def _edges(sketch: Array) -> Array:
    """For each line between columns, how it stands out from those nearby, summed from the top."""
    steps = np.abs(np.diff(sketch.astype(float), axis=1)).mean(2)
    wider = np.pad(steps, [(0, 0), (2, 2)], "reflect")
    edges = steps / (steps + (wider[:, :-4] + wider[:, 4:]) / 2 + _FAINT)
    with_borders = np.pad(edges, [(0, 0), (1, 1)], constant_values=_BORDER)
    return np.pad(with_borders.cumsum(0), [(1, 0), (0, 0)])


def _spans(edges: Array) -> tuple[Array, Array]:
    """Pairs of the lines that have the best stretch of edge."""
    stretch = round(2 * _SHORTEST_SIDE * len(edges))
    best = (edges[stretch:] - edges[:-stretch]).max(0)
    best[[0, -1]] = np.inf
    lines = np.argsort(-best, kind="stable")[:_LINES]
    first, second = np.nonzero(lines - lines[:, None] >= _SHORTEST_SIDE * len(best))
    return lines[first], lines[second]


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


class WindowScores(NamedTuple):
    """Of one picture."""

    scores: Array
    windows: Array
    seen: Array  # (windows, classes)
    fullness: Array


class WindowSearch(ScoreReducer):
    """A collage is looked at panel by panel. Any other picture is searched as suits the model."""

    settings = ()
    _needs_pictures = True
    method: str  # stored with the scores, since thresholds hold for one method only
    passes: float
    path: FastPath

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        reading = engine.probed.reading
        if "done" not in state:
            state["scores"] = np.full((len(block), reading.count), np.nan, np.float32)
            make_room_for_boxes(state)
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
            for row, (scores, boxes, seen, fullness) in zip(collages + others, found, strict=True):
                if not np.isnan(seen).any():
                    state["scores"][row] = scores
                    record_boxes(state, block, row, boxes, seen, fullness)
            state["done"][rows] = True
            yield float(state["done"].mean())

    @abstractmethod
    def _search(self, engine: Engine, pictures: Sequence[Picture]) -> Iterator[WindowScores]: ...


def _panels_of(picture: Picture) -> Array:
    scale = min(SKETCH_SIDE / max(picture.shape[:2]), 1)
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


@dataclass
class Sliding(WindowSearch):
    slide: Slide
    method = "sliding"
    passes = sum(_AREAS)
    path = FastPath(_SLIDING, True, None)

    def _search(self, engine: Engine, pictures: Sequence[Picture]) -> Iterator[WindowScores]:
        probed = engine.probed
        for sizes, alike in groupby(pictures, lambda picture: self._sizes(probed, picture)):
            group, lattices = list(alike), []
            for size in sizes:
                enlarged = [resample(each, size, probed.preprocess.interpolation) for each in group]
                lattices += engine.slide(to_pixels(enlarged), self.slide, _SIDES)
            boxes = np.vstack([lattice.boxes for lattice in lattices])
            ends = np.cumsum([len(lattice.boxes) for lattice in lattices])[:-1]
            shares = [probed.reading.probabilities(each.logits).cpu() for each in lattices]
            for picture, seen in zip(group, np.concatenate(shares, 1), strict=True):
                fullness = fullness_of(picture, boxes)
                dimmed = seen * dimming(fullness)[:, None]
                yield WindowScores(pool_lattices(np.split(dimmed, ends)), boxes, seen, fullness)

    def _sizes(self, probed: Probed, picture: Picture) -> list[Size]:
        """In the picture's proportions, and in whole cells of the map."""
        cell = math.sqrt(math.prod(probed.input_shape[:2])) / self.slide.cells
        aspect = np.clip(picture.shape[0] / picture.shape[1], 1 / _MOST_ASPECT, _MOST_ASPECT)

        def pixels(area: float) -> int:
            return round(cell * max(round(self.slide.cells * math.sqrt(area)), 1))

        return [(pixels(area * aspect), pixels(area / aspect)) for area in _AREAS]


@dataclass
class Cropping(WindowSearch):
    coarse: bool
    path: FastPath

    def __post_init__(self) -> None:
        self.passes = len(self._windows(1, 1))
        self.method = f"{self.passes} crops"

    def _windows(self, height: int, width: int) -> Array:
        return coarse_windows(height, width) if self.coarse else windows(height, width, _FINE_VIEWS)

    def _search(self, engine: Engine, pictures: Sequence[Picture]) -> Iterator[WindowScores]:
        parts = [(picture, self._windows(*picture.shape[:2])) for picture in pictures]
        exclusive = not engine.probed.reading.independent
        for (picture, boxes), seen in zip(parts, _look_at(engine, parts), strict=True):
            fullness = fullness_of(picture, boxes)
            yield WindowScores(pool(boxes, seen, fullness, exclusive), boxes, seen, fullness)


def choose_search(probed: Probed) -> WindowSearch:
    slide = find_slide(probed)
    if isinstance(slide, Slide):
        return Sliding(slide)
    return Cropping(probed.is_slow, FastPath(_SLIDING, False, slide))
