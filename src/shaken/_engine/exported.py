"""The clean network in ONNX Runtime, where a trial finds it faster and its answers the same."""

import importlib.util
import tempfile
import time
import warnings
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from shaken._engine.shortcuts import failure_of
from shaken._errors import cause
from shaken._models.copying import private_copy
from shaken._models.onnx_runtime import import_onnx_runtime
from shaken._models.outputs import scores_of
from shaken._models.preprocess import normalise
from shaken._models.probe import Probed
from shaken._models.taps import LOGITS, Outputs, tapped

ONNX_RUNTIME = "ONNX Runtime"

_MOST_WEIGHTS = 2**28  # an ONNX file holds 2 GiB
_RUN_TO_TRIAL = 10  # so that a trial which finds nothing costs a tenth at most
_LEAST_GAIN = 1.05
_TIMED_IMAGES, _TIMINGS = 4, 3

Pass = Callable[[torch.Tensor], Outputs]  # of pixels in [0, 1]


class Exported:
    def __init__(self, probed: Probed, taps: Collection[str]) -> None:
        self.taps, self._reading = tuple(sorted(taps)), probed.reading
        self._shape = probed.example.shape[1:]
        runtime = import_onnx_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # Between passes its threads must leave the cores to torch's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # A session that is made from bytes keeps them, which is one more copy of the weights.
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "model.onnx")
            _write_graph(probed, self.taps, file)
            self._session = runtime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def takes(self, pixels: torch.Tensor, taps: Collection[str]) -> bool:
        fits = pixels.shape[1:] == self._shape and pixels.dtype == torch.float32
        # Its pooling can swallow a NaN, which must stay an invalid vote.
        return fits and set(taps) <= set(self.taps) and bool(np.isfinite(pixels.numpy()).all())

    def __call__(self, pixels: torch.Tensor) -> Outputs:
        feed = np.ascontiguousarray(pixels.permute(0, 2, 3, 1).numpy())
        scores, *others = map(torch.from_numpy, self._session.run(None, {"pixels": feed}))
        return dict(zip(self.taps, others, strict=True)) | {LOGITS: self._reading.logits(scores)}


class _WithTaps(nn.Module):
    def __init__(self, probed: Probed, taps: tuple[str, ...]) -> None:
        super().__init__()
        self.network, self.steps = private_copy(probed.module), probed.preprocess
        self.part, self.taps = probed.reading.part, {name: probed.taps[name] for name in taps}

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = normalise(pixels.permute(0, 3, 1, 2), self.steps).contiguous()
        with tapped(self.network, self.taps) as seen:
            scores = scores_of(self.network(inputs), part=self.part)
        return scores, *(seen[name] for name in self.taps)


@torch.inference_mode(False)
@torch.no_grad()
def _write_graph(probed: Probed, taps: tuple[str, ...], file: Path) -> None:
    module = _WithTaps(probed, taps).eval()
    example = probed.example[:2].permute(0, 2, 3, 1).contiguous().clone()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter takes a second, where the newer one takes ten.
        torch.onnx.export(
            module,
            (example,),
            str(file),
            dynamo=False,
            input_names=["pixels"],
            dynamic_axes={"pixels": {0: "images"}},
        )
    # A trace holds one path through the code. Without values, a branch on them raises.
    module.to("meta")(example.to("meta"))


def why_not_worth_a_trial(probed: Probed, passes: float, batch: int) -> str | None:
    """From the model alone, so that the same job always decides alike."""
    weights = sum(weight.numel() for weight in probed.module.parameters())
    if not probed.calls or not 0 < weights <= _MOST_WEIGHTS:
        return "the model hides its layers, or is too large to export"
    a_pass = probed.multiplications / 3.5e10 / torch.get_num_threads()
    a_pass += 2e-5 * len(probed.calls) / batch
    trial = 1.5 + 7e-8 * weights + 2 * (_TIMINGS + 1) * _TIMED_IMAGES * a_pass
    if passes * a_pass < _RUN_TO_TRIAL * trial:
        return "the run is too short to repay a trial"
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        return "it needs the extra 'onnx': pip install 'shaken[onnx]'"
    return None


def export(probed: Probed, taps: Collection[str], plain: Pass) -> Exported | str:
    """Or why not. It is checked on other batches than the one that was traced."""
    try:
        exported = Exported(probed, taps)
    except Exception as error:  # the exporter may reject a model's code in any way
        return f"the model can't be exported ({cause(error)})"
    for count in (1, 3):
        pixels = _trial_pixels(probed, count)
        found, expected = cache(partial(exported, pixels)), plain(pixels)
        for name in expected:
            if failure := failure_of(partial(_paired, found, expected, name)):
                return failure
    return exported


def _paired(
    found: Callable[[], Outputs], expected: Outputs, name: str
) -> tuple[torch.Tensor, torch.Tensor]:
    return found()[name], expected[name]


def is_faster(probed: Probed, exported: Exported, plain: Pass, batch: int) -> bool:
    pixels = _trial_pixels(probed, min(batch, _TIMED_IMAGES) if probed.is_slow else batch)

    def seconds(run: Pass) -> float:
        started = time.perf_counter()
        run(pixels)
        return time.perf_counter() - started

    # In turns, since a machine's speed drifts; twice, since torch's threads linger.
    times = [[seconds(run) for run in (plain, exported, exported)] for _ in range(_TIMINGS)]
    fastest = np.min(times, 0)
    return bool(fastest[0] > _LEAST_GAIN * fastest[1:].min())


def _trial_pixels(probed: Probed, count: int) -> torch.Tensor:
    return probed.example[-1 - torch.arange(count) % len(probed.example)]
