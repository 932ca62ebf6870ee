"""Windows over a picture: where they lie, how their scores are pooled, and a collage's panels.

Boxes are (left, top, right, bottom), in shares of the picture's width and height.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy import ndimage

from shaken._arrays import Array

# A few views go to the middle sizes first.
_SIDES = np.geomspace(1 / 3, 0.72, 5)[[2, 3, 1, 4, 0]]
_COARSE = ((0.7, 2), (0.55, 3))  # a side, and how many across
_SHARPNESS = 3  # a window's say about another is their overlap to this power
_DOUBT = 1.2  # the weight of a score of 0, which a window without neighbours can't outvote
_BLANK = 0.1  # what is left of a window without any detail
_FAINTEST_DETAIL = 0.25  # in grey levels a pixel
_MOST_OBJECTS = 12
_GRID, _LEAST_SHARE_OF_PEAK = 32, 0.5  # of a box's heat map

_LINES = 16  # tried in each direction
_FAINT = 2.0  # in grey levels
_LEAST_EDGE, _BORDER = 0.55, 0.75  # any texture gives 0.5, and a blank 0
_SHORTEST_SIDE, _LARGEST_AREA, _WIDEST_PANEL = 0.15, 0.45, 1.8
_MOST_OVERLAP = 0.1
_BLANK_PANEL, _MOST_LEFT_OUT = 0.3, 0.05
_RIM = 2  # pixels, over which an edge is spread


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


def _detail(grey: Array) -> Array:
    """From 0 on a blank to 1 wherever anything shows. `grey` runs to 255."""
    slope = np.hypot(*np.gradient(grey))
    return np.asarray(slope / (slope + _FAINTEST_DETAIL))


def filled(grey: Array, boxes: Array) -> Array:
    """How much of each window shows any detail, against the fullest."""
    size = np.array(grey.shape[::-1])
    starts = (boxes[:, :2] * size).round().astype(int).clip(max=size - 1)
    ends = np.maximum((boxes[:, 2:] * size).round().astype(int), starts + 1)
    (left, top), (right, bottom) = starts.T, ends.T
    sums = np.pad(_detail(grey).cumsum(0).cumsum(1), (1, 0))  # of all above and to the left
    inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    shares = inside.clip(0) / (ends - starts).prod(1)
    return np.asarray((shares + 1e-9) / (shares.max() + 1e-9))


def dimming(fullness: Array) -> Array:
    return _BLANK + (1 - _BLANK) * fullness


def _areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(1))


def _overlaps(boxes: Array, others: Array) -> Array:
    starts = np.maximum(boxes[:, None, :2], others[:, :2])
    return np.asarray((np.minimum(boxes[:, None, 2:], others[:, 2:]) - starts).clip(0).prod(2))


def pool(boxes: Array, seen: Array, fullness: Array, exclusive: bool) -> Array:
    """One picture's score for each class, from its (views, classes).

    A window's scores are averaged with those of the windows that nearly match it, in square roots,
    so a class that flickers fades. A classifier names something even for a blank, or for a piece
    of another object. So a window is dimmed where it isn't full and, if classes are `exclusive`,
    where it overlaps a surer object.
    """
    common, sizes = _overlaps(boxes, boxes), _areas(boxes)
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


def rough_boxes(windows: Array, seen: Array) -> Array:
    """One for each class of `seen`, which is (windows, classes).

    A place's heat is the mean score of the windows over it, in which small ones count more. The
    box surrounds the hottest place, as far as the heat stays near its peak.
    """
    centres = (np.arange(_GRID) + 0.5) / _GRID
    across, down = ((windows[:, [a]] <= centres) & (centres <= windows[:, [a + 2]]) for a in (0, 1))
    weights = (down[:, :, None] & across[:, None]).reshape(len(windows), -1).T / _areas(windows)
    heat = (weights @ seen) / (weights.sum(1, keepdims=True) + 1e-12)
    return np.asarray(np.divide([_around_peak(h.reshape(_GRID, _GRID)) for h in heat.T], _GRID))


def _around_peak(heat: Array) -> tuple[int, int, int, int]:
    patches, _ = ndimage.label(heat >= _LEAST_SHARE_OF_PEAK * heat.max())
    rows, columns = ndimage.find_objects(patches)[patches.flat[heat.argmax()] - 1]
    return columns.start, rows.start, columns.stop, rows.stop


def find_panels(sketch: Array) -> Array:
    """Their boxes, or none unless they hold nearly all that the picture shows."""
    height, width, _ = sketch.shape
    if min(height, width) * _SHORTEST_SIDE < 2:
        return np.zeros((0, 4))
    corners, detail = _framed(sketch), _detail(sketch.mean(2))
    boxes, outside, panels = corners / [width, height, width, height], detail.copy(), []
    waiting = _areas(boxes) <= _LARGEST_AREA
    while waiting.any():
        best = int(waiting.argmax())
        left, top, right, bottom = corners[best]
        if detail[top:bottom, left:right].mean() < _BLANK_PANEL:  # a gap between panels
            waiting[best] = False
            continue
        panels.append(best)
        outside[max(top - _RIM, 0) : bottom + _RIM, max(left - _RIM, 0) : right + _RIM] = 0
        smaller = np.minimum(_areas(boxes), _areas(boxes)[best])
        waiting &= _overlaps(boxes, boxes[[best]])[:, 0] <= _MOST_OVERLAP * smaller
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
