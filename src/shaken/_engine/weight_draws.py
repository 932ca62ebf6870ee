"""Draws of weight noise: their normal values, and several of a tiny model's in one pass."""

from collections.abc import Collection, Sequence

import torch

from shaken._engine.network import Network
from shaken._engine.noise.draw import Change
from shaken._engine.noise.keys import weight_normal
from shaken._engine.shortcuts import failure_of, trial_inputs
from shaken._models.outputs import scores_of
from shaken._models.probe import Probed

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


class StackedDraws:
    def __init__(self, network: Network, names: Collection[str], size: int) -> None:
        self._network = network
        self._weights = {
            name: network.clean[name].new_empty(size, *network.clean[name].shape) for name in names
        }

    def put(self, place: int, shaken: Collection[str], change: Change) -> None:
        for name, weights in self._weights.items():
            if change.weight is not None and name in shaken:
                change.weight(name, weights[place])
            else:
                weights[place] = self._network.clean[name]

    def __call__(self, count: int, inputs: torch.Tensor) -> torch.Tensor:
        """The logits of the first `count` places, as (draws, images, classes)."""

        def scores(weights: dict[str, torch.Tensor]) -> torch.Tensor:
            answer = torch.func.functional_call(self._network.module, weights, inputs)
            return scores_of(answer, part=self._network.reading.part)

        answers = torch.vmap(scores)({name: each[:count] for name, each in self._weights.items()})
        logits = self._network.reading.logits(answers.flatten(0, 1))
        return logits.reshape(*answers.shape[:2], -1)


def why_not_stacked(network: Network, probed: Probed, device: torch.device) -> str | None:
    if not probed.is_tiny:
        return "it pays only for a tiny model"
    if network.dtype != torch.float32:
        return "the model doesn't run in fp32"
    if probed.writes_into_input:
        return "the model writes into its input"

    def trial() -> tuple[torch.Tensor, torch.Tensor]:
        inputs, stack = trial_inputs(probed).to(device), StackedDraws(network, network.clean, 2)
        network.load()
        for place in (0, 1):
            stack.put(place, (), Change())
        return stack(2, inputs)[1], network(inputs)

    return failure_of(trial)
