"""The clean network as an ONNX graph: from pixels in [0, 1], channels last, to scores and taps."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shaken._engine.tracing import trace
from shaken._models.copying import private_copy
from shaken._models.onnx_runtime import import_onnx_runtime
from shaken._models.outputs import scores_of
from shaken._models.preprocess import normalise, to_pixels
from shaken._models.probe import Probed
from shaken._models.taps import tapped
from shaken._models.trials import seeded_pictures

PIXELS, SCORES = "pixels", "scores"  # the other outputs have their taps' names

_MOST_WEIGHTS = 2**28  # an ONNX file holds 2 GiB


def why_no_graph(probed: Probed) -> str | None:
    weights = sum(weight.numel() for weight in probed.module.parameters())
    if not probed.calls or not weights:
        return "the model is no torch module, or hides its layers"
    if weights > _MOST_WEIGHTS:
        return "the model is too large for an ONNX file"
    return None if probed.dtype == torch.float32 else "the model doesn't run in fp32"


def open_session(graph: Path | bytes) -> Any:
    runtime = import_onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # Between passes its threads must leave the cores to torch's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])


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
def write_graph(probed: Probed, taps: Collection[str], file: Path, tolerance: float = 1e-2) -> Any:
    """Give a session of the graph, which has answered as torch does on one image and on three.

    `tolerance` is a share of each output's largest value.
    """
    module, names = _WithTaps(probed, sorted(taps)).eval(), [SCORES, *sorted(taps)]
    patterns = to_pixels(seeded_pictures(probed.input_shape, 2))
    pixels = torch.cat([patterns, probed.example[:1]]).permute(0, 2, 3, 1).contiguous()
    file.write_bytes(trace(module, pixels[1:].clone(), PIXELS, names).SerializeToString())

    # A session that is made from bytes keeps them, which is one more copy of the weights.
    session, in_torch = open_session(file), module(pixels.clone())
    for count in (1, 3):
        in_onnx = map(torch.from_numpy, session.run(names, {PIXELS: pixels[:count].numpy()}))
        for name, found, expected in zip(names, in_onnx, in_torch, strict=True):
            if name == SCORES:
                found, expected = probed.reading.logits(found), probed.reading.logits(expected)
            most = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
            own = expected[:count]
            if found.shape != own.shape or not torch.allclose(found, own, 0, most, equal_nan=True):
                raise ValueError(f"ONNX Runtime answers otherwise than torch in a batch of {count}")
    return session
