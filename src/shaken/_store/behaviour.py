"""What a model or a noise did in a few trials. Two are the same only if they do the same."""

import numpy as np
from msgspec import Struct

from shaken._stats import Array

_MOST_VALUES = 32  # kept of one trial


class Response(Struct, frozen=True):
    """A row of numbers for each trial. It is empty where they were not finite."""

    rows: list[list[float]]
    tolerance: float  # a share of a row's usual deviation

    @classmethod
    def of(cls, outputs: list[Array], tolerance: float) -> "Response":
        return cls([_folded(np.ravel(each)) for each in outputs], tolerance)

    def take(self, trials: list[int]) -> "Response":
        return Response([self.rows[at] for at in trials], self.tolerance)

    def matches(self, other: "Response") -> bool:
        if list(map(len, self.rows)) != list(map(len, other.rows)):
            return False
        pairs = [
            (np.array(a), np.array(b)) for a, b in zip(self.rows, other.rows, strict=True) if a
        ]
        deviations = [float(ours.std()) for ours, _ in pairs]
        # A row whose values nearly tie is still only as exact as the others.
        usual = float(np.median(deviations)) if pairs else 0.0
        tolerance = max(self.tolerance, other.tolerance)
        return all(
            np.allclose(ours, theirs, rtol=1e-4, atol=tolerance * max(deviation, usual) + 1e-6)
            for (ours, theirs), deviation in zip(pairs, deviations, strict=True)
        )


def _folded(values: Array) -> list[float]:
    """Many values are summed into a few, so that a change of any still shows."""
    if not np.isfinite(values).all():
        return []
    if len(values) > _MOST_VALUES:
        padded = np.pad(values.astype(np.float64), (0, -len(values) % _MOST_VALUES))
        values = padded.reshape(-1, _MOST_VALUES).sum(0)
    return [float(f"{value:.6g}") for value in values.tolist()]


class Trial(Struct, frozen=True):
    """Enough to make the same picture again."""

    shape: tuple[int, int, int]
    seed: int
    sketch_side: tuple[int, int] | None = None
    sketch: bytes | None = None  # the pixels of a small copy of one of the user's images


class Behaviour(Struct, frozen=True):
    trials: list[Trial]
    response: Response

    def matches(self, other: "Behaviour") -> bool:
        """On the trials that both were given."""
        shared = [trial for trial in self.trials if trial in other.trials]
        ours = self.response.take([self.trials.index(trial) for trial in shared])
        return ours.matches(other.response.take([other.trials.index(trial) for trial in shared]))
