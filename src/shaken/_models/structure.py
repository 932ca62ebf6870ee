"""Which parts a network has, in which order they run, and its named outputs besides the logits."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import nn

_CONTAINERS = nn.Sequential | nn.ModuleList
_HEAD_NAMES = ("fc", "head", "heads", "classifier")
LOGITS = "logits"
FEATURES = "features"  # what the head receives: (images, channels)
FEATURE_MAP = "map"  # the last one: (images, channels, height, width)
BLOCK = "block/"  # and a block's name: its channels' means, then their standard deviations


@dataclass
class Call:
    """One call of a submodule. `start` and `end` count events, so they order the calls."""

    name: str
    module: nn.Module
    start: int
    end: int = 0
    input_shape: tuple[int, ...] = ()  # of the first tensor, if there is one
    output_shape: tuple[int, ...] = ()
    takes_output_of: str | None = None

    @property
    def outputs_per_image(self) -> int:
        return math.prod(self.output_shape)

    @property
    def multiplications(self) -> int:
        """Counted only for a linear layer or a convolution."""
        if not isinstance(self.module, nn.Linear | nn.Conv2d):
            return 0
        return self.outputs_per_image * self.module.weight[0].numel()


def first_tensor(values: object) -> torch.Tensor | None:
    """A layer may take and give several values. The first is the one that flows on."""
    if isinstance(values, tuple) and values:
        values = values[0]
    return values if isinstance(values, torch.Tensor) else None


def _shape(values: object) -> tuple[int, ...]:
    tensor = first_tensor(values)
    return () if tensor is None or tensor.is_nested else tuple(tensor.shape)


def trace(module: nn.Module, inputs: torch.Tensor) -> list[Call]:
    """The calls as they start, in a pass of one image. Empty for TorchScript: it has no hooks."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        return []
    names = {part: name for name, part in module.named_modules()}
    calls: list[Call] = []
    running: list[Call] = []
    last: tuple[object, str | None] = (None, None)

    def clock() -> int:
        return 2 * len(calls) - len(running)

    def before(part: nn.Module, arguments: tuple[object, ...]) -> None:
        source = last[1] if arguments and arguments[0] is last[0] else None
        call = Call(
            names[part], part, clock(), input_shape=_shape(arguments), takes_output_of=source
        )
        calls.append(call)
        running.append(call)

    def after(part: nn.Module, arguments: object, output: object) -> None:
        nonlocal last
        running[-1].end = clock()
        call = running.pop()
        call.output_shape = _shape(output)
        only_passes_on = output is last[0] and list(part.children())
        if isinstance(output, torch.Tensor) and not only_passes_on:
            last = output, call.name

    # Not in inference mode: what a model caches there, it can't train with.
    with ExitStack() as hooks, torch.no_grad():
        for part in names:
            hooks.enter_context(part.register_forward_pre_hook(before))
            hooks.enter_context(part.register_forward_hook(after))
        module(inputs.clone())
    return calls


def first_layer(module: nn.Module) -> nn.Module | None:
    """The first that has parameters of its own."""
    return next((part for part in module.modules() if list(part.parameters(False))), None)


def find_head(module: nn.Module, calls: list[Call]) -> str | None:
    """The name of the last layer to run that has a matrix of weights."""
    named = [(call.name, call.module) for call in sorted(calls, key=lambda call: call.end)]
    for name, part in reversed(named or list(module.named_modules())):
        leaf = all(child == "parametrizations" for child, _ in part.named_children())
        if leaf and "parametrizations" not in name and any(p.ndim > 1 for p in part.parameters()):
            return name
    return None


def lacks_its_head(calls: list[Call], outputs: int) -> bool:
    """Whether the answer comes from an Identity in the head's place, as in timm's backbones."""
    for call in sorted(calls, key=lambda call: -call.end):
        if isinstance(call.module, nn.Identity) and call.name.rpartition(".")[2] in _HEAD_NAMES:
            return call.outputs_per_image == outputs
        if any(weight.ndim > 1 for weight in call.module.parameters(recurse=False)) and call.name:
            return False
    return False


def find_blocks(module: nn.Module) -> dict[str, list[str]]:
    """The network cut into its repeated blocks and the parts between, with their parameters."""
    total = count_weights(module)
    unclaimed = dict(module.named_parameters())
    blocks: dict[str, list[str]] = {}

    def visit(part: nn.Module, name: str) -> None:
        prefix = f"{name}." if name else ""
        children = [
            (prefix + key, child) for key, child in part.named_children() if count_weights(child)
        ]
        if children and (not name or _holds_a_stack(part) or count_weights(part) > total / 2):
            for key, _ in part.named_parameters(recurse=False):
                if unclaimed.pop(prefix + key, None) is not None:
                    blocks[prefix + key] = [prefix + key]
            for key, child in children:
                visit(child, key)
        elif own := [key for key in list(unclaimed) if key.startswith(prefix)]:
            blocks[name or "all"] = own
            for key in own:
                del unclaimed[key]

    visit(module, "")
    return blocks


def count_weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _holds_a_stack(module: nn.Module) -> bool:
    for part in module.modules():
        if isinstance(part, _CONTAINERS):
            kinds = Counter(
                type(c) for c in part.children() if count_weights(c) and list(c.children())
            )
            if max(kinds.values(), default=0) > 1:
                return True
    return False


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
