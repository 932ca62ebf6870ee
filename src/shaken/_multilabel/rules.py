"""The rules that turn scores into label sets, how those fare, and `--adapt`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from scipy.special import expit

from shaken._arrays import Array
from shaken.stats.knee import NO_KNEE, TRUSTED_TOP_SCORE, above_knee, knee
from shaken.stats.logistic import fit_logistic, log_odds

Rule = Literal["knee", "roc", "hybrid", "tuned"]
TRIVIAL_RULES = ("all classes", "top 1")

_MOST_PLAUSIBLE = 10  # with many classes, the knee often lies far out in the tail
_FEWEST_POSITIVES = 10
_PRIOR_PICTURES = 20  # the labelled pictures' frequencies count as much as this many new ones
_RAREST = 0.02  # a frequency moves at most this factor towards 0 or 1
_LEAST_CONTRAST = 0.02


class Rules:
    """What each rule names in these scores. It names nothing in a row of NaN."""

    def __init__(self, scores: Array) -> None:
        self._unreadable = np.isnan(scores[:, 0])
        self._scores = np.where(self._unreadable[:, None], 0, scores)

    @cached_property
    def knees(self) -> Array:
        return knee(self._scores)

    @cached_property
    def _by_knee(self) -> tuple[Array, Array]:
        named, status = above_knee(self._scores, self.knees), np.full(len(self.knees), "ok", object)
        status[named.sum(1) > _MOST_PLAUSIBLE] = "too-many"
        status[self._scores.max(1) < TRUSTED_TOP_SCORE] = "low-top-score"
        status[self.knees == NO_KNEE] = "no-knee"
        return named, status

    def named(self, rule: str | float, threshold: Array | float | None = None) -> Array:
        """A mask of (pictures, classes). A threshold is shared, or one for each class."""
        scores = self._scores
        if rule == "knee":
            named = self._by_knee[0]
        elif rule == "all classes":
            named = np.ones(scores.shape, bool)
        elif rule == "top 1":
            named = np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
        else:
            named = scores >= np.asarray(threshold)
        if rule == "hybrid":
            trusted = self._by_knee[1] == "ok"
            named[trusted] = self._by_knee[0][trusted]
        return np.asarray(named & ~self._unreadable[:, None])

    def status(self, rule: str | float, named: Array) -> list[str]:
        by_knee = rule in ("knee", "hybrid")
        status = self._by_knee[1].copy() if by_knee else np.full(len(named), "ok", object)
        status[(status == "ok") & ~named.any(1)] = "empty"
        status[self._unreadable] = "unreadable"
        return list(status)


class SetFigures(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A record that inherits them leaves out those that it lacks."""

    f1: float | None = None
    precision: float | None = None
    recall: float | None = None
    macro_f1: float | None = None
    macro_precision: float | None = None
    macro_recall: float | None = None
    exact_match: float | None = None


def best_rule(rules: Mapping[str, SetFigures]) -> str:
    """The one with the best F1. Of those that look equal in a report, the tuned one."""
    return max(rules, key=lambda rule: (round(rules[rule].f1 or 0, 3), rule == "tuned"))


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


class Prevalence(Struct, frozen=True):
    """For each class: a logistic curve from score to presence, and its means on labelled data."""

    slope: list[float]
    bias: list[float]
    mean_if_present: list[float]
    mean_if_absent: list[float]
    frequency: list[float]

    @classmethod
    def fit(cls, scores: Array, present: Array) -> "Prevalence":
        def curve(values: Array, truth: Array) -> list[float]:
            feature = log_odds(values)[:, None]
            model = fit_logistic(feature, truth)
            chance = expit(model(feature))
            return [model.weights[0], model.bias, chance[truth].mean(), chance[~truth].mean()]

        pooled, counts = curve(scores.ravel(), present.ravel()), present.sum(0)
        common = np.minimum(counts, len(scores) - counts) >= _FEWEST_POSITIVES
        curves = [
            curve(scores[:, at], present[:, at]) if own else pooled for at, own in enumerate(common)
        ]
        slope, bias, high, low = np.transpose(curves).tolist()
        frequency = np.where(common, present.mean(0), present.mean())
        return cls(slope, bias, high, low, frequency.tolist())


class Adaptation:
    """Estimates the classes' frequencies from unlabelled scores, and moves thresholds to suit."""

    def __init__(self, known: Prevalence, order: Sequence[int]) -> None:
        """`order` has the known class of each column."""
        columns = np.array(astuple(known))[:, order]
        self._slope, self._bias, self._if_present, self._if_absent, self._known = columns
        self._chances, self._pictures = np.zeros(len(order)), 0

    def learn(self, scores: Array) -> None:
        readable = scores[~np.isnan(scores[:, 0])]
        self._chances += expit(log_odds(readable) * self._slope + self._bias).sum(0)
        self._pictures += len(readable)

    def frequencies(self) -> Array:
        """The mean chance of presence mixes the two known means, in proportion to the frequency."""
        known, contrast = self._known, self._if_present - self._if_absent
        counts = (self._chances - self._pictures * self._if_absent) / contrast.clip(_LEAST_CONTRAST)
        found = (counts + _PRIOR_PICTURES * known) / (self._pictures + _PRIOR_PICTURES)
        found = found.clip(_RAREST * known, 1 - _RAREST * (1 - known))
        return np.asarray(np.where(contrast > _LEAST_CONTRAST, found, known))

    def moved(self, thresholds: Array) -> Array:
        """Those at which presence is as likely as it was at `thresholds`, by Bayes's rule."""
        shift = (log_odds(self.frequencies()) - log_odds(self._known)) / self._slope
        return np.asarray(expit(log_odds(thresholds) - shift))
