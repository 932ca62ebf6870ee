"""Takes a task's blocks in turn, and saves their work as it goes."""

import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from shaken._engine.engine import Engine
from shaken._engine.sizes import block_size
from shaken._engine.task import Task, Work
from shaken._progress import progress_bar
from shaken._run.saved_blocks import Saved

SECONDS_BETWEEN_SAVES = 10.0


Report = Callable[[Work], None]
Workers = Callable[[Engine, Task, Saved, Report], Generator[Work, None, None]]


def span_from(start: int, engine: Engine, task: Task) -> range:
    """To the end of the block that `start` lies in. Large images cut a block into several."""
    size = block_size(engine.probed)
    return range(start, min(start // size * size + size, len(task.images)))


def run_here(
    engine: Engine, task: Task, saved: Saved, report: Report
) -> Generator[Work, None, None]:
    with ThreadPoolExecutor(1) as reader:
        block, work = task.read(engine, saved.open(span_from(0, engine, task)))
        while True:
            rest = span_from(work.span.stop, engine, task)
            following = reader.submit(task.read, engine, saved.open(rest)) if rest else None
            last_saved = time.monotonic()
            for _ in task.steps(engine, block, work):
                report(work)
                if time.monotonic() - last_saved > SECONDS_BETWEEN_SAVES:
                    saved.write(work)
                    last_saved = time.monotonic()
            saved.write(work)
            report(work)
            yield replace(work, fitted=block.fitted)
            if following is None:
                return
            block, work = following.result()


def run_blocks(
    workers: Workers, engine: Engine, task: Task, saved: Saved, title: str, progress: bool
) -> Iterator[Work]:
    """Each block's finished work, in the order of the images."""
    shown: dict[range, float] = {}
    with progress_bar(title, len(task.images), progress) as advance:

        def report(work: Work) -> None:
            advance((work.share - shown.get(work.span, 0)) * len(work.span))
            shown[work.span] = work.share

        with closing(workers(engine, task, saved, report)) as works:
            yield from works
