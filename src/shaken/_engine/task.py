"""One block's way from files to a reducer's numbers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from shaken._data.images import Images
from shaken._engine.blocks import Block, read_block
from shaken._engine.engine import Engine
from shaken._errors import ShakenError
from shaken._store.files import Arrays


class Reducer(Protocol):
    """Turns a block's passes into a few numbers an image."""

    @property
    def needs_pictures(self) -> bool: ...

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


@dataclass(frozen=True)
class Task:
    images: Images
    reducer: Reducer
    strict: bool

    def read(self, engine: Engine, span: range) -> Block:
        preprocess, views = engine.probed.preprocess, self.reducer.needs_pictures
        return read_block(self.images, span, preprocess, views=views, strict=self.strict)

    def steps(self, engine: Engine, block: Block, work: Work) -> Iterator[None]:
        state, hashes = work.state, block.hashes.view(np.int64)
        if not np.array_equal(state.setdefault("hashes", hashes), hashes):
            first, last = self.images.ids[work.span[0]], self.images.ids[work.span[-1]]
            raise ShakenError(
                f"An image from {first} to {last} has changed since the saved work was done. "
                "Delete that work, or write to another place."
            )
        state["rows"], work.unreadable = block.rows, block.unreadable
        if len(block):
            for work.share in self.reducer(engine, block, state):
                yield
        work.share, work.finished = 1.0, True
