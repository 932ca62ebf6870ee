"""A hint for a model that does no better than chance."""

import numpy as np

from shaken._arrays import Array
from shaken._engine.engine import Engine
from shaken._engine.inputs import Inputs
from shaken._errors import warn
from shaken.stats.bounds import binomial_p


def warn_of_a_misfit(engine: Engine, inputs: Inputs, answers: Array) -> None:
    """Hint at the usual causes if these clean answers are no better than chance."""
    # What `train` made has our order of classes and our preprocessing.
    if inputs.targets is None or inputs.loaded.trained_on.exists:
        return
    right = (inputs.targets == answers)[(inputs.targets >= 0) & (answers >= 0)]
    chance = 1 / len(inputs.classes)
    if not len(right) or right.mean() >= 1.5 * chance:
        return
    if binomial_p((~right).sum(), np.array(right.size), 1 - chance) > 0.01:
        warn(
            f"The clean accuracy, {right.mean():.1%}, is at chance or below. Check the labels, the "
            "order of --classes, the weights and the preprocessing."
        )
