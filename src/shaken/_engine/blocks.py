"""A block of images: decoded once, then shaken as often as needed."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from shaken._data.images import Images, Picture, Rows, Unreadable
from shaken._models.preprocess import Preprocess, resample, to_pixels

# Views are cut from a copy no larger than this many inputs across, so photos don't fill memory.
_MOST_DETAIL = 6


@dataclass(frozen=True)
class Block:
    rows: Rows  # of the readable images, in the data set
    pixels: torch.Tensor  # in [0, 1], at the model's input size
    hashes: NDArray[np.uint64]  # of `pixels`
    pictures: Sequence[Picture]  # to cut views from
    unreadable: dict[int, str]  # row -> reason

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Rows) -> "Block":
        pictures = [self.pictures[index] for index in indices] if self.pictures else []
        pixels = self.pixels[torch.from_numpy(indices)]
        return Block(self.rows[indices], pixels, self.hashes[indices], pictures, {})


def read_block(
    images: Images, rows: Sequence[int], preprocess: Preprocess, *, views: bool, strict: bool
) -> Block:
    kept, fitted, pictures, unreadable = [], [], [], {}
    for row in rows:
        try:
            picture = images[row]
            if picture.dtype != np.uint8 and not np.isfinite(picture).all():
                raise Unreadable("it holds NaN or infinity")
        except Unreadable as error:
            if strict:
                raise error.stops(images.ids[row]) from error
            unreadable[row] = str(error)
            continue
        picture = preprocess.standardise(picture)
        kept.append(row)
        fitted.append(preprocess.fit(picture))
        if views:
            pictures.append(_no_larger_than_needed(picture, preprocess))
    pixels = to_pixels(fitted) if fitted else torch.empty(0, 1, 1, 1)
    digests = b"".join(
        hashlib.sha256(one).digest()[:8] for one in pixels.permute(0, 2, 3, 1).numpy()
    )
    return Block(
        np.array(kept, np.int64), pixels, np.frombuffer(digests, "<u8"), pictures, unreadable
    )


def _no_larger_than_needed(picture: Picture, preprocess: Preprocess) -> Picture:
    if preprocess.size is None:
        return picture
    scale = _MOST_DETAIL * max(preprocess.size) / min(picture.shape[:2])
    if scale >= 1:
        return picture
    size = round(picture.shape[0] * scale), round(picture.shape[1] * scale)
    return resample(picture, size, "bicubic")
