"""A task's blocks, from files to a reducer's numbers, and the saved work from which it resumes."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import numpy as np

from shaken._data.images import Images, Picture
from shaken._engine.blocks import Block, read_block
from shaken._engine.engine import Engine
from shaken._engine.hardware import block_size
from shaken._engine.noise.settings import Setting
from shaken._errors import ShakenError, explained, warn
from shaken._progress import progress_bar
from shaken._store.files import Arrays, encoded, read_arrays, write_arrays
from shaken._store.identity import Response

SECONDS_BETWEEN_SAVES = 10.0
_FILE = re.compile(r"(\d+)-(\d+)\.safetensors")
_NOISES = "noises"
_IMAGES_CHECKED = 8


Found = TypeVar("Found", covariant=True)


class Reducer(ABC, Generic[Found]):
    """Turns a block's passes into a few numbers an image.

    It saves them as named arrays, with a row for each image. Only the reducer knows those names.
    """

    settings: Sequence[Setting]

    @property
    def needs_pictures(self) -> bool:
        return any(setting.needs_pictures for setting in self.settings)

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
            views=self.reducer.needs_pictures,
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
