"""What a calibration is asked for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import asdict

from shaken._data.classes import Classes
from shaken._errors import Numbers, ShakenError, explained, listed, require_count, require_share
from shaken._noise.settings import Asked, Noises, check_layers, find_noise, parse_noises
from shaken._stats.certify import Promise
from shaken._stats.scores import SCORES
from shaken._store.behaviour import Response
from shaken._store.gate import GateIdentity
from shaken._store.identity import RunIdentity
from shaken._workspace.options import MOST_DRAWS

Misses = Mapping[str, float] | Mapping[int, float] | Sequence[str] | str

_DEFAULT_NOISES = ["pixels", "views", "views-mirrored"]


class Limits:
    """A promise, before the classes are known."""

    def __init__(self, max_error: float, confidence: float, max_miss: Misses | None) -> None:
        for option, share in (("--max-error", max_error), ("--confidence", confidence)):
            require_share(option, math.nan if share is None else share)
        self._max_error, self._confidence = float(max_error), float(confidence)
        with explained("--max-miss takes CLASS=RATE", "Write it as in defect=0.05."):
            if isinstance(max_miss, Mapping):
                self._misses = {str(name): float(rate) for name, rate in max_miss.items()}
            else:
                texts = [max_miss] if isinstance(max_miss, str) else max_miss or []
                pairs = [text.rsplit("=", 1) for text in texts]
                self._misses = {name.strip(): float(rate) for name, rate in pairs}
        for rate in self._misses.values():
            require_share("--max-miss", rate)

    def promise(self, classes: Classes) -> Promise:
        outputs = classes.require(list(self._misses), "--max-miss")
        by_output = dict(zip(outputs, self._misses.values(), strict=True))
        return Promise(self._max_error, self._confidence, by_output)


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

    def __post_init__(self) -> None:
        require_share("--fit-share", self.fit_share)
        require_count("--draws", self.draws, most=MOST_DRAWS)
        if self.passes is not None and not 1 <= self.passes < math.inf:
            raise ShakenError(f"--passes must be 1 or more, not {self.passes!r}.")
        self.noises(has_weights=True)  # a bad name is refused before anything slow

    def noises(self, has_weights: bool) -> Asked:
        """A score is named KIND, KIND:NOISE or KIND:NOISE:SIGMA."""
        kind, _, named = (self.score or "fusion").partition(":")
        if kind not in SCORES or (named and not SCORES[kind].shakes):
            raise ShakenError(
                f"There is no score {self.score!r}. Use {listed(SCORES, 20)}; those that shake "
                "may add a noise and a σ, as in probability:views:0.2."
            )
        if not SCORES[kind].shakes:
            return {}
        defaults = ["weights-relative", *_DEFAULT_NOISES] if has_weights else _DEFAULT_NOISES
        asked = parse_noises(defaults if self.noise is None else self.noise, self.sigma)
        if named:
            name, _, own = named.partition("@")[0].partition(":")
            only = find_noise(name, self.noise)
            asked = parse_noises(only, own or asked.get(only) or self.sigma)
        check_layers(self.layers, asked)
        return {} if self.passes == 1 and self.score is None else asked

    def identity(
        self, run: RunIdentity, promise: Promise, asked: Asked, noises: Response, dtype: str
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
        )
