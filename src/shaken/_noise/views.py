"""Crops that move and shrink."""

import math

from shaken._models.preprocess import Window
from shaken._noise.kinds import ViewNoise


class Views(ViewNoise):
    """The side shrinks by up to a factor e^σ; the centre moves by up to σ/2 of the side."""

    name = "views"
    heaviest = 2.0
    limit = 10.0

    def shake(self, clean: Window, uniform: tuple[float, ...], sigma: float) -> Window:
        scale = math.exp(-sigma * uniform[0])

        def moved(start: float, end: float, chance: float) -> tuple[float, float]:
            centre, half = (start + end) / 2, scale * (end - start) / 2
            reach = sigma / 2 * (end - start)
            low, high = max(centre - reach, half), min(centre + reach, 1 - half)
            centre = low + chance * (high - low)
            return centre - half, centre + half

        left, right = moved(clean.left, clean.right, uniform[1])
        top, bottom = moved(clean.top, clean.bottom, uniform[2])
        return Window(left, top, right, bottom)


class MirroredViews(Views):
    """As `views`, with about every second one mirrored. Wrong for digits and text."""

    name = "views-mirrored"

    def shake(self, clean: Window, uniform: tuple[float, ...], sigma: float) -> Window:
        return super().shake(clean, uniform, sigma)._replace(mirrored=uniform[3] < 0.5)
