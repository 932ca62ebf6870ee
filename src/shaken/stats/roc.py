"""Methods 1 and 2: normals fitted to the scores of present and absent classes, and their ROC."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from shaken._arrays import Array, checked
from shaken.stats.selective import auroc, tally

ENOUGH_VALUES = 30

Normal = tuple[float, float]  # mean, standard deviation
Point = tuple[float, float]  # false and true positive rate


@dataclass(frozen=True, kw_only=True)
class Curve:
    """Where there is no cut, `no_cut` says why and the knee's figures are None."""

    auc: float
    present: Normal
    absent: Normal
    no_cut: str | None = None
    knee: Point | None = None
    foot: Point | None = None
    distance: float | None = None
    paper_threshold: float | None = None
    score_threshold: float | None = None


@dataclass(frozen=True, kw_only=True)
class SplitCurve(Curve):
    split: float
    true_positives: int
    false_positives: int
    false_negatives: int
    true_negatives: int


@dataclass(frozen=True, kw_only=True)
class BestCurve(Curve):
    """Method 1's has no split and no counts."""

    method: int
    split: float | None = None
    true_positives: int | None = None
    false_positives: int | None = None
    false_negatives: int | None = None
    true_negatives: int | None = None


@dataclass(frozen=True)
class EmpiricalCurve:
    auc: float | None
    knee: Point
    score_threshold: float
    curve: list[list[float]]


def paper_threshold(fpr: float, tpr: float) -> float:
    """The paper's T: 0.5 plus the knee's distance from the diagonal."""
    return 0.5 + (tpr - fpr) / math.sqrt(2)


def binormal(present: ArrayLike, absent: ArrayLike) -> Curve:
    """Method 1: the ROC curve of two normals, fitted to the scores of present and absent classes.

    >>> curve = binormal([0.6, 0.8], [0.2, 0.4])
    >>> round(curve.score_threshold, 3), round(curve.auc, 3)
    (0.5, 0.998)
    """
    high, low = (
        _normal(checked("present", present, float)),
        _normal(checked("absent", absent, float)),
    )
    deviation = math.hypot(high[1], low[1])
    gap = high[0] - low[0]
    auc = float(ndtr(gap / deviation)) if deviation else 0.5 + float(np.sign(gap)) / 2
    no_cut = None
    if auc <= 0.5:
        no_cut = "present classes score no higher than absent ones (AUC ≤ 0.5)"
    elif not high[1] or not low[1]:
        side = "absent" if high[1] else "present"
        no_cut = f"the scores of {side} classes have zero variance, so no normal fits them"
    if no_cut:
        return Curve(auc=auc, present=high, absent=low, no_cut=no_cut)
    cut = _equal_density(*high, *low)
    fpr, tpr = float(ndtr((low[0] - cut) / low[1])), float(ndtr((high[0] - cut) / high[1]))
    return Curve(
        auc=auc,
        present=high,
        absent=low,
        knee=(fpr, tpr),
        foot=((fpr + tpr) / 2, (fpr + tpr) / 2),
        distance=(tpr - fpr) / math.sqrt(2),
        paper_threshold=paper_threshold(fpr, tpr),
        score_threshold=cut,
    )


def _normal(values: Array) -> Normal:
    """By maximum likelihood."""
    return float(values.mean()), float(values.std()) if np.ptp(values) else 0.0


def _equal_density(high: float, high_sd: float, low: float, low_sd: float) -> float:
    """Where TPR − FPR peaks: the root of a quadratic, in a form that holds for equal spreads."""
    gap, ratio = high - low, math.log(high_sd / low_sd)
    root = math.sqrt(gap**2 + 2 * (high_sd**2 - low_sd**2) * ratio)
    return low + low_sd * (gap**2 + 2 * high_sd**2 * ratio) / (gap * low_sd + high_sd * root)


def sweep(present: ArrayLike, absent: ArrayLike) -> list[SplitCurve]:
    """Method 2: Method 1 on the scores at or above each T, with the four counts at that T.

    >>> last = sweep([0.6, 0.8], [0.1, 0.2, 0.4])[-1]
    >>> last.split, last.false_positives, last.true_negatives
    (0.2, 2, 1)
    """
    curves = []
    high, low = checked("present", present, float), checked("absent", absent, float)
    positives, negatives = high.size, low.size
    for percent in range(5, 101):
        split = percent / 100
        high, low = high[high >= split], low[low >= split]
        if min(len(high), len(low)) < 2:
            break
        curves.append(
            SplitCurve(
                **vars(binormal(high, low)),
                split=split,
                true_positives=len(high),
                false_positives=len(low),
                false_negatives=positives - len(high),
                true_negatives=negatives - len(low),
            )
        )
    return curves


def best_curve(whole: Curve, parts: list[SplitCurve], least: int = 2) -> BestCurve | None:
    """The curve with the highest AUC, among those with `least` values a side."""
    curves = [BestCurve(**vars(whole), method=1)]
    for part in parts:
        if min(part.true_positives, part.false_positives) >= least:
            curves.append(BestCurve(**vars(part), method=2))
    with_cut = [curve for curve in curves if not curve.no_cut]
    return max(with_cut, key=lambda curve: curve.auc, default=None)


def empirical(scores: Array, present: Array, points: int = 200) -> EmpiricalCurve:
    cuts, hits, misses = tally(scores, present)
    tpr, fpr = hits / hits[-1], misses / misses[-1]
    top = int(np.argmax(tpr - fpr))
    shown = np.unique(np.searchsorted(tpr + fpr, np.linspace(0, 2, points)))
    return EmpiricalCurve(
        auroc(scores, present),
        (float(fpr[top]), float(tpr[top])),
        float(cuts[top]),
        [[0.0, 0.0], *np.stack([fpr[shown], tpr[shown]], 1).tolist()],
    )
