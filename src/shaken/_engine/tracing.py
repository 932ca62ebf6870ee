"""A torch module -> an ONNX graph that holds for any number of images."""

import builtins
import logging
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shaken._errors import cause

if TYPE_CHECKING:
    import onnx

OPSET = 18

_READING_VALUES: tuple[object, ...] = (
    Tensor.__bool__,
    Tensor.__float__,
    Tensor.__int__,
    Tensor.item,
    Tensor.tolist,
)
_ONE_TRACE_AT_A_TIME = threading.Lock()  # torch.export keeps its state in globals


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
