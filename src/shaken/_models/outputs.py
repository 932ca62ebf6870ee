"""Whatever a model returns -> logits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from shaken._data.class_map import Groups
from shaken._data.classes import Classes
from shaken._errors import ShakenError, warn
from shaken._models.answers import scores_of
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
