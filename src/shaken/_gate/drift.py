"""Whether new images still rank among the calibration's as those do, and how they differ."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from scipy.special import rel_entr

from shaken._gate.policy.runtime import LOOKS
from shaken._stats import Array

FEWEST_IMAGES = 30
SCORE, CLASS = "p_correct", "class"

# So high, since about ten signs are tested after each of many thousands of images.
_DEVIATIONS = 5.3
_LEAST_SHIFT = 0.05  # with enough images, any harmless difference is significant
_LEAST_GAIN_OF_A_CLASS = 0.1


def sign_names(count: int) -> list[str]:
    return [*LOOKS, *(f"layer {at}" for at in range(1, count))][:count]


class Shift(Struct, frozen=True):
    """How far a sign's mean rank lies from one half, or how much a class's share has grown."""

    sign: str
    by: float
    answer: int | None = None


@dataclass(frozen=True)
class Ranked:
    ranks: Array  # (images, signs): the share of calibration images below each
    answers: Array

    def __len__(self) -> int:
        return len(self.answers)

    def __getitem__(self, rows: Array | slice) -> "Ranked":
        return Ranked(self.ranks[rows], self.answers[rows])

    def then(self, later: "Ranked") -> "Ranked":
        return Ranked(np.vstack([self.ranks, later.ranks]), np.append(self.answers, later.answers))


class Reference:
    """The calibration images' signs and answers."""

    def __init__(self, signs: Mapping[str, Array], answers: Array, classes: int) -> None:
        self._sorted = {name: np.sort(_rounded(values)) for name, values in signs.items()}
        self._counts = np.bincount(answers + 1, minlength=classes + 1)  # invalid ones first
        self._size = len(answers)

    def rank(self, signs: Mapping[str, Array], answers: Array) -> Ranked:
        ranks = np.empty((len(answers), len(self._sorted)))
        for at, (name, known) in enumerate(self._sorted.items()):
            new = _rounded(signs[name])
            ranks[:, at] = known.searchsorted(new) + known.searchsorted(new, "right")
        return Ranked(ranks / (2 * self._size), answers)

    def shifts(self, new: Ranked, deviations: float = _DEVIATIONS) -> list[Shift]:
        """Wilcoxon's test for each sign and a G-test for each class; the largest shift first."""
        if len(new) < FEWEST_IMAGES:
            return []
        by = new.ranks.mean(0) - 0.5
        least = max(deviations * np.sqrt((1 / len(new) + 1 / self._size) / 12), _LEAST_SHIFT)
        found = [
            Shift(name, shift)
            for name, shift in zip(self._sorted, by.tolist(), strict=True)
            if abs(shift) > least
        ]
        return sorted(found + self._grown(new, deviations), key=lambda shift: -abs(shift.by))

    def _grown(self, new: Ranked, deviations: float) -> list[Shift]:
        counts = np.bincount(new.answers + 1, minlength=len(self._counts))
        gains = counts / len(new) - self._counts / self._size
        found = []
        for at in np.flatnonzero(gains >= _LEAST_GAIN_OF_A_CLASS).tolist():
            own = np.array([counts[at], self._counts[at]])
            table = np.array([own, np.array([len(new), self._size]) - own])
            expected = np.outer(table.sum(1), table.sum(0)) / table.sum()
            if 2 * rel_entr(table, expected).sum() > deviations**2:
                found.append(Shift(CLASS, float(gains[at]), at - 1))
        return found

    def most_shifted(self, new: Ranked, shift: Shift, most: int) -> Array:
        """The places of the images that show it best."""
        if shift.sign == CLASS:
            return np.flatnonzero(new.answers == shift.answer)[:most]
        lead = (new.ranks[:, list(self._sorted).index(shift.sign)] - 0.5) * np.sign(shift.by)
        return np.argsort(-lead, kind="stable")[: min(most, np.sum(lead > 0))]


def _rounded(values: Array) -> Array:
    """So that float noise breaks no tie."""
    return np.asarray(values, np.float64).round(4)
