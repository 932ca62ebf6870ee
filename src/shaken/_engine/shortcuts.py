"""Rewrites that make a network faster, each kept only if the answers stay the same."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from shaken._engine.hardware import has_avx512
from shaken._errors import cause
from shaken._models.copying import private_copy
from shaken._models.preprocess import normalise
from shaken._models.probe import Probed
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
        product = torch.ops.mkldnn._linear_pointwise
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
        hooked = part._forward_hooks or part._forward_pre_hooks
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
