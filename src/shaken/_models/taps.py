"""Named outputs of a network besides its logits, taken from the same pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import nn

from shaken._models.structure import Call, find_blocks, find_head, first_tensor

LOGITS = "logits"
FEATURES = "features"  # what the head receives: (images, channels)
FEATURE_MAP = "map"  # the last one: (images, channels, height, width)
BLOCK = "block/"  # and a block's name: its channels' means, then their standard deviations

Outputs = dict[str, torch.Tensor]  # of one pass, by these names


class Tap(NamedTuple):
    layer: str
    of_input: bool = False
    width: int = 0  # of the head's features


def find_taps(module: nn.Module, calls: Sequence[Call]) -> dict[str, Tap]:
    """Those that this network offers, with its blocks in the order in which they run."""
    head = find_head(module, list(calls))
    names = [call.name for call in calls]
    once = [call for call in calls if names.count(call.name) == 1]
    last = next((call for call in once if call.name == head), None)
    if last is None or last.input_shape[:1] != (1,):
        return {}
    # Where a batch norm is folded into a convolution, that gives other values.
    normed = {
        part
        for call in calls
        if isinstance(call.module, nn.BatchNorm2d) and call.takes_output_of is not None
        for part in _with_parents(call.takes_output_of) - _with_parents(call.name)
    }
    ahead = [
        call
        for call in sorted(once, key=lambda call: call.end)
        if call.end < last.start and call.output_shape[:1] == (1,) and call.name not in normed
    ]
    blocks = find_blocks(module)
    taps = {BLOCK + call.name: Tap(call.name) for call in ahead if call.name in blocks}
    maps = [call for call in ahead if len(call.output_shape) == 4 and call.output_shape[2] > 1]
    if maps:
        taps[FEATURE_MAP] = Tap(maps[-1].name)
    shape = last.input_shape
    if len(shape) > 1:
        taps[FEATURES] = Tap(last.name, True, shape[2] if len(shape) == 3 else shape[1])
    return taps


def _with_parents(name: str) -> set[str]:
    return set(accumulate(name.split("."), lambda parent, child: f"{parent}.{child}"))


@contextmanager
def tapped(module: nn.Module, taps: Mapping[str, Tap]) -> Iterator[dict[str, torch.Tensor]]:
    """Yield a dictionary that a pass through `module` fills."""
    seen: dict[str, torch.Tensor] = {}

    def keep(name: str, _: nn.Module, *inputs_and_output: object) -> None:
        values = first_tensor(inputs_and_output[-1])
        assert values is not None
        seen[name] = _reduced(name, values.float())

    with ExitStack() as hooks:
        for name, tap in taps.items():
            layer = module.get_submodule(tap.layer)
            attach = (
                layer.register_forward_pre_hook if tap.of_input else layer.register_forward_hook
            )
            hooks.enter_context(attach(partial(keep, name)))
        yield seen


def _reduced(name: str, values: torch.Tensor) -> torch.Tensor:
    """Always a copy, since the next layer may write into `values`."""
    if name == FEATURE_MAP or values.ndim < 3:
        return values.clone()
    places = (1,) if values.ndim == 3 else tuple(range(2, values.ndim))  # tokens, or a map
    mean = values.mean(places, keepdim=True)
    if name == FEATURES:
        return mean.flatten(1)
    # Several times as fast as torch.std on a CPU. Centred first, so that all runtimes round alike.
    variance = (values - mean).square_().mean(places)
    return torch.cat([mean.flatten(1), variance.sqrt()], 1)
