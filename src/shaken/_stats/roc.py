"""Methods 1 and 2: normals fitted to the scores of present and absent classes, and their ROC."""

import math
from typing import Any

import numpy as np
from scipy.special import ndtr

from shaken._stats import Array
from shaken._stats.ranking import auroc, tally

ENOUGH_VALUES = 30

Curve = dict[str, Any]


def paper_threshold(fpr: float, tpr: float) -> float:
    """The paper's T: 0.5 plus the knee's distance from the diagonal."""
    return 0.5 + (tpr - fpr) / math.sqrt(2)


def binormal(present: Array, absent: Array) -> Curve:
    """Method 1. Where there is no cut, `no_cut` says why and the knee's figures are None."""
    high, low = _normal(present), _normal(absent)
    spread = math.hypot(high[1], low[1])
    gap = high[0] - low[0]
    auc = float(ndtr(gap / spread)) if spread else 0.5 + float(np.sign(gap)) / 2
    curve: Curve = {"auc": auc, "present": high, "absent": low, "no_cut": None}
    if auc <= 0.5:
        curve["no_cut"] = "present classes score no higher than absent ones (AUC ≤ 0.5)"
    elif not high[1] or not low[1]:
        side = "absent" if high[1] else "present"
        curve["no_cut"] = f"the scores of {side} classes have zero variance, so no normal fits them"
    if curve["no_cut"]:
        return curve | dict.fromkeys(
            ("knee", "foot", "distance", "paper_threshold", "score_threshold")
        )
    cut = _equal_density(*high, *low)
    fpr, tpr = float(ndtr((low[0] - cut) / low[1])), float(ndtr((high[0] - cut) / high[1]))
    return curve | {
        "knee": [fpr, tpr],
        "foot": [(fpr + tpr) / 2] * 2,
        "distance": (tpr - fpr) / math.sqrt(2),
        "paper_threshold": paper_threshold(fpr, tpr),
        "score_threshold": cut,
    }


def _normal(values: Array) -> list[float]:
    """The maximum-likelihood mean and standard deviation."""
    return [float(values.mean()), float(values.std()) if np.ptp(values) else 0.0]


def _equal_density(high: float, high_sd: float, low: float, low_sd: float) -> float:
    """Where TPR − FPR peaks: the root of a quadratic, in a form that holds for equal spreads."""
    gap, ratio = high - low, math.log(high_sd / low_sd)
    root = math.sqrt(gap**2 + 2 * (high_sd**2 - low_sd**2) * ratio)
    return low + low_sd * (gap**2 + 2 * high_sd**2 * ratio) / (gap * low_sd + high_sd * root)


def sweep(present: Array, absent: Array) -> list[Curve]:
    """Method 2: Method 1 on the scores at or above each T, with the four counts at that T."""
    curves = []
    high, low = present, absent
    for percent in range(5, 101):
        split = percent / 100
        high, low = high[high >= split], low[low >= split]
        if min(len(high), len(low)) < 2:
            break
        counts = {
            "true_positives": len(high),
            "false_positives": len(low),
            "false_negatives": len(present) - len(high),
            "true_negatives": len(absent) - len(low),
        }
        curves.append({"split": split, **counts, **binormal(high, low)})
    return curves


def best_curve(whole: Curve, parts: list[Curve], least: int = 2) -> Curve | None:
    """The curve with the highest AUC, among those with `least` values a side."""
    large = [c for c in parts if min(c["true_positives"], c["false_positives"]) >= least]
    curves = [{"method": 1, "split": None, **whole}, *({"method": 2, **c} for c in large)]
    return max((c for c in curves if not c["no_cut"]), key=lambda c: c["auc"], default=None)


def empirical(scores: Array, present: Array, points: int = 200) -> Curve:
    cuts, hits, misses = tally(scores, present)
    tpr, fpr = hits / hits[-1], misses / misses[-1]
    top = int(np.argmax(tpr - fpr))
    shown = np.unique(np.searchsorted(tpr + fpr, np.linspace(0, 2, points)))
    return {
        "auc": auroc(scores, present),
        "knee": [float(fpr[top]), float(tpr[top])],
        "score_threshold": float(cuts[top]),
        "curve": [[0.0, 0.0], *np.stack([fpr[shown], tpr[shown]], 1).tolist()],
    }
