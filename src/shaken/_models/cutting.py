"""Cutting one view from each of many pictures, as `Preprocess.view` does from one."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from shaken._arrays import Array
from shaken._data.images import Picture
from shaken._models.modules import on_device, whole_fp32
from shaken._models.preprocess import Preprocess, Size, Window, to_pixels

_SMALL = 64 * 64  # on a CPU, Pillow is faster for pictures of more pixels
_MOST_PADDED_VALUES = 2**29
_VALUES_AT_ONCE_ON_CPU, _VALUES_AT_ONCE = 2**18, 2**26
_PILLOWS_UNIT = 2**22  # its weights are whole numbers of these


class Cutter:
    """Where it can, it keeps the pictures on the device and cuts a batch in two matrix products."""

    def __init__(
        self, preprocess: Preprocess, pictures: Sequence[Picture], device: torch.device
    ) -> None:
        self.preprocess, self.pictures, self.device = preprocess, pictures, device
        self._is_large = any(math.prod(picture.shape[:2]) > _SMALL for picture in pictures)
        self._stack = _stacked(pictures, device) if self._can_stack() else None

    def _can_stack(self) -> bool:
        steps, shapes = self.preprocess, {picture.shape for picture in self.pictures}
        pays = self.device.type == "cuda" or (self.device.type == "cpu" and not self._is_large)
        if (
            not (steps.batched_views and pays and shapes)
            or steps.transform
            or steps.interpolation not in _KERNELS
        ):
            return False
        return (
            all(picture.dtype == np.uint8 for picture in self.pictures)
            and (steps.size is not None or len(shapes) == 1)
            and len(self.pictures) * np.max(list(shapes), 0).prod() <= _MOST_PADDED_VALUES
        )

    def __call__(self, rows: slice, windows: Sequence[Window]) -> torch.Tensor:
        """Pixels in [0, 1], with one window for each of these pictures."""
        pictures, steps = self.pictures[rows], self.preprocess
        if self._stack is None:
            return to_pixels(self._one_by_one(pictures, windows), device=self.device)
        stack, sides = self._stack[rows], np.array([picture.shape[:2] for picture in pictures])
        size, boxes = steps.size or (stack.shape[1], stack.shape[3]), np.array(windows, np.float64)
        room = _VALUES_AT_ONCE_ON_CPU if stack.is_cpu else _VALUES_AT_ONCE
        step = max(room // max(stack[0].numel(), stack.shape[2] * math.prod(size)), 1)
        chunks = [slice(start, start + step) for start in range(0, len(stack), step)]
        with whole_fp32(self.device):
            parts = [_cut(stack[c], sides[c], boxes[c], size, steps.interpolation) for c in chunks]
        return torch.cat(parts).div_(255).permute(0, 3, 1, 2)

    def _one_by_one(self, pictures: Sequence[Picture], windows: Sequence[Window]) -> list[Picture]:
        if not self._is_large or self.preprocess.transform is not None:  # it may not bear threads
            return list(map(self.preprocess.view, pictures, windows))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(self.preprocess.view, pictures, windows))


def _stacked(pictures: Sequence[Picture], device: torch.device) -> torch.Tensor:
    """(pictures, height, channels, width), padded to the largest."""
    shape = np.max([picture.shape for picture in pictures], 0).tolist()
    # What lies in the padding has no weight.
    stack = torch.empty(len(pictures), *shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for place, picture in zip(stack.numpy(), pictures, strict=True):
        place[: picture.shape[0], : picture.shape[1]] = picture
    return on_device(stack, device).transpose(2, 3).contiguous()


def _cut(stack: torch.Tensor, sides: Array, boxes: Array, size: Size, kernel: str) -> torch.Tensor:
    """Across and then down, rounded after each. Pillow does the same, in either order."""
    count, height, channels, width = stack.shape
    dtype = torch.float64 if stack.is_cpu else torch.float32
    left, top, right, bottom = boxes[:, :4].clip(0, 1).T

    def weights(*spans: Array, before: int, after: int) -> torch.Tensor:
        distinct, places = np.unique(np.stack(spans, 1), axis=0, return_inverse=True)
        own = on_device(torch.from_numpy(distinct), stack.device)
        found = _weights(own, before, after, kernel).to(dtype)
        if len(distinct) == 1:
            return found[0]
        return found[on_device(torch.from_numpy(places.ravel()), stack.device)]

    def rounded(values: torch.Tensor) -> torch.Tensor:
        return values.add_(0.5).floor_().clamp_(0, 255)

    across = weights(sides[:, 1], left, right, boxes[:, 4], before=width, after=size[1])
    down = weights(sides[:, 0], top, bottom, np.zeros(count), before=height, after=size[0])
    narrow = rounded(stack.to(dtype).view(count, -1, width) @ across.mT)
    views = rounded(down @ narrow.view(count, height, -1)).reshape(count, size[0], channels, -1)
    return views.transpose(2, 3).to(torch.float32, memory_format=torch.contiguous_format)


def _weights(spans: torch.Tensor, before: int, after: int, kernel: str) -> torch.Tensor:
    """(spans, after, before), from each picture's side, its view's ends, and its mirroring."""
    side, start, end, mirrored = spans.T[..., None, None]
    start, end = (start * side).float(), (end * side).float()  # Pillow takes its box in fp32
    scale = (end - start).double() / after
    old, new = (
        torch.arange(n, dtype=side.dtype, device=side.device) + 0.5 for n in (before, after)
    )
    centres = start + scale * torch.where(mirrored > 0, after - new[:, None], new[:, None])
    weights = _KERNELS[kernel]((old - centres).abs_().div_(scale.clamp_min(1))).mul_(old < side)
    return weights.mul_(_PILLOWS_UNIT / weights.sum(2, True)).round_().div_(_PILLOWS_UNIT)


def _triangle(distance: torch.Tensor) -> torch.Tensor:
    return (1 - distance).clamp_min_(0)


def _cubic(distance: torch.Tensor) -> torch.Tensor:
    """Keys's, with a = −0.5."""
    near, far = (1 - distance).clamp_min_(0), (2 - distance).clamp_(0, 1)
    return (near * (0.5 + near * (2 - 1.5 * near))).addcmul_(far.square(), far - 1, value=0.5)


_KERNELS = {"bilinear": _triangle, "bicubic": _cubic}
