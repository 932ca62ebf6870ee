"""The clean network as an ONNX graph: from pixels in [0, 1], channels last, to scores and taps."""

import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO

import torch
from torch import nn

from shaken._models.copying import private_copy
from shaken._models.outputs import scores_of
from shaken._models.preprocess import normalise
from shaken._models.probe import Probed
from shaken._models.taps import tapped

PIXELS, SCORES = "pixels", "scores"  # the other outputs have their taps' names
OPSET = 18

_MOST_WEIGHTS = 2**28  # an ONNX file holds 2 GiB


def why_no_graph(probed: Probed) -> str | None:
    weights = sum(weight.numel() for weight in probed.module.parameters())
    if not probed.calls or not weights:
        return "the model is no torch module, or hides its layers"
    if weights > _MOST_WEIGHTS:
        return "the model is too large for an ONNX file"
    return None if probed.dtype == torch.float32 else "the model doesn't run in fp32"


class _WithTaps(nn.Module):
    def __init__(self, probed: Probed, taps: Collection[str]) -> None:
        super().__init__()
        self.network, self.steps = private_copy(probed.module), probed.preprocess
        self.part, self.taps = probed.reading.part, {name: probed.taps[name] for name in taps}
        # ONNX Runtime is slow to repeat three values along a row, so it gets whole rows of them.
        self.width = probed.example.shape[-1]

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = normalise(pixels.permute(0, 3, 1, 2), self.steps, self.width).contiguous()
        with tapped(self.network, self.taps) as seen:
            scores = scores_of(self.network(inputs), part=self.part)
        return scores, *(seen[name] for name in self.taps)


@torch.inference_mode(False)
@torch.no_grad()
def write_graph(probed: Probed, taps: Collection[str], file: Path) -> None:
    module = _WithTaps(probed, sorted(taps)).eval()
    example = probed.example[:2].permute(0, 2, 3, 1).contiguous().clone()
    trace_into(str(file), module, {PIXELS: example}, [SCORES, *module.taps])
    # A trace holds one path through the code. Without values, a branch on them raises.
    module.to("meta")(example.to("meta"))


def trace_into(
    file: str | IO[bytes],
    module: nn.Module,
    examples: dict[str, torch.Tensor],
    outputs: Sequence[str] = (),
) -> None:
    """The graph takes any number of images."""
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter takes a second, where the newer one takes ten.
        torch.onnx.export(
            module,
            tuple(examples.values()),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=list(examples),
            output_names=list(outputs),
            dynamic_axes={name: {0: "images"} for name in examples},
        )
