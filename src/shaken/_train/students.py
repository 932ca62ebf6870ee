"""The ways of learning from a growing set of labels. Each is asked in the same way."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from shaken._arrays import Array
from shaken._data.images import Images, Labels, Rows
from shaken._data.sketches import Sketches
from shaken._engine.blocks import Block
from shaken._engine.choices import choose_precision
from shaken._engine.engine import Cell, Engine
from shaken._engine.hardware import choose_device, has_fast_bf16
from shaken._engine.inputs import probe_on
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._engine.noise.keys import SAMPLER
from shaken._engine.noise.settings import Setting
from shaken._engine.options import RunOptions
from shaken._engine.runner import Runner, start_engine
from shaken._engine.task import Reducer
from shaken._errors import ShakenError
from shaken._models.sources.loaded import Loaded
from shaken._models.taps import FEATURES, LOGITS
from shaken._store.files import Arrays
from shaken._store.manifest import MANIFEST
from shaken._store.model import TRAINING_IMAGES, WEIGHTS, Training
from shaken._train.inputs import compact_pixels, stored_inputs
from shaken._train.learner import Learner, TrainingOptions

_LEAST_MULTIPLICATIONS_FOR_BF16 = 2e7
_MOST_FEATURES = 2048
_BATCH = 32
_MOST_EPOCHS, _USUAL_EPOCHS = 40, 5
_SHARE_WITH_VIEWS = 0.2  # the least sure images get more views
_LENGTH_OF_FEATURES = 20  # sets how hard it is pulled
_MOST_STEPS = 300


class Seen(NamedTuple):
    """Of some images. One that can't be read or gets no finite answer is all zeros."""

    probabilities: Array
    features: Array


@dataclass(frozen=True)
class _Pooling(Reducer[Seen]):
    settings: Sequence[Setting]  # the views; without any, the clean pass and its features

    def __call__(self, engine: Engine, block: Block, saved: Arrays) -> Iterator[float]:
        if self.settings:
            logits = [each for _, each in engine.run(block, list(map(Cell, self.settings)))]
            features = logits[0][:, :0]
        else:
            outputs = engine.inspect(block, Cell(), {FEATURES} if has_features(engine) else ())
            logits = [outputs[LOGITS]]
            features = outputs.get(FEATURES, logits[0].log_softmax(1).clamp(-30))
        pooled = torch.stack(logits).float().softmax(2).mean(0)
        saved["probabilities"] = pooled.nan_to_num().cpu().numpy()
        saved["features"] = features.half().nan_to_num().cpu().numpy()
        yield 1.0

    def read(self, saved: Arrays) -> Seen:
        return Seen(saved["probabilities"], saved["features"])


def has_features(engine: Engine) -> bool:
    """If not, its outputs serve as its features."""
    taps = engine.probed.taps
    return FEATURES in taps and taps[FEATURES].width <= _MOST_FEATURES


class Passes:
    def __init__(self, model: Loaded, images: Images, run: RunOptions) -> None:
        self._images = replace(images, labels=None)
        probed = probe_on(model, self._images, SAMPLER, progress=False)
        self.engine = start_engine(probed, 0, run)
        is_large = probed.multiplications >= _LEAST_MULTIPLICATIONS_FOR_BF16
        if run.dtype == "bf16" or (
            run.dtype == "auto" and is_large and has_fast_bf16(self.engine.device)
        ):
            with suppress(ShakenError):  # an exported model runs in no other precision
                self.engine = choose_precision(self.engine, self._images, [], "bf16")[0]
        self._runner = Runner(self.engine, replace(run, progress=False))

    def __call__(self, rows: Rows, views: Sequence[str] = ()) -> Seen:
        pooling = _Pooling([Setting(FIXED_VIEWS[name], 1.0) for name in views])
        order, whole = np.argsort(rows), None  # files are read fastest in their own order
        for block in self._runner.stream("", self._images.take(rows[order]), pooling):
            if len(block):
                whole = whole or Seen(
                    *(np.zeros((len(rows), p.shape[1]), p.dtype) for p in block.found)
                )
                for column, part in zip(whole, block.found, strict=True):
                    column[order[block.rows]] = part
        if whole is None:
            raise ShakenError("The images can no longer be read. Check the files.")
        return whole


@dataclass(frozen=True)
class Examples:
    images: Images  # all, with or without a label
    rows: Rows
    codes: Rows  # for each of the rows, an index into `names`
    names: tuple[str, ...]

    @property
    def labelled(self) -> Images:
        labels = Labels(self.codes, self.names, np.zeros(len(self.rows), bool))
        return replace(self.images.take(self.rows), labels=labels)


class Student(ABC):
    name: str

    def __init__(self, model: Loaded, images: Images, run: RunOptions, seed: int) -> None:
        self._model, self._images, self._run, self._seed = model, images, run, seed

    @abstractmethod
    def learn(self, examples: Examples) -> None: ...

    @abstractmethod
    def look(self, rows: Rows) -> Seen:
        """With a probability for each of the latest examples' classes."""

    @abstractmethod
    def trained(self) -> tuple[Learner, Training] | None:
        """What can be saved as a model, if anything."""

    def save(self, folder: Path, rows: Rows, sketches: Sketches) -> None:
        """`rows` are those that it was trained on."""
        if (found := self.trained()) is None:
            discard_model(folder)
            return
        learner, training = found
        learner.trained_on = self._model.trained_on.extended(sketches[rows])
        learner.save(folder, training)

    def _learner(self, start: Loaded, examples: Examples, epochs: int, head_only: bool) -> Learner:
        self._seed += 1
        options = TrainingOptions(epochs, head_only, None, None, None, self._run.dtype, self._seed)
        device = choose_device(self._run.device)
        return Learner(start, examples.labelled, options, {"classes": examples.names}, device)


class Unchanged(Student):
    """The user's model as it is."""

    name = "the given model"

    @cached_property
    def passes(self) -> Passes:
        return Passes(self._model, self._images, self._run)

    def learn(self, examples: Examples) -> None:
        known = self.passes.engine.probed.reading.names.find(examples.names)
        self._outputs = np.array([known.get(name, -1) for name in examples.names])

    def look(self, rows: Rows) -> Seen:
        seen = self.passes(rows)
        own = np.where(self._outputs >= 0, seen.probabilities[:, self._outputs], 0) + 1e-30
        return Seen(own / own.sum(1, keepdims=True), seen.features)

    def trained(self) -> None:
        return None


class NewHead(Student):
    """A logistic regression on the frozen model's features, each of which is computed once."""

    name = "a new head"

    def __init__(
        self, passes: Passes, model: Loaded, images: Images, run: RunOptions, seed: int
    ) -> None:
        super().__init__(model, images, run, seed)
        self._passes, self._known = passes, np.zeros(len(images), bool)
        self._features: Array | None = None

    @property
    def _head(self) -> torch.nn.Module | None:
        probed, is_tapped = self._passes.engine.probed, has_features(self._passes.engine)
        return probed.module.get_submodule(probed.taps[FEATURES].layer) if is_tapped else None

    @property
    def can_be_saved(self) -> bool:
        return isinstance(self._head, torch.nn.Linear | torch.nn.Conv2d)

    def _features_of(self, rows: Rows) -> Array:
        if len(lacking := rows[~self._known[rows]]):
            found = self._passes(lacking).features
            if self._features is None:
                self._features = np.zeros((len(self._images), found.shape[1]), found.dtype)
            self._features[lacking], self._known[lacking] = found, True
        assert self._features is not None
        return np.asarray(self._features[rows], np.float32)

    def learn(self, examples: Examples) -> None:
        features = self._features_of(examples.rows)
        own, has_bias = self._own_head(examples.names), getattr(self._head, "bias", 0) is not None
        weights, biases = fit_head(features, examples.codes, *own, has_bias)
        self._examples, self._weights, self._biases = examples, weights, biases

    def _own_head(self, names: tuple[str, ...]) -> tuple[Array, Array]:
        """The model's weights and bias for each of these classes, or zeros for a new one."""
        assert self._features is not None
        probed, width = self._passes.engine.probed, self._features.shape[1]
        weights, biases = np.zeros((len(names), width)), np.zeros(len(names))
        known = {} if self._model.classes is None else self._model.classes.find(names)
        rows, outputs = [names.index(name) for name in known], list(known.values())
        if known and self._head is not None:
            own = [each.detach().double().cpu().numpy() for each in self._head.parameters()]
            if own[0].size == probed.reading.count * width:
                weights[rows] = own[0].reshape(-1, width)[outputs]
                biases[rows] = own[1][outputs] if len(own) > 1 else 0
        return weights, biases

    def look(self, rows: Rows) -> Seen:
        features = self._features_of(rows)
        return Seen(softmax(features @ self._weights.T + self._biases, 1), features)

    def trained(self) -> tuple[Learner, Training] | None:
        if not self.can_be_saved:
            return None
        learner = self._learner(self._model, self._examples, 1, head_only=True)
        head = learner.head
        if not isinstance(head, torch.nn.Linear | torch.nn.Conv2d):
            return None
        head.weight.data = torch.from_numpy(self._weights).view_as(head.weight)
        if head.bias is not None:
            head.bias.data = torch.from_numpy(self._biases).float()
        rows, codes = self._examples.rows, self._examples.codes
        loss = -np.log(self.look(rows).probabilities[np.arange(len(rows)), codes] + 1e-30).mean()
        return learner, Training("", len(rows), {}, [float(loss)])


class TunedNetwork(Student):
    """The whole network, which goes on in each round from where it was."""

    name = "the tuned network"

    def __init__(
        self, model: Loaded, images: Images, run: RunOptions, seed: int, steps: tuple[int, int]
    ) -> None:
        """`steps` are the fewest and the most of a round."""
        super().__init__(model, images, run, seed)
        self._steps, self._start = steps, model

    def forget(self) -> None:
        """So that it can be rated on labels that it once learnt from."""
        self._start = self._model

    def learn(self, examples: Examples) -> None:
        batches = -(-len(examples.rows) // _BATCH)
        steps = np.clip(_USUAL_EPOCHS * batches, *self._steps)
        epochs = int(np.clip(round(steps / batches), 1, _MOST_EPOCHS))
        learner = self._learner(self._start, examples, epochs, head_only=False)
        preprocess = learner.loaded.preprocess
        with stored_inputs(examples.labelled, preprocess, compact_pixels, False, False) as inputs:
            self._result = learner, learner.learn(inputs, "", None, False, False)
        self._start = replace(learner.loaded, classes=learner.classes)
        self._passes = Passes(self._start, self._images, self._run)

    @property
    def _views(self) -> list[str]:
        """Of the kinds that it was trained under."""
        recipe, shape = self._result[0].recipe, self._passes.engine.probed.input_shape
        names = ["shift(1,1)", "zoom-in", "shift(-2,2)"]
        if recipe.mirror:
            names = ["mirror", "shift(1,1)", "mirror+zoom-in"]
        if recipe.turns:
            names = ["turn-180", "mirror+turn-270", "mirror+shift(-1,1)"]
        return [name for name in names if FIXED_VIEWS[name].fits(*shape[:2])]

    def look(self, rows: Rows) -> Seen:
        seen, views = self._passes(rows), self._views
        unsure = np.argsort(margins_of(seen.probabilities))[
            : math.ceil(_SHARE_WITH_VIEWS * len(rows))
        ]
        if views:
            pooled = len(views) * self._passes(rows[unsure], views).probabilities
            seen.probabilities[unsure] = (seen.probabilities[unsure] + pooled) / (1 + len(views))
        return seen

    def trained(self) -> tuple[Learner, Training]:
        return self._result


def discard_model(folder: Path) -> None:
    """An earlier round's must not pass for the one that gave the labels."""
    for name in (MANIFEST, WEIGHTS, TRAINING_IMAGES):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def margins_of(probabilities: Array) -> Array:
    """The log of the likeliest class's probability over the next one's."""
    second, first = np.log(np.partition(probabilities, -2, 1)[:, -2:] + 1e-30).T
    return np.asarray(first - second, np.float32)


def fit_head(
    features: Array, codes: Array, weights: Array, biases: Array, has_bias: bool = True
) -> tuple[Array, Array]:
    """New weights and biases: the earlier ones at a fitted temperature, and a change to them."""
    features = features.astype(np.float64)
    centre, earlier = has_bias * features.mean(0), features @ weights.T + biases
    scale = _LENGTH_OF_FEATURES / max(np.sqrt(features.var(0).sum()), 1e-12)
    inputs = np.hstack([(features - centre) * scale, np.full((len(features), 1), has_bias)])
    rows, shape = np.arange(len(codes)), (len(biases), inputs.shape[1])

    def loss(values: Array) -> tuple[float, Array]:
        trust, change = values[0], values[1:].reshape(shape)
        log_p = log_softmax(trust * earlier + inputs @ change.T, 1)
        residual = np.exp(log_p)
        residual[rows, codes] -= 1
        slopes = np.append(np.sum(residual * earlier), residual.T @ inputs)
        moved = values - start
        return moved @ moved / 2 - log_p[rows, codes].sum(), slopes + moved

    start = np.append(1.0, np.zeros(shape))
    options = {"maxiter": _MOST_STEPS, "ftol": 1e-7}
    best = minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x
    trust, change = best[0], best[1:].reshape(shape)
    added = change[:, :-1] * scale
    return (
        (trust * weights + added).astype(np.float32),
        trust * biases + change[:, -1] - added @ centre,
    )
