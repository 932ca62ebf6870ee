"""Sets of classes with a guarantee: candidates for a picture's class, and all classes in it."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, ndtri

from shaken._arrays import Array, checked
from shaken._errors import require_choice, require_share
from shaken.stats.bounds import bounded_mean_p, passed_in_turn
from shaken.stats.logistic import log_odds

# Fixed in advance, as the tests require. In log-odds, from strict to lenient.
_SHIFTS = np.arange(320, -321, -1) / 20


def conformal_threshold(true_class_scores: ArrayLike, coverage: float) -> float:
    """The classes that score this or more hold a new image's true one `coverage` of the time.

    This is split conformal prediction. A new image's true class is as likely to rank anywhere among
    these n, so it falls below the k-th lowest with a chance of at most k / (n + 1). With too few
    images the threshold is −inf.

    >>> conformal_threshold(np.arange(1, 100) / 100, 0.9)
    0.1
    """
    require_share("coverage", coverage)
    ranked = np.sort(np.asarray(true_class_scores, float))
    rank = math.floor((len(ranked) + 1) * (1 - coverage) + 1e-9)
    return float(ranked[rank - 1]) if rank else -math.inf


def certify_label_sets(
    scores: ArrayLike,
    present: ArrayLike,
    measure: str,
    least: float,
    confidence: float = 0.95,
    base: ArrayLike | None = None,
    independent: ArrayLike | None = None,
) -> Array | None:
    """A threshold for each class, with the best F1 among those certified to reach `least`; or None.

    `scores` and `present` are (pictures, classes). `measure` is "recall", averaged over pictures
    that hold a class, or "precision", averaged over pictures that are given one. A fixed family of
    thresholds is tested by the Hoeffding–Bentkus bound (arXiv 2110.01052): shifts of `base`, which
    must not come from these pictures. Where only some are `independent`, those must pass too.

    >>> present = np.eye(2, dtype=bool)[np.arange(100) % 2]
    >>> certify_label_sets(0.2 + 0.6 * present, present, "recall", 0.9).round(1).tolist()
    [0.2, 0.2]
    """
    require_choice("measure", measure, ("recall", "precision"))
    require_share("least", least)
    require_share("confidence", confidence)
    scores = checked("scores", scores, float, None, None)
    present = checked("present", present, bool, *scores.shape)
    base = np.full(scores.shape[1], 0.5) if base is None else np.asarray(base, float)
    alone = np.ones(len(scores), bool) if independent is None else np.asarray(independent, bool)
    family = expit(log_odds(base) + _SHIFTS[:, None])
    if measure == "recall":
        family = np.vstack([np.zeros_like(base), family[::-1]])
    held = present.sum(1)
    p_values, f1, pooled = np.zeros((3, len(family)))
    for at, thresholds in enumerate(family):
        named = scores >= thresholds
        hits, given = (named & present).sum(1), named.sum(1)
        whole = held if measure == "recall" else given
        losses, counted = (whole - hits) / whole.clip(1), whole > 0
        sums = np.array([losses.sum(), losses[alone].sum()])
        pictures = np.array([counted.sum(), counted[alone].sum()])
        p_values[at] = bounded_mean_p(sums, pictures, 1 - least).max()
        f1[at] = 2 * hits.sum() / (given.sum() + held.sum())
        pooled[at] = _pooled_lower_bound(hits, whole, confidence)
    # Recall only falls along the family, so its first test can hold the whole level.
    shares = np.arange(len(family)) == 0 if measure == "recall" else np.ones(len(family))
    levels = (1 - confidence) * shares / shares.sum()
    passed = passed_in_turn(p_values, levels)
    # Users also see the micro-average, which counts crowded pictures more.
    passed &= pooled >= least
    return family[np.argmax(np.where(passed, f1, -1))] if passed.any() else None


def _pooled_lower_bound(hits: Array, whole: Array, confidence: float) -> float:
    total = max(whole.sum(), 1)
    ratio = hits.sum() / total
    return float(ratio - ndtri(confidence) * np.linalg.norm(hits - ratio * whole) / total)
