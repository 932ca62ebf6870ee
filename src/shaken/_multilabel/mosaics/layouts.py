"""Where a mosaic's objects go, and the picture that they make."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from shaken._data.images import Picture

LAYOUTS = ("grid", "scatter")
MOST_OBJECTS = 4

_SCATTER_TILES = 3  # the picture's side, in sides of a source image
_SCATTER_SIDES = (0.28, 0.6)  # an object's side, as a share of the picture's


class Place(NamedTuple):
    left: int
    top: int
    side: int


def arrange(
    layout: str, tile: int, most: int, random: np.random.Generator
) -> tuple[int, list[Place]]:
    """The picture's side, and places that don't overlap."""
    if layout == "grid":
        return 2 * tile, [Place(x * tile, y * tile, tile) for y in (0, 1) for x in (0, 1)]
    side, count = _SCATTER_TILES * tile, random.integers(1, most + 1)
    while True:
        places: list[Place] = []
        for size in (
            np.sort(random.uniform(*_SCATTER_SIDES, count) * side)[::-1].astype(int).tolist()
        ):
            tries = (
                Place(x, y, size)
                for x, y in random.integers(side - size + 1, size=(50, 2)).tolist()
            )
            free = next(
                (new for new in tries if not any(_overlap(new, old) for old in places)), None
            )
            if free is None:
                break
            places.append(free)
        else:
            return side, places


def _overlap(one: Place, other: Place) -> bool:
    return all(-one.side < one[axis] - other[axis] < other.side for axis in (0, 1))


def paint(side: int, places: Sequence[Place], pictures: Sequence[Picture]) -> Image.Image:
    """From uint8 pictures. Gaps get their edges' mean colour, so that digits keep their ground."""
    edges = [
        np.concatenate([p[0], p[-1], p[:, 0], p[:, -1]]).mean(0) * np.ones(3) for p in pictures
    ]
    canvas = Image.new("RGB", (side, side), tuple(np.mean(edges, 0).round().astype(int).tolist()))
    for place, picture in zip(places, pictures, strict=True):
        image = Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0])
        canvas.paste(ImageOps.fit(image, (place.side, place.side)), place[:2])
    return canvas if any(picture.shape[2] == 3 for picture in pictures) else canvas.convert("L")
