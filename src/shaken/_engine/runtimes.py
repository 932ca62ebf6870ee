"""Passes through the clean weights: in torch, in ONNX Runtime if that is faster, or in 8 bits."""

import tempfile
from collections import Counter
from collections.abc import Collection
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from shaken._engine.network import Network
from shaken._engine.onnx_graphs import (
    ONNX_RUNTIME,
    PIXELS,
    SCORES,
    Exported,
    export,
    is_faster,
    open_session,
    why_no_graph,
    why_not_worth_a_trial,
    write_graph,
)
from shaken._errors import explained
from shaken._models.predictors import import_onnx_runtime, why_no_onnx
from shaken._models.probe import Probed
from shaken._models.structure import LOGITS, Outputs
from shaken._store.run_records import FastPath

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


class Unshaken:
    def __init__(
        self,
        network: Network,
        probed: Probed,
        exported: Collection[str] | None,
        quantised: bytes | None,
    ) -> None:
        """`exported` holds the taps of an export that another process has found to be faster.

        A `quantised` graph answers otherwise than torch, and so makes every pass.
        """
        self._quantised = None if quantised is None else Quantised(probed, quantised)
        self._network, self._probed = network, probed
        self._exported: Exported | None = None
        self._tried: set[tuple[frozenset[str], int]] = set()
        self.path = None if quantised is None else FastPath(ONNX_RUNTIME, True)
        on_cpu_in_fp32 = network.device.type == "cpu" and network.dtype == torch.float32
        self._can_export = on_cpu_in_fp32 and quantised is None
        if exported is not None and self._can_export:
            self._keep(export(probed, exported))

    @property
    def exported_taps(self) -> tuple[str, ...] | None:
        return None if self._exported is None else self._exported.taps

    def choose_runtime(self, passes: float, taps: Collection[str], batch: int) -> None:
        ready = self._exported is not None and set(taps) <= set(self._exported.taps)
        if ready or not self._can_export or (frozenset(taps), batch) in self._tried:
            return
        if reason := why_not_worth_a_trial(self._probed, passes, batch):
            self.path = self.path or FastPath(ONNX_RUNTIME, False, reason)
            return
        self._tried.add((frozenset(taps), batch))
        plain = partial(self._in_torch, taps=taps)
        found = export(self._probed, taps)
        if isinstance(found, Exported) and not is_faster(self._probed, found, plain, batch):
            found = "it was no faster in a trial"
        self._keep(found)

    def _keep(self, found: Exported | str) -> None:
        if isinstance(found, Exported):
            self._exported, self.path = found, FastPath(ONNX_RUNTIME, True)
        elif self._exported is None:
            self.path = FastPath(ONNX_RUNTIME, False, found)

    def __call__(self, pixels: torch.Tensor, taps: Collection[str] = ()) -> Outputs:
        """One batch of pixels in [0, 1]."""
        if self._quantised is not None:
            outputs = self._quantised(pixels, taps)
        elif self._exported is not None and self._exported.takes(pixels, taps):
            outputs = self._exported(pixels)
        else:
            return self._in_torch(pixels, taps)
        return {name: outputs[name] for name in (LOGITS, *taps)}

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        return self(pixels)[LOGITS]

    def _in_torch(self, pixels: torch.Tensor, taps: Collection[str]) -> Outputs:
        network = self._network
        network.load()
        inputs = network.inputs_of(pixels.clone() if self._probed.writes_into_input else pixels)
        return network.tapping(partial(network, inputs), taps)
