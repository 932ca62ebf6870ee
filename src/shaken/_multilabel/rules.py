"""The rules that turn scores into label sets, and how those fare against the truth."""

import numpy as np
from msgspec import Struct

from shaken._arrays import Array
from shaken.stats.knee import NO_KNEE, TRUSTED_TOP_SCORE, above_knee, knee

RULES = ("knee", "roc", "hybrid", "tuned")
TRIVIAL_RULES = ("all classes", "top 1")

_MOST_PLAUSIBLE = 10  # with many classes, the knee often lies far out in the tail


def apply_rule(
    rule: str | float, scores: Array, roc_cut: float | None = None, tuned_cuts: Array | None = None
) -> tuple[Array, Array]:
    """A mask of the classes that are named, and each row's status."""
    unreadable = np.isnan(scores[:, 0])
    scores = np.nan_to_num(scores)
    status = np.full(len(scores), "ok", object)
    if rule in ("knee", "hybrid"):
        knees, trusted = knee(scores), scores.max(1) >= TRUSTED_TOP_SCORE
        named = above_knee(scores, knees)
        status[~trusted], status[knees == NO_KNEE] = "low-top-score", "no-knee"
        status[(status == "ok") & (named.sum(1) > _MOST_PLAUSIBLE)] = "too-many"
        if rule == "hybrid":
            named = np.where((status == "ok")[:, None], named, scores >= np.array(roc_cut))
    elif rule == "all classes":
        named = np.ones(scores.shape, bool)
    elif rule == "top 1":
        named = np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
    else:
        named = scores >= np.array({"roc": roc_cut, "tuned": tuned_cuts}.get(str(rule), rule))
    status[(status == "ok") & ~named.any(1)] = "empty"
    named[unreadable], status[unreadable] = False, "unreadable"
    return named, status


class SetFigures(Struct, frozen=True):
    f1: float
    precision: float
    recall: float
    macro_f1: float
    macro_precision: float
    macro_recall: float
    exact_match: float


class MaybeSetFigures(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """For a record that holds `SetFigures` among its own fields, where there is a truth."""

    f1: float | None = None
    precision: float | None = None
    recall: float | None = None
    macro_f1: float | None = None
    macro_precision: float | None = None
    macro_recall: float | None = None
    exact_match: float | None = None


def micro_f1(named: Array, present: Array) -> float:
    return float(2 * (named & present).sum() / max(named.sum() + present.sum(), 1))


class SetCounts:
    """Running counts over (pictures, classes) masks, so that a stream needs no memory."""

    def __init__(self, classes: int) -> None:
        self.hits, self.named, self.present = np.zeros((3, classes), np.int64)
        self.pictures = self.exact = 0

    def add(self, named: Array, present: Array) -> "SetCounts":
        self.hits += (named & present).sum(0)
        self.named += named.sum(0)
        self.present += present.sum(0)
        self.pictures += len(named)
        self.exact += int((named == present).all(1).sum())
        return self

    def figures(self) -> SetFigures:
        """Macro averages run over the classes that are present or named somewhere."""
        hits, named, present = self.hits, self.named, self.present
        seen = named + present > 0

        def micro(part: Array, whole: Array) -> float:
            return float(part.sum() / max(whole.sum(), 1))

        def macro(part: Array, whole: Array) -> float:
            return float((part / whole.clip(1))[seen].sum() / max(seen.sum(), 1))

        return SetFigures(
            f1=micro(2 * hits, named + present),
            precision=micro(hits, named),
            recall=micro(hits, present),
            macro_f1=macro(2 * hits, named + present),
            macro_precision=macro(hits, named),
            macro_recall=macro(hits, present),
            exact_match=self.exact / max(self.pictures, 1),
        )
