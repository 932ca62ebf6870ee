"""Several draws of a tiny model's weights in one pass."""

from collections.abc import Collection

import torch

from shaken._engine.network import Network
from shaken._engine.shortcuts import failure_of, trial_inputs
from shaken._models.outputs import scores_of
from shaken._models.probe import Probed
from shaken._noise.draw import Change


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
