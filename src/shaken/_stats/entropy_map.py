"""The first paper's map from an image's vote entropy to its accuracy."""

import numpy as np
from msgspec import Struct, field

from shaken._stats import Array

WINDOW = 0.1


class EntropyWindow(Struct, frozen=True):
    start: float = field(name="from")
    images: int
    entropy: float
    accuracy: float


class Line(Struct, frozen=True):
    slope: float
    intercept: float


def windows(entropies: Array, accuracies: Array) -> list[EntropyWindow]:
    """p_σ(h): the mean accuracy within each entropy window that holds an image."""
    which = (entropies / WINDOW + 1e-9).astype(np.int64)
    entropy_sums, accuracy_sums = np.bincount(which, entropies), np.bincount(which, accuracies)
    return [
        EntropyWindow(
            round(at * WINDOW, 6),
            count,
            float(entropy_sums[at] / count),
            float(accuracy_sums[at] / count),
        )
        for at, count in enumerate(np.bincount(which).tolist())
        if count
    ]


def regression(means: list[EntropyWindow]) -> Line | None:
    """The least-squares line through the window means."""
    if len(means) < 2:
        return None
    slope, intercept = np.polyfit([m.entropy for m in means], [m.accuracy for m in means], 1)
    return Line(float(slope), float(intercept))
