"""The panels of a collage, a contact sheet or an album's page, found by their straight edges."""

import numpy as np

from shaken._arrays import Array
from shaken._multilabel.windows.pooling import areas, detail_of, shared

SKETCH_SIDE = 96

_LINES = 16  # tried in each direction
_FAINT = 2.0  # in grey levels
_LEAST_EDGE, _BORDER = 0.55, 0.75  # any texture gives 0.5, and a blank 0
_SHORTEST_SIDE, _LARGEST_AREA, _MOST_ASPECT = 0.15, 0.45, 1.8
_MOST_OVERLAP = 0.1
_BLANK, _MOST_LEFT_OUT = 0.3, 0.05
_RIM = 2  # pixels, over which an edge is spread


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
    fits = (np.maximum(wide, tall) <= _MOST_ASPECT * shorter) & (np.min(sides, 0) >= _LEAST_EDGE)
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
