"""The working copy of a model, with each rewrite that is faster and answers the same."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shaken._engine.hardware import has_avx512
from shaken._engine.noise.draw import Change
from shaken._errors import cause
from shaken._models.modules import module_on_device, on_device, private_copy, whole_fp32
from shaken._models.preprocess import normalise
from shaken._models.probe import Probed
from shaken._models.structure import LOGITS, Outputs, find_head, tapped
from shaken._store.run_records import FastPath

Folds = tuple[tuple[str, str], ...]  # convolutions, each with the batch norm that follows it
_ALL = _LAYOUT, _ONEDNN, _FOLDS = "channels last", "oneDNN products", "folded batch norm"
_LEAST_WEIGHTS_FOR_ONEDNN = 2**13


@dataclass(frozen=True)
class Shortcuts:
    channels_last: bool = False
    onednn: bool = False
    folds: Folds = ()
    paths: tuple[FastPath, ...] = ()  # the same, as results record it

    def rewritten(self, original: nn.Module) -> nn.Module:
        """A copy whose folded convolutions still await their weights."""
        module = private_copy(original)
        for convolution, norm in self.folds:
            layer = module.get_submodule(convolution)
            assert isinstance(layer, nn.Conv2d)
            layer.weight = nn.Parameter(torch.empty_like(layer.weight), False)
            layer.bias = nn.Parameter(torch.empty(layer.out_channels), False)
            module.get_submodule(norm).__class__ = _FoldedNorm
        for part in module.modules():
            if self.onednn and has_avx512() and _is_large_linear(part):
                part.__class__ = _OneDnnLinear
            elif self.channels_last and type(part) is nn.Conv2d:
                part.weight.data = part.weight.data.contiguous(memory_format=torch.channels_last)
        return module


class _FoldedNorm(nn.BatchNorm2d):
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features


class _OneDnnLinear(nn.Linear):
    """torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD's processors."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if features.dtype != torch.float32 or not features.is_cpu or features.ndim < 2:
            return super().forward(features)
        product = torch.ops.mkldnn._linear_pointwise  # noqa: SLF001
        return product(features, self.weight, self.bias, "none", [], "")  # type: ignore[no-any-return]


def _is_large_linear(part: nn.Module) -> bool:
    return type(part) is nn.Linear and part.weight.numel() >= _LEAST_WEIGHTS_FOR_ONEDNN


def fastest_shortcuts(probed: Probed, fails: Callable[[Shortcuts], str | None]) -> Shortcuts:
    """The most that pass a trial together. `fails` says why some don't."""
    folds, reasons = _foldable(probed), _ruled_out(probed)
    if not folds:
        reasons.setdefault(_FOLDS, "no batch norm follows a convolution")
    failure, tried = None, set()
    for left_out in [(), (_FOLDS,), (_LAYOUT,), (_ONEDNN,), _ALL]:
        why_not = dict.fromkeys(left_out, failure) | reasons
        shortcuts = Shortcuts(
            _LAYOUT not in why_not,
            _ONEDNN not in why_not,
            () if _FOLDS in why_not else folds,
            tuple(FastPath(name, name not in why_not, why_not.get(name)) for name in _ALL),
        )
        if len(why_not) == len(_ALL):
            break
        if frozenset(why_not) not in tried:
            tried.add(frozenset(why_not))
            if (found := fails(shortcuts)) is None:
                break
            failure = failure or found
    return shortcuts


def _ruled_out(probed: Probed) -> dict[str, str]:
    """The shortcuts that need no trial, with the reasons."""
    if probed.dtype != torch.float32:
        return dict.fromkeys(_ALL, "the model doesn't run in fp32")
    if not probed.calls:
        return dict.fromkeys(_ALL, "the model hides its layers")
    if probed.is_tiny:
        return dict.fromkeys(_ALL, "the model is too small to gain")
    if not has_avx512():
        return {_ONEDNN: "the processor has no AVX-512"}
    if not any(map(_is_large_linear, probed.module.modules())):
        return {_ONEDNN: "the model has no large linear layer"}
    return {}


def _foldable(probed: Probed) -> Folds:
    counts = Counter(call.name for call in probed.calls)

    def plain(name: str, kind: type[nn.Module]) -> bool:
        part = probed.module.get_submodule(name)
        hooked = part._forward_hooks or part._forward_pre_hooks  # noqa: SLF001
        return type(part) is kind and counts[name] == 1 and not hooked

    return tuple(
        (call.takes_output_of, call.name)
        for call in probed.calls
        if call.takes_output_of is not None
        and plain(call.name, nn.BatchNorm2d)
        and plain(call.takes_output_of, nn.Conv2d)
        and call.module.running_var is not None
    )


def trial_inputs(probed: Probed) -> torch.Tensor:
    return normalise(probed.example[:2], probed.preprocess).to(probed.dtype).contiguous().clone()


def nudged(weight: torch.Tensor) -> torch.Tensor:
    """Other values to try a shortcut on. A fresh batch norm does nothing, which hides mistakes."""
    return weight * 1.05 + (0.05 if weight.ndim < 2 else 0)


def failure_of(trial: Callable[[], tuple[torch.Tensor, torch.Tensor]]) -> str | None:
    """Why a fast path can't be used, if so. `trial` gives its answers and the plain ones."""
    try:
        found, expected = trial()
    except Exception as error:  # a model's own code may reject a fast path in any way
        return f"the model fails on it ({cause(error)})"
    if found.shape == expected.shape:
        distance = (found.to(expected.device) - expected).abs().max()
        if distance <= 1e-4 * expected.abs().max():
            return None
    return "it changed the answers in a trial"


Shake = Callable[[str, torch.Tensor], object]  # writes the named parameter, shaken, into a tensor


class Network:
    def __init__(
        self, probed: Probed, shortcuts: Shortcuts, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.reading, self.dtype, self.device = probed.reading, dtype, device
        self._probed = probed
        self.layout = torch.channels_last if shortcuts.channels_last else torch.contiguous_format
        exact = torch.promote_types(probed.dtype, torch.float32)
        self.clean = {
            name: weight.detach().to(device, exact)
            for name, weight in probed.module.named_parameters()
            if weight.is_floating_point()
        }
        self.module = module_on_device(shortcuts.rewritten(probed.module), device)
        first_names = {id(weight): name for name, weight in probed.module.named_parameters()}
        names = {
            alias: first_names[id(weight)]
            for alias, weight in probed.module.named_parameters(remove_duplicate=False)
        }
        self._folds = [_Fold(self.module, *pair, names) for pair in shortcuts.folds]
        if dtype != probed.dtype:
            _lower_precision(self.module, find_head(probed.module, probed.calls), dtype)
        folded = {alias for fold in self._folds for alias in fold.aliases}
        self._targets = {
            names[alias]: weight
            for alias, weight in self.module.named_parameters(remove_duplicate=False)
            if alias in names and alias not in folded
        }
        largest = max((weight.numel() for weight in self.clean.values()), default=0)
        self._scratch = torch.empty(largest, dtype=exact, device=device)
        self._changed = {name for fold in self._folds for name in fold.names.values()}
        self.load()

    @torch.no_grad()
    def load(self, names: Collection[str] = (), shake: Shake | None = None) -> None:
        """Put shaken values into the named parameters, and clean ones into all others."""
        shaken = set(names)
        self._changed |= shaken
        if not self._changed:
            return

        def value(name: str, out: torch.Tensor | None = None) -> torch.Tensor:
            """Noise is added at full precision, whatever the network runs in."""
            clean = self.clean[name]
            if shake is None or name not in shaken:
                return clean
            if out is None or out.dtype != clean.dtype:
                out = self._scratch[: clean.numel()].view(clean.shape)
            shake(name, out)
            return out

        for name in self._changed & self._targets.keys():
            self._targets[name].copy_(value(name, self._targets[name]))
        for fold in self._folds:
            if not self._changed.isdisjoint(fold.names.values()):
                fold.write(value)
        self._changed = shaken

    @contextmanager
    def changing_inputs(
        self, layers: Collection[str], change: Change, rows: slice
    ) -> Iterator[None]:
        """For one pass over these rows."""
        runs = Counter[str]()

        def changed(name: str, _: nn.Module, inputs: tuple[torch.Tensor, ...]) -> object:
            assert change.layer_input is not None
            first = change.layer_input(rows, name, runs[name], inputs[0])
            runs[name] += 1
            return first, *inputs[1:]

        with ExitStack() as hooks:
            for name in layers:
                layer = self.module.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(changed, name)))
            yield

    def prepare(self, normalised: torch.Tensor) -> torch.Tensor:
        return normalised.to(self.dtype).contiguous(memory_format=self.layout)

    def inputs_of(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.prepare(normalise(on_device(pixels, self.device), self._probed.preprocess))

    def tapping(self, forward: Callable[[], torch.Tensor], taps: Collection[str]) -> Outputs:
        with tapped(self.module, {name: self._probed.taps[name] for name in taps}) as seen:
            logits = forward().clone()
        return seen | {LOGITS: logits}

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        with whole_fp32(self.device):
            logits = self.reading.logits(self.module(inputs))
        return on_device(logits, self.device)


class _Fold:
    """A convolution that also does its batch norm's work, on weights that are already shaken."""

    def __init__(self, module: nn.Module, convolution: str, norm: str, names: dict[str, str]):
        self.layer: Any = module.get_submodule(convolution)
        statistics: Any = module.get_submodule(norm)
        self.mean = statistics.running_mean.clone()
        self.inverse_deviation = (statistics.running_var + statistics.eps).rsqrt()
        self.aliases = [
            f"{part}.{kind}" for part in (convolution, norm) for kind in ("weight", "bias")
        ]
        roles = zip(("weight", "bias", "gain", "shift"), self.aliases, strict=True)
        self.names = {role: names[alias] for role, alias in roles if alias in names}

    def write(self, value: Callable[[str], torch.Tensor]) -> None:
        small = {role: value(name).clone() for role, name in self.names.items() if role != "weight"}
        scale = small.get("gain", 1) * self.inverse_deviation
        self.layer.bias.copy_((small.get("bias", 0) - self.mean) * scale + small.get("shift", 0))
        torch.mul(value(self.names["weight"]), scale.view(-1, 1, 1, 1), out=self.layer.weight)


def _lower_precision(module: nn.Module, head: str | None, dtype: torch.dtype) -> None:
    """All but a linear head: logits with three digits would tie, and ties favour low classes."""
    last = dict(module.named_modules()).get(head)
    exact = {}
    if isinstance(last, nn.Linear):
        exact = {weight: weight.data for weight in last.parameters()}
        last.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))
    module.to(dtype)
    for weight, values in exact.items():
        weight.data = values


@torch.inference_mode()
def choose_shortcuts(probed: Probed) -> Shortcuts:
    """The fastest rewrite that answers as the plain model does, under changed weights."""

    def trial(shortcuts: Shortcuts) -> tuple[torch.Tensor, torch.Tensor]:
        network = Network(probed, shortcuts, torch.device("cpu"), probed.dtype)
        changed = {
            name: nudged(weight) for name, weight in network.clean.items() if weight.ndim < 2
        }
        plain = torch.func.functional_call(probed.module, changed, trial_inputs(probed))
        network.load(changed, lambda name, out: out.copy_(changed[name]))
        return network(network.prepare(trial_inputs(probed))), probed.reading.logits(plain)

    return fastest_shortcuts(probed, lambda shortcuts: failure_of(partial(trial, shortcuts)))
