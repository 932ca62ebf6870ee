"""What makes a model, and work done with it, the same as another."""

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import fields, replace

from shaken._store.behaviour import Behaviour, Response
from shaken._store.naming import in_users_words

BY_ANSWERS = "answers "  # begins the fingerprint of a model that hides its weights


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
    bgr: bool = False

    def __str__(self) -> str:
        def sides(size: tuple[int, int]) -> str:
            return f"{size[0]} × {size[1]}"

        def numbers(values: tuple[float, ...]) -> str:
            return ",".join(f"{round(value, 4) + 0:g}" for value in values)

        if self.size is None:
            steps = ["not resized"]
        elif self.transform:
            steps = [f"to {sides(self.size)} by a function"]
        else:
            scaled = self.before_crop or self.size
            way = "scaled to cover" if self.resize == "crop" else "squashed to"
            steps = [f"{way} {sides(scaled)} ({self.interpolation})"]
            if self.resize == "crop" or scaled != self.size:
                steps.append(
                    f"{'padded' if scaled < self.size else 'centre cut'} to {sides(self.size)}"
                )
        colours = {1: "grey", 3: "BGR" if self.bgr else "RGB"}.get(self.channels or 0, "pixels")
        steps.append(f"{colours} from 0 to 1")
        if self.mean is None or self.std is None:
            steps.append("not normalised")
        else:
            steps.append(f"mean {numbers(self.mean)} and std {numbers(self.std)}")
        return f"Preprocessing: {'; '.join(steps)}."


class ModelIdentity(Struct, frozen=True, kw_only=True):
    weights: str
    preprocessing: Preprocessing
    outputs: str
    class_map: tuple[tuple[int, ...], ...] = ()  # the outputs of each class
    behaviour: Behaviour | UnsetType = UNSET  # without it, the weights alone tell models apart


class RunIdentity(ModelIdentity, frozen=True, kw_only=True):
    """A model on labelled or unlabelled data."""

    data: str
    classes: str
    seed: int
    sampler: int = 1  # the version of the random values behind the draws
    scores_from: str | UnsetType | None = UNSET  # the part of the model's answer
    pixels: str | UnsetType = UNSET  # known once all images are read


def without_pixels(identity: Struct) -> Struct:
    """As it is stored."""
    if isinstance(identity, ModelIdentity) and identity.behaviour is not UNSET:
        return replace(identity, behaviour=identity.behaviour.without_pixels())
    return identity


def differences(one: Struct, other: Struct) -> list[str]:
    """What differs, in the user's words. What either did not record is no difference."""
    found = []
    for field in fields(other):
        ours, theirs = getattr(one, field.name, UNSET), getattr(other, field.name)
        if ours is UNSET or theirs is UNSET:
            continue
        if isinstance(ours, Behaviour | Response):
            same = ours.matches(theirs)
        else:
            same = same_weights(ours, theirs) if field.name == "weights" else ours == theirs
        if not same:
            found += in_users_words(field.name, ours, theirs)
    return list(dict.fromkeys(found))


def same_weights(one: str, other: str) -> bool:
    """Answers may differ in their last digits from one machine to the next."""
    if not (one.startswith(BY_ANSWERS) and other.startswith(BY_ANSWERS)):
        return one == other
    ours, theirs = (np.array(text.removeprefix(BY_ANSWERS).split(), float) for text in (one, other))
    return bool(np.allclose(ours, theirs, rtol=1e-3, atol=1e-3))
