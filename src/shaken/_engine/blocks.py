"""A block of images: decoded once, then shaken as often as needed."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shaken._data.images import Encoded, Images, Picture, Rows, Unreadable, decoded
from shaken._models.cutting import Cutter
from shaken._models.preprocess import CPU, Preprocess, as_floats, resample, to_pixels

# Views are cut from a copy no larger than this many inputs across, so photos don't fill memory.
_MOST_DETAIL = 6
_MOST_PIXEL_VALUES = 2**25  # in a block, at the model's input size
_MOST_OTHER_BYTES = 2**26  # its pictures and what the reducer keeps; the next block is read ahead
_MOST_ASPECT = 100  # for a user's function, which may scale a thin picture up to any size
_LEAST_BYTES_FOR_THREADS, _MOST_BYTES_IN_THREADS = 2**16, 2**28  # of decoded pictures


@dataclass(frozen=True)
class Block:
    rows: Rows  # of the readable images, in the data set
    pixels: torch.Tensor  # in [0, 1], at the model's input size
    hashes: NDArray[np.uint64]  # of `pixels`
    pictures: Sequence[Picture]  # to cut views from
    unreadable: dict[int, str]  # row -> reason
    sizes: NDArray[np.int64]  # each upright image's height and width, as it was decoded
    preprocess: Preprocess
    fitted: Sequence[Picture] = ()  # what `pixels` was made of
    of_floats: bool = False  # whether any picture was decoded to floats, as 16 bits are

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def rows_read(self) -> int:
        return len(self.rows) + len(self.unreadable)

    @cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.preprocess, self.pictures, self.pixels.device)

    @property
    def exceeds_8_bits(self) -> bool:
        """Floats that hold only the 256 levels, as ToTensor's do, don't."""
        return self.of_floats and any(
            (255 * each - (255 * each).round()).abs().max() > 1e-3 for each in self.pixels
        )

    def take(self, indices: Rows) -> "Block":
        pictures = [self.pictures[index] for index in indices] if self.pictures else []
        pixels = self.pixels[torch.from_numpy(indices)]
        hashes, sizes = self.hashes[indices], self.sizes[indices]
        return Block(self.rows[indices], pixels, hashes, pictures, {}, sizes, self.preprocess)

    @classmethod
    def of_pictures(cls, fitted: Sequence[Picture], preprocess: Preprocess) -> "Block":
        """For trials, with pictures that have the model's input size."""
        rows, sizes = np.arange(len(fitted)), np.array([each.shape[:2] for each in fitted])
        return cls(rows, to_pixels(fitted), rows.astype(np.uint64), [], {}, sizes, preprocess)

    @classmethod
    def joined(cls, blocks: Sequence["Block"]) -> "Block":
        return cls(
            np.concatenate([block.rows for block in blocks]),
            torch.cat([block.pixels for block in blocks]),
            np.concatenate([block.hashes for block in blocks]),
            list(chain.from_iterable(block.pictures for block in blocks)),
            {},
            np.concatenate([block.sizes for block in blocks]),
            blocks[0].preprocess,
        )


class _Read(NamedTuple):
    fitted: Picture  # the model's view
    digest: bytes
    shape: tuple[int, ...]  # of the decoded picture
    picture: Picture | None  # for views
    is_float: bool


def read_block(
    images: Images,
    rows: Sequence[int],
    preprocess: Preprocess,
    *,
    views: bool,
    strict: bool,
    only_shape: tuple[int, ...] | None = None,
    bytes_an_image: int = 0,
    device: torch.device = CPU,
) -> Block:
    """As many of the first `rows` as fit its memory, and at least one."""
    kept, found, unreadable = [], [], {}
    values = other_bytes = 0
    read = partial(_read, preprocess=preprocess, views=views, only_shape=only_shape)
    most_threads = torch.get_num_threads() if preprocess.transform is None else 1
    with closing(_in_order(read, (source_of(images, row) for row in rows), most_threads)) as reads:
        for row, one in zip(rows, reads, strict=True):
            if isinstance(one, Unreadable):
                if strict:
                    raise one.stops(images.ids[row]) from one
                unreadable[row] = str(one)
                continue
            kept.append(row)
            found.append(one)
            values += one.fitted.size
            other_bytes += bytes_an_image + (0 if one.picture is None else one.picture.nbytes)
            if values >= _MOST_PIXEL_VALUES or other_bytes >= _MOST_OTHER_BYTES:
                break
    fitted, names = [one.fitted for one in found], [images.ids[row] for row in kept]
    return Block(
        np.array(kept, np.int64),
        to_pixels(fitted, names, device) if kept else torch.empty(0, 1, 1, 1),
        np.frombuffer(b"".join(one.digest for one in found), "<u8"),
        [one.picture for one in found if one.picture is not None],
        unreadable,
        np.array([one.shape[:2] for one in found]),
        preprocess,
        fitted,
        any(one.is_float for one in found),
    )


Source = Picture | Encoded | Unreadable


def source_of(images: Images, row: int) -> Source:
    try:
        source = images.source(row)
    except Unreadable as error:
        return error
    # A data set may write its next picture into the same array.
    return source.copy() if isinstance(source, np.ndarray) else source


def _in_order(
    read: Callable[[Source], _Read | Unreadable], sources: Iterable[Source], most_threads: int
) -> Generator[_Read | Unreadable, None, None]:
    """In threads, from the first large picture on. A user's own code stays in this thread."""
    sources, threads = iter(sources), 1
    for source in sources:
        yield (one := read(source))
        size = 0 if isinstance(one, Unreadable) else max(math.prod(one.shape), one.fitted.size)
        if size >= _LEAST_BYTES_FOR_THREADS:
            threads = min(most_threads, _MOST_BYTES_IN_THREADS // size)
        if threads > 1:
            break
    if threads > 1:
        begun: deque[Future[_Read | Unreadable]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for source in sources:
                begun.append(pool.submit(read, source))
                if len(begun) > 2 * threads:
                    yield begun.popleft().result()
            yield from (each.result() for each in begun)


def _read(
    source: Source, preprocess: Preprocess, views: bool, only_shape: tuple[int, ...] | None
) -> _Read | Unreadable:
    if isinstance(source, Unreadable):
        return source
    try:
        picture, seen = _fit(decoded(source, preprocess.least_side), preprocess, only_shape)
    except Unreadable as error:
        return error
    digest = hashlib.sha256(as_floats(seen).data).digest()[:8]
    for_views = _no_larger_than_needed(picture, preprocess) if views else None
    return _Read(seen, digest, picture.shape, for_views, picture.dtype != np.uint8)


def _fit(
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
