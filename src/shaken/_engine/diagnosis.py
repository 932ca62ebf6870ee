"""Why a model does badly on its own kind of data, where a trial can tell."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from shaken._arrays import Array
from shaken._data.classes import Classes
from shaken._data.images import Images
from shaken._engine.blocks import read_block
from shaken._engine.engine import Engine
from shaken._engine.inputs import Inputs
from shaken._engine.model_facts import better_order, far_better
from shaken._errors import listed, warn
from shaken._models.sources.from_predictor import Predictor
from shaken.stats.bounds import binomial_p

# Above this accuracy, no passes are spent on other inputs. A predictor states nothing of its own.
_POOR, _POOR_FOR_A_PREDICTOR = 0.7, 0.9
_TRIED, _TRIED_IF_SLOW = 64, 16
_MOST_NAMES = 40

_Trial = Callable[[torch.Tensor], torch.Tensor]


def warn_of_a_misfit(engine: Engine, inputs: Inputs, answers: Array) -> None:
    """From the model's clean answers to all of these images."""
    if inputs.targets is None:
        return
    known = np.flatnonzero((inputs.targets >= 0) & (answers >= 0))
    if not len(known):
        return
    images, labels = inputs.images.take(known), inputs.targets[known]
    if inputs.loaded.trained_on.exists:  # its order of classes and its preprocessing are ours
        return
    if cause := _why_it_misfits(engine, images, labels, answers[known], inputs.classes):
        warn(cause)


def _why_it_misfits(
    engine: Engine, images: Images, labels: Array, answers: Array, classes: Classes
) -> str | None:
    right = labels == answers
    start = f"The clean accuracy, {right.mean():.1%},"
    if (order := better_order(labels, answers, classes.ids)) is not None:
        names = [classes.ids[at] for at in np.argsort(order.outputs)]
        given = ",".join(names) if len(names) <= _MOST_NAMES else f"FILE, beginning {listed(names)}"
        return (
            f"{start} would be {order.accuracy:.1%} with the outputs {order.how}. If that is the "
            f"model's order, pass --classes {given}"
        )
    poor = _POOR_FOR_A_PREDICTOR if isinstance(engine.probed.module, Predictor) else _POOR
    if right.mean() < poor and (mend := _better_input(engine, images, labels, right, len(classes))):
        return f"{start} is far higher in a trial {mend}"
    if _could_be_luck(right, len(classes)) and right.mean() < 1.5 / len(classes):
        return (
            f"{start} is at chance. Check the labels, --classes, the weights and the preprocessing."
        )
    return None


def _could_be_luck(right: Array, classes: int) -> bool:
    return bool(binomial_p((~right).sum(), np.array(right.size), 1 - 1 / classes) > 0.01)


def _better_input(
    engine: Engine, images: Images, labels: Array, right: Array, classes: int
) -> str | None:
    probed = engine.probed
    most = _TRIED_IF_SLOW if probed.is_slow else _TRIED
    rows = np.random.default_rng(0).permutation(len(images))[:most].tolist()
    block = read_block(
        images, rows, probed.preprocess, views=False, strict=False, only_shape=probed.input_shape
    )
    for mend, change in _trials(engine).items() if len(block) else ():
        logits = engine.clean(replace(block, pixels=change(block.pixels)))
        now = logits.argmax(1).cpu().numpy() == labels[block.rows]
        before = right[block.rows]
        is_higher = now.mean() >= before.mean() + 0.3 or far_better(now, before)
        if is_higher and not _could_be_luck(now, classes):
            return mend
    return None


def _trials(engine: Engine) -> dict[str, _Trial]:
    probed, trials = engine.probed, dict[str, _Trial]()
    if probed.preprocess.mean is None:
        mend = "with pixels from 0 to 255, and not 0 to 1. Pass --mean 0 --std 0.00392157"
        trials[mend] = lambda pixels: 255 * pixels
    if probed.input_shape[2] == 3 and isinstance(probed.module, Predictor):
        mend = (
            "with the channels last, as images.reshape(n, -1) flattens them. Pass a function such "
            "as lambda x: model.predict_proba(x.permute(0, 2, 3, 1).flatten(1))"
        )
        trials[mend] = lambda pixels: pixels.permute(0, 2, 3, 1).reshape(pixels.shape)
        both = f"from 0 to 255 and {mend.replace('flatten(1)', 'flatten(1) * 255')}"
        trials[both] = lambda pixels: 255 * pixels.permute(0, 2, 3, 1).reshape(pixels.shape)
    if probed.input_shape[2] == 3:
        mend = "with the channels in reverse order, as OpenCV's BGR. Flip them in the model."
        trials[mend] = lambda pixels: pixels.flip(1)
    return trials
