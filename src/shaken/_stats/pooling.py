"""Finding objects with a classifier: survey a picture, shake the best windows, keep what holds.

Boxes are (left, top, right, bottom), in shares of the picture's width and height.
"""

from itertools import pairwise

import numpy as np

from shaken._stats import Array

P = dict(
    lo=0.28,
    hi=0.7,
    share=0.5,
    rnd=8,
    move=0.2,
    zoom=0.2,
    sharp=4.0,
    prior=0.5,
    top=8,
    rep=1.0,
    away=0.0,
    g=1.0,
)
_STEPS = 1 / 1.2207440846057596 ** np.arange(1, 4)  # Roberts's sequence spreads points evenly


def rounds(views: int) -> list[range]:
    surveyed = views if views < 16 else int(views * P["share"])
    return [range(*ends) for ends in pairwise([0, *range(surveyed, views, P["rnd"]), views])]


def _boxes(centres: Array, sides: Array) -> Array:
    sides = sides.clip(0.02, 1)
    centres = centres.clip(sides / 2, 1 - sides / 2)
    return np.concatenate([centres - sides / 2, centres + sides / 2], -1)


def survey(shapes: Array, uniform: Array) -> Array:
    points = (uniform[0, :3] + np.arange(len(uniform))[:, None] * _STEPS) % 1
    side = 1 / (1 / P["hi"] + points[:, 2:] * (1 / P["lo"] - 1 / P["hi"]))
    sides = (side * np.sqrt(shapes / shapes[:, ::-1])[:, None]).clip(max=1)
    boxes = _boxes(0.5 + (points[:, :2] - 0.5) * (1 - P.get("edge", 0.7) * sides), sides)
    boxes[:, 0] = 0, 0, 1, 1
    return boxes


def _overlaps(boxes: Array) -> Array:
    boxes = boxes.astype(np.float32)
    one, other = boxes[:, :, None], boxes[:, None]
    sides = [
        (
            np.minimum(one[..., at + 2], other[..., at + 2])
            - np.maximum(one[..., at], other[..., at])
        ).clip(0)
        for at in (0, 1)
    ]
    shared, areas = sides[0] * sides[1], (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    return shared / (areas[:, :, None] + areas[:, None] - shared)


def _held(boxes, seen, prior):
    near = _overlaps(boxes) ** P["sharp"]
    return near @ seen ** P["g"] / (near.sum(2, keepdims=True) + prior)


def second_looks(boxes: Array, seen: Array, uniform: Array) -> Array:
    held = _held(boxes, seen, 0.0)
    ranked = np.argsort(-held.max(1), 1, kind="stable")[:, : P["top"]]
    classes = ranked[:, (boxes.shape[1] + np.arange(len(uniform))) % ranked.shape[1]]
    best = np.take_along_axis(boxes, np.take_along_axis(held.argmax(1), classes, 1)[..., None], 1)
    sides, jitter = best[..., 2:] - best[..., :2], 2 * uniform - 1
    centres = best[..., :2] + sides * (0.5 + P["move"] * jitter[:, :2])
    return _boxes(centres, sides * np.exp(P["zoom"] * jitter[:, 2:3]))


def pool(boxes: Array, seen: Array) -> Array:
    return _held(boxes, seen, P["prior"]).max(1)
