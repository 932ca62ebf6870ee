"""Rough boxes for a picture's best classes, from the scores of the windows that were seen."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from shaken._arrays import Array
from shaken._data.images import Picture, as_uint8
from shaken._engine.blocks import Block
from shaken._engine.task import Reducer
from shaken._models.preprocess import resample
from shaken._multilabel.detections import Box
from shaken._multilabel.windows.pooling import areas, dimming, filled
from shaken._store.files import Arrays

_SKETCH = (64, 64)  # the size at which a picture is searched for blank parts
_GRID = 32
_LEAST_SHARE_OF_PEAK = 0.5
_MOST_BOXES, _LEAST_BOXED_SCORE = 20, 0.001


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
