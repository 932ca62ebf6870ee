"""Which way of learning suits these images, by held-out labels, at a size for this machine."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from shaken._arrays import Array
from shaken._data.images import Images, Rows
from shaken._engine.hardware import choose_device, has_fast_bf16
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, cause
from shaken._labels.groups import held_out_groups
from shaken._models.classifier import Classifier, load_backbone
from shaken._models.probe import readable_sample
from shaken._models.sources.loaded import Loaded
from shaken._train.initial_model import with_new_head
from shaken._train.students import Examples, NewHead, Passes, Student, TunedNetwork, Unchanged

_FROZEN, _TUNED = "timm:vit_small_patch14_dinov2.lvd142m", "timm:resnet18.a1_in1k"
_PATCH, _MULTIPLICATIONS_A_PATCH = 14, 2.4e7
# Multiplications a second, roughly: of one core in fp32, and of any GPU.
_OF_A_CORE, _OF_A_GPU = 3e10, 3e12
_SECONDS_FOR_FEATURES, _SECONDS_TO_TUNE = 480, 150
_FEWEST_STEPS, _USUAL_STEPS, _MOST_STEPS = 60, 200, 2000  # of a round; a faster machine takes more
_HELD_OUT, _MOST_HELD_OUT = 1 / 3, 300  # of the fair labels
_SHARPNESSES = np.geomspace(0.25, 4, 9)[:, None, None]


class Contest:
    """Tuning gains most from more labels, so once it has won it stays. A given model must
    be beaten clearly for that.

    Until then it tries again whenever the labels have doubled.
    """

    def __init__(
        self,
        model: Classifier | None,
        images: Images,
        run: RunOptions,
        seed: int,
        is_saved: bool = False,
    ) -> None:
        """If the winner `is_saved`, a head that can't be put into its model doesn't take part."""
        self._seed, self._decided_at = seed, 0
        device = choose_device(run.device)
        speed = _OF_A_CORE * torch.get_num_threads() * (1 + has_fast_bf16(device))
        speed = speed if device.type == "cpu" else _OF_A_GPU
        self._students: list[Student] = []
        if model is None:
            frozen, tuned = _backbones(images, speed)
            passes, cost = Passes(frozen, images, run), None
        else:
            frozen = tuned = model._as_loaded
            given = Unchanged(frozen, images, run, seed)
            passes, cost = given.passes, given.passes.engine.probed.multiplications
            self._students.append(given)
        if (head := NewHead(passes, frozen, images, run, seed)).can_be_saved or not is_saved:
            self._students.append(head)
        # A step sends 32 images forwards, and at twice the cost backwards.
        steps = _SECONDS_TO_TUNE * speed / (96 * (cost or _cost_of_resnet(tuned)))
        if model is None or (steps >= _FEWEST_STEPS and can_be_tuned(tuned, images)):
            most = int(np.clip(steps, _FEWEST_STEPS, _MOST_STEPS))
            usual = int(_USUAL_STEPS * np.clip(speed / (2 * _OF_A_CORE), 1, 3))
            self._students.append(TunedNetwork(tuned, images, run, seed, (min(usual, most), most)))
        self.winner: Student | None = None

    def learn(
        self, examples: Examples, is_fair: Array, groups: Array | None = None
    ) -> tuple[Student, Rows]:
        """The best student, and the rows that it has learnt from."""
        is_settled = len(self._students) == 1 or len(examples.rows) < 2 * self._decided_at
        if self.winner is None or not is_settled:
            held = self._held_out(examples.codes, is_fair, groups)
            taught = replace(examples, rows=examples.rows[~held], codes=examples.codes[~held])
            losses = []  # of each student on each image
            for student in self._students:
                if isinstance(student, TunedNetwork):
                    student.forget()
                student.learn(taught)
                rows, codes = (
                    each[held] if held.any() else each for each in (examples.rows, examples.codes)
                )
                losses.append(_losses(student.look(rows).probabilities, codes))
            self.winner, self._decided_at = (
                self._students[int(np.mean(losses, 1).argmin())],
                len(examples.rows),
            )
            if isinstance(self.winner, TunedNetwork):
                gains = losses[0] - losses[-1]
                is_clear = gains.mean() > 2 * gains.std() / np.sqrt(len(gains))
                if is_clear or not isinstance(self._students[0], Unchanged):
                    self._students = [self.winner]
                return self.winner, taught.rows
        self.winner.learn(examples)
        return self.winner, examples.rows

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


def _backbones(images: Images, speed: float) -> tuple[Loaded, Loaded]:
    pictures = list(readable_sample(images).values())
    own_side = float(np.median([min(picture.shape[:2]) for picture in pictures]))
    patches = np.sqrt(_SECONDS_FOR_FEATURES * speed / len(images) / _MULTIPLICATIONS_A_PATCH)
    frozen_side = _PATCH * int(np.clip(min(patches, max(own_side / _PATCH, 8)), 6, 16))
    largest = 64 if speed < 8 * _OF_A_CORE else 96 if speed < 32 * _OF_A_CORE else 224
    tuned_side = int(np.clip(2 * own_side // 8 * 8, 32, largest))
    try:
        frozen = load_backbone(_FROZEN, {"size": frozen_side, "resize": "squash"})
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
