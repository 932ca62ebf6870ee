"""What a model or a noise did in a few trials. Two are the same only if they do the same."""

import hashlib

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from shaken._arrays import Array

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


class Trial(Struct, frozen=True, omit_defaults=True):
    """A picture for a model to answer: a seeded pattern, or a sketch of one of the user's images.

    A sketch is stored as its hash, so only a job that has the image can repeat that trial.
    """

    shape: tuple[int, int, int]
    seed: int
    two_tone: bool = False  # a pattern of ink on a plain ground
    sketch_side: tuple[int, int] | None = None
    sketch: bytes | None = None
    sketch_hash: str | None = None

    def without_pixels(self) -> "Trial":
        if self.sketch is None:
            return self
        return replace(self, sketch=None, sketch_hash=hashlib.sha256(self.sketch).hexdigest()[:16])


class Behaviour(Struct, frozen=True):
    trials: list[Trial]
    response: Response

    @property
    def repeatable(self) -> list[Trial]:
        """The trials that need no data."""
        return [trial for trial in self.trials if trial.sketch_hash is None]

    def without_pixels(self) -> "Behaviour":
        return Behaviour([trial.without_pixels() for trial in self.trials], self.response)

    def matches(self, other: "Behaviour") -> bool:
        """On the trials that both were given."""
        ours, theirs = self.without_pixels().trials, other.without_pixels().trials
        shared = [trial for trial in ours if trial in theirs]
        answers = self.response.take([ours.index(trial) for trial in shared])
        return answers.matches(other.response.take([theirs.index(trial) for trial in shared]))
