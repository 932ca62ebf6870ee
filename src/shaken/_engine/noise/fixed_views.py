"""The views that a gate chooses among. They are exact where they can be, and hold no chance."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from shaken._arrays import Array
from shaken._engine.noise.kinds import Noise
from shaken._models.modules import on_device

_SMALLEST_SIDE = 8  # below it, a move of one pixel shows another picture


@dataclass(frozen=True)
class FixedView(Noise):
    """On the model's clean view. What it uncovers is filled by reflection."""

    mirrored: bool = False
    right: int = 0  # in 32nds of the side, and at least a pixel
    down: int = 0
    closer: int = 0  # each edge loses this many 16ths of the side, or gains them
    quarter_turns: int = 0

    @property
    def name(self) -> str:
        parts = ["mirror"] if self.mirrored else []
        if self.right or self.down:
            parts.append(f"shift({self.right},{self.down})")
        if self.closer:
            parts.append("zoom-in" if self.closer > 0 else "zoom-out")
        if self.quarter_turns:
            parts.append(f"turn-{90 * self.quarter_turns}")
        return "+".join(parts)

    def fits(self, height: int, width: int) -> bool:
        turns_the_shape = self.quarter_turns % 2 == 1 and height != width
        return min(height, width) >= _SMALLEST_SIDE and not turns_the_shape

    def show(self, pixels: torch.Tensor) -> torch.Tensor:
        height, width = map(int, pixels.shape[2:])
        if self.right or self.down:
            across, down = self.right * _share(width, 32), self.down * _share(height, 32)
            pixels = _moved_edges(pixels, across, -across, down, -down)
        if self.closer:
            across, down = -self.closer * _share(width, 16), -self.closer * _share(height, 16)
            pixels = _moved_edges(pixels, across, across, down, down)
            rows, columns = (
                on_device(torch.from_numpy(_resizing(int(side), wanted)), pixels.device).to(
                    pixels.dtype
                )
                for side, wanted in zip(pixels.shape[2:], (height, width), strict=True)
            )
            pixels = (rows @ (pixels.contiguous() @ columns.T)).clamp_(0, 1)
        if self.quarter_turns:
            flipped = {1: [3], 2: [2, 3], 3: [2]}[self.quarter_turns]
            pixels = pixels.flip(flipped)
            pixels = pixels.transpose(2, 3) if self.quarter_turns % 2 else pixels
        return pixels.flip(3) if self.mirrored else pixels


def _share(side: int, parts: int) -> int:
    return max(round(side / parts), 1)


@lru_cache
def _resizing(side: int, wanted: int) -> Array:
    """Antialiased bicubic resizing as a matrix, which every device and ONNX can apply."""
    identity = Image.fromarray(np.eye(side, dtype=np.float32))
    return np.array(identity.resize((side, wanted), Image.Resampling.BICUBIC))


def _moved_edges(pixels: torch.Tensor, *outwards: int) -> torch.Tensor:
    """Left, right, top and bottom."""
    pixels = F.pad(pixels, [max(each, 0) for each in outwards], "reflect")
    left, right, top, bottom = (max(-each, 0) for each in outwards)
    return pixels[:, :, top : -bottom or None, left : -right or None]


# With too few labels to order them, they are taken in this order.
FIXED_VIEWS = {
    view.name: view
    for view in (
        FixedView(mirrored=True),
        FixedView(right=1, down=1),
        FixedView(mirrored=True, right=-1, down=1),
        FixedView(right=-1, down=-1),
        FixedView(mirrored=True, right=1, down=-1),
        FixedView(closer=-1),
        FixedView(mirrored=True, closer=1),
        FixedView(right=2, down=-2),
        FixedView(mirrored=True, right=2, down=2),
        FixedView(right=-2, down=2),
        FixedView(mirrored=True, right=-2, down=-2),
        FixedView(closer=1),
        FixedView(mirrored=True, closer=-1),
        FixedView(quarter_turns=2),
        FixedView(quarter_turns=1),
        FixedView(mirrored=True, quarter_turns=3),
    )
}
