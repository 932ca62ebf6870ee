"""Intervals that cover both the sample of images and the sample of draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from shaken._arrays import Array, checked

Interval = tuple[float, float]


def group_numbers(groups: ArrayLike | None, images: int) -> Array | None:
    """Each image's group, numbered from 0, for `Estimate.merging`. None if each stands alone."""
    if groups is None:
        return None
    names = checked("groups", groups, None, images)
    different, numbers = np.unique(
        names.astype(str) if names.dtype == object else names, return_inverse=True
    )
    return None if len(different) == images else numbers


class Spread(NamedTuple):
    """A figure's variance, by its two sources."""

    by_images: float
    by_draws: float
    freedom: float

    @property
    def deviation(self) -> float:
        return math.sqrt(self.by_images + self.by_draws)

    @property
    def reach(self) -> float:
        """Of its 95% interval."""
        return float(stdtrit(self.freedom, 0.975)) * self.deviation


@dataclass(frozen=True)
class Estimate:
    """A figure, with what each image and each draw adds to it.

    Estimates from the same images and draws subtract term by term, which pairs them.
    """

    value: float
    terms: Array  # (images,): to first order, the value is their mean plus a constant
    without: Array  # (images, draws): each term with one draw left out
    possible: Interval = (-math.inf, math.inf)
    is_fixed: bool = False

    @classmethod
    def mean(
        cls, terms: Array, without: Array, possible: Interval, is_fixed: bool = False
    ) -> "Estimate":
        return cls(float(terms.mean()), terms, without, possible, is_fixed)

    @classmethod
    def fixed(cls, terms: Array, possible: Interval = (0, 1)) -> "Estimate":
        """The mean of values that no draw changes."""
        return cls.mean(terms.astype(np.float64), terms[:, None].astype(np.float32), possible, True)

    @classmethod
    def average(cls, estimates: "Sequence[Estimate]") -> "Estimate":
        count = len(estimates)
        return cls.mean(
            np.asarray(sum(each.terms for each in estimates) / count),
            np.asarray(sum(each.without for each in estimates) / count),
            estimates[0].possible,
            all(each.is_fixed for each in estimates),
        )

    @classmethod
    def share(cls, hits: Array) -> "Estimate":
        """The share of true cells in (images, draws)."""
        draws = hits.shape[1]
        totals = hits.sum(1)
        without = np.subtract(totals[:, None], hits, dtype=np.float32) / max(draws - 1, 1)
        return cls.mean(totals / draws, without, (0, 1))

    @classmethod
    def correlation(cls, x: "Estimate", y: "Estimate") -> "Estimate | None":
        """Pearson's r between the terms of two means. None where either is constant."""
        if min(np.ptp(x.terms), np.ptp(y.terms)) < 1e-12:
            return None
        x_deviation, y_deviation = float(x.terms.std()), float(y.terms.std())
        value = float(
            np.mean((x.terms - x.value) * (y.terms - y.value)) / x_deviation / y_deviation
        )

        def influence(xs: Array, ys: Array) -> Array:
            # Centred anew for each draw left out, since a shift of all images changes no r.
            u, v = (xs - xs.mean(0)) / x_deviation, (ys - ys.mean(0)) / y_deviation
            return np.asarray(u * v - value / 2 * (u * u + v * v))

        return cls(value, influence(x.terms, y.terms), influence(x.without, y.without), (-1, 1))

    def minus(self, other: "Estimate", times: float = 1.0) -> "Estimate":
        return Estimate(
            self.value - times * other.value,
            self.terms - times * other.terms,
            self.without - times * other.without,
            (
                self.possible[0] - times * other.possible[1],
                self.possible[1] - times * other.possible[0],
            ),
            self.is_fixed and other.is_fixed,
        )

    def rest(self) -> "Estimate":
        """One minus a share."""
        return replace(self, value=1 - self.value, terms=1 - self.terms, without=1 - self.without)

    def merging(self, groups: Array | None) -> "Estimate":
        """The same value, with one term for each group: the cluster-robust variance of a mean.

        Another frame of a burst is no new evidence, so it must not narrow an interval.
        """
        if groups is None:
            return self
        mean, size = self.terms.mean(), len(groups) / (groups.max() + 1)
        without = np.transpose([np.bincount(groups, draw) for draw in self.without.T]) / size
        terms = mean + np.bincount(groups, self.terms - mean) / size
        return replace(self, terms=terms, without=without)

    def spread(self, unseen: float = 0) -> Spread:
        """The spread over images holds all the noise that is particular to an image.

        The jackknife over draws adds what a draw does to all images alike. It allows for so many
        `unseen` images that differ, so that seeing no spread doesn't pass for certainty.
        """
        images, draws = self.without.shape
        if images < 2:
            return Spread(1.0, 0.0, 1.0)
        by_images = float(self.terms.var(ddof=1)) / images + unseen / images**2
        if draws < 2:
            return Spread(by_images, 0.0, images - 1)
        shifts = self.without - (self.without @ np.full(draws, 1 / draws, np.float32))[:, None]
        common = np.full(images, 1 / images, np.float32) @ shifts
        jackknife = (draws - 1) / draws * float(common @ common)
        total = (draws - 1) / draws * float(np.einsum("ij,ij->", shifts, shifts)) / images
        counted_twice = (total - jackknife) / (images - 1)
        by_draws = max(jackknife - counted_twice, 0)
        if by_images + by_draws < 1e-18:
            return Spread(0.0, 0.0, images - 1)
        # Satterthwaite's degrees of freedom: ten draws measure their own spread poorly.
        shares = by_images**2 / (images - 1) + by_draws**2 / (draws - 1)
        return Spread(by_images, by_draws, (by_images + by_draws) ** 2 / shares)

    def interval(self, *, cautious: bool = False) -> Interval | None:
        """The 95% interval, or None with one image, or one draw of a random noise."""
        images, draws = self.without.shape
        if images < 2 or (draws < 2 and not self.is_fixed):
            return None
        reach = self.spread(unseen=cautious).reach
        low = max(self.value - reach, min(self.possible[0], self.value))
        high = min(self.value + reach, max(self.possible[1], self.value))
        return float(low), float(high)
