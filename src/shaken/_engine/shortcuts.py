"""Rewrites that make a network faster, each kept only if the answers stay the same."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from shaken._engine.hardware import has_avx512
from shaken._models.copying import private_copy
from shaken._models.preprocess import normalise
from shaken._models.probe import Probed

Folds = tuple[tuple[str, str], ...]  # convolutions, each with the batch norm that follows it

_LEAST_WEIGHTS_FOR_ONEDNN = 2**13


@dataclass(frozen=True)
class Shortcuts:
    channels_last: bool = False
    onednn: bool = False
    folds: Folds = ()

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
            if self.onednn and type(part) is nn.Linear and has_avx512():
                if part.weight.numel() >= _LEAST_WEIGHTS_FOR_ONEDNN:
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


def possible_shortcuts(probed: Probed) -> list[Shortcuts]:
    """From the fastest to none."""
    if probed.dtype != torch.float32 or not probed.calls or probed.is_tiny:
        return [Shortcuts()]
    counts = Counter(call.name for call in probed.calls)

    def plain(name: str, kind: type[nn.Module]) -> bool:
        part = probed.module.get_submodule(name)
        hooked = part._forward_hooks or part._forward_pre_hooks
        return type(part) is kind and counts[name] == 1 and not hooked

    folds = tuple(
        (call.takes_output_of, call.name)
        for call in probed.calls
        if call.takes_output_of is not None
        and plain(call.name, nn.BatchNorm2d)
        and plain(call.takes_output_of, nn.Conv2d)
        and call.module.running_var is not None
    )
    ladder = [(True, True, folds), (True, True, ()), (False, True, folds), (True, False, folds)]
    return [*dict.fromkeys(Shortcuts(*choice) for choice in ladder), Shortcuts()]


def trial_inputs(probed: Probed) -> torch.Tensor:
    return normalise(probed.example[:2], probed.preprocess).to(probed.dtype).contiguous().clone()


def nudged(weight: torch.Tensor) -> torch.Tensor:
    """Other values to try a shortcut on. A fresh batch norm does nothing, which hides mistakes."""
    return weight * 1.05 + (0.05 if weight.ndim < 2 else 0)


def agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    tolerance = 1e-4 if expected.is_cpu else 1e-2  # CUDA convolves in TF32
    return found.shape == expected.shape and bool(
        (found - expected).abs().max() <= tolerance * expected.abs().max()
    )
