"""Takes a task's blocks in turn, and saves their work, from which a job resumes."""

import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from shaken._engine.engine import Engine
from shaken._engine.hardware import block_size
from shaken._engine.task import Task, Work
from shaken._errors import warn
from shaken._progress import progress_bar
from shaken._store.behaviour import Response
from shaken._store.files import Arrays, encoded, read_arrays, write_arrays

_FILE = re.compile(r"(\d+)-(\d+)\.safetensors")
_NOISES = "noises"


class Saved:
    """Without a folder nothing is kept. `noises` is what each setting does, by its key."""

    def __init__(self, folder: Path | None, noises: Mapping[str, Response]) -> None:
        self._folder, self._noises = folder, noises
        self._stored: dict[int, set[str]] = {}  # the names on disk, by a block's first row
        self._other_noises: dict[int, dict[str, Response]] = {}
        names = [path.name for path in folder.iterdir()] if folder and folder.is_dir() else []
        found = filter(None, map(_FILE.fullmatch, names))
        self._spans = sorted((range(int(m[1]), int(m[2])) for m in found), key=len)

    def _path(self, span: range) -> Path:
        assert self._folder is not None
        return self._folder / f"{span.start}-{span.stop}.safetensors"

    def open(self, span: range) -> Work:
        """The work from `span`'s first row on. It ends early where the saved block does."""
        saved = next((each for each in self._spans if span.start in each), None)
        found = None if saved is None else read_arrays(self._path(saved))
        if saved is None or found is None:
            if saved is not None:
                warn(f"{self._path(saved)} is damaged, so that work is done again.")
            work = Work(span, {}, {})
        else:
            state, has_checksum = found
            self._drop_other_noises(span.start, state)
            work = Work(saved, state, {}, unverified=not has_checksum)
            work = work.part(range(span.start, min(span.stop, saved.stop)))
        self._stored[span.start] = set(work.saved)
        return work

    def _drop_other_noises(self, start: int, state: Arrays) -> None:
        """A key covers only what a noise's attributes show of it."""
        if _NOISES not in state:
            return
        stored = msgspec.json.decode(state.pop(_NOISES).tobytes(), type=dict[str, Response])
        changed = {
            key for key, now in self._noises.items() if not stored.get(key, now).matches(now)
        }
        for name in list(state) if changed else ():
            if name.partition("/")[0] in changed:
                del state[name]
        self._other_noises[start] = stored

    def write(self, work: Work) -> None:
        start = work.span.start
        if self._folder is not None and set(work.saved) != self._stored[start]:
            noises = encoded({**self._other_noises.get(start, {}), **self._noises})
            write_arrays(self._path(work.span), work.saved | {_NOISES: np.frombuffer(noises, "u1")})
            self._stored[start] = set(work.saved)
        if work.finished:
            del self._stored[start]
            self._other_noises.pop(start, None)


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
