"""Finding objects with a classifier: slide windows over a picture, and keep what holds.

Boxes are (left, top, right, bottom), in shares of the picture's width and height.
"""

from itertools import product

import numpy as np

from shaken._stats import Array

# A few views go to the middle sizes first.
_SIDES = np.geomspace(1 / 3, 0.72, 5)[[2, 3, 1, 4, 0]]
_SHARPNESS = 4  # a window's say about another is their overlap to this power
_DOUBT = 0.5  # the weight of a score of 0, which a window without neighbours can't outvote
_MOST_DIMMING = 0.95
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


def pool(boxes: Array, seen: Array, exclusive: bool) -> Array:
    """One picture's score for each class, from its (views, classes).

    A window's scores are averaged with those of the windows that nearly match it, so a class that
    flickers fades. Where classes are `exclusive`, a window that shows part of a surer object is
    dimmed, since a classifier often takes such a part for something else.
    """
    inner = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(
        boxes[:, None, :2], boxes[:, :2]
    )
    shared = inner.clip(0).prod(2)
    areas = np.diag(shared)
    say = (shared / (np.add.outer(areas, areas) - shared)) ** _SHARPNESS
    held = say @ seen / (say.sum(1, keepdims=True) + _DOUBT)
    covered = shared / np.minimum.outer(areas, areas)
    scores = np.zeros(seen.shape[1])
    for _ in range(min(_MOST_OBJECTS, len(scores)) if exclusive else 0):
        view, found = np.unravel_index(held.argmax(), held.shape)
        score = held[view, found]
        scores[found] = max(scores[found], score)
        held *= 1 - (score * covered[view, :, None]).clip(max=_MOST_DIMMING)
        held[:, found] = 0
    return np.asarray(np.maximum(scores, held.max(0)))
