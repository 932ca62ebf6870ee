"""Which part of a model's answer is its scores."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shaken._data.classes import Classes
from shaken._errors import ShakenError, listed, warn

_KEYS = ("logits", "logit", "scores", "probabilities", "probs", "output", "out", "predictions")


def scores_of(answer: Any, classes: Classes | None = None, part: str | None = None) -> torch.Tensor:
    """With one row an image."""
    if not isinstance(answer, torch.Tensor):
        parts = _parts(answer)
        answer = parts[part] if part in parts else parts[_likeliest(parts)[0]]
    if not isinstance(answer, torch.Tensor):
        array = np.array(answer)
        if array.dtype.kind in "UO":
            if classes is None:
                raise ShakenError("The model returns class names. Pass classes, with them all.")
            array = np.array(classes.require(array.astype(str).tolist(), "the model's answers"))
        answer = torch.from_numpy(array)
    return torch.reshape(answer, (answer.shape[0], -1))  # a trace would hold `len` fixed


def _parts(answer: Any, path: str = "") -> dict[str, Any]:
    """Its arrays, by their names or positions, joined with dots."""
    if hasattr(answer, "logits") and not isinstance(answer, Mapping | tuple):
        answer = {"logits": answer.logits}
    if hasattr(answer, "_asdict"):
        answer = answer._asdict()
    if isinstance(answer, tuple | list) and any(getattr(each, "ndim", 0) for each in answer):
        answer = dict(enumerate(answer))
    if not isinstance(answer, Mapping):
        return {} if answer is None else {path: answer}
    found: dict[str, Any] = {}
    for key, value in answer.items():
        found |= _parts(value, f"{path}.{key}" if path else str(key))
    return found


def _width(values: Any) -> int:
    """How many scores an image it could hold. A loss, a map or whole numbers hold none."""
    shape = getattr(values, "shape", ())
    if not shape or "float" not in str(values.dtype) or math.prod(shape[1:]) not in (1, *shape[1:]):
        return 0
    return math.prod(shape[1:])


def _likeliest(parts: Mapping[str, Any], count: int | None = None) -> list[str]:
    """All that could be meant, given the number of classes."""
    if not parts:
        raise ShakenError("The model returns no array. Make it return its logits.")
    widths = {name: _width(values) for name, values in parts.items()}
    fitting = [name for name, width in widths.items() if width and max(width, 2) == count]
    names = [name for name in fitting if widths[name] > 1] or fitting
    names = names or [name for name in parts if widths[name] > 1]
    names = names or [name for name in parts if widths[name]] or [next(iter(parts))]
    return next(([name] for key in _KEYS for name in names if name.casefold() == key), names)


def choose_part(answer: Any, asked: str | None, count: int | None) -> str | None:
    """None where the answer has no parts."""
    parts = _parts(answer)
    shapes = {name: tuple(getattr(values, "shape", ())[1:]) for name, values in parts.items()}
    if asked is not None and asked not in parts:
        offered = listed(parts) if "" not in parts else "a single array"
        raise ShakenError(f"The model returns {offered}, and no {asked!r}. Check --scores-from.")
    if parts and all("hidden_state" in name or "pooler" in name for name in parts):
        raise no_head()
    first, *others = _likeliest(parts, count) if asked is None else [asked]
    rivals = [name for name in others if not _say_the_same(parts[first], parts[name])]
    if rivals:
        described = ", ".join(f"{name!r} of shape {shapes[name]}" for name in (first, *rivals)[:8])
        warn(
            f"The model returns several arrays that could be its scores: {described}. The first "
            "is used. If that holds features, pass --scores-from or --classes."
        )
    return first or None


def _say_the_same(one: Any, other: Any) -> bool:
    """As logits and their probabilities do."""
    one, other = scores_of(one), scores_of(other)
    return one.shape == other.shape and torch.equal(
        one.argsort(1)[:, -3:], other.argsort(1)[:, -3:]
    )


def no_head() -> ShakenError:
    return ShakenError(
        "The model is a backbone without a head, so it gives features and no classes. Give it one "
        "with: shaken train MODEL DATA --head-only"
    )
