"""The standard normal values behind weight noise: made once a draw, and kept while they fit."""

from collections.abc import Sequence

import torch

from shaken._models.probe import Probed
from shaken._noise.keys import weight_normal

_KEPT_ON_CPU = 2**29  # bytes
_KEPT_SHARE_OF_GPU = 0.25


class Normals:
    def __init__(self, seed: int, probed: Probed, device: torch.device) -> None:
        self._seed, self._probed, self._device = seed, probed, device
        self._shapes = {name: weight.shape for name, weight in probed.module.named_parameters()}
        self._room = _KEPT_ON_CPU
        if device.type == "cuda":
            self._room = int(_KEPT_SHARE_OF_GPU * torch.cuda.mem_get_info(device)[0])
        self._kept: dict[tuple[int, str], torch.Tensor] = {}
        self._reused: dict[str, torch.Tensor] = {}

    def of(self, draw: int, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """Valid until the next call."""
        found = {name: self._kept[draw, name] for name in names if (draw, name) in self._kept}
        missing = [name for name in names if name not in found]
        size = sum(self._shapes[name].numel() for name in missing)
        keep, sampler = 4 * size <= self._room, self._probed.sampler

        @torch.inference_mode()
        def make(name: str) -> torch.Tensor:
            out = None if keep else self._reused.get(name)
            if out is None:
                out = torch.empty(self._shapes[name], dtype=torch.float32, device=self._device)
                if not keep:
                    self._reused[name] = out
            key = self._probed.stored_names.get(name, name)
            return weight_normal(self._seed, draw, key, out, sampler)

        made = {name: make(name) for name in missing}
        if keep:
            self._room -= 4 * size
            self._kept |= {(draw, name): values for name, values in made.items()}
        return found | made
