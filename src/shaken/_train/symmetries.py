"""Whether a mirror or a turn leaves the classes as they are, from the labelled pictures alone."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

_SIDE, _CELLS, _DIRECTIONS = 24, 4, 4
# Mean cosines, in one class and over all. Below them lie a lamp's position and the like.
_IN_A_CLASS, _IN_ALL_CLASSES = 0.18, 0.07
_FEWEST_PAIRS = 200  # of pictures of one class, to tell anything
_DEVIATIONS = 4


class Symmetries(NamedTuple):
    mirror: bool
    turns: bool  # by right angles


def shrunk_pixels(pixels: torch.Tensor) -> torch.Tensor:
    return F.interpolate(pixels, (_SIDE, _SIDE), mode="bilinear", antialias=True)


def symmetries_of(small: torch.Tensor, labels: torch.Tensor) -> Symmetries:
    """A view is ruled out if it changes the pictures of some class all in the same way."""
    plain = _outlines(small)

    def is_harmless(view: torch.Tensor) -> bool:
        changes = F.normalize(plain - _outlines(view))
        cosines = [_between_each_two(changes[labels == label]) for label in labels.unique()]
        every = torch.cat(cosines)
        if len(every) < _FEWEST_PAIRS or _agree(every, _IN_ALL_CLASSES):
            return False
        return not any(_agree(own, _IN_A_CLASS) for own in cosines)

    mirror = is_harmless(small.flip(3))
    return Symmetries(mirror, mirror and is_harmless(small.flip(2)) and is_harmless(small.mT))


def _outlines(pixels: torch.Tensor) -> torch.Tensor:
    """Where the picture is bright, and where its edges run in which direction."""
    grey = pixels.mean(1, keepdim=True)
    down, across = torch.gradient(grey, dim=(2, 3))
    angles = torch.arange(_DIRECTIONS).view(1, -1, 1, 1) * torch.pi / _DIRECTIONS
    edges = (down * angles.sin() + across * angles.cos()).abs()
    parts = edges - edges.mean(1, keepdim=True), pixels - pixels.mean((2, 3), keepdim=True)
    return torch.cat([F.normalize(F.adaptive_avg_pool2d(p, _CELLS).flatten(1)) for p in parts], 1)


def _between_each_two(changes: torch.Tensor) -> torch.Tensor:
    first, second = torch.triu_indices(len(changes), len(changes), 1)
    return (changes @ changes.T)[first, second]


def _agree(cosines: torch.Tensor, least: float) -> bool:
    """Under a true symmetry each change is as likely as its opposite, so their sum is near 0."""
    return bool(cosines.sum() > max(_DEVIATIONS * cosines.norm(), least * len(cosines)))
