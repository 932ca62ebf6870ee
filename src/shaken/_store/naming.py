"""An identity's fields, by the options or inputs that set them."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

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
