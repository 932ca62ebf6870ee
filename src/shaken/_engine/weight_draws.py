"""Fast paths for noise within the network: kept normal values, stacked draws, cached layers."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shaken._engine.network import Network, failure_of, nudged, trial_inputs
from shaken._engine.noise.draw import Change, Reach
from shaken._engine.noise.keys import weight_normal
from shaken._models.outputs import scores_of
from shaken._models.probe import Probed
from shaken._models.structure import Call

_MOST_TRIES = 4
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

    @torch.inference_mode()
    def of(self, draw: int, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """Valid until the next call."""
        found = {name: self._kept[draw, name] for name in names if (draw, name) in self._kept}
        missing = [name for name in names if name not in found]
        size = sum(self._shapes[name].numel() for name in missing)
        keeps = 4 * size <= self._room
        self._room -= 4 * size if keeps else 0
        for name in missing:
            out = None if keeps else self._reused.get(name)
            if out is None:
                out = torch.empty(self._shapes[name], dtype=torch.float32, device=self._device)
            key = self._probed.stored_names.get(name, name)
            found[name] = weight_normal(self._seed, draw, key, out, self._probed.sampler)
            if keeps:
                self._kept[draw, name] = out
            else:
                self._reused[name] = out
        return found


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


class _Reached(Exception):
    pass


@dataclass(frozen=True)
class Cut:
    """Skips the layers ahead of the first shaken one, whose output is the same in every draw.

    The model's own `forward` still runs, but the layers ahead of the cut only return NaN. So
    whatever reaches the output by another way than the cut spoils it, and the trial sees that.
    """

    network: Network
    layer: nn.Module
    skipped: dict[nn.Module, Any]  # each layer's output for one image, all NaN
    placeholder: torch.Tensor

    def features(self, inputs: torch.Tensor) -> torch.Tensor:
        seen = []

        def stop(_: nn.Module, arguments: tuple[Any, ...]) -> None:
            seen.append(arguments[0].clone())
            raise _Reached

        with self.layer.register_forward_pre_hook(stop, prepend=True), suppress(_Reached):
            self.network(inputs)
        features: torch.Tensor = seen[0]
        return features

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        def insert(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return features.clone(), *arguments[1:]

        with _skipping(self.skipped), self.layer.register_forward_pre_hook(insert, prepend=True):
            return self.network(self.placeholder.clone())


@contextmanager
def _skipping(outputs: dict[nn.Module, Any]) -> Iterator[None]:
    for layer, output in outputs.items():
        vars(layer)["forward"] = lambda *_, answer=output, **__: answer
    try:
        yield
    finally:
        for layer in outputs:
            del vars(layer)["forward"]


def find_cut(network: Network, probed: Probed, reach: Reach, inputs: torch.Tensor) -> Cut | str:
    """The latest cut that gives the whole network's answers, or why there is none.

    It is tried on the two `inputs`.
    """
    calls, shaken = probed.calls, reach.parameters
    owners = {name.rpartition(".")[0] for name in shaken} | set(reach.inputs_of)
    if not calls:
        return "the model hides its layers"
    if probed.is_tiny:
        return "the model is too small to gain"
    called = {call.name for call in calls}
    # A folded batch norm does its work in the convolution before it.
    for call in calls:
        is_norm = isinstance(call.module, nn.BatchNorm2d)
        if call.name in owners and is_norm and call.takes_output_of is not None:
            owners.add(call.takes_output_of)
    for owner in list(owners):
        while owner and owner not in called:
            owners.add(owner := owner.rpartition(".")[0])
    first = min((call.start for call in calls if call.name in owners), default=0)
    places = [call for call in calls if call.start <= first and _finished_before(calls, call)]
    if not places:
        return "the first layer is shaken"
    # Inside a residual block no cut works, so go on to the blocks around the first shaken layer.
    places.sort(key=lambda call: (call.end < first, -call.start))
    for place in places[: _MOST_TRIES + sum(call.end > first for call in places)]:
        with suppress(Exception):  # the model's own code may reject a cut in any way
            cut = _cut_at(network, place, _finished_before(calls, place), inputs[:1])
            if _holds(cut, shaken, inputs):
                return cut
    return "no cut gave the same answers in a trial"


def _finished_before(calls: list[Call], place: Call) -> list[str]:
    """The outermost layers that have ended when `place` starts, and never run again."""
    again = {call.name for call in calls if call.end > place.start}
    names, covered = [], -1
    for call in calls:
        if covered < call.end < place.start and call.name not in again:
            names.append(call.name)
            covered = call.end
    return names


def _cut_at(network: Network, place: Call, ahead: list[str], image: torch.Tensor) -> Cut:
    skipped: dict[nn.Module, Any] = {}

    def blank(tensor: torch.Tensor) -> torch.Tensor:
        return torch.full_like(tensor, torch.nan) if tensor.is_floating_point() else tensor

    def record(layer: nn.Module, _: object, output: Any) -> None:
        skipped[layer] = tree_map_only(torch.Tensor, blank, output)

    with ExitStack() as hooks:
        for layer in map(network.module.get_submodule, ahead):
            if "forward" not in vars(layer):
                hooks.enter_context(layer.register_forward_hook(record))
        network(image.clone())
    return Cut(network, network.module.get_submodule(place.name), skipped, blank(image))


def _holds(cut: Cut, shaken: Collection[str], inputs: torch.Tensor) -> bool:
    network = cut.network
    network.load()
    features = cut.features(inputs.clone())
    network.load(shaken, lambda name, out: out.copy_(nudged(network.clean[name])))
    # The same operations on the same numbers: anything but equality is a fault.
    return len(features) == len(inputs) and torch.equal(cut(features), network(inputs.clone()))
