"""What results record about how the engine ran."""

from msgspec import Struct


class Precision(Struct, frozen=True):
    dtype: str
    reason: str
    rounding: float | None = None  # bf16's, as a share of the lightest noise's effect


class FastPath(Struct, frozen=True):
    name: str
    used: bool
    reason: str | None = None  # why not
