"""Finding objects with a classifier: slide windows over a picture, and keep what holds.

Boxes are (left, top, right, bottom), in shares of the picture's width and height.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage

from shaken._arrays import Array
from shaken._data.images import Picture, as_uint8
from shaken._engine.blocks import Block
from shaken._engine.task import Reducer
from shaken._models.preprocess import resample
from shaken._multilabel.detections import Box
from shaken._store.files import Arrays

# A few views go to the middle sizes first.
_SIDES = np.geomspace(1 / 3, 0.72, 5)[[2, 3, 1, 4, 0]]
_COARSE = ((0.7, 2), (0.55, 3))  # a side, and how many across
_SHARPNESS = 3  # a window's say about another is their overlap to this power
_DOUBT = 1.2  # the weight of a score of 0, which a window without neighbours can't outvote
_BLANK = 0.1  # what is left of a window without any detail
_FAINTEST_DETAIL = 0.25  # in grey levels a pixel
_MOST_OBJECTS = 12
_SKETCH = (64, 64)  # the size at which a picture is searched for blank parts
_GRID = 32
_LEAST_SHARE_OF_PEAK = 0.5
_MOST_BOXES, _LEAST_BOXED_SCORE = 20, 0.001


def windows(height: int, width: int, views: int) -> Array:
    """The whole picture, then lattices of square windows at five sizes, as `views` allows."""
    across = np.zeros(len(_SIDES), int)
    while True:
        finer = np.maximum(across + 1, 2)
        stride = np.where(across > 0, (1 - _SIDES) / _SIDES / np.maximum(across - 1, 1), np.inf)
        spare = views - 1 - np.sum(across**2)
        affordable = finer**2 - across**2 <= spare
        if not affordable.any():
            break
        coarsest = np.argmax(np.where(affordable, stride, 0))
        across[coarsest] = finer[coarsest]
    places = [
        (1, 0, 0),
        *(
            (side, *spot)
            for side, count in zip(_SIDES, across, strict=True)
            for spot in product(np.linspace(0, 1, count), repeat=2)
        ),
        *((side, 0.5, 0.5) for side in np.geomspace(0.8, 0.3, spare)),
    ]
    return _placed(places, height, width)


def coarse_windows(height: int, width: int) -> Array:
    """14 large ones. On photographs, small windows mislead more than they find."""
    places: list[tuple[float, ...]] = [(1, 0, 0)]
    for side, count in _COARSE:
        places += [(side, *spot) for spot in product(np.linspace(0, 1, count), repeat=2)]
    return _placed(places, height, width)


def _placed(places: Sequence[tuple[float, ...]], height: int, width: int) -> Array:
    sizes, spots = np.split(np.array(places, float), [1], 1)
    sides = (sizes * np.sqrt([height / width, width / height])).clip(max=1)
    sides[0] = 1
    return np.hstack([spots * (1 - sides), spots * (1 - sides) + sides])


def detail_of(grey: Array) -> Array:
    """From 0 on a blank to 1 wherever anything shows. `grey` runs to 255."""
    slope = np.hypot(*np.gradient(grey))
    return np.asarray(slope / (slope + _FAINTEST_DETAIL))


def filled(grey: Array, boxes: Array) -> Array:
    """How much of each window shows any detail, against the fullest."""
    size = np.array(grey.shape[::-1])
    starts = (boxes[:, :2] * size).round().astype(int).clip(max=size - 1)
    ends = np.maximum((boxes[:, 2:] * size).round().astype(int), starts + 1)
    (left, top), (right, bottom) = starts.T, ends.T
    sums = np.pad(detail_of(grey).cumsum(0).cumsum(1), (1, 0))  # of all above and to the left
    inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    shares = inside.clip(0) / (ends - starts).prod(1)
    return np.asarray((shares + 1e-9) / (shares.max() + 1e-9))


def dimming(fullness: Array) -> Array:
    return _BLANK + (1 - _BLANK) * fullness


def areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(1))


def shared(boxes: Array, others: Array) -> Array:
    starts = np.maximum(boxes[:, None, :2], others[:, :2])
    return np.asarray((np.minimum(boxes[:, None, 2:], others[:, 2:]) - starts).clip(0).prod(2))


def pool_lattices(lattices: Sequence[Array]) -> Array:
    """Each class at its best place in each (windows, classes), averaged in square roots."""
    return np.asarray(np.mean([np.sqrt(seen.max(0)) for seen in lattices], 0) ** 2)


def pool(boxes: Array, seen: Array, fullness: Array, exclusive: bool) -> Array:
    """One picture's score for each class, from its (views, classes).

    A window's scores are averaged with those of the windows that nearly match it, in square roots,
    so a class that flickers fades. A classifier names something even for a blank, or for a piece
    of another object. So a window is dimmed where it isn't full and, if classes are `exclusive`,
    where it overlaps a surer object.
    """
    common, sizes = shared(boxes, boxes), areas(boxes)
    say = (common / (np.add.outer(sizes, sizes) - common)) ** _SHARPNESS
    say /= say.sum(1, keepdims=True) + _DOUBT
    held = (say @ np.sqrt(seen)) ** 2 * dimming(fullness)[:, None]
    covered = np.sqrt(common / np.minimum.outer(sizes, sizes))
    scores = np.zeros(seen.shape[1])
    for _ in range(min(_MOST_OBJECTS, len(scores)) if exclusive else 0):
        view, found = np.unravel_index(held.argmax(), held.shape)
        score = held[view, found]
        scores[found] = max(scores[found], score)
        held *= 1 - score * covered[view, :, None]
        held[:, found] = 0
    # So that a class which every window is sure of scores 1.
    return np.asarray(np.maximum(scores, held.max(0)) / say.sum(1).max() ** 2)


def fullness_of(picture: Picture, windows: Array) -> Array:
    return filled(resample(as_uint8(picture), _SKETCH, "bilinear").mean(2), windows)


def make_room_for_boxes(state: Arrays) -> None:
    shape = state["scores"][:, :_MOST_BOXES].shape
    state["boxed"], state["boxes"] = np.zeros(shape, np.int64), np.zeros((*shape, 4), np.float32)


def record_boxes(
    state: Arrays, block: Block, row: int, windows: Array, seen: Array, fullness: Array
) -> None:
    """For the best of the row's scores, in the picture's own pixels."""
    best = np.argsort(-state["scores"][row], kind="stable")[:_MOST_BOXES]
    corners = rough_boxes(windows, seen[:, best] * dimming(fullness)[:, None])
    state["boxed"][row] = best
    state["boxes"][row] = corners * np.tile(block.sizes[row][::-1], 2)


@dataclass(frozen=True)
class LocatedScores:
    scores: Array  # (pictures, classes)
    best: Array | None  # each picture's best classes, if places were asked for
    corners: Array | None  # of their boxes

    def boxes(self, images: list[str], classes: tuple[str, ...]) -> list[Box]:
        assert self.best is not None and self.corners is not None
        found = []
        for at, image in enumerate(images):
            for best, corners in zip(self.best[at], self.corners[at].tolist(), strict=True):
                left, top, right, bottom = (round(each, 2) for each in corners)
                place = left, top, round(right - left, 2), round(bottom - top, 2)
                if (score := float(self.scores[at, best])) >= _LEAST_BOXED_SCORE:
                    found.append(Box(image, classes[best], place, float(f"{score:.7g}")))
        return found


class ScoreReducer(Reducer[LocatedScores]):
    def read(self, saved: Arrays) -> LocatedScores:
        return LocatedScores(saved["scores"], saved.get("boxed"), saved.get("boxes"))


def rough_boxes(windows: Array, seen: Array) -> Array:
    """One for each class of `seen`, which is (windows, classes).

    A place's heat is the mean score of the windows over it, in which small ones count more. The
    box surrounds the hottest place, as far as the heat stays near its peak.
    """
    centres = (np.arange(_GRID) + 0.5) / _GRID
    across, down = ((windows[:, [a]] <= centres) & (centres <= windows[:, [a + 2]]) for a in (0, 1))
    weights = (down[:, :, None] & across[:, None]).reshape(len(windows), -1).T / areas(windows)
    heat = (weights @ seen) / (weights.sum(1, keepdims=True) + 1e-12)
    return np.asarray(np.divide([_around_peak(h.reshape(_GRID, _GRID)) for h in heat.T], _GRID))


def _around_peak(heat: Array) -> tuple[int, int, int, int]:
    patches, _ = ndimage.label(heat >= _LEAST_SHARE_OF_PEAK * heat.max())
    rows, columns = ndimage.find_objects(patches)[patches.flat[heat.argmax()] - 1]
    return columns.start, rows.start, columns.stop, rows.stop
