"""What users ask for (noises, σ, layers) -> settings that the engine can run."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch

from shaken._errors import ShakenError, listed, parse_numbers
from shaken._models.probe import Probed
from shaken._models.structure import find_blocks, find_head
from shaken._noise.kinds import Noise, PixelNoise, ViewNoise, WeightNoise
from shaken._noise.pixels import Pixels
from shaken._noise.views import MirroredViews, Views
from shaken._noise.weights import RelativeWeights, Weights
from shaken._store.files import Json

NOISES: dict[str, Noise] = {
    noise.name: noise
    for noise in (Weights(), RelativeWeights(), Pixels(), Views(), MirroredViews())
}

Noises = str | Noise | Sequence[str | Noise]
Asked = dict[Noise, tuple[float, ...] | None]  # None leaves σ to the ladder


@dataclass(frozen=True, eq=False)
class Setting:
    noise: Noise
    sigma: float
    layers: str | None = None  # None for noise on the input
    parameters: tuple[str, ...] = ()

    def to_json(self) -> Json:
        return {"noise": self.noise.name, "sigma": self.sigma, "layers": self.layers}

    @property
    def needs_pictures(self) -> bool:
        return isinstance(self.noise, ViewNoise)

    @cached_property
    def key(self) -> str:
        """Names this setting's saved work."""
        attributes = sorted(item for item in vars(self.noise).items() if " at 0x" not in repr(item))
        return hashlib.sha256(repr((self.to_json(), attributes)).encode()).hexdigest()[:12]


def find_noise(name: str, own: Noises | None = None) -> Noise:
    known = NOISES | {each.name: each for each in _as_list(own) if isinstance(each, Noise)}
    if name not in known:
        raise ShakenError(
            f"There is no noise {name!r}. Use {listed(NOISES)}, or pass your own object as noise=."
        )
    return known[name]


def _as_list(noises: Any) -> list[Any]:
    return [] if noises is None else list(noises) if isinstance(noises, list | tuple) else [noises]


def parse_noises(noises: Noises, sigma: Any) -> Asked:
    """`sigma` serves each noise that names none of its own, as "pixels:0.1,0.5" does."""
    asked: Asked = {}
    for given in _as_list(noises):
        name, colon, own = given.partition(":") if isinstance(given, str) else (None, "", "")
        noise = given if name is None else find_noise(name)
        if not isinstance(noise, WeightNoise | PixelNoise | ViewNoise):
            raise ShakenError(
                f"{given!r} is no noise. Give a name, or an instance of a subclass of "
                "shaken.WeightNoise, PixelNoise or ViewNoise."
            )
        if any(other.name == noise.name and other is not noise for other in asked):
            raise ShakenError(f"Two noises are named {noise.name!r}. Give each its own name.")
        wanted = own if colon else sigma
        sigmas = () if wanted is None else parse_numbers("--sigma", wanted)
        for value in sigmas:
            if not 0 <= value <= noise.limit:
                bound = "0 or more" if value < 0 else f"at most {noise.limit:g} for {noise.name}"
                raise ShakenError(f"σ must be {bound}, not {value:g}.")
        asked[noise] = tuple(dict.fromkeys((*(asked.get(noise) or ()), *sigmas))) or None
    if not asked:
        raise ShakenError(f"No noise is named. Use one of {listed(NOISES)}.")
    return asked


def check_layers(layers: str | None, asked: Mapping[Noise, object]) -> None:
    if layers is None:
        return
    if layers not in ("all", "head", "backbone", "each") and not str(layers).startswith("glob:"):
        raise ShakenError(f"--layers takes head, backbone, each or glob:PATTERN, not {layers!r}.")
    if not any(isinstance(noise, WeightNoise) for noise in asked):
        raise ShakenError("--layers applies to noise on weights. Add such a --noise, or drop it.")


def aim(probed: Probed, noise: Noise, layers: str | None) -> list[Setting]:
    """A setting, still at σ = 0, for each part of the model that is shaken alone."""
    if not isinstance(noise, WeightNoise):
        return [Setting(noise, 0.0)]
    module = probed.module
    owners = dict(module.named_modules())  # TorchScript has no get_submodule
    open_to_noise = {
        name
        for name, weight in module.named_parameters()
        if weight.is_floating_point()
        and weight.numel()
        and noise.touches(name, weight, owners[name.rpartition(".")[0]])
    }
    if not open_to_noise:
        raise ShakenError(
            f"The model has no weights that {noise.name} can shake: they are quantised, frozen or "
            "hidden. Use --noise pixels or --noise views."
        )
    parts = _parts(probed, layers or "all")
    settings = [
        Setting(noise, 0.0, label, chosen)
        for label, names in parts.items()
        if (chosen := tuple(name for name in names if name in open_to_noise))
    ]
    if not settings:
        raise ShakenError(
            f"--layers {layers} matches no layer that {noise.name} shakes. Name some of "
            f"{listed(sorted(open_to_noise), 6)}."
        )
    return settings


def _parts(probed: Probed, layers: str) -> dict[str, list[str]]:
    module = probed.module
    if layers == "each":
        return find_blocks(module)
    own = dict(module.named_parameters())
    if layers == "all":
        return {layers: list(own)}
    # A tied parameter goes by several names, and any of them selects it.
    aliases = list(module.named_parameters(remove_duplicate=False))
    if layers.startswith("glob:"):
        patterns = layers[5:], layers[5:] + ".*"
        chosen = {id(p) for name, p in aliases if any(fnmatchcase(name, each) for each in patterns)}
    else:
        head, owners = find_head(module, probed.calls), dict(module.named_modules())
        chosen = set() if head is None else set(map(id, owners[head].parameters()))
    return {
        layers: [name for name, p in own.items() if (id(p) in chosen) != (layers == "backbone")]
    }


def share_shaken(probed: Probed, setting: Setting) -> float:
    """Of all the model's weights, also those packed or kept as buffers, which noise can't reach."""
    own = dict(probed.module.named_parameters())
    known = set(map(id, own.values()))
    hidden = [
        tensor
        for value in probed.module.state_dict(keep_vars=True).values()
        for tensor in (value if isinstance(value, tuple) else (value,))
        if isinstance(tensor, torch.Tensor) and tensor.ndim > 1 and id(tensor) not in known
    ]
    total = sum(tensor.numel() for tensor in (*own.values(), *hidden))
    return sum(own[name].numel() for name in setting.parameters) / max(total, 1)
