"""What results record about how the engine ran."""

from msgspec import Struct, field

from shaken._arrays import Array
from shaken.stats.votes import accuracy_by_entropy


class Precision(Struct, frozen=True):
    dtype: str
    reason: str
    rounding: float | None = None  # bf16's, as a share of the lightest noise's effect


class FastPath(Struct, frozen=True):
    name: str
    used: bool
    reason: str | None = None  # why not


class NoiseTarget(Struct, frozen=True, kw_only=True):
    """A noise, and the part of the model that it shakes: None if it shakes the input."""

    noise: str
    layers: str | None


class NoiseLevel(NoiseTarget, frozen=True, kw_only=True):
    sigma: float


SigmaGrids = dict[str, list[float]]  # the σ that were found for each noise


class EntropyWindow(Struct, frozen=True):
    start: float = field(name="from")
    images: int
    entropy: float
    accuracy: float


class Line(Struct, frozen=True):
    slope: float
    intercept: float


def entropy_windows(entropy: Array, accuracy: Array) -> tuple[list[EntropyWindow], Line | None]:
    found = accuracy_by_entropy(entropy, accuracy)
    columns = (each.tolist() for each in (found.start, found.images, found.entropy, found.accuracy))
    return list(map(EntropyWindow, *columns)), Line(*found.line) if found.line else None
