"""Finding objects with a classifier: slide windows over a picture, and keep what holds.

Boxes are (left, top, right, bottom), in shares of the picture's width and height.
"""

from itertools import product

import numpy as np

from shaken._stats import Array

# A few views go to the middle sizes first.
_SIDES = np.geomspace(1 / 3, 0.72, 5)[[2, 3, 1, 4, 0]]
_SHARPNESS = 3  # a window's say about another is their overlap to this power
_DOUBT = 1.2  # the weight of a score of 0, which a window without neighbours can't outvote
_BLANK = 0.1  # what is left of a window without any detail
_FAINTEST_DETAIL = 0.25  # in grey levels a pixel
_MOST_OBJECTS = 12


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
    sizes, spots = np.split(np.array(places, float), [1], 1)
    sides = (sizes * np.sqrt([height / width, width / height])).clip(max=1)
    sides[0] = 1
    return np.hstack([spots * (1 - sides), spots * (1 - sides) + sides])


def filled(grey: Array, boxes: Array) -> Array:
    """How much of each window shows any detail, against the fullest. `grey` runs to 255."""
    slope = np.hypot(*np.gradient(grey))
    detail = slope / (slope + _FAINTEST_DETAIL)
    corners = (boxes * np.tile(grey.shape[::-1], 2)).round().astype(int)
    shares = np.array(
        [detail[top:bottom, left:right].mean() for left, top, right, bottom in corners]
    )
    return np.asarray((shares + 1e-9) / (shares.max() + 1e-9))


def pool(boxes: Array, seen: Array, fullness: Array, exclusive: bool) -> Array:
    """One picture's score for each class, from its (views, classes).

    A window's scores are averaged with those of the windows that nearly match it, in square roots,
    so a class that flickers fades. A classifier names something even for a blank, or for a piece
    of another object. So a window is dimmed where it isn't full and, if classes are `exclusive`,
    where it overlaps a surer object.
    """
    starts, ends = boxes[:, :2], boxes[:, 2:]
    shared = (np.minimum(ends[:, None], ends) - np.maximum(starts[:, None], starts)).clip(0).prod(2)
    areas = np.diag(shared)
    say = (shared / (np.add.outer(areas, areas) - shared)) ** _SHARPNESS
    say /= say.sum(1, keepdims=True) + _DOUBT
    held = (say @ np.sqrt(seen)) ** 2 * (_BLANK + (1 - _BLANK) * fullness[:, None])
    covered = np.sqrt(shared / np.minimum.outer(areas, areas))
    scores = np.zeros(seen.shape[1])
    for _ in range(min(_MOST_OBJECTS, len(scores)) if exclusive else 0):
        view, found = np.unravel_index(held.argmax(), held.shape)
        score = held[view, found]
        scores[found] = max(scores[found], score)
        held *= 1 - score * covered[view, :, None]
        held[:, found] = 0
    # So that a class which every window is sure of scores 1.
    return np.asarray(np.maximum(scores, held.max(0)) / say.sum(1).max() ** 2)
