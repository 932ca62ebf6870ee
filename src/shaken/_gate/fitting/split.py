"""Which labelled images fit the score, and which certify its cut."""

from dataclasses import dataclass

import numpy as np

from shaken._arrays import Array, first_of_each
from shaken._errors import ShakenError
from shaken._gate.fitting.search import Search
from shaken._labels.table import LabelTable

FOLDS = 5
FIT_SHARE = 0.4
MOST_FITTING_IMAGES = 4000
MANY_LABELS = 1200  # with fewer, they are worth more as tests than as a fit
FEWEST_TO_FIT = 200

_OF_FURTHER_LABELS = 0.6  # go to the fit, so that more labels never leave fewer tests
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


def split(hashes: Array, groups: Array, search: Search, seed: int, gradually: bool = True) -> Parts:
    """By the images' pixels, so that neither their names nor their order matter.

    Whether a score is fitted follows from their number alone. A choice that looked at the labels
    would be a second try at the certificate.
    """
    _, first_copy, copy_of = np.unique(hashes, return_index=True, return_inverse=True)
    generator = np.random.default_rng(seed)
    distinct = generator.permutation(first_copy)
    # A group stands in the draw through its first image, which is a random one.
    _, firsts, unit_of = np.unique(groups[distinct], return_index=True, return_inverse=True)
    if len(firsts) < 4:
        what = "distinct images" if len(firsts) == len(distinct) else "groups of related images"
        advice = (
            ""
            if len(firsts) == len(distinct)
            else " If the images are independent, pass --group none."
        )
        raise ShakenError(f"The data has {len(firsts)} {what}. Calibration needs hundreds.{advice}")
    # Shuffled again, since large groups tend to come first. Finding one more group moves no other.
    rank = np.argsort(np.argsort(generator.permutation(len(distinct))[firsts]))
    fitting_units, fits = _fitting_groups(len(firsts), len(distinct), search, gradually)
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


def split_as_given(table: LabelTable, hashes: Array, search: Search, seed: int) -> Parts:
    """For images that were not drawn alike. Those of the sample certify, and the others fit."""
    fitting, certifying = np.flatnonzero(~table.in_sample), np.flatnonzero(table.in_sample)
    shuffled = np.random.default_rng(seed).permutation(np.flatnonzero(table.may_test))
    groups, numbers = np.unique(table.group[fitting], return_inverse=True)
    fits = len(groups) >= FEWEST_TO_FIT if search.needs_a_fit is None else search.needs_a_fit
    if fits and len(groups) < 2 * FOLDS:
        raise ShakenError("There are too few new reviews to fit this gate's score. Review more.")
    repeated = ~first_of_each(table.group, shuffled)[certifying]
    if repeated.all():
        raise ShakenError(
            "Every group of the random sample has trained the model, so none can test it. Review "
            "images of new groups, or pass --group none if the images are independent."
        )
    duplicates = len(hashes) - len(np.unique(hashes))
    return Parts(fitting, numbers % FOLDS, certifying, repeated, duplicates, fits)


def _fitting_groups(groups: int, images: int, search: Search, gradually: bool) -> tuple[int, bool]:
    """How many, and whether they fit a score or only choose its views."""
    share = search.fit_share or min(FIT_SHARE, MOST_FITTING_IMAGES / images)
    most = int(np.clip(round(share * groups), 2, groups - 1))
    scouts = min(int(np.clip(_SCOUTING_SHARE * groups, _FEWEST_SCOUTS, _MOST_SCOUTS)), groups // 3)
    scouts *= search.chooses_views or search.quantises
    if search.needs_a_fit is not None:
        return (most, True) if search.needs_a_fit else (scouts, False)
    if groups < MANY_LABELS:
        return scouts, False
    count = min(most, scouts + round(_OF_FURTHER_LABELS * (groups - MANY_LABELS)))
    return (count, count >= min(most, FEWEST_TO_FIT)) if gradually else (most, True)
