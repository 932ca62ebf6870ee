"""The clean network as an ONNX graph: from pixels in [0, 1], channels last, to scores and taps."""

import builtins
import logging
import math
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shaken._engine.hardware import has_avx512
from shaken._errors import cause
from shaken._models.modules import private_copy
from shaken._models.outputs import scores_of
from shaken._models.predictors import import_onnx_runtime, why_no_onnx
from shaken._models.preprocess import normalise, to_pixels
from shaken._models.probe import Probed
from shaken._models.structure import LOGITS, Outputs, count_weights, tapped
from shaken._models.trials import seeded_pictures

OPSET = 18
_ONE_TRACE_AT_A_TIME = threading.Lock()  # torch.export keeps its state in globals
PIXELS, SCORES = "pixels", "scores"  # the other outputs have their taps' names
_MOST_WEIGHTS = 2**28  # an ONNX file holds 2 GiB
ONNX_RUNTIME = "ONNX Runtime"
_RUN_TO_TRIAL = 10  # so that a trial which finds nothing costs a tenth at most
_LEAST_GAIN = 1.05
_TOLERANCE = 1e-4  # as for the other fast paths
_TIMED_IMAGES, _TIMINGS = 4, 3

if TYPE_CHECKING:
    import onnx


_READING_VALUES: tuple[object, ...] = (
    Tensor.__bool__,
    Tensor.__float__,
    Tensor.__int__,
    Tensor.item,
    Tensor.tolist,
)


def trace(
    module: nn.Module, example: Tensor, input_name: str, output_names: Sequence[str]
) -> "onnx.ModelProto":
    """The module takes a batch like `example`, of two images or more, and gives a tuple.

    torch.export keeps the number of images symbolic, and raises where the code needs to know it.
    It assumes that there are at least two, so the graph must still be tried on a single image.
    """
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass
    from torch._dynamo.exc import UserError

    traceable, any_number = _Traceable(module, example), ({0: torch.export.Dim("images")},)
    try:
        with _ONE_TRACE_AT_A_TIME, _quietly():
            exported = torch.onnx.export(
                torch.export.export(traceable, (example,), dynamic_shapes=any_number, strict=False),
                dynamo=True,
                opset_version=OPSET,
                input_names=[input_name],
                output_names=output_names,
                verbose=False,
            )
    except UserError as error:
        raise NotImplementedError("its code loops or branches on the number of images") from error
    except torch.onnx.OnnxExporterError as error:  # its own text names only the step that failed
        raise NotImplementedError(cause(error.__cause__ or error)) from error
    assert exported is not None
    graph = exported.model.graph
    depending = set(graph.inputs)
    for node in graph.all_nodes():
        if depending.intersection(node.inputs) or node.op_type in ("If", "Loop", "Scan"):
            depending.update(node.outputs)
    while len(graph.outputs) > len(output_names):
        if graph.outputs.pop() in depending:
            raise NotImplementedError("its code branches on the images' values, or reads them out")
    RemoveUnusedNodesPass()(exported.model)
    ClearMetadataAndDocStringPass()(exported.model)  # they hold the paths of the model's code
    model: onnx.ModelProto = exported.model_proto
    return model


class _Traceable(nn.Module):
    """After the module's outputs, it gives each tensor whose values the code has read.

    A trace has no values, so the code is told those of an earlier pass. That is right if they
    don't depend on the images, as when `Normalize` checks that no deviation is 0.
    """

    def __init__(self, module: nn.Module, example: Tensor) -> None:
        super().__init__()
        with _Rewriting() as earlier:
            module(example.clone())
        self.module, self.values = module, tuple(earlier.values)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with _Rewriting(self.values) as mode, _symbolic_len():
            outputs = self.module(images)
        return *outputs, *(tensor.clone() for tensor in mode.tensors)


class _Rewriting(TorchFunctionMode):
    """Within any such mode, attention also leaves its fused kernel, which ONNX lacks."""

    def __init__(self, values: Sequence[object] = ()) -> None:
        super().__init__()
        self.values, self.tensors = list(values), list[Tensor]()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _READING_VALUES:
            if len(self.values) == len(self.tensors):
                self.values.append(func(*args))
            self.tensors.append(args[0].clone())
            return self.values[len(self.tensors) - 1]
        rewritten: Callable[..., Any] = _REWRITTEN.get(func, func)
        return rewritten(*args, **kwargs or {})


def _squeeze(input: Tensor, dim: int | Sequence[int] | None = None, *more: int) -> Tensor:
    """Never the images' axis, which ONNX would drop from a batch of one."""
    axes = range(input.ndim) if dim is None else (dim, *more) if isinstance(dim, int) else dim
    ones = [axis for axis in axes if isinstance(input.shape[axis], int) and input.shape[axis] == 1]
    for axis in sorted((axis % input.ndim for axis in ones), reverse=True):
        input = input.squeeze(axis)
    return input


def _adaptive_max_pool(
    input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Tensor:
    """The exporter has none."""
    sizes = [output_size] * 2 if isinstance(output_size, int) else output_size
    for axis, size in zip((-2, -1), sizes, strict=True):
        side = input.shape[axis]
        cells = size or side
        spans = [(at * side // cells, -(-(at + 1) * side // cells)) for at in range(cells)]
        parts = [input.narrow(axis, start, end - start) for start, end in spans]
        input = torch.cat([part.amax(axis, keepdim=True) for part in parts], axis)
    return input


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """In the order that ONNX Runtime fuses into one step. It misses the exporter's."""
    if approximate != "none":
        return F.gelu(input, approximate=approximate)
    return input * ((input / math.sqrt(2)).erf() + 1) * 0.5


_REWRITTEN: dict[object, Callable[..., Tensor]] = {
    Tensor.squeeze: _squeeze,
    torch.squeeze: _squeeze,
    F.adaptive_max_pool2d: _adaptive_max_pool,
    F.gelu: _gelu,
}


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's remarks are about graphs that the user never sees."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as levels:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            levels.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """Python's `len` makes a plain int of the number of images, which would fix it.

    torch.export replaces `min` and `max` in the same way. Other threads get the same answers.
    """
    plain = builtins.len

    def symbolic(sized: Any) -> int:
        return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else plain(sized)

    builtins.len = symbolic
    try:
        yield
    finally:
        builtins.len = plain


Pass = Callable[[torch.Tensor], Outputs]  # of pixels in [0, 1]


def why_no_graph(probed: Probed) -> str | None:
    weights = count_weights(probed.module)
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
    """From the model and the kind of processor, so that the same job always decides alike."""
    if reason := why_no_graph(probed):
        return reason
    weights = count_weights(probed.module)
    a_pass = probed.multiplications / (8e10 if has_avx512() else 3.5e10) / torch.get_num_threads()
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
