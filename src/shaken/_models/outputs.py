"""Whatever a model returns -> its scores -> logits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from shaken._data.class_map import Groups
from shaken._data.classes import Classes
from shaken._errors import ShakenError, listed, warn
from shaken._models.devices import on_device

OUTPUTS = ("logits", "probabilities", "sigmoids")

_TINY = 1e-37  # keeps log(0) finite, since only a broken draw may count as invalid


@dataclass(frozen=True)
class Reading:
    """How a model's answers are read. Decided once, on clean images."""

    kind: str  # one of OUTPUTS, "class" for a bare answer, or "sigmoid-logits"
    count: int  # of classes
    classes: Classes | None
    part: str | None = None  # of an answer that has several
    # With a class map: the outputs of each class, and how the model's own are read.
    groups: Groups = ()
    own: "Reading | None" = None

    def mapped(self, classes: Classes, groups: Groups) -> "Reading":
        return Reading(self.kind, len(classes), classes, self.part, groups, self)

    @property
    def names(self) -> Classes:
        return self.classes or Classes.numbered(self.count)

    @property
    def independent(self) -> bool:
        """Whether each class has a score of its own, and not a share of 1."""
        return self.kind in ("sigmoids", "sigmoid-logits")

    @cached_property
    def _members(self) -> torch.Tensor:
        """Two rows: each output that is mapped, and its class."""
        pairs = [(output, at) for at, outputs in enumerate(self.groups) for output in outputs]
        return torch.tensor(pairs).T

    def _joined(self, logits: torch.Tensor) -> torch.Tensor:
        """Shares add up. Of independent scores, the highest stands for its class."""
        outputs, classes = on_device(self._members, logits.device)
        joined = logits.new_zeros(len(logits), self.count)
        if self.independent:
            places = classes.expand(len(logits), -1)
            joined.scatter_reduce_(1, places, logits[:, outputs], "amax", include_self=False)
        else:
            joined = joined.index_add_(1, classes, logits.softmax(1)[:, outputs])
            joined = joined.clamp_min(_TINY).log()
        return joined.where(logits.isfinite().all(1, keepdim=True), torch.nan)

    def logits(self, answer: Any) -> torch.Tensor:
        if self.own is not None:
            return self._joined(self.own.logits(answer))
        scores = scores_of(answer, self.classes, self.part)
        if self.kind == "class":
            if not 0 <= scores.min() <= scores.max() < self.count:
                raise ShakenError(
                    f"The model answered outside its classes 0 to {self.count - 1}. Check classes."
                )
            scores = F.one_hot(scores[:, 0].long(), self.count)
        scores = scores.float()
        if self.kind in ("probabilities", "sigmoids"):
            # Clamping must not make a good value of one that is no probability.
            scores = scores.where((scores - 0.5).abs() < 0.51, torch.nan)
        if scores.shape[1] == 1:
            if self.kind == "logits":
                return F.pad(scores, (1, 0))
            scores = torch.cat([1 - scores, scores], 1)
        if self.kind == "sigmoids":
            return scores.clamp_min(_TINY).log() - (1 - scores).clamp_min(_TINY).log()
        return scores.clamp_min(_TINY).log() if self.kind in ("probabilities", "class") else scores

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """NaN for an image with any output that isn't finite."""
        if self.independent:
            shares = logits.sigmoid()
        else:  # what a class map leaves out keeps its share
            shares = logits.softmax(-1) if self.own is None else logits.exp().clamp_max(1)
        return shares.where(logits.isfinite().all(-1, keepdim=True), torch.nan)


def decide_reading(scores: torch.Tensor, stated: str | None, classes: Classes | None) -> Reading:
    width = scores.shape[1]
    if width == 1 and not scores.is_floating_point():
        if classes is None:
            raise ShakenError("The model returns only a class. Pass classes, with all their names.")
        return Reading("class", len(classes), classes)
    count = max(width, 2)
    if classes is not None and len(classes) != count:
        raise ShakenError(
            f"The model has {count} classes but {len(classes)} names. Pass --classes with one "
            "name an output."
        )
    scores = scores.double()
    bounded = bool(((scores >= 0) & (scores <= 1 + 1e-3)).all())
    shares = bounded and width > 1 and bool((scores.sum(1) - 1).abs().max() < 0.01)
    if stated is None:
        if bounded and not shares:
            raise ShakenError(
                "The model's outputs lie in [0, 1] but don't sum to 1, so they could be sigmoids "
                "or small logits. Pass --outputs sigmoids or --outputs logits."
            )
        stated = "probabilities" if shares else "logits"
    elif stated == "probabilities" and not (shares or (bounded and width == 1)):
        if not scores.logsumexp(1).abs().max() < 0.01:
            raise ShakenError(
                "The model's outputs are not probabilities that sum to 1. Pass --outputs logits "
                "or --outputs sigmoids."
            )
        stated = "logits"  # log-probabilities are logits already
    elif stated == "logits" and shares:
        warn("The outputs sum to 1 like probabilities, but are read as logits. Check --outputs.")
    elif stated == "sigmoids":
        if width == 1:
            stated = "probabilities" if bounded else "logits"
        elif not bounded:
            stated = "sigmoid-logits"
    return Reading(stated, count, classes)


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
