"""Which labelled images fit the score, and which certify its cut."""

from dataclasses import dataclass

import numpy as np

from shaken._errors import ShakenError
from shaken._gate.fitting.search import Search
from shaken._stats import Array

FOLDS = 5
FIT_SHARE = 0.4
MOST_FITTING_IMAGES = 4000
FEWEST_TO_FIT = 1200  # with fewer, the labels are worth more as tests than as a fit

_SCOUTING_SHARE, _FEWEST_SCOUTS, _MOST_SCOUTS = 0.1, 12, 60


@dataclass(frozen=True)
class Parts:
    """Positions among the readable images."""

    fitting: Array
    folds: Array  # of the fitting images
    certifying: Array
    repeated: Array  # a mask of those that are copies, or a group's other shots
    duplicates: int
    fits_a_score: bool  # if not, the few fitting images only say which views suit the data
    fitting_is_fair: bool = True  # if so, it can forecast which thresholds will pass

    @property
    def used(self) -> Array:
        return np.append(self.fitting, self.certifying)

    @property
    def observed(self) -> Array:
        """Those that get every draw. Without a fit that is all, since none stops early."""
        return self.fitting if self.fits_a_score else self.used


def every_so_often(count: int, share: float) -> Array:
    """A mask of this share, evenly spread."""
    return np.diff(np.round(np.arange(count + 1) * share)) > 0


def split(hashes: Array, groups: Array | None, search: Search, seed: int) -> Parts:
    """By the images' pixels, so that neither their names nor their order matter.

    Whether a score is fitted follows from their number alone. A choice that looked at the labels
    would be a second try at the certificate.
    """
    _, first_copy, copy_of = np.unique(hashes, return_index=True, return_inverse=True)
    generator = np.random.default_rng(seed)
    distinct = generator.permutation(first_copy)
    # A group stands in the draw through its first image, which is a random one.
    units = np.arange(len(distinct)) if groups is None else groups[distinct]
    _, firsts, unit_of = np.unique(units, return_index=True, return_inverse=True)
    if len(firsts) < 4:
        what = "distinct images" if groups is None else "groups of related shots"
        advice = "" if groups is None else " If the images are independent, pass --group none."
        raise ShakenError(f"The data has {len(firsts)} {what}. Calibration needs hundreds.{advice}")
    # Shuffled again, since large groups tend to come first. Finding one more group moves no other.
    rank = np.argsort(np.argsort(generator.permutation(len(distinct))[firsts]))
    fits = len(firsts) >= FEWEST_TO_FIT if search.needs_a_fit is None else search.needs_a_fit
    fitting_units = _fitting_units(len(firsts), len(distinct), fits, search)
    # A repeat certifies as often as any image does, wherever the first of its kind went.
    # Otherwise one frame that fills the traffic could hide on the fitting side.
    unit = np.empty(len(hashes), np.int64)
    unit[distinct] = unit_of
    unit = unit[first_copy][copy_of]
    repeats = np.setdiff1d(np.arange(len(hashes)), distinct[firsts])
    repeats = repeats[np.lexsort((hashes[repeats], rank[unit[repeats]]))]
    passed_on = every_so_often(len(repeats), 1 - fitting_units / len(firsts))
    tested = distinct[firsts[rank >= fitting_units]]
    certifying = np.union1d(tested, repeats[passed_on])
    fitting = np.setdiff1d(distinct[rank[unit_of] < fitting_units], certifying)
    return Parts(
        fitting,
        rank[unit[fitting]] % FOLDS,
        certifying,
        ~np.isin(certifying, tested),
        len(hashes) - len(distinct),
        fits,
    )


def split_as_given(hashes: Array, units: Array, is_fitting: Array, fits: bool, seed: int) -> Parts:
    """For images that were not drawn alike. No unit may lie on both sides."""
    fitting, certifying = np.flatnonzero(is_fitting), np.flatnonzero(~is_fitting)
    shuffled = np.random.default_rng(seed).permutation(certifying)
    tested = shuffled[np.unique(units[shuffled], return_index=True)[1]]
    folds = np.unique(units[fitting], return_inverse=True)[1] % FOLDS
    duplicates = len(hashes) - len(np.unique(hashes))
    return Parts(fitting, folds, certifying, ~np.isin(certifying, tested), duplicates, fits, False)


def _fitting_units(units: int, images: int, fits: bool, search: Search) -> int:
    if fits:
        share = search.fit_share or min(FIT_SHARE, MOST_FITTING_IMAGES / images)
        return int(np.clip(round(share * units), 2, units - 1))
    if not (search.chooses_views or search.quantises):
        return 0
    return min(int(np.clip(_SCOUTING_SHARE * units, _FEWEST_SCOUTS, _MOST_SCOUTS)), units // 3)
