"""Which labelled images fit the score, and which certify its cut."""

from dataclasses import dataclass

import numpy as np

from shaken._errors import ShakenError
from shaken._stats import Array

FOLDS = 5
FIT_SHARE = 0.4
MOST_FITTING_IMAGES = 4000


@dataclass(frozen=True)
class Parts:
    """Positions among the readable images."""

    fitting: Array
    folds: Array  # of the fitting images
    certifying: Array
    repeated: Array  # a mask of those that are copies, or a group's other shots
    duplicates: int


def split(hashes: Array, groups: Array | None, fit_share: float | None, seed: int) -> Parts:
    """By the images' pixels, so that neither their names nor their order matter."""
    _, first_copy, copy_of = np.unique(hashes, return_index=True, return_inverse=True)
    generator = np.random.default_rng(seed)
    distinct = generator.permutation(first_copy)
    # A group stands in the draw through its first image, which is a random one.
    units = np.arange(len(distinct)) if groups is None else groups[distinct]
    _, firsts, unit_of = np.unique(units, return_index=True, return_inverse=True)
    if len(firsts) < 4:
        what = "distinct images" if groups is None else "groups"
        raise ShakenError(f"The data has {len(firsts)} {what}. Calibration needs hundreds.")
    # Shuffled again, since large groups tend to come first.
    rank = np.empty(len(firsts), np.int64)
    rank[np.argsort(firsts)] = generator.permutation(len(firsts))
    share = fit_share or min(FIT_SHARE, MOST_FITTING_IMAGES / len(distinct))
    fitting_units = int(np.clip(round(share * len(firsts)), 2, len(firsts) - 1))
    # A repeat certifies as often as any image does, wherever the first of its kind went.
    # Otherwise one frame that fills the traffic could hide on the fitting side.
    unit = np.empty(len(hashes), np.int64)
    unit[distinct] = unit_of
    unit = unit[first_copy][copy_of]
    repeats = np.setdiff1d(np.arange(len(hashes)), distinct[firsts])
    repeats = repeats[np.lexsort((hashes[repeats], rank[unit[repeats]]))]
    passed_on = np.round(np.arange(len(repeats) + 1) * (1 - fitting_units / len(firsts)))
    tested = distinct[firsts[rank >= fitting_units]]
    certifying = np.union1d(tested, repeats[np.diff(passed_on) > 0])
    fitting = np.setdiff1d(distinct[rank[unit_of] < fitting_units], certifying)
    return Parts(
        fitting,
        rank[unit[fitting]] % FOLDS,
        certifying,
        ~np.isin(certifying, tested),
        len(hashes) - len(distinct),
    )
