"""Runs a job's reducers over its images: in blocks, resumably, here or on Ray."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Generic

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Images, Picture, Rows
from shaken._data.sketches import thumbnail
from shaken._engine.blocks import read_block
from shaken._engine.choices import sample_block, seconds_a_pass
from shaken._engine.cluster import cluster
from shaken._engine.engine import Blueprint, Engine
from shaken._engine.hardware import choose_device, device_that_runs
from shaken._engine.network import Shortcuts, choose_shortcuts, trial_inputs
from shaken._engine.noise.settings import Setting
from shaken._engine.options import RunOptions
from shaken._engine.task import Found, Reducer, Saved, Task, Work, Workers, run_blocks, run_here
from shaken._models.probe import Probed
from shaken._progress import duration, say
from shaken._store.files import Arrays

_MOST_KEPT_BYTES, _MOST_KEPT_PICTURES = 2**25, 512


@dataclass(frozen=True)
class Reduced(Generic[Found]):
    rows: Rows  # of the readable images, among the job's
    unreadable: dict[int, str]  # the reasons, by row
    saved: Arrays
    reducer: Reducer[Found]

    @classmethod
    def of(cls, work: Work, reducer: Reducer[Found], rows: Rows | None) -> "Reduced[Found]":
        """`work` counts among these `rows` of the job's images."""
        saved = dict(work.saved)
        own = saved.pop("rows")
        if rows is None:
            return cls(own, work.unreadable, saved, reducer)
        unreadable = {int(rows[at]): reason for at, reason in work.unreadable.items()}
        return cls(rows[own], unreadable, saved, reducer)

    @classmethod
    def joined(
        cls, parts: Sequence["Reduced[Found]"], asked: Rows | None = None
    ) -> "Reduced[Found]":
        """In the order of the `asked` rows. A pass that no image of a block needed is NaN."""
        unreadable = {row: reason for part in parts for row, reason in part.unreadable.items()}
        read = [part for part in parts if len(part)] or parts[:1]
        rows = np.concatenate([part.rows for part in read])
        order, saved = np.argsort(rows, kind="stable"), Arrays()
        if asked is not None:
            places = np.argsort(asked)[np.searchsorted(np.sort(asked), rows)]
            order = np.argsort(places)
        examples = {name: values for part in read for name, values in part.saved.items()}
        for name, like in examples.items():
            saved[name] = np.concatenate([part.column(name, like) for part in read])[order]
        return cls(rows[order], unreadable, saved, parts[0].reducer)

    def column(self, name: str, like: Array) -> Array:
        if name in self.saved:
            return self.saved[name]
        return np.full(
            (len(self), *like.shape[1:]), np.nan if like.dtype.kind == "f" else 0, like.dtype
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def span(self) -> range:
        """The rows of one block, readable or not."""
        rows = [*self.rows.tolist(), *self.unreadable]
        return range(min(rows), max(rows) + 1)

    @property
    def hashes(self) -> Array:
        """Of each image's pixels, as the model sees them."""
        return self.saved["hashes"]

    @cached_property
    def found(self) -> Found:
        """There must be a readable image."""
        return self.reducer.read(self.saved)

    def without_invalid(self, invalid: Array) -> "Reduced[Found]":
        """Images that the clean model has no finite answer for count as unreadable."""
        if not invalid.any():
            return self
        reasons = dict.fromkeys(
            self.rows[invalid].tolist(), "the model gives NaN or infinity for it"
        )
        saved = {name: values[~invalid] for name, values in self.saved.items()}
        return replace(
            self, rows=self.rows[~invalid], unreadable=self.unreadable | reasons, saved=saved
        )


def start_engine(
    probed: Probed, seed: int, run: RunOptions, dtype: str = "fp32", quantised: bytes | None = None
) -> Engine:
    """With Ray, the device is the workers'; this machine only runs the first checks."""
    here = choose_device(None if run.ray and run.device != "cpu" else run.device)
    shortcuts = Shortcuts()
    if quantised is None:
        here = device_that_runs(probed.module, trial_inputs(probed), here)
        shortcuts = choose_shortcuts(probed)
    blueprint = Blueprint(probed, shortcuts, int(seed), dtype, run.batch_size, quantised=quantised)
    return Engine(blueprint, here)


@dataclass(frozen=True)
class Runner:
    engine: Engine
    options: RunOptions = field(default_factory=RunOptions)
    blocks: Path | None = None  # where work is saved
    one_size: bool = False  # whether an image of another input size counts as unreadable
    workers: Workers = run_here
    # The first pictures that were read, which `thumbnails` need not decode again.
    _kept: dict[tuple[int, int], Picture] = field(default_factory=dict)

    def say(self, message: str) -> None:
        say(message, self.options.progress)

    def announce(
        self, images: Images, passes: int, settings: Sequence[Setting], at_most: bool = False
    ) -> None:
        """Say how long so many passes over such images will take."""
        if not self.options.progress:
            return
        engine = self.engine
        views = sum(setting.needs_pictures for setting in settings) / max(len(settings), 1)
        expected = duration(passes * seconds_a_pass(engine, sample_block(engine, images), views))
        in_part = any(setting.reach.layers not in (None, "all") for setting in settings)
        resumed = self.blocks is not None and self.blocks.exists()
        about = "at most about" if at_most or in_part or resumed or self.options.ray else "about"
        where = f"{engine.device.type} in {engine.blueprint.dtype}"
        self.say(f"{passes:,} passes on {where}: {about} {expected}.")

    def stream(
        self,
        title: str,
        images: Images,
        reducer: Reducer[Found],
        rows: Rows | None = None,
        name: str = "",
    ) -> Iterator[Reduced[Found]]:
        """Each block's result in turn, for all images or these rows. It is saved under `name`."""
        chosen = images if rows is None else images.take(rows)
        task, saved = Task(chosen, reducer, self.options.strict, self.one_size), Saved(None, {})
        if self.blocks is not None:
            noises = {setting.key: self.engine.response(setting) for setting in reducer.settings}
            saved = Saved(self.blocks / name, noises)
        for work in run_blocks(
            self.workers, self.engine, task, saved, title, self.options.progress
        ):
            self._keep_pictures(chosen, work)
            yield Reduced.of(work, reducer, rows)

    def run(
        self,
        title: str,
        images: Images,
        reducer: Reducer[Found],
        rows: Rows | None = None,
        name: str = "",
    ) -> Reduced[Found]:
        """As `stream`, with all blocks joined in the order of `rows`."""
        return Reduced.joined(list(self.stream(title, images, reducer, rows, name)), rows)

    def _keep_pictures(self, images: Images, work: Work) -> None:
        for row, picture in zip(work.saved["rows"].tolist(), work.fitted, strict=False):
            if len(self._kept) >= min(_MOST_KEPT_BYTES // picture.nbytes, _MOST_KEPT_PICTURES):
                return
            self._kept[_source_of(images, row)] = picture.copy()

    def thumbnails(self, images: Images, rows: Iterable[int], side: int = 224) -> dict[str, bytes]:
        """What the model saw, by the images' ids. One at a time, so memory stays small."""
        pictures, preprocess = {}, self.engine.probed.preprocess
        for row in sorted(set(rows)):
            if (kept := self._kept.get(_source_of(images, row))) is not None:
                pictures[images.ids[row]] = thumbnail(kept, side)
                continue
            for picture in read_block(images, [row], preprocess, views=False, strict=False).fitted:
                pictures[images.ids[row]] = thumbnail(picture, side)
        return pictures


def _source_of(images: Images, row: int) -> tuple[int, int]:
    """The same for a picture in any subset of its data."""
    return id(images.pictures), int(images.rows[row])


@contextmanager
def running(
    engine: Engine, options: RunOptions, blocks: Path | None, one_size: bool = False
) -> Iterator[Runner]:
    """A runner, on the cluster that `options` names, if any."""
    on_ray = options.ray and cluster(options.ray, options.device)
    with on_ray or nullcontext(run_here) as workers:
        yield Runner(engine, options, blocks, one_size, workers)
