"""One block's way from files to a reducer's numbers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from shaken._data.images import Images, Picture
from shaken._engine.blocks import Block, read_block
from shaken._engine.engine import Engine
from shaken._errors import ShakenError, explained
from shaken._noise.settings import Setting, need_pictures
from shaken._store.files import Arrays

_IMAGES_CHECKED = 8


class Reducer(ABC):
    """Turns a block's passes into a few numbers an image."""

    settings: Sequence[Setting]

    @property
    def needs_pictures(self) -> bool:
        return need_pictures(self.settings)

    def bytes_an_image(self, classes: int) -> int:
        """What it holds while it works on a block, if that can be much."""
        return 0

    @abstractmethod
    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        """Add to `state` what it lacks. Yield the share done wherever `state` may be saved."""


@dataclass
class Work:
    """One block's results. `state` holds its readable `rows`, their `hashes`, and the reducer's."""

    span: range
    state: Arrays
    unreadable: dict[int, str]
    share: float = 0.0
    finished: bool = False
    needs_a_check: bool = False  # it is from format 1, which knew a model by its weights alone
    fitted: Sequence[Picture] = ()  # the model's view of `rows`, if they were read in this process

    def part(self, span: range) -> "Work":
        if span == self.span or not self.state:
            return replace(self, span=span)
        inside = (span.start <= self.state["rows"]) & (self.state["rows"] < span.stop)
        return replace(self, span=span, state={k: v[inside] for k, v in self.state.items()})


@dataclass(frozen=True)
class Task:
    images: Images
    reducer: Reducer
    strict: bool
    one_size: bool = False  # whether an image of another input size counts as unreadable

    def read(self, engine: Engine, work: Work) -> tuple[Block, Work]:
        """With the part of the work that the block had room for."""
        probed = engine.probed
        block = read_block(
            self.images,
            work.span,
            probed.preprocess,
            views=self.reducer.needs_pictures,
            strict=self.strict,
            only_shape=probed.input_shape if self.one_size else None,
            bytes_an_image=self.reducer.bytes_an_image(probed.reading.count),
            device=engine.device,
        )
        _ = block.cutter  # its copy to the device is part of reading
        return block, work.part(work.span[: block.rows_read])

    def begin(self, block: Block, work: Work) -> None:
        state, hashes = work.state, block.hashes.view(np.int64)
        if not np.array_equal(state.setdefault("hashes", hashes), hashes):
            first, last = self.images.ids[work.span[0]], self.images.ids[work.span[-1]]
            raise ShakenError(
                f"An image from {first} to {last} has changed since the saved work was done. "
                "Delete that work, or write to another place."
            )
        state["rows"], work.unreadable = block.rows, block.unreadable

    def steps(self, engine: Engine, block: Block, work: Work) -> Iterator[None]:
        self.begin(block, work)
        if len(block):
            if work.needs_a_check:
                self._check(engine, block, work)
            with self._blaming_the_size(engine, block):
                for share in self.reducer(engine, block, work.state):
                    work.share = share
                    yield
        work.share, work.finished = 1.0, True

    def _blaming_the_size(self, engine: Engine, block: Block) -> AbstractContextManager[None]:
        """A model that states no size may still take only one."""
        channels, height, width = block.pixels.shape[1:]
        if (height, width, channels) == engine.probed.input_shape:
            return nullcontext()
        return explained(
            f"The model fails on the image {self.images.ids[block.rows[0]]!r}, whose shape is "
            f"{(height, width, channels)} where others are {engine.probed.input_shape}",
            "Pass --size.",
        )

    def _check(self, engine: Engine, block: Block, work: Work) -> None:
        """The first pass over a few images must give what was saved."""
        few, again = np.arange(min(len(block), _IMAGES_CHECKED)), Arrays()
        next(self.reducer(engine, block.take(few), again), None)
        for name in again.keys() & work.state.keys():
            close = np.isclose(again[name], work.state[name][few], 0.02, 0.02, equal_nan=True)
            if close.mean() < 0.75:
                raise ShakenError(
                    "The model no longer gives the answers that the saved work holds. Delete that "
                    "work, or write to another place."
                )
        work.needs_a_check = False
