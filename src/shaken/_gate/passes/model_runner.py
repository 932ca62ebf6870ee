"""Runs a gate's policy on its model, for a triage or for any number of threads."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Images, Picture, name_unreadable
from shaken._data.open import open_images
from shaken._data.sketches import picture_id
from shaken._engine.blocks import Block, read_block
from shaken._engine.engine import Engine
from shaken._engine.options import RunOptions
from shaken._engine.runner import Runner, running, start_engine
from shaken._engine.task import blaming_the_size
from shaken._errors import ShakenError, warn
from shaken._gate.passes.reducers import FollowPolicy
from shaken._gate.policy.policy import Predictions
from shaken._gate.records import GateRecord
from shaken._gate.stored import StoredGate
from shaken._models.loaded import Loaded
from shaken._store.run_records import FastPath
from shaken._train.inputs import in_blocks

_FEW_IMAGES, _PASSES_OF_A_SERVICE = 8, 20_000
_IMAGES_CHECKED = 16


@dataclass(eq=False)
class ModelRunner:
    engine: Engine
    reducer: FollowPolicy
    record: GateRecord
    # For `learn`, and without a second copy of the weights. It stays in this process,
    # and an 8-bit graph is opened without it.
    loaded: Loaded | None = None
    fast_paths: list[FastPath] = field(init=False)

    def __post_init__(self) -> None:
        self.loaded = self.loaded and replace(self.loaded, module=self.engine.probed.module)
        self.fast_paths = self.engine.fast_paths(self.reducer.settings)
        self._lock = threading.Lock()  # an engine has one working copy of the weights
        self._batcher, self._serves = DynamicBatcher(self.predict_block), False

    def __reduce__(self) -> tuple[object, ...]:
        """For a service's worker processes, each of which needs its own locks."""
        return ModelRunner, (self.engine, self.reducer, self.record)

    def for_gate(self, gate: StoredGate) -> "ModelRunner":
        engine = Engine(self.engine.blueprint, self.engine.device)
        return ModelRunner(engine, self.reducer, gate.record, self.loaded)

    def moved(self, run: RunOptions) -> "ModelRunner":
        if run.batch_size is None and run.device in (None, self.engine.device.type):
            return self
        plan = self.engine.blueprint
        engine = start_engine(plan.probed, plan.seed, run, plan.dtype, plan.quantised)
        return ModelRunner(engine, self.reducer, self.record, self.loaded)

    @property
    def one_size(self) -> bool:
        return not self.record.model.any_size

    def open(self, given: object, group: object = None) -> Images:
        """One image or many."""
        shape = tuple(getattr(given, "shape", ()))
        in_colour = self.engine.probed.preprocess.channels == 3
        one_colour_image = len(shape) == 3 and (shape[2] == 3 or (in_colour and shape[0] == 3))
        return open_images([given] if len(shape) == 2 or one_colour_image else given, labels="none")

    def predict(self, images: Images) -> tuple[Predictions, dict[str, str]]:
        """With the unreadable images and their reasons. A few share passes with other callers'."""
        if len(images) > self.engine.batch_size:
            return self._in_blocks(Runner(self.engine, one_size=self.one_size), images)
        self._prepare(images, alone=len(images) < _FEW_IMAGES)
        probed, rows, unreadable = self.engine.probed, range(len(images)), dict[int, str]()
        predictions = self.reducer.policy.unread(len(images))
        while rows:
            block = read_block(
                images,
                rows,
                probed.preprocess,
                views=self.reducer.needs_pictures,
                strict=False,
                only_shape=probed.input_shape if self.one_size else None,
                device=self.engine.device,
            )
            if len(block):
                with blaming_the_size(self.engine, images, block):
                    predictions[block.rows] = self._batcher(block)
            rows, unreadable = rows[block.rows_read :], unreadable | block.unreadable
        return predictions, name_unreadable(images, unreadable)

    def predict_for_review(
        self, images: Images, run: RunOptions, blocks: Path | None
    ) -> tuple[Predictions, dict[str, str]]:
        """As a job that saves its `blocks`."""
        with running(self.engine, run, blocks, self.one_size) as runner:
            runner.say(str(self.engine.probed.preprocess.to_record()))
            return self._in_blocks(runner, images)

    def _in_blocks(self, runner: Runner, images: Images) -> tuple[Predictions, dict[str, str]]:
        self._prepare(images, alone=False)
        policy, unreadable = self.reducer.policy, dict[int, str]()
        predictions = policy.unread(len(images))
        with self._lock:
            for block in runner.stream("Deciding", images, self.reducer):
                if len(block):
                    predictions[block.rows] = policy(block.found)
                unreadable |= block.unreadable
        return predictions, name_unreadable(images, unreadable)

    def classes(self, images: Images) -> tuple[str, ...]:
        return self.record.model.nodes.ids

    def picture_ids(self, images: Images, predictions: Predictions) -> Array:
        return np.array([picture_id(images, row) for row in range(len(images))])

    def hashes(self, images: Images) -> Iterable[tuple[int, int]]:
        """Each readable image's row, with the hash of what the model gets of it."""
        for block in in_blocks(images, self.engine.probed.preprocess, strict=False):
            yield from zip(block.rows.tolist(), block.hashes.view(np.int64).tolist(), strict=True)

    def thumbnails(self, images: Images, names: Iterable[str]) -> dict[str, bytes]:
        return Runner(self.engine).thumbnails(images, map(images.ids.index, names))

    def standardised(self, picture: Picture) -> Picture:
        """With values from 0 to 1, however the model's images are stored."""
        return self.engine.probed.preprocess.standardise(np.nan_to_num(picture))

    def predict_block(self, block: Block) -> Predictions:
        policy = self.reducer.policy
        with self._lock:
            runtime = self.reducer.runtime(self.engine, block)
            return policy(policy.begin(runtime), runtime)

    def _prepare(self, images: Images, alone: bool) -> None:
        """A call with a few images `alone` is taken for the first of a service's many."""
        self._check_range(images)
        if not self.one_size:
            self._check_size(images)
        if alone and self._serves:
            return
        expected = len(images) * self.record.facts.passes_per_image
        with self._lock:
            self.engine.expect(
                _PASSES_OF_A_SERVICE if alone else expected, self.reducer.taps, alone
            )
            self.fast_paths = self.engine.fast_paths(self.reducer.settings)
            self._serves |= alone

    def _check_size(self, images: Images) -> None:
        probed = self.engine.probed
        if probed.preprocess.size is None:
            height, width, _ = probed.input_shape
            first = images.readable(range(min(len(images), _IMAGES_CHECKED)))
            if any(picture.shape[:2] != (height, width) for picture in first):
                warn(f"The guarantee holds only for images of the size {height} × {width}.")

    def _check_range(self, images: Images) -> None:
        if self.engine.probed.preprocess.input_is_normalised:
            first = images.readable(range(min(len(images), _IMAGES_CHECKED)))
            if first and all(p.dtype != np.uint8 and 0 <= p.min() <= p.max() <= 1 for p in first):
                message = (
                    "The gate was calibrated on normalised floats and reads these as such, but "
                    "they lie in [0, 1]. Normalise them as in calibration, or pass uint8 images."
                )
                if len(first) > 1:  # one flat picture may well lie there
                    raise ShakenError(message)
                warn(message)


@dataclass(eq=False)
class _Caller:
    block: Block
    predictions: Predictions | None = None


class DynamicBatcher:
    """It waits for nobody to come. Whoever gets the engine next takes all that are waiting."""

    def __init__(self, predict: Callable[[Block], Predictions]) -> None:
        self._predict = predict
        self._waiting: list[_Caller] = []
        self._busy, self._changed = False, threading.Condition()

    def __call__(self, block: Block) -> Predictions:
        call, shape = _Caller(block), block.pixels.shape[1:]
        with self._changed:
            self._waiting.append(call)
            self._changed.wait_for(lambda: call.predictions is not None or not self._busy)
            if call.predictions is not None:
                return call.predictions
            others = [each for each in self._waiting if each is not call]
            sharing = [each for each in others if each.block.pixels.shape[1:] == shape]
            self._waiting, self._busy = [each for each in others if each not in sharing], True
        try:
            if sharing:
                self._together([call, *sharing])
            return self._predict(block) if call.predictions is None else call.predictions
        finally:
            with self._changed:
                self._busy = False
                self._changed.notify_all()

    def _together(self, calls: Sequence[_Caller]) -> None:
        """If it fails, each runs alone, so that an error reaches only the caller of that image."""
        try:
            predictions = self._predict(Block.joined([call.block for call in calls]))
        except Exception:  # the model's own code may fail in any way
            return
        start = 0
        for call in calls:
            call.predictions = predictions[start : start + len(call.block)]
            start += len(call.block)
