"""Knowing a model by what it answers, with its preprocessing, to a few seeded pictures."""

import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from shaken._data.images import Images, Picture, as_uint8
from shaken._models.preprocess import Preprocess, normalise, resample, to_pixels
from shaken._models.probe import Probed
from shaken._store.behaviour import Behaviour, Response, Trial

_SKETCH_SIDE = 32
_SKETCH_BYTES = 2**15  # of all sketches together
_MOST_SKETCHES, _SKETCHES_IF_SLOW = 64, 4
_PATTERNS, _PATTERNS_IF_HIDDEN = 2, 16  # hidden weights leave only the answers to go by
_MOST_VALUES = 2**24  # in the pictures of one kind of trial
_BATCH = 8
_LONGEST_SIDE = 512  # where our own resizing follows
_TOLERANCE, _TOLERANCE_IF_ROUNDED = 0.01, 0.05
_LOGIT_RANGE = 30  # further below the top, the logarithm of a probability is mostly rounding


def pattern_trials(preprocess: Preprocess, picture: Picture, count: int = _PATTERNS) -> list[Trial]:
    """Made of no image, so that runs on other data share them."""
    height, width, channels = preprocess.standardise(picture).shape
    if preprocess.size is not None and preprocess.transform is None:
        height, width = preprocess.size[0] * 5 // 4, preprocess.size[1] * 3 // 2
    shape = height, width, channels
    return [Trial(shape, seed) for seed in range(_affordable(count, math.prod(shape)))]


def choose_trials(probed: Probed, images: Images, sketches: bool) -> list[Trial]:
    """Patterns and, with `sketches`, small copies of images from as many classes as possible."""
    preprocess, trials = probed.preprocess, list[Trial]()
    most = _SKETCHES_IF_SLOW if probed.is_slow else _MOST_SKETCHES
    room = _SKETCH_BYTES
    for row in _across_classes(images):
        for picture in images.readable([row]):
            if not np.isfinite(picture).all():
                continue
            if not trials:
                hidden = not probed.module.state_dict()
                trials = pattern_trials(
                    preprocess, picture, _PATTERNS_IF_HIDDEN if hidden else _PATTERNS
                )
                values = max(math.prod(trials[0].shape), probed.example[0].numel())
                most = len(trials) + (_affordable(most, values) if sketches else 0)
            if len(trials) == most or room <= 0:
                return trials
            if preprocess.fit(preprocess.standardise(picture)).shape == probed.input_shape:
                trials.append(_sketched(preprocess, picture, len(trials)))
                room -= len(trials[-1].sketch or b"")
    return trials


def _affordable(count: int, values: int) -> int:
    return min(count, max(_MOST_VALUES // values, 1))


def _across_classes(images: Images) -> list[int]:
    """All rows in a seeded order, with one of each class before the second of any."""
    order = np.random.default_rng(0).permutation(len(images))
    if images.labels is not None:
        codes = images.labels.codes[order]
        by_class = np.argsort(codes, kind="stable")
        turn = np.arange(len(order)) - np.searchsorted(codes[by_class], codes[by_class])
        order = order[by_class[np.lexsort((by_class, turn))]]
    return list(order.tolist())


def _sketched(preprocess: Preprocess, picture: Picture, seed: int) -> Trial:
    picture = as_uint8(preprocess.standardise(picture))
    height, width, channels = picture.shape
    side = min(height, _SKETCH_SIDE), min(width, _SKETCH_SIDE)
    if preprocess.size is not None and preprocess.transform is None:
        height, width = min(height, _LONGEST_SIDE), min(width, _LONGEST_SIDE)
    return Trial((height, width, channels), seed, side, resample(picture, side, "box").tobytes())


def _picture(trial: Trial) -> Picture:
    """From hashes and whole numbers alone, so that no library's upgrade changes it."""

    def random_bytes(purpose: str, shape: tuple[int, ...]) -> Picture:
        digest = hashlib.shake_128(f"{purpose}/{trial.seed}".encode()).digest(math.prod(shape))
        return np.frombuffer(digest, np.uint8).reshape(shape).astype(np.int16)

    height, width, channels = trial.shape
    if trial.sketch is None or trial.sketch_side is None:
        cells = 3 + trial.seed % 4 * 2
        darkening = (0, 96, 160)[trial.seed % 3]
        small = random_bytes("pattern", (cells, cells, channels)) - darkening
    else:
        small = np.frombuffer(trial.sketch, np.uint8).reshape(*trial.sketch_side, channels)
    rows = np.arange(height) * small.shape[0] // height
    columns = np.arange(width) * small.shape[1] // width
    grain = random_bytes("grain", trial.shape) // 32 - 4
    return np.asarray((small[rows][:, columns] + grain).clip(0, 255), np.uint8)


@torch.no_grad()
def behaviour_in(
    trials: Sequence[Trial],
    preprocess: Preprocess,
    logits: Callable[[torch.Tensor], torch.Tensor],
    tolerance: float = _TOLERANCE,
) -> Behaviour:
    outputs = []
    # Apart, since a quantised model's answers depend a little on their batch.
    for is_pattern in (True, False):
        alike = [trial for trial in trials if (trial.sketch is None) == is_pattern]
        for start in range(0, len(alike), _BATCH):
            pixels = to_pixels([preprocess.fit(_picture(t)) for t in alike[start : start + _BATCH]])
            found = logits(normalise(pixels, preprocess).contiguous())
            outputs += list(found.maximum(found.amax(1, True) - _LOGIT_RANGE).float().numpy())
    return Behaviour(list(trials), Response.of(outputs, tolerance))


def behaviour_of(probed: Probed, trials: Sequence[Trial]) -> Behaviour:
    """Always on the CPU and in the model's own precision, whatever the job runs on."""
    packed = any("quantized" in type(part).__module__ for part in probed.module.modules())
    rounded = packed or probed.dtype.itemsize < 4
    return behaviour_in(
        trials,
        probed.preprocess,
        lambda inputs: probed.reading.logits(probed.module(inputs.to(probed.dtype))),
        _TOLERANCE_IF_ROUNDED if rounded else _TOLERANCE,
    )
