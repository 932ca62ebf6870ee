"""What makes a model, and work done with it, the same as another."""

from typing import Any

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, fields, replace

from shaken._store.behaviour import Behaviour, Response

_GUARANTEE = "min_recall", "min_precision", "confidence", "cut"
_OPTIONS = {
    *_GUARANTEE, "answer", "batch_size", "count", "draws", "epochs", "fit_share", "head_only",
    "interpolation", "layers", "layout", "learning_rate", "max_error", "mean", "mirror", "outputs",
    "part", "passes", "resize", "score", "scores_from", "seed", "sets", "size", "skew", "std",
    "tile", "views",
}  # fmt: skip
# Their stored values are hashes, or otherwise not what the user typed.
_NAMED = {
    "weights": "the model's weights",
    "starting_weights": "the starting weights",
    "behaviour": "the model's behaviour",
    "data": "the data (its images, labels or groups, --split, --glob or --limit)",
    "pixels": "the images' pixels",
    "sampler": "the version of shaken that drew its noise",
    "noises": "--noise or --sigma",
    "noise_behaviour": "the noise's behaviour",
    "precision": "--dtype",
    "class_map": "--class-map",
    "max_miss": "--max-miss",
    "foreign": "--foreign",
    "search": "the search behind --views auto",
}
BY_ANSWERS = "answers "  # begins the fingerprint of a model that hides its weights


def in_users_words(field: str, then: Any, now: Any) -> list[str]:
    """What changed, where a field's two values differ."""
    if field in _OPTIONS:
        return [f"--{field.replace('_', '-')} ({_typed(then)} then, {_typed(now)} now)"]
    old, new = _parts(field, then), _parts(field, now)
    options = [name for name in new if name in _OPTIONS and old.get(name) != new[name]]
    named = [text for name in options for text in in_users_words(name, old.get(name), new[name])]
    if named and field == "preprocessing":
        return [f"the preprocessing, by {' and '.join(named)}"]
    return named or [_NAMED.get(field, f"the {field}")]


def _parts(field: str, value: Any) -> dict[str, object]:
    if field == "guarantee":
        return dict(zip(_GUARANTEE, value, strict=True))
    if isinstance(value, Struct):
        return asdict(value)
    return value if isinstance(value, dict) else {}


def _typed(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(_typed, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value is None else f"{value:g}" if type(value) is float else str(value)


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
