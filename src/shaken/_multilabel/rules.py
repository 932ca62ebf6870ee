"""The rules that turn scores into label sets."""

import numpy as np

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
