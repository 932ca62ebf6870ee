"""Signs that new images are not what a gate's guarantee speaks of. No torch."""

import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from shaken._errors import cause, warn
from shaken._gate.calibration_table import SIGN
from shaken._gate.drift import FEWEST_IMAGES, SCORE, Ranked, Reference, Shift
from shaken._gate.page.drift import drift_message, in_words
from shaken._gate.policy.runtime import LOOKS
from shaken._gate.records import Drift, DriftSign
from shaken._stats import Array
from shaken._store.parquet import class_numbers

EXAMPLES = 6

_WINDOWS = (50, 500)  # the first sees a sudden change soon, and the second a slight one

Pictures = Callable[[Sequence[str]], list[bytes]]  # of some of a call's images, by their names


def reference_of(calibration: pa.Table, names: Sequence[str], scores_only: bool) -> Reference:
    """The certifying images, since the fit has made the others look more usual than they are."""
    rows = calibration.filter(pc.field("part") == "certifying")
    columns = [] if scores_only else [name for name in rows.column_names if name.startswith(SIGN)]
    signs = {name.removeprefix(SIGN): np.asarray(rows[name]) for name in columns}
    signs[SCORE] = np.asarray(rows[SCORE])
    return Reference(signs, class_numbers(rows["prediction"], names), len(names))


def changes_of(
    reference: Reference,
    shifts: Sequence[Shift],
    new: Ranked,
    images: Sequence[str],
    classes: Sequence[str],
) -> list[DriftSign]:
    """What people can see comes first."""
    changes: dict[str, DriftSign] = {}
    for shift in sorted(shifts, key=lambda shift: shift.sign not in LOOKS):
        what = in_words(shift, classes)
        examples = [images[at] for at in reference.most_shifted(new, shift, EXAMPLES)]
        changes.setdefault(what, DriftSign(what, abs(shift.by), examples))
    return list(changes.values())


class DriftDetector:
    def __init__(self, calibration: pa.Table, classes: Sequence[str]) -> None:
        self._hashes = np.sort(calibration["hash"])
        self._reference = reference_of(calibration, classes, scores_only=False)
        self._classes = classes
        self._lock = threading.Lock()
        self.callbacks: list[Callable[[Drift], object]] = []
        self.reset()

    def reset(self) -> None:
        with self._lock:
            self.state = Drift()
            self._recent: Ranked | None = None

    def seen(self, hashes: Array) -> int:
        """How many of these images were used in calibration."""
        places = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        return int((self._hashes[places] == hashes).sum())

    def follow(
        self, signs: Mapping[str, Array], answers: Array, images: Sequence[str], pictures: Pictures
    ) -> list[DriftSign]:
        """How these images differ. A few are judged together with those that came before."""
        if not len(answers):
            return []
        new = self._reference.rank(signs, answers)
        with self._lock:
            before, lately = self.state, self._shifts_lately(new)
            own = self._reference.shifts(new) if len(new) >= FEWEST_IMAGES else lately
            changes = changes_of(self._reference, own or lately, new, images, self._classes)
            self.state = state = _after(before, len(new), changes, pictures)
        if state.lapsed and not before.lapsed:
            self._call_back(state)
        return changes if own else []

    def _shifts_lately(self, new: Ranked) -> list[Shift]:
        # A call's order is often by name or class, which a window must not cut through.
        new = new[np.random.default_rng(0).permutation(len(new))]
        recent = new if self._recent is None else self._recent.then(new)
        self._recent = recent[-max(_WINDOWS) :]
        for size in _WINDOWS:
            if shifts := self._reference.shifts(recent[-max(size, len(new)) :]):
                return shifts
        return []

    def _call_back(self, state: Drift) -> None:
        for callback in self.callbacks:
            try:
                callback(state)
            except Exception as error:  # a pager that is down must not lose the decisions
                warn(f"A callback for drift failed: {cause(error)}.")


def _after(state: Drift, images: int, changes: list[DriftSign], pictures: Pictures) -> Drift:
    """A lapse stays. Its words follow the latest alarm, which has seen more of the change."""
    state = replace(state, images=state.images + images)
    if not changes:
        return state
    wanted = changes[0].examples[: EXAMPLES - len(state.pictures)]
    return replace(
        state,
        lapsed=True,
        lapsed_after=state.lapsed_after or state.images,
        changes=changes,
        message=drift_message(changes),
        pictures=state.pictures + pictures(wanted),
    )
