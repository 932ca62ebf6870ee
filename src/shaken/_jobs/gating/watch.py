"""Signs that new images are not what a gate's guarantee speaks of."""

import threading
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shaken._report.words import series
from shaken._stats import Array
from shaken._stats.drift import FEWEST_IMAGES, has_drifted
from shaken._stats.votes import fallback_classes
from shaken._store.parquet import class_numbers

_WINDOW = 200


class Watch:
    def __init__(self, calibration: pa.Table, names: Sequence[str]) -> None:
        used = calibration.filter(pc.field("part") != "unused")
        self._hashes = np.sort(calibration["hash"])
        self._log_odds = np.asarray(used["log_odds"])
        self._answers = class_numbers(used["prediction"], names)
        self._names = names
        self._recent: list[tuple[float, int]] = []
        self._lock = threading.Lock()

    def seen(self, hashes: Array) -> int:
        """How many of these images were used in calibration."""
        places = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        return int((self._hashes[places] == hashes).sum())

    def drift(self, log_odds: Array, answers: Array) -> str | None:
        if len(log_odds) < FEWEST_IMAGES:
            return None
        crowded = fallback_classes(answers[:, None], self._answers, len(self._names))
        if crowded:
            sign = f"Most answers have moved to {series([self._names[at] for at in crowded])}"
        elif has_drifted(log_odds, self._log_odds):
            sign = "The scores no longer look like those of the calibration images"
        else:
            return None
        return f"{sign}, so the guarantee lapses. Label some of these images and calibrate again."

    def drift_so_far(self, log_odds: Array, answers: Array) -> str | None:
        """A service's small calls are pooled, and judged each time that a window fills."""
        if len(log_odds) >= FEWEST_IMAGES:
            return self.drift(log_odds, answers)
        with self._lock:
            self._recent += zip(log_odds.tolist(), answers.tolist(), strict=True)
            if len(self._recent) < _WINDOW:
                return None
            recent, self._recent = self._recent, []
        return self.drift(*map(np.array, zip(*recent, strict=True)))
