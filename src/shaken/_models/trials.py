"""Knowing a model by what it answers, with its preprocessing, to a few seeded pictures."""

import hashlib
import math
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import torch

from shaken._arrays import Array
from shaken._data.images import Images, Picture, as_uint8
from shaken._models.preprocess import Preprocess, normalise, resample, to_pixels
from shaken._models.probe import Probed
from shaken._store.identity import Behaviour, Response, Trial

_SKETCH_SIDE = 32
_SKETCH_BYTES = 2**15  # of all sketches together
_MOST_SKETCHES, _SKETCHES_IF_SLOW = 64, 4
_PATTERNS, _PATTERNS_IF_HIDDEN = 2, 16  # hidden weights leave only the answers to go by
_MOST_SEARCHED = 512  # two-tone patterns, for a model that answers with a bare class
_MOST_VALUES_OF_BARE_CLASSES = 4  # the top and the floor, each in sums of two lengths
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
    """Patterns and, with `sketches`, small copies of images from as many classes as possible.

    The copies are never stored, so as many two-tone patterns stand in where there is no data.
    """
    trials = _patterns_and_sketches(probed, images, sketches)
    shapes = [trial.shape for trial in trials if trial.sketch is not None]
    return trials + _two_tone_trials(probed, shapes) if shapes else trials


def _two_tone_trials(probed: Probed, shapes: list[tuple[int, int, int]]) -> list[Trial]:
    def seeded(count: int) -> list[Trial]:
        return [Trial(shapes[seed % len(shapes)], seed, two_tone=True) for seed in range(count)]

    first = seeded(len(shapes))
    if probed.reading.kind not in ("class", "probabilities"):
        return first
    values = {value for row in behaviour_of(probed, first).response.rows for value in row}
    if len(values) > _MOST_VALUES_OF_BARE_CLASSES:
        return first
    # Bare classes tell little unless they vary, so the rare answers are sought out.
    size = max(*map(math.prod, shapes), probed.example[0].numel())
    many = seeded(_affordable(_MOST_SEARCHED, size))
    rows = list(map(str, behaviour_of(probed, many).response.rows))
    kept = _one_of_each_in_turn(np.unique(rows, return_inverse=True)[1])[:_MOST_SKETCHES]
    return [many[at] for at in sorted(kept.tolist())]


def _patterns_and_sketches(probed: Probed, images: Images, sketches: bool) -> list[Trial]:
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
        order = order[_one_of_each_in_turn(images.labels.codes[order])]
    return list(order.tolist())


def _one_of_each_in_turn(codes: Array) -> Array:
    by_code = np.argsort(codes, kind="stable")
    turn = np.arange(len(codes)) - np.searchsorted(codes[by_code], codes[by_code])
    return by_code[np.lexsort((by_code, turn))]


def _sketched(preprocess: Preprocess, picture: Picture, seed: int) -> Trial:
    picture = as_uint8(preprocess.standardise(picture))
    height, width, channels = picture.shape
    side = min(height, _SKETCH_SIDE), min(width, _SKETCH_SIDE)
    if preprocess.size is not None and preprocess.transform is None:
        height, width = min(height, _LONGEST_SIDE), min(width, _LONGEST_SIDE)
    sketch = resample(picture, side, "box").tobytes()
    return Trial((height, width, channels), seed, sketch_side=side, sketch=sketch)


def _picture(trial: Trial) -> Picture:
    """From hashes and whole numbers alone, so that no library's upgrade changes it."""

    def random_bytes(purpose: str, shape: tuple[int, ...]) -> Picture:
        digest = hashlib.shake_128(f"{purpose}/{trial.seed}".encode()).digest(math.prod(shape))
        return np.frombuffer(digest, np.uint8).reshape(shape).astype(np.int16)

    height, width, channels = trial.shape
    if trial.two_tone:
        cells = (2, 3, 4, 5, 7, 10, 14)[trial.seed % 7]
        ground, ink = random_bytes("colours", (2, channels))
        if trial.seed % 3 == 0:  # light on black, as digits and scans are
            ground, ink = 0 * ground, 255 - ink // 2
        elif trial.seed % 3 == 1:  # faint, as much of a photograph is
            ink = (3 * ground + ink) // 4
        inked = random_bytes("ink", (cells, cells, 1)) < 40 + 20 * (trial.seed % 5)
        small = np.where(inked, ink, ground)
    elif trial.sketch is None or trial.sketch_side is None:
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
    for _, kind in groupby(trials, lambda trial: (trial.two_tone, trial.sketch is None)):
        alike = list(kind)
        for start in range(0, len(alike), _BATCH):
            pixels = to_pixels([preprocess.fit(_picture(t)) for t in alike[start : start + _BATCH]])
            found = logits(normalise(pixels, preprocess).contiguous())
            outputs += list(found.maximum(found.amax(1, True) - _LOGIT_RANGE).float().cpu().numpy())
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


def seeded_pictures(shape: tuple[int, int, int], count: int) -> list[Picture]:
    """Patterns of both kinds, at a model's input size."""
    return [_picture(Trial(shape, seed, two_tone=seed % 2 == 1)) for seed in range(count)]
