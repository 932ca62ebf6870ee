"""Among which policies a user asks a calibration to choose."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from shaken._errors import (
    Numbers,
    ShakenError,
    listed,
    require_choice,
    require_count,
    require_share,
)
from shaken._gate.policy.scores import SCORES, Score
from shaken.stats.votes import MOST_DRAWS

if TYPE_CHECKING:
    from shaken._engine.noise.settings import Noises

PASSES = 3.0
CHOSEN_VIEWS = "chosen-views"

_FEWEST_SCENES_FOR_VIEWS = 100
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

    def for_sample(self, scenes: int) -> "Search":
        """So few scenes are all needed as tests, unless the user has asked for more than a pass."""
        left_open = self.score is None and self.passes is None and self.needs_a_fit is None
        if scenes < _FEWEST_SCENES_FOR_VIEWS and left_open and not self.best:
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
