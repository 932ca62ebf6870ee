"""One block's way from files to a reducer's numbers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from shaken._data.images import Images, Picture
from shaken._engine.blocks import Block, read_block
from shaken._engine.engine import Engine
from shaken._engine.noise.settings import Setting, need_pictures
from shaken._errors import ShakenError, explained
from shaken._store.files import Arrays

_IMAGES_CHECKED = 8


Found = TypeVar("Found", covariant=True)


class Reducer(ABC, Generic[Found]):
    """Turns a block's passes into a few numbers an image.

    It saves them as named arrays, with a row for each image. Only the reducer knows those names.
    """

    settings: Sequence[Setting]

    @property
    def _needs_pictures(self) -> bool:
        return need_pictures(self.settings)

    def bytes_an_image(self, classes: int) -> int:
        """What it holds while it works on a block, if that can be much."""
        return 0

    @abstractmethod
    def __call__(self, engine: Engine, block: Block, saved: Arrays) -> Iterator[float]:
        """Add to `saved` what it lacks. Yield the share done wherever `saved` may be written."""

    @abstractmethod
    def read(self, saved: Arrays) -> Found:
        """The result for the images of one or more finished blocks."""


@dataclass
class Work:
    """One block's results. `saved` holds its readable `rows`, their `hashes`, and the reducer's."""

    span: range
    saved: Arrays
    unreadable: dict[int, str]
    share: float = 0.0
    finished: bool = False
    unverified: bool = False  # it was saved without a checksum, or a record of the behaviour
    fitted: Sequence[Picture] = ()  # the model's view of `rows`, if they were read in this process

    def part(self, span: range) -> "Work":
        if span == self.span or not self.saved:
            return replace(self, span=span)
        inside = (span.start <= self.saved["rows"]) & (self.saved["rows"] < span.stop)
        return replace(self, span=span, saved={k: v[inside] for k, v in self.saved.items()})


@dataclass(frozen=True)
class Task:
    images: Images
    reducer: Reducer[object]
    strict: bool
    one_size: bool = False  # whether an image of another input size counts as unreadable

    def read(self, engine: Engine, work: Work) -> tuple[Block, Work]:
        """With the part of the work that the block had room for."""
        probed = engine.probed
        block = read_block(
            self.images,
            work.span,
            probed.preprocess,
            views=self.reducer._needs_pictures,
            strict=self.strict,
            only_shape=probed.input_shape if self.one_size else None,
            bytes_an_image=self.reducer.bytes_an_image(probed.reading.count),
            device=engine.device,
        )
        _ = block.cutter  # its copy to the device is part of reading
        return block, work.part(work.span[: block.rows_read])

    def _begin(self, block: Block, work: Work) -> None:
        saved, hashes = work.saved, block.hashes.view(np.int64)
        if not np.array_equal(saved.setdefault("hashes", hashes), hashes):
            first, last = self.images.ids[work.span[0]], self.images.ids[work.span[-1]]
            raise ShakenError(
                f"An image from {first} to {last} has changed since the saved work was done. "
                "Delete that work, or write to another place."
            )
        saved["rows"], work.unreadable = block.rows, block.unreadable

    def steps(self, engine: Engine, block: Block, work: Work) -> Iterator[None]:
        self._begin(block, work)
        if len(block):
            if work.unverified:
                self._check(engine, block, work)
            with blaming_the_size(engine, self.images, block):
                for share in self.reducer(engine, block, work.saved):
                    work.share = share
                    yield
        work.share, work.finished = 1.0, True

    def _check(self, engine: Engine, block: Block, work: Work) -> None:
        """The first pass over a few images must give what was saved."""
        few, again = np.arange(min(len(block), _IMAGES_CHECKED)), Arrays()
        next(self.reducer(engine, block.take(few), again), None)
        for name in again.keys() & work.saved.keys():
            close = np.isclose(again[name], work.saved[name][few], 0.02, 0.02, equal_nan=True)
            if close.mean() < 0.75:
                raise ShakenError(
                    "The model no longer gives the answers that the saved work holds. Delete that "
                    "work, or write to another place."
                )
        work.unverified = False


def blaming_the_size(engine: Engine, images: Images, block: Block) -> AbstractContextManager[None]:
    """A model that states no size may still take only one."""
    channels, height, width = block.pixels.shape[1:]
    if (height, width, channels) == engine.probed.input_shape:
        return nullcontext()
    return explained(
        f"The model fails on the image {images.ids[block.rows[0]]!r}, whose shape is "
        f"{(height, width, channels)} where others are {engine.probed.input_shape}",
        "Pass --size.",
    )
