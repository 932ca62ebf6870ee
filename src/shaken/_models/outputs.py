"""Whatever a model returns -> its scores -> logits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from shaken._data.classes import Classes, MergedOutputs
from shaken._errors import ShakenError, listed, settle, warn
from shaken._models.modules import on_device

SIGMOID_LOGITS = "sigmoid-logits"  # one for each class, of a model that is known to return logits

_LARGEST_LOGIT = 1e4  # past this, fp32 keeps less than three decimals
_TINY = 1e-37  # keeps log(0) finite, since only a broken draw may count as invalid


@dataclass(frozen=True)
class Reading:
    """How a model's answers are read. Decided once, on clean images."""

    kind: str  # a value of --outputs, "class" for a bare answer, or SIGMOID_LOGITS
    count: int  # of classes
    classes: Classes | None
    part: str | None = None  # of an answer that has several
    # With a class map: the outputs of each class, and how the model's own are read.
    groups: MergedOutputs = ()
    own: "Reading | None" = None

    def mapped(self, classes: Classes, groups: MergedOutputs) -> "Reading":
        return Reading(self.kind, len(classes), classes, self.part, groups, self)

    @property
    def names(self) -> Classes:
        return self.classes or Classes.numbered(self.count)

    @property
    def independent(self) -> bool:
        """Whether each class has a score of its own, and not a share of 1."""
        return self.kind in ("sigmoids", SIGMOID_LOGITS)

    @cached_property
    def _members(self) -> torch.Tensor:
        """Two rows: each output that is mapped, and its class."""
        pairs = [(output, at) for at, outputs in enumerate(self.groups) for output in outputs]
        return torch.tensor(pairs).T

    def _joined(self, logits: torch.Tensor) -> torch.Tensor:
        """Shares add up. Of independent scores, the highest stands for its class."""
        outputs, classes = on_device(self._members, logits.device)
        images = logits.shape[0]
        joined, places = logits.new_zeros(images, self.count), classes.expand(images, -1)
        if self.independent:
            joined = (joined - torch.inf).scatter_reduce(1, places, logits[:, outputs], "amax")
        else:
            joined = joined.scatter_add(1, places, logits.softmax(1)[:, outputs])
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
        if scores.dtype == torch.float64 and self.kind == "logits" and scores.shape[1] > 1:
            top = scores.amax(1, keepdim=True)
            scores = scores - top.where(top.abs() > _LARGEST_LOGIT, 0)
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
            stated = SIGMOID_LOGITS
    elif stated == SIGMOID_LOGITS and width == 1:
        stated = "logits"
    return Reading(stated, count, classes)


_KEYS = ("logits", "logit", "scores", "probabilities", "probs", "output", "out", "predictions")


def scores_of(answer: Any, classes: Classes | None = None, part: str | None = None) -> torch.Tensor:
    """With one row an image. Without a `part`, as in training, the likeliest is taken."""
    if not isinstance(answer, torch.Tensor):
        parts = _parts(answer)
        answer = parts[part] if part in parts else parts[_likeliest_first(parts)[0]]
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


def _likeliest_first(parts: Mapping[str, Any]) -> list[str]:
    """All that could be meant."""
    if not parts:
        raise ShakenError("The model returns no array. Make it return its logits.")

    def rank(name: str) -> tuple[bool, int]:
        return _width(parts[name]) == 1, (*_KEYS, name.casefold()).index(name.casefold())

    return sorted((name for name in parts if _width(parts[name])), key=rank) or [next(iter(parts))]


def choose_part(answer: Any, asked: str | None, classes: Classes | None) -> str | None:
    """Which of an answer's arrays holds the scores. None where the answer has no parts."""
    parts = _parts(answer)
    if asked is not None and asked not in parts:
        offered = listed(parts) if "" not in parts else "a single array"
        raise ShakenError(f"The model returns {offered}, and no {asked!r}. Check --scores-from.")
    if parts and all("hidden_state" in name or "pooler" in name for name in parts):
        raise no_head()
    widths = {name: _width(parts[name]) for name in ([asked] if asked else _likeliest_first(parts))}
    shapes = ", ".join(f"{name!r} has {width}" for name, width in list(widths.items())[:8])
    chosen = settle(
        f"The model returns several arrays that could be its scores ({shapes} values an image).",
        {name: name for name in widths},
        "Name the right one with --scores-from.",
        lambda name: classes is not None and max(widths[name], 2) == len(classes),
        lambda name: name.casefold() == "logits",
        same=lambda one, other: _say_the_same(parts[one], parts[other]),
    )
    return chosen or None


def _say_the_same(one: Any, other: Any) -> bool:
    """As logits and their probabilities do."""

    def forms(part: Any) -> list[torch.Tensor]:
        scores = scores_of(part).double()
        return [scores, scores.sigmoid(), *([scores.softmax(1)] if scores.shape[1] > 1 else [])]

    ours, theirs = forms(one), forms(other)
    pairs = [(ours[0], each) for each in theirs] + [(each, theirs[0]) for each in ours]
    return ours[0].shape == theirs[0].shape and any(
        torch.allclose(first, second, rtol=0.01, atol=1e-3)
        for first, second in (*pairs, (ours[-1].log(), theirs[-1].log()))
    )


def no_head(otherwise: str = "") -> ShakenError:
    return ShakenError(
        "The model is a backbone without a head, so it gives features and no classes. Give it one "
        f"with `shaken train MODEL DATA --head-only`. {otherwise}".strip()
    )
