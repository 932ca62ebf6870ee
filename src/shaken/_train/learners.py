"""The ways of learning from a growing set of labels, and the choice among them."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from shaken._arrays import Array
from shaken._data.images import Images, Labels, Rows
from shaken._data.sketches import Sketches
from shaken._engine.hardware import choose_device, has_fast_bf16
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, cause
from shaken._labels.groups import held_out_groups
from shaken._models.classifier import Classifier, load_backbone, loaded_of
from shaken._models.loaded import Loaded
from shaken._models.probe import readable_sample
from shaken._models.structure import FEATURES
from shaken._store.manifest import MANIFEST
from shaken._store.model import TRAINING_IMAGES, WEIGHTS, Training
from shaken._train.inputs import Passes, Predicted, compact_pixels, has_features, stored_inputs
from shaken._train.training import ModelInTraining, TrainingOptions, fresh_model, with_new_head

_BATCH = 32
_MOST_EPOCHS, _USUAL_EPOCHS = 40, 5
_SHARE_WITH_VIEWS = 0.2  # the least sure images get more views
_LENGTH_OF_FEATURES = 20  # sets how hard a new head is pulled towards the earlier one
_MOST_ITERATIONS = 300  # of the fit of a head
_FROZEN, _TUNED = "timm:vit_small_patch14_dinov2.lvd142m", "timm:resnet18.a1_in1k"
_UNTRAINED = "cct-2"  # where nothing may be downloaded
_PATCH, _MULTIPLICATIONS_A_PATCH = 14, 2.4e7
_LARGER_FROZEN, _COST_OF_THE_LARGER = "timm:vit_base_patch14_dinov2.lvd142m", 4
# Multiplications a second, roughly: of one core in fp32, and of any GPU.
_OF_A_CORE, _OF_A_GPU = 3e10, 3e12
_SECONDS_FOR_FEATURES, _SECONDS_TO_TUNE = 480, 150
_FEWEST_STEPS, _USUAL_STEPS, _MOST_STEPS = 60, 200, 2000  # of a round; a faster machine takes more
_HELD_OUT, _MOST_HELD_OUT = 1 / 3, 300  # of the fair labels
_SHARPNESSES = np.geomspace(0.25, 4, 9)[:, None, None]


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


class FrozenPasses:
    """Of a model that doesn't change, so that each image is passed once."""

    def __init__(self, model: Loaded, images: Images, run: RunOptions) -> None:
        self._passes, self.is_known = Passes(model, images, run), np.zeros(len(images), bool)
        self.engine = self._passes.engine
        self._kept: Predicted | None = None

    def __call__(self, rows: Rows) -> Predicted:
        if len(lacking := rows[~self.is_known[rows]]):
            found, count = self._passes(lacking), len(self.is_known)
            self._kept = self._kept or Predicted(
                *(np.zeros((count, part.shape[1]), part.dtype) for part in found)
            )
            self._kept.probabilities[lacking], self._kept.features[lacking] = found
            self.is_known[lacking] = True
        assert self._kept is not None
        return Predicted(self._kept.probabilities[rows], self._kept.features[rows])


class Learner(ABC):
    name: str

    def __init__(self, model: Loaded, images: Images, run: RunOptions, seed: int) -> None:
        self._model, self._images, self._run, self._seed = model, images, run, seed

    @abstractmethod
    def fit(self, examples: Examples) -> None: ...

    @abstractmethod
    def predict(self, rows: Rows) -> Predicted:
        """With a probability for each of the latest examples' classes."""

    @abstractmethod
    def trained(self) -> tuple[ModelInTraining, Training] | None:
        """What can be saved as a model, if anything."""

    def save(self, folder: Path, rows: Rows, sketches: Sketches) -> None:
        """`rows` are those that it was trained on."""
        if (found := self.trained()) is None:
            discard_model(folder)
            return
        model, training = found
        model.trained_on = self._model.trained_on.extended(sketches[rows])
        model.save(folder, training)

    def _in_training(
        self, start: Loaded, examples: Examples, epochs: int, head_only: bool
    ) -> ModelInTraining:
        self._seed += 1
        options = TrainingOptions(epochs, head_only, None, None, None, self._run.dtype, self._seed)
        device = choose_device(self._run.device)
        return ModelInTraining(
            start, examples.labelled, options, {"classes": examples.names}, device
        )


class GivenModel(Learner):
    """The user's model as it is."""

    name = "the given model"

    @cached_property
    def passes(self) -> FrozenPasses:
        return FrozenPasses(self._model, self._images, self._run)

    def fit(self, examples: Examples) -> None:
        known = self.passes.engine.probed.reading.names.find(examples.names)
        self._outputs = np.array([known.get(name, -1) for name in examples.names])

    def predict(self, rows: Rows) -> Predicted:
        found = self.passes(rows)
        own = np.where(self._outputs >= 0, found.probabilities[:, self._outputs], 0) + 1e-30
        return Predicted(own / own.sum(1, keepdims=True), found.features)

    def trained(self) -> None:
        return None


class NewHead(Learner):
    """A logistic regression on the frozen model's features."""

    name = "a new head"

    def __init__(
        self, passes: FrozenPasses, model: Loaded, images: Images, run: RunOptions, seed: int
    ) -> None:
        super().__init__(model, images, run, seed)
        self._passes = passes

    @property
    def _head(self) -> torch.nn.Module | None:
        probed, is_tapped = self._passes.engine.probed, has_features(self._passes.engine)
        return probed.module.get_submodule(probed.taps[FEATURES].layer) if is_tapped else None

    @property
    def can_be_saved(self) -> bool:
        return isinstance(self._head, torch.nn.Linear | torch.nn.Conv2d)

    def _features_of(self, rows: Rows) -> Array:
        return np.asarray(self._passes(rows).features, np.float32)

    def fit(self, examples: Examples) -> None:
        features = self._features_of(examples.rows)
        own = self._own_head(examples.names, features.shape[1])
        has_bias = getattr(self._head, "bias", 0) is not None
        weights, biases = fit_head(features, examples.codes, *own, has_bias)
        self._examples, self._weights, self._biases = examples, weights, biases

    def _own_head(self, names: tuple[str, ...], width: int) -> tuple[Array, Array]:
        """The model's weights and bias for each of these classes, or zeros for a new one."""
        probed = self._passes.engine.probed
        weights, biases = np.zeros((len(names), width)), np.zeros(len(names))
        known = {} if self._model.classes is None else self._model.classes.find(names)
        rows, outputs = [names.index(name) for name in known], list(known.values())
        if known and self._head is not None:
            own = [each.detach().double().cpu().numpy() for each in self._head.parameters()]
            if own[0].size == probed.reading.count * width:
                weights[rows] = own[0].reshape(-1, width)[outputs]
                biases[rows] = own[1][outputs] if len(own) > 1 else 0
        return weights, biases

    def predict(self, rows: Rows) -> Predicted:
        features = self._features_of(rows)
        return Predicted(softmax(features @ self._weights.T + self._biases, 1), features)

    def trained(self) -> tuple[ModelInTraining, Training] | None:
        if not self.can_be_saved:
            return None
        model = self._in_training(self._model, self._examples, 1, head_only=True)
        head = model.head
        if not isinstance(head, torch.nn.Linear | torch.nn.Conv2d):
            return None
        head.weight.data = torch.from_numpy(self._weights).view_as(head.weight)
        if head.bias is not None:
            head.bias.data = torch.from_numpy(self._biases).float()
        rows, codes = self._examples.rows, self._examples.codes
        loss = -np.log(self.predict(rows).probabilities[np.arange(len(rows)), codes] + 1e-30).mean()
        return model, Training("", len(rows), {}, [float(loss)])


class TunedNetwork(Learner):
    """The whole network, which goes on in each round from where it was."""

    name = "the tuned network"

    def __init__(
        self, model: Loaded, images: Images, run: RunOptions, seed: int, steps: tuple[int, int]
    ) -> None:
        """`steps` are the fewest and the most of a round."""
        super().__init__(model, images, run, seed)
        self._steps, self._start = steps, model

    def reset(self) -> None:
        """So that it can be rated on labels that it once learnt from."""
        self._start = self._model

    def fit(self, examples: Examples) -> None:
        batches = -(-len(examples.rows) // _BATCH)
        steps = np.clip(_USUAL_EPOCHS * batches, *self._steps)
        epochs = int(np.clip(round(steps / batches), 1, _MOST_EPOCHS))
        model = self._in_training(self._start, examples, epochs, head_only=False)
        preprocess = model.loaded.preprocess
        with stored_inputs(examples.labelled, preprocess, compact_pixels, False, False) as inputs:
            self._result = model, model.fit(inputs, "", None, False, False)
        self._start = replace(model.loaded, classes=model.classes)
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

    def predict(self, rows: Rows) -> Predicted:
        found, views = self._passes(rows), self._views
        count = math.ceil(_SHARE_WITH_VIEWS * len(rows))
        unsure = np.argsort(margins_of(found.probabilities))[:count]
        if views:
            pooled = len(views) * self._passes(rows[unsure], views).probabilities
            found.probabilities[unsure] = (found.probabilities[unsure] + pooled) / (1 + len(views))
        return found

    def trained(self) -> tuple[ModelInTraining, Training]:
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
    options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-7}
    best = minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x
    trust, change = best[0], best[1:].reshape(shape)
    added = change[:, :-1] * scale
    return (
        (trust * weights + added).astype(np.float32),
        trust * biases + change[:, -1] - added @ centre,
    )


class ModelSelection:
    """Chooses the learner that suits these images by held-out labels, at a size for this machine.

    Tuning gains most from more labels, so once it has won it stays. A given model must be beaten
    clearly for that. Until then the choice is made again whenever the labels have doubled.
    """

    def __init__(
        self,
        model: Classifier | Learner | None,
        images: Images,
        run: RunOptions,
        seed: int,
        is_saved: bool = False,
    ) -> None:
        """A learner as the `model` gives no features, and meets a network that starts afresh.

        If the best `is_saved`, a head that can't be put into its model doesn't take part.
        """
        self._seed, self._decided_at = seed, 0
        device = choose_device(run.device)
        speed = _OF_A_CORE * torch.get_num_threads() * (1 + has_fast_bf16(device))
        speed = speed if device.type == "cpu" else _OF_A_GPU
        self._learners: list[Learner] = []
        self.given: Learner | None = None
        passes, cost = None, None
        if isinstance(model, Learner):
            self.given, tuned = model, fresh_model(_UNTRAINED, images, 2, {})[0]
        elif model is None:
            frozen, tuned = _backbones(images, speed, on_a_gpu=device.type != "cpu")
            passes = FrozenPasses(frozen, images, run)
        else:
            frozen = tuned = loaded_of(model)
            self.given = given = GivenModel(frozen, images, run, seed)
            passes, cost = given.passes, given.passes.engine.probed.multiplications
        if self.given is not None:
            self._learners.append(self.given)
        if passes is not None:
            head = NewHead(passes, frozen, images, run, seed)
            self._learners += [head] if head.can_be_saved or not is_saved else []
        # A step sends 32 images forwards, and at twice the cost backwards.
        steps = _SECONDS_TO_TUNE * speed / (96 * (cost or _cost_of_resnet(tuned)))
        if cost is None or (steps >= _FEWEST_STEPS and can_be_tuned(tuned, images)):
            most = int(np.clip(steps, _FEWEST_STEPS, _MOST_STEPS))
            usual = int(_USUAL_STEPS * np.clip(speed / (2 * _OF_A_CORE), 1, 3))
            self._learners.append(TunedNetwork(tuned, images, run, seed, (min(usual, most), most)))
        self.best: Learner | None = None
        self._passes, self._speed = passes, speed

    def prepare(self, rows: Rows, seconds: float) -> Array:
        """Pass the first of these rows that are yet to be passed. Returns a mask of the others."""
        passes = self._passes
        if passes is None or isinstance(self._learners[0], TunedNetwork):  # which has won
            return np.zeros(len(rows), bool)
        count = seconds * self._speed / max(passes.engine.probed.multiplications, 1)
        if len(lacking := rows[~passes.is_known[rows]][: math.ceil(count)]):
            passes(lacking)
        return np.asarray(~passes.is_known[rows])

    def fit(
        self, examples: Examples, is_fair: Array, groups: Array | None = None, tunes: bool = True
    ) -> tuple[Learner, Rows]:
        """The best learner, and the rows that it has learnt from.

        Unless it `tunes`, only the quick learners take part, and nothing is settled.
        """
        learners = [each for each in self._learners if tunes or not isinstance(each, TunedNetwork)]
        if len(learners) == 1:
            self.best = learners[0]
        elif self.best is None or len(examples.rows) >= 2 * self._decided_at:
            held = self._held_out(examples.codes, is_fair, groups)
            training = replace(examples, rows=examples.rows[~held], codes=examples.codes[~held])
            losses = []  # of each learner on each image
            for learner in learners:
                if isinstance(learner, TunedNetwork):
                    learner.reset()
                learner.fit(training)
                rated = held if held.any() else ~held
                rows, codes = examples.rows[rated], examples.codes[rated]
                losses.append(_losses(learner.predict(rows).probabilities, codes))
            self.best = learners[int(np.mean(losses, 1).argmin())]
            self._decided_at = tunes * len(examples.rows)
            if isinstance(self.best, TunedNetwork):
                gains = losses[0] - losses[-1]
                is_clear = gains.mean() > 2 * gains.std() / np.sqrt(len(gains))
                if is_clear or learners[0] is not self.given:
                    self._learners = [self.best]
                return self.best, training.rows
        self.best.fit(examples)
        return self.best, examples.rows

    def _held_out(self, codes: Rows, is_fair: Array, groups: Array | None) -> Array:
        """A mask of whole groups, unless those are too few or too large to show most classes.

        No guarantee rests on this choice, so single images will do then.
        """
        share = min(_HELD_OUT, _MOST_HELD_OUT / max(is_fair.sum(), 1))
        random, singly = np.random.default_rng(self._seed), np.arange(len(codes))
        for own in [singly] if groups is None else [groups, singly]:
            held, rows = np.zeros(len(codes), bool), np.flatnonzero(~np.isin(own, own[~is_fair]))
            held[rows] = held_out_groups(own[rows], codes[rows], share, random)
            taken, wanted = np.bincount(codes, held), share * np.bincount(codes, is_fair)
            if abs(taken - wanted).sum() <= wanted.sum() / 2:
                break
        return held


def _losses(probabilities: Array, codes: Rows) -> Array:
    """Brier's, which a few wrong labels don't decide, at the best temperature."""
    powers = (probabilities.astype(np.float64) + 1e-30) ** _SHARPNESSES
    shares = powers / powers.sum(2, keepdims=True)
    shares[:, np.arange(len(codes)), codes] -= 1
    losses = np.square(shares).sum(2)
    return np.asarray(losses[losses.mean(1).argmin()])


def _backbones(images: Images, speed: float, on_a_gpu: bool) -> tuple[Loaded, Loaded]:
    pictures = list(readable_sample(images).values())
    own_side = float(np.median([min(picture.shape[:2]) for picture in pictures]))
    patches = np.sqrt(_SECONDS_FOR_FEATURES * speed / len(images) / _MULTIPLICATIONS_A_PATCH)
    frozen_side = _PATCH * int(np.clip(min(patches, max(own_side / _PATCH, 8)), 6, 16))
    affords_more = on_a_gpu and patches**2 >= _COST_OF_THE_LARGER * (frozen_side / _PATCH) ** 2
    frozen_name = _LARGER_FROZEN if affords_more else _FROZEN
    largest = 64 if speed < 8 * _OF_A_CORE else 96 if speed < 32 * _OF_A_CORE else 224
    tuned_side = int(np.clip(2 * own_side // 8 * 8, 32, largest))
    try:
        frozen = load_backbone(frozen_name, {"size": frozen_side, "resize": "squash"})
        tuned = load_backbone(_TUNED, {"size": tuned_side, "resize": "squash"})
    except ShakenError as error:
        raise ShakenError(
            f"Could not load the pretrained models ({cause(error.__cause__ or error)}). Check the "
            "network, or start from your own with --model."
        ) from error
    return with_new_head(frozen, pictures, 2, {})[0], replace(tuned, classes=None)


def _cost_of_resnet(model: Loaded) -> float:
    return 1.8e9 * float(np.prod(model.preprocess.size or 224**2)) / 224**2


def can_be_tuned(model: Loaded, images: Images) -> bool:
    with suppress(ShakenError):
        with_new_head(load_backbone(model, {}), list(readable_sample(images).values()), 2, {})
        return model.class_map is None
    return False
