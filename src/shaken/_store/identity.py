"""What makes a model, and work done with it, the same as another."""

import hashlib
from typing import Any

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, fields, replace

from shaken._arrays import Array

_MOST_VALUES = 32  # kept of one trial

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
