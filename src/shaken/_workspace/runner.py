"""Runs a job's reducer over all blocks, and saves its work so that it can resume."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from shaken._engine.engine import Engine
from shaken._engine.sizes import block_size
from shaken._engine.task import Task, Work
from shaken._progress import progress_bar
from shaken._stats import Array
from shaken._store.files import Arrays, read_arrays, write_arrays

SECONDS_BETWEEN_SAVES = 10.0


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
Workers = Callable[[Engine, Task, Sequence[range], Saved, Report], Generator[Work, None, None]]


def run_here(
    engine: Engine, task: Task, spans: Sequence[range], saved: Saved, report: Report
) -> Generator[Work, None, None]:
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


def run_blocks(
    workers: Workers, engine: Engine, task: Task, folder: Path | None, title: str, progress: bool
) -> Iterator[Work]:
    """Each block's finished work, in the order of the images."""
    size, count = block_size(engine.probed), len(task.images)
    spans = [range(at, min(at + size, count)) for at in range(0, count, size)]
    shown: dict[range, float] = {}
    with progress_bar(title, count, progress) as advance:

        def report(work: Work) -> None:
            advance((work.share - shown.get(work.span, 0)) * len(work.span))
            shown[work.span] = work.share

        with closing(workers(engine, task, spans, Saved(folder), report)) as works:
            yield from works


def gather(works: Iterator[Work]) -> Arrays:
    """All blocks' arrays joined."""
    parts: dict[str, list[Array]] = {}
    blocks = 0
    for work in works:
        if len(work.state["rows"]):
            blocks += 1
            for name, values in work.state.items():
                parts.setdefault(name, []).append(values)
    # An earlier, unfinished request may have left arrays in some blocks only.
    whole = [name for name, values in parts.items() if len(values) == blocks]
    return {name: np.concatenate(parts.pop(name)) for name in whole}
