"""The clean network in 8 bits, as a graph for ONNX Runtime."""

import tempfile
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from shaken._engine.onnx_graphs import (
    PIXELS,
    SCORES,
    Exported,
    open_session,
    why_no_graph,
    write_graph,
)
from shaken._errors import explained
from shaken._models.onnx_runtime import import_onnx_runtime, why_no_onnx
from shaken._models.probe import Probed
from shaken._models.taps import Outputs

INT8 = "int8"

# A convolutional network stays in 8 bits from layer to layer. A linear head is a Gemm, and is
# spared, since coarse logits would tie.
_OF_CONVOLUTIONS = ["Conv", "Add", "Relu", "LeakyRelu", "Clip", "MaxPool"]
# A transformer's sums hold outliers, which would leave the other values no precision.
_OF_TRANSFORMERS = ["MatMul"]
_IMAGES_AT_ONCE = 4


def is_convolutional(probed: Probed) -> bool:
    convolutions = [call for call in probed.calls if isinstance(call.module, nn.Conv2d)]
    return 2 * sum(call.multiplications for call in convolutions) > probed.multiplications


def why_not_quantised(probed: Probed) -> str | None:
    if reason := why_no_graph(probed):
        return reason
    on_tokens = any(
        isinstance(call.module, nn.Linear) and len(call.input_shape) > 2 for call in probed.calls
    )
    if not (is_convolutional(probed) or on_tokens):
        return "the model has no layers that would gain"
    return why_no_onnx(to_trace=True)


def quantise(probed: Probed, taps: Collection[str], pixels: torch.Tensor) -> bytes:
    """Each layer's range is what these images reach."""
    import_onnx_runtime()
    from onnxruntime import quantization

    convolves = is_convolutional(probed)
    batches = pixels.cpu().permute(0, 2, 3, 1).contiguous().split(_IMAGES_AT_ONCE)
    feeds = ({PIXELS: each.numpy()} for each in batches)
    with (
        tempfile.TemporaryDirectory() as scratch,
        explained("The model can't be quantised", "Leave out --dtype."),
    ):
        traced, fused, result = (Path(scratch, f"{step}.onnx") for step in range(3))
        write_graph(probed, taps, traced)
        quantization.quant_pre_process(traced, fused, skip_symbolic_shape=True)
        _keep_tapped_relus_in_8_bits(fused)
        quantization.quantize_static(
            fused,
            result,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=_OF_CONVOLUTIONS if convolves else _OF_TRANSFORMERS,
            per_channel=True,
            reduce_range=True,  # without VNNI, sums of products with 8-bit weights would overflow
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={
                "MatMulConstBOnly": True,
                "OpTypesToExcludeOutputQuantization": _OF_TRANSFORMERS,
            },
        )
        Quantised(probed, graph := result.read_bytes())(pixels[:1], taps)  # some fail only now
        return graph


def _keep_tapped_relus_in_8_bits(file: Path) -> None:
    """A ReLU merges into the layer before it, unless a tap reads that layer too.

    It would then run in fp32, since ONNX Runtime has an 8-bit kernel only for the leaky kind.
    """
    import onnx

    model = onnx.load(file)
    readers = Counter(name for node in model.graph.node for name in node.input)
    for node in model.graph.node:
        if node.op_type == "Relu" and readers[node.input[0]] > 1:
            node.op_type = "LeakyRelu"
            node.attribute.append(onnx.helper.make_attribute("alpha", 0.0))
    onnx.save(model, file)


class Quantised:
    def __init__(self, probed: Probed, graph: bytes) -> None:
        self._probed, self._graph = probed, graph
        self._whole = Exported(probed, open_session(graph))

    @cached_property
    def _without_taps(self) -> Exported:
        """Beside 8-bit layers, the taps' statistics are a large part of a pass."""
        import onnx

        whole = onnx.utils.Extractor(onnx.load_from_string(self._graph))
        graph = whole.extract_model([PIXELS], [SCORES]).SerializeToString()
        return Exported(self._probed, open_session(graph))

    def __call__(self, pixels: torch.Tensor, taps: Collection[str]) -> Outputs:
        return (self._whole if taps else self._without_taps)(pixels)
