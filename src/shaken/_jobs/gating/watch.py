"""Signs that new images are not what a gate's guarantee speaks of."""

import threading
from collections.abc import Sequence

import numpy as np

from shaken._report.words import series
from shaken._stats import Array
from shaken._stats.drift import FEWEST_IMAGES, has_drifted
from shaken._stats.votes import fallback_classes

_WINDOW = 200


class Watch:
    def __init__(self, hashes: Array, odds: Array, answers: Array, names: Sequence[str]) -> None:
        self._hashes, self._odds, self._answers, self._names = np.sort(hashes), odds, answers, names
        self._recent: list[tuple[float, int]] = []
        self._lock = threading.Lock()

    def seen(self, hashes: Array) -> int:
        """How many of these images were used in calibration."""
        places = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        return int((self._hashes[places] == hashes).sum())

    def drift(self, odds: Array, answers: Array) -> str | None:
        if len(odds) < FEWEST_IMAGES:
            return None
        crowded = fallback_classes(answers[:, None], self._answers, len(self._names))
        if crowded:
            sign = f"Most answers have moved to {series([self._names[at] for at in crowded])}"
        elif has_drifted(odds, self._odds):
            sign = "The scores no longer look like those of the calibration images"
        else:
            return None
        return f"{sign}, so the guarantee lapses. Label some of these images and calibrate again."

    def drift_so_far(self, odds: Array, answers: Array) -> str | None:
        """A service's small calls are pooled, and judged each time that a window fills."""
        if len(odds) >= FEWEST_IMAGES:
            return self.drift(odds, answers)
        with self._lock:
            self._recent += zip(odds.tolist(), answers.tolist(), strict=True)
            if len(self._recent) < _WINDOW:
                return None
            recent, self._recent = self._recent, []
        return self.drift(*map(np.array, zip(*recent, strict=True)))
