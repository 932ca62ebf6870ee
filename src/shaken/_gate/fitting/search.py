"""Among which policies a calibration chooses, and which images fit and which certify."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from shaken._arrays import Array, first_of_each
from shaken._errors import (
    Numbers,
    ShakenError,
    listed,
    require_choice,
    require_count,
    require_share,
)
from shaken._gate.policy.scores import SCORES, Score
from shaken._labels.table import LabelTable
from shaken.stats.votes import MOST_DRAWS

if TYPE_CHECKING:
    from shaken._engine.noise.settings import Noises

PASSES = 3.0
CHOSEN_VIEWS = "chosen-views"

_FEWEST_GROUPS_FOR_VIEWS = 100
_SHORTLIST, _SHORTLIST_FOR_SETS = 20, 200


@dataclass(frozen=True)
class Search:
    """The options of `calibrate` that shape the policy. A score is KIND[:NOISE[:SIGMA]]."""

    score: str | None = None
    passes: float | None = None
    answer: str = "model"
    sets: float | None = None
    fit_share: float | None = None
    draws: int = 10
    noise: "Noises | None" = None
    sigma: Numbers | None = None
    layers: str | None = None
    mirror: bool = True  # whether mirrored views may be tried
    quantises: bool = False  # which takes fitting images, even if nothing else does
    per_group: bool = False
    max_error: float | None = None  # if that is the whole promise

    def __post_init__(self) -> None:
        require_share("--fit-share", self.fit_share)
        require_share("--sets", self.sets)
        require_choice("--answer", self.answer, ("model", "best"))
        require_count("--draws", self.draws, most=MOST_DRAWS)
        if self.passes is not None and not 1 <= self.passes < math.inf:
            raise ShakenError(f"--passes must be 1 or more, not {self.passes!r}.")
        kind, _, named = ("fusion" if self.score is None else self.score).partition(":")
        if kind not in SCORES or (named and not SCORES[kind].shakes):
            raise ShakenError(
                f"There is no score {self.score!r}. Use {listed(SCORES, 20)}; those that shake "
                "may add a noise and a σ, as in probability:views:0.2."
            )

    def for_sample(self, groups: int) -> "Search":
        """So few groups are all needed as tests, unless the user has asked for more than a pass.

        The pictures of a group are views already.
        """
        left_open = self.score is None and self.passes is None and self.needs_a_fit is None
        if left_open and (self.per_group or (groups < _FEWEST_GROUPS_FOR_VIEWS and not self.best)):
            return replace(self, passes=1)
        return self

    @property
    def best(self) -> bool:
        """Whether the gate may answer otherwise than the model does."""
        return self.answer == "best"

    @property
    def shortlist(self) -> int:
        """How many of an image's likeliest classes are weighed."""
        return _SHORTLIST if self.sets is None else _SHORTLIST_FOR_SETS

    @property
    def draws_for_all(self) -> int:
        """What the budget allows where no image stops early."""
        return int(self.passes or PASSES) - 1

    @property
    def limit_for_views(self) -> float | None:
        """By which sure images are spared their views, unless the user has set a budget."""
        return self.max_error if self.passes is None and self.sets is None else None

    @property
    def forced(self) -> Score | None:
        return None if self.score is None else SCORES[self.score.partition(":")[0]]

    @property
    def shakes(self) -> bool:
        return self.passes != 1 if self.forced is None else self.forced.shakes

    @property
    def names_noises(self) -> bool:
        """By an option, or by a score that is made for noises. Else the gate's views are meant."""
        if named := (self.score or "").partition(":")[2]:
            return named != CHOSEN_VIEWS
        if self.forced is not None and not self.forced.pools:
            return self.forced.shakes
        return any(each is not None for each in (self.noise, self.sigma, self.layers))

    @property
    def chooses_views(self) -> bool:
        return self.shakes and not self.names_noises

    @property
    def needs_a_fit(self) -> bool | None:
        """None where a score with a fit and one without would both do."""
        if self.fit_share is not None or (self.shakes and self.names_noises):
            return True
        if self.forced is None:
            return None
        return self.forced.needs_fitting or (self.forced.shakes and not self.forced.pools)


FOLDS = 5
FIT_SHARE = 0.4
MOST_FITTING_IMAGES = 4000
MANY_LABELS = 1200  # with fewer, they are worth more as tests than as a fit
FEWEST_TO_FIT = 200

_OF_FURTHER_LABELS = 0.6  # go to the fit, so that more labels never leave fewer tests
_TRIAL_SHARE, _FEWEST_IN_A_TRIAL, _MOST_IN_A_TRIAL = 0.1, 12, 60


@dataclass(frozen=True)
class Parts:
    """Positions among the readable images."""

    fitting: Array
    folds: Array  # of the fitting images
    certifying: Array
    repeated: Array  # a mask of those that are copies, or a group's other shots
    fits_a_score: bool  # if not, the few fitting images only say which views suit the data

    @property
    def used(self) -> Array:
        return np.append(self.fitting, self.certifying)

    @property
    def observed(self) -> Array:
        """Those that get every draw. Without a fit that is all of them."""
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
    _, firsts, group_of = np.unique(groups[distinct], return_index=True, return_inverse=True)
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
    fitting_groups, fits = _fitting_groups(len(firsts), len(distinct), search, gradually)
    # A repeat certifies as often as any image does, wherever the first of its kind went.
    # Otherwise one frame that fills the traffic could hide on the fitting side.
    group = np.empty(len(hashes), np.int64)
    group[distinct] = group_of
    group = group[first_copy][copy_of]
    repeats = np.setdiff1d(np.arange(len(hashes)), distinct[firsts])
    repeats = repeats[np.lexsort((hashes[repeats], rank[group[repeats]]))]
    passed_on = every_so_often(len(repeats), 1 - fitting_groups / len(firsts))
    tested = distinct[firsts[rank >= fitting_groups]]
    certifying = np.union1d(tested, repeats[passed_on])
    fitting = np.setdiff1d(distinct[rank[group_of] < fitting_groups], certifying)
    return Parts(
        fitting,
        rank[group[fitting]] % FOLDS,
        certifying,
        ~np.isin(certifying, tested),
        fits,
    )


def split_whole_groups(hashes: Array, groups: Array, search: Search, seed: int) -> Parts:
    """As `split`, with each group in the place of an image."""
    distinct, numbers = np.unique(groups, return_inverse=True)
    contents = np.zeros(len(distinct), hashes.dtype)
    np.add.at(contents, numbers, hashes)
    parts = split(contents, contents, search, seed)
    fitting, certifying = (
        np.flatnonzero(np.isin(numbers, each)) for each in (parts.fitting, parts.certifying)
    )
    folds = parts.folds[np.searchsorted(parts.fitting, numbers[fitting])]
    tests = first_of_each(groups, np.argsort(hashes))
    repeated = ~(tests & np.isin(numbers, parts.certifying[~parts.repeated]))[certifying]
    return Parts(fitting, folds, certifying, repeated, parts.fits_a_score)


def split_as_given(table: LabelTable, search: Search, seed: int) -> Parts:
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
    return Parts(fitting, numbers % FOLDS, certifying, repeated, fits)


def _fitting_groups(groups: int, images: int, search: Search, gradually: bool) -> tuple[int, bool]:
    """How many, and whether they fit a score or only choose its views."""
    share = search.fit_share or min(FIT_SHARE, MOST_FITTING_IMAGES / images)
    most = int(np.clip(round(share * groups), 2, groups - 1))
    trial_images = min(
        int(np.clip(_TRIAL_SHARE * groups, _FEWEST_IN_A_TRIAL, _MOST_IN_A_TRIAL)), groups // 3
    )
    trial_images *= search.chooses_views or search.quantises
    if search.needs_a_fit is not None:
        return (most, True) if search.needs_a_fit else (trial_images, False)
    if groups < MANY_LABELS:
        return trial_images, False
    count = min(most, trial_images + round(_OF_FURTHER_LABELS * (groups - MANY_LABELS)))
    return (count, count >= min(most, FEWEST_TO_FIT)) if gradually else (most, True)
