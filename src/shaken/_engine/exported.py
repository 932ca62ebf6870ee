"""The clean network in ONNX Runtime, where a trial finds it faster and its answers the same."""

import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shaken._engine.onnx_graphs import PIXELS, why_no_graph, write_graph
from shaken._errors import cause
from shaken._models.onnx_runtime import why_no_onnx
from shaken._models.probe import Probed
from shaken._models.taps import LOGITS, Outputs

ONNX_RUNTIME = "ONNX Runtime"

_RUN_TO_TRIAL = 10  # so that a trial which finds nothing costs a tenth at most
_LEAST_GAIN = 1.05
_TOLERANCE = 1e-4  # as for the other fast paths
_TIMED_IMAGES, _TIMINGS = 4, 3

Pass = Callable[[torch.Tensor], Outputs]  # of pixels in [0, 1]


class Exported:
    def __init__(self, probed: Probed, session: Any) -> None:
        self._session, self._reading = session, probed.reading
        self.taps = tuple(output.name for output in self._session.get_outputs()[1:])
        self._shape = probed.example.shape[1:]

    def takes(self, pixels: torch.Tensor, taps: Collection[str]) -> bool:
        fits = pixels.shape[1:] == self._shape and pixels.dtype == torch.float32
        # Its pooling can swallow a NaN, which must stay an invalid vote.
        return fits and set(taps) <= set(self.taps) and bool(np.isfinite(pixels.numpy()).all())

    def __call__(self, pixels: torch.Tensor) -> Outputs:
        feed = np.ascontiguousarray(pixels.permute(0, 2, 3, 1).numpy())
        scores, *others = map(torch.from_numpy, self._session.run(None, {PIXELS: feed}))
        return dict(zip(self.taps, others, strict=True)) | {LOGITS: self._reading.logits(scores)}


def why_not_worth_a_trial(probed: Probed, passes: float, batch: int) -> str | None:
    """From the model alone, so that the same job always decides alike."""
    if reason := why_no_graph(probed):
        return reason
    weights = sum(weight.numel() for weight in probed.module.parameters())
    a_pass = probed.multiplications / 3.5e10 / torch.get_num_threads()
    a_pass += 2e-5 * len(probed.calls) / batch
    trace = 2 + 0.02 * len(probed.calls) + 7e-8 * weights
    trial = trace + 2 * (_TIMINGS + 1) * _TIMED_IMAGES * a_pass
    if passes * a_pass < _RUN_TO_TRIAL * trial:
        return "the run is too short to repay a trial"
    # This reason is stored with the result, so it leaves out the command with its local path.
    return "the extra 'onnx' is not installed" if why_no_onnx(to_trace=True) else None


def export(probed: Probed, taps: Collection[str]) -> Exported | str:
    """Or why not."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            session = write_graph(probed, taps, Path(scratch, "model.onnx"), _TOLERANCE)
    except Exception as error:  # the exporter may reject a model's code in any way
        return f"the model can't be exported ({cause(error)})"
    return Exported(probed, session)


def is_faster(probed: Probed, exported: Exported, plain: Pass, batch: int) -> bool:
    count = min(batch, _TIMED_IMAGES) if probed.is_slow else batch
    pixels = probed.example[torch.arange(count) % len(probed.example)]

    def seconds(run: Pass) -> float:
        started = time.perf_counter()
        run(pixels)
        return time.perf_counter() - started

    # In turns, since a machine's speed drifts; twice, since torch's threads linger.
    times = [[seconds(run) for run in (plain, exported, exported)] for _ in range(_TIMINGS)]
    fastest = np.min(times, 0)
    return bool(fastest[0] > _LEAST_GAIN * fastest[1:].min())
