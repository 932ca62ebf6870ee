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
_MOST_PIXEL_VALUES = 2**25  # in a block, at the model's input size
_MOST_OTHER_BYTES = 2**27  # its pictures, and what the reducer keeps
_MOST_ASPECT = 100  # for a user's function, which may scale a thin picture up to any size


@dataclass(frozen=True)
class Block:
    rows: Rows  # of the readable images, in the data set
    pixels: torch.Tensor  # in [0, 1], at the model's input size
    hashes: NDArray[np.uint64]  # of `pixels`
    pictures: Sequence[Picture]  # to cut views from
    unreadable: dict[int, str]  # row -> reason
    sizes: NDArray[np.int64]  # each upright image's own height and width

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def rows_read(self) -> int:
        return len(self.rows) + len(self.unreadable)

    def take(self, indices: Rows) -> "Block":
        pictures = [self.pictures[index] for index in indices] if self.pictures else []
        pixels = self.pixels[torch.from_numpy(indices)]
        hashes, sizes = self.hashes[indices], self.sizes[indices]
        return Block(self.rows[indices], pixels, hashes, pictures, {}, sizes)


def read_block(
    images: Images,
    rows: Sequence[int],
    preprocess: Preprocess,
    *,
    views: bool,
    strict: bool,
    only_shape: tuple[int, ...] | None = None,
    bytes_an_image: int = 0,
) -> Block:
    """As many of the first `rows` as fit its memory, and at least one."""
    kept, fitted, pictures, sizes, unreadable = [], [], [], [], {}
    values = other_bytes = 0
    for row in rows:
        try:
            picture, seen = _read(images[row], preprocess, only_shape)
        except Unreadable as error:
            if strict:
                raise error.stops(images.ids[row]) from error
            unreadable[row] = str(error)
            continue
        kept.append(row)
        fitted.append(seen)
        sizes.append(picture.shape[:2])
        if views:
            pictures.append(_no_larger_than_needed(picture, preprocess))
        values += seen.size
        other_bytes += bytes_an_image + (pictures[-1].nbytes if views else 0)
        if values >= _MOST_PIXEL_VALUES or other_bytes >= _MOST_OTHER_BYTES:
            break
    pixels = to_pixels(fitted, [images.ids[r] for r in kept]) if kept else torch.empty(0, 1, 1, 1)
    digests = b"".join(
        hashlib.sha256(one).digest()[:8] for one in pixels.permute(0, 2, 3, 1).numpy()
    )
    hashes = np.frombuffer(digests, "<u8")
    return Block(np.array(kept, np.int64), pixels, hashes, pictures, unreadable, np.array(sizes))


def _read(
    picture: Picture, preprocess: Preprocess, only_shape: tuple[int, ...] | None
) -> tuple[Picture, Picture]:
    """The standardised picture, and the model's view of it."""
    if picture.dtype != np.uint8 and not np.isfinite(picture).all():
        raise Unreadable("it holds NaN or infinity")
    shorter, longer = sorted(picture.shape[:2])
    if preprocess.transform is not None and longer > _MOST_ASPECT * shorter:
        raise Unreadable(f"it is over {_MOST_ASPECT} times as long as it is wide")
    picture = preprocess.standardise(picture)
    seen = preprocess.fit(picture)
    if only_shape is not None and seen.shape != only_shape:
        raise Unreadable(
            f"its size is {seen.shape[0]} × {seen.shape[1]}, and the gate is for "
            f"{only_shape[0]} × {only_shape[1]}; resize it, or calibrate with --size"
        )
    return picture, seen


def _no_larger_than_needed(picture: Picture, preprocess: Preprocess) -> Picture:
    if preprocess.size is None:
        return picture
    scale = _MOST_DETAIL * max(preprocess.size) / min(picture.shape[:2])
    if scale >= 1:
        return picture
    size = round(picture.shape[0] * scale), round(picture.shape[1] * scale)
    return resample(picture, size, "bicubic")
