"""Skipping the layers ahead of the first shaken one, whose output is the same in every draw."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shaken._engine.network import Network
from shaken._engine.noise.draw import Reach
from shaken._engine.shortcuts import nudged
from shaken._models.probe import Probed
from shaken._models.structure import Call

_MOST_TRIES = 4


class _Reached(Exception):
    pass


@dataclass(frozen=True)
class Cut:
    """The model's own `forward` still runs, but the layers ahead of the cut only return NaN.

    So whatever reaches the output by another way than the cut spoils it, and the trial sees that.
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
    if not owners:
        return "the input changes"
    if not calls:
        return "the model hides its layers"
    if probed.is_tiny:
        return "the model is too small to gain"
    called = {call.name for call in calls}
    # A folded batch norm does its work in the convolution before it.
    for call in calls:
        if call.name in owners and _is_norm(call) and call.takes_output_of is not None:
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


def _is_norm(call: Call) -> bool:
    return isinstance(call.module, nn.BatchNorm2d)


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

    layers = [network.module.get_submodule(name) for name in ahead]
    hooks = [part.register_forward_hook(record) for part in layers if "forward" not in vars(part)]
    try:
        network(image.clone())
    finally:
        for hook in hooks:
            hook.remove()
    return Cut(network, network.module.get_submodule(place.name), skipped, blank(image))


def _holds(cut: Cut, shaken: Collection[str], inputs: torch.Tensor) -> bool:
    network = cut.network
    network.load()
    features = cut.features(inputs.clone())
    network.load(shaken, lambda name, out: out.copy_(nudged(network.clean[name])))
    # The same operations on the same numbers: anything but equality is a fault.
    return len(features) == len(inputs) and torch.equal(cut(features), network(inputs.clone()))
