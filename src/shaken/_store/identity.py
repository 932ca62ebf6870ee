"""What makes a model, and work done with it, the same as another."""

from msgspec import UNSET, Struct
from msgspec.structs import fields


class Preprocessing(Struct, frozen=True):
    """A `Preprocess` as it is stored."""

    size: tuple[int, int] | None
    resize: str
    before_crop: tuple[int, int] | None
    interpolation: str
    channels: int | None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    input_is_normalised: bool
    transform: bool  # whether it has a function, which can't be stored


class ModelIdentity(Struct, frozen=True, kw_only=True):
    weights: str
    preprocessing: Preprocessing
    outputs: str


class RunIdentity(ModelIdentity, frozen=True, kw_only=True):
    """A model on labelled or unlabelled data."""

    data: str
    classes: str
    seed: int


def differences(one: Struct, other: Struct) -> list[str]:
    """The fields in which two identities differ. What either did not record is no difference."""
    found = []
    for field in fields(other):
        ours, theirs = getattr(one, field.name, UNSET), getattr(other, field.name)
        if ours is not UNSET and theirs is not UNSET and ours != theirs:
            found.append(field.encode_name)
    return found
