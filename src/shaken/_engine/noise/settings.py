"""What users ask for (noises, σ, layers) -> settings that the engine can run."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from shaken._engine.noise import kinds
from shaken._engine.noise.corruptions import CAMERA, CORRUPTIONS, Corruption
from shaken._engine.noise.draw import Reach, reaches_of, trial_changes
from shaken._engine.noise.kinds import Noise, ViewNoise, WeightNoise
from shaken._errors import Numbers, ShakenError, listed, parse_numbers
from shaken._models.probe import Probed
from shaken._store.identity import Response

NOISES: dict[str, Noise] = {
    noise.name: noise
    for noise in (
        kinds.Weights(),
        kinds.RelativeWeights(),
        kinds.Pixels(),
        kinds.Views(),
        kinds.MirroredViews(),
        kinds.Dropout(),
        *CORRUPTIONS,
    )
}
_TOLERANCE = 1e-3  # within which two responses are the same

Noises = str | Noise | Sequence[str | Noise]
Asked = dict[Noise, tuple[float, ...] | None]  # None leaves σ to the search for a grid


@dataclass(frozen=True, eq=False)
class Setting:
    noise: Noise
    sigma: float
    reach: Reach = field(default_factory=Reach)

    @property
    def name(self) -> str:
        """As it stands in a score's name."""
        part = "" if self.reach.layers in (None, "all") else f"@{self.reach.layers}"
        return f"{self.noise.name}:{self.sigma:g}{part}"

    def passes(self, draws: int) -> int:
        return draws if self.noise.is_random else 1

    @cached_property
    def key(self) -> str:
        """Names this setting's saved work."""
        level = {"noise": self.noise.name, "sigma": self.sigma, "layers": self.reach.layers}
        attributes = sorted(item for item in vars(self.noise).items() if " at 0x" not in repr(item))
        return hashlib.sha256(repr((level, attributes)).encode()).hexdigest()[:12]

    @property
    def meaning(self) -> str | None:
        """What σ measures, for a corruption."""
        return self.noise.meaning if isinstance(self.noise, Corruption) else None

    @property
    def needs_pictures(self) -> bool:
        """Whether it looks past the model's clean view of a picture."""
        return isinstance(self.noise, ViewNoise)

    @torch.inference_mode()
    def response(self, probed: Probed) -> Response:
        """What it changes in a few trials, with the random values that the engine makes.

        A noise that draws its own random numbers never does the same twice, and gets no rows.
        """

        def respond() -> Response:
            changes = trial_changes(self.noise, self.sigma, self.reach, probed)
            return Response.of([np.asarray(change.double()) for change in changes], _TOLERANCE)

        first, is_ours = respond(), type(self.noise).__module__.startswith("shaken.")
        return first if is_ours or first.matches(respond()) else Response([], _TOLERANCE)


def find_noise(
    name: str, own: Noises | None = None, more: Mapping[str, Noise] | None = None
) -> Noise:
    known = {**(more or {}), **NOISES} | {
        each.name: each for each in _as_list(own) if isinstance(each, Noise)
    }
    if name not in known:
        raise ShakenError(
            f"There is no noise {name!r}. Use {listed([*NOISES, CAMERA], 20)}, or pass your own "
            "object as noise=."
        )
    return known[name]


def _as_list(noises: Noises | None) -> list[object]:
    if noises is None:
        return []
    return list(noises) if isinstance(noises, list | tuple) else [noises]


def _without_camera(noises: Noises, probed: Probed | None) -> list[object]:
    """Its strengths depend on the model. Before that is open, only the names matter."""
    found: list[object] = []
    for given in _as_list(noises):
        if not isinstance(given, str) or given.partition(":")[0] != CAMERA:
            found.append(given)
        elif given != CAMERA:
            raise ShakenError(
                f"{CAMERA} has its own strengths. Give σ to one corruption, as in blur:2."
            )
        else:
            for each in CORRUPTIONS:
                strengths = each.camera_strengths(probed) if probed else each.strengths
                found.append(f"{each.name}:{','.join(map(str, strengths))}")
    return found


def parse_noises(noises: Noises, sigma: Numbers | None, probed: Probed | None = None) -> Asked:
    """`sigma` serves each noise that names none of its own, as "pixels:0.1,0.5" does."""
    asked: Asked = {}
    for given in _without_camera(noises, probed):
        noise, wanted = given, sigma
        if isinstance(given, str):
            name, colon, own = given.partition(":")
            noise, wanted = find_noise(name), own if colon else sigma
        if not isinstance(noise, Noise):
            raise ShakenError(
                f"{given!r} is no noise. Give a name, or an instance of a subclass of "
                "shaken.WeightNoise, PixelNoise or ViewNoise."
            )
        if any(other.name == noise.name and other is not noise for other in asked):
            raise ShakenError(f"Two noises are named {noise.name!r}. Give each its own name.")
        sigmas = () if wanted is None else parse_numbers("--sigma", wanted)
        for value in sigmas:
            if not 0 <= value <= noise.limit:
                bound = "0 or more" if value < 0 else f"at most {noise.limit:g} for {noise.name}"
                raise ShakenError(f"σ must be {bound}, not {value:g}.")
        asked[noise] = tuple(dict.fromkeys((*(asked.get(noise) or ()), *sigmas))) or None
    if not asked:
        raise ShakenError(f"No noise is named. Use one of {listed(NOISES)}.")
    return asked


def check_layers(layers: str | None, asked: Collection[Noise]) -> None:
    if layers is None:
        return
    if layers not in ("all", "head", "backbone", "each") and not str(layers).startswith("glob:"):
        raise ShakenError(f"--layers takes head, backbone, each or glob:PATTERN, not {layers!r}.")
    if not any(isinstance(noise, WeightNoise) for noise in asked):
        raise ShakenError("--layers applies to noise on weights. Add such a --noise, or drop it.")


def aim(probed: Probed, noise: Noise, layers: str | None) -> list[Setting]:
    """A setting, still at σ = 0, for each part of the model that is shaken alone."""
    return [Setting(noise, 0.0, reach) for reach in reaches_of(noise, probed, layers)]
