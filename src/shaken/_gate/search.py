"""Which scores a calibration is asked to try."""

import math
from dataclasses import dataclass

from msgspec.structs import asdict

from shaken._errors import (
    Numbers,
    ShakenError,
    listed,
    require_choice,
    require_count,
    require_share,
)
from shaken._gate.certify import Promise
from shaken._gate.fit import Wish
from shaken._gate.records import GateIdentity
from shaken._gate.score_selection import CHOSEN_VIEWS
from shaken._gate.scores import SCORES, Score
from shaken._gate.split import Needs
from shaken._models.probe import Probed
from shaken._noise.settings import Asked, Noises, check_layers, find_noise, parse_noises
from shaken._run.options import MOST_DRAWS
from shaken._store.behaviour import Response
from shaken._store.identity import RunIdentity

_SHORTLIST, _SHORTLIST_FOR_SETS = 20, 200
_DEFAULT_NOISES = ["pixels", "views", "views-mirrored"]


@dataclass(frozen=True)
class Search:
    """Which scores are tried, and at what cost."""

    score: str | None
    passes: float | None
    fit_share: float | None
    noise: Noises | None
    sigma: Numbers | None
    draws: int
    layers: str | None
    answer: str
    sets: float | None

    def __post_init__(self) -> None:
        require_share("--fit-share", self.fit_share)
        require_share("--sets", self.sets)
        require_choice("--answer", self.answer, ("model", "best"))
        require_count("--draws", self.draws, most=MOST_DRAWS)
        if self.passes is not None and not 1 <= self.passes < math.inf:
            raise ShakenError(f"--passes must be 1 or more, not {self.passes!r}.")
        self.noises(None)  # a bad name is refused before anything slow

    @property
    def wish(self) -> Wish:
        return Wish(self.score, self.passes, self.answer == "best")

    @property
    def shortlist(self) -> int:
        """How many of an image's likeliest classes are weighed."""
        return _SHORTLIST if self.sets is None else _SHORTLIST_FOR_SETS

    @property
    def _kind(self) -> Score | None:
        return None if self.score is None else SCORES[self.score.partition(":")[0]]

    @property
    def _shakes(self) -> bool:
        return self.passes != 1 if self._kind is None else self._kind.shakes

    @property
    def _means_views(self) -> bool:
        if named := (self.score or "").partition(":")[2]:
            return named == CHOSEN_VIEWS
        names_a_noise = any(each is not None for each in (self.noise, self.sigma, self.layers))
        return not names_a_noise and (self._kind is None or self._kind.pools)

    @property
    def chooses_views(self) -> bool:
        """Unless noises are asked for, or a score that is made for them."""
        return self._shakes and self._means_views

    @property
    def may_drop(self) -> bool:
        """Noises are dropped by the pooled score, which says little of another, forced one."""
        return self._kind is None or self._kind.pools

    @property
    def needs(self) -> Needs:
        compares_noises = self._shakes and not self.chooses_views
        fitting: bool | None = None
        if self.fit_share is not None or compares_noises:
            fitting = True
        elif self._kind is not None:
            fitting = self._kind.needs_fitting or (self._kind.shakes and not self._kind.pools)
        return Needs(fitting, self.chooses_views, self.fit_share)

    def noises(self, probed: Probed | None) -> Asked:
        """A score is named KIND, KIND:NOISE or KIND:NOISE:SIGMA."""
        kind, _, named = (self.score or "fusion").partition(":")
        if kind not in SCORES or (named and not SCORES[kind].shakes):
            raise ShakenError(
                f"There is no score {self.score!r}. Use {listed(SCORES, 20)}; those that shake "
                "may add a noise and a σ, as in probability:views:0.2."
            )
        if not SCORES[kind].shakes or self._means_views:
            return {}
        has_weights = probed is None or probed.has_weights
        defaults = ["weights-relative", *_DEFAULT_NOISES] if has_weights else _DEFAULT_NOISES
        asked = parse_noises(defaults if self.noise is None else self.noise, self.sigma, probed)
        if named:
            name, _, own = named.partition("@")[0].partition(":")
            only = find_noise(name, self.noise)
            asked = parse_noises(only, own or asked.get(only) or self.sigma)
        check_layers(self.layers, asked)
        return asked if self._shakes else {}

    def identity(
        self,
        run: RunIdentity,
        promise: Promise,
        asked: Asked,
        noises: Response,
        dtype: str,
        foreign: str | None,
    ) -> GateIdentity:
        return GateIdentity(
            **asdict(run),
            max_error=promise.max_error,
            confidence=promise.confidence,
            max_miss=sorted(promise.max_miss.items()),
            score=self.score,
            passes=None if self.passes is None else float(self.passes),
            fit_share=self.fit_share,
            draws=int(self.draws),
            layers=self.layers,
            noises=[(noise.name, sigmas) for noise, sigmas in asked.items()],
            noise_behaviour=noises,
            precision=dtype,
            answer=self.answer,
            sets=self.sets,
            foreign=foreign,
        )
