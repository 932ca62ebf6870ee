"""When an audit has seen enough images."""

from collections.abc import Iterator, Sequence

import numpy as np

from shaken._arrays import Array
from shaken._data.images import sampling_order
from shaken.stats.estimate import Estimate

_STEP = 256
_FEWEST_OF_THE_RARER = 15  # right or wrong answers; with fewer, their spread is mostly luck


def stages(images: int, seed: int) -> Iterator[Array]:
    """The rows that each stage adds. They grow, so that looking costs little."""
    order, start = sampling_order(images, seed), 0
    while start < images:
        size = _STEP * max(start // (8 * _STEP), 1)
        yield np.sort(order[start : start + size])
        start += size


def is_enough(accuracies: Sequence[Estimate], within: float) -> bool:
    """More images can't narrow what the draws leave open, so that part isn't waited for."""
    for accuracy in accuracies:
        images, spread = len(accuracy.terms), accuracy.spread(unseen=2)
        rarer = images * min(accuracy.value, 1 - accuracy.value)
        if rarer < _FEWEST_OF_THE_RARER and images * within**2 < 1:
            return False
        hopeless = spread._replace(by_images=0).reach > 0.9 * within
        if (1.96 * spread.by_images**0.5 if hopeless else spread.reach) > within:
            return False
    return True
