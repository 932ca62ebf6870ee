"""Runs a job's reducer over all blocks, and saves its work so that it can resume."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from shaken._data.images import Images
from shaken._engine.blocks import Block, read_block
from shaken._engine.engine import Engine
from shaken._engine.sizes import block_size
from shaken._errors import ShakenError
from shaken._progress import progress_bar
from shaken._store.files import Arrays, read_arrays, write_arrays

SECONDS_BETWEEN_SAVES = 10.0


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


class Saved:
    """The blocks on disk. Without a folder nothing is kept."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._stored: dict[range, set[str]] = {}

    def _path(self, span: range) -> Path | None:
        return self._folder and self._folder / f"{span.start}-{span.stop}.safetensors"

    def open(self, span: range) -> Work:
        path = self._path(span)
        work = Work(span, read_arrays(path) if path and path.exists() else {}, {})
        self._stored[span] = set(work.state)
        return work

    def write(self, work: Work) -> None:
        path = self._path(work.span)
        if path and set(work.state) != self._stored[work.span]:
            write_arrays(path, work.state)
            self._stored[work.span] = set(work.state)
        if work.finished:
            del self._stored[work.span]


Report = Callable[[Work], None]
Workers = Callable[[Engine, Task, Sequence[range], Saved, Report], Any]


def run_here(
    engine: Engine, task: Task, spans: Sequence[range], saved: Saved, report: Report
) -> Iterator[Work]:
    with ThreadPoolExecutor(1) as reader:
        block = task.read(engine, spans[0])
        for at, span in enumerate(spans, 1):
            following = reader.submit(task.read, engine, spans[at]) if at < len(spans) else None
            work, last_saved = saved.open(span), time.monotonic()
            for _ in task.steps(engine, block, work):
                report(work)
                if time.monotonic() - last_saved > SECONDS_BETWEEN_SAVES:
                    saved.write(work)
                    last_saved = time.monotonic()
            saved.write(work)
            report(work)
            yield work
            block = following.result() if following else block


@dataclass(frozen=True)
class Runner:
    engine: Engine
    workers: Workers = run_here
    strict: bool = False
    progress: bool = False

    def run(
        self, title: str, images: Images, reducer: Reducer, folder: Path | None = None
    ) -> Iterator[Work]:
        """Each block's finished work, in the order of the images."""
        size = block_size(self.engine.probed)
        spans = [range(at, min(at + size, len(images))) for at in range(0, len(images), size)]
        shown: dict[range, float] = {}
        with progress_bar(title, len(images), self.progress) as advance:

            def report(work: Work) -> None:
                advance((work.share - shown.get(work.span, 0)) * len(work.span))
                shown[work.span] = work.share

            task = Task(images, reducer, self.strict)
            with closing(self.workers(self.engine, task, spans, Saved(folder), report)) as works:
                yield from works


def gather(works: Iterator[Work]) -> tuple[Arrays, dict[int, str]]:
    """All blocks' arrays joined, and the reasons of the rows that are missing from them."""
    parts: dict[str, list[Any]] = {}
    unreadable, blocks = dict[int, str](), 0
    for work in works:
        unreadable |= work.unreadable
        if len(work.state["rows"]):
            blocks += 1
            for name, values in work.state.items():
                parts.setdefault(name, []).append(values)
    # An earlier, unfinished request may have left arrays in some blocks only.
    whole = [name for name, values in parts.items() if len(values) == blocks]
    return {name: np.concatenate(parts.pop(name)) for name in whole}, unreadable
