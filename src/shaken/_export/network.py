"""The network's graph in two parts, since only the clean pass needs its taps."""

from functools import partial
from typing import NamedTuple

import onnx

from shaken._engine.onnx_graphs import PIXELS, SCORES


class SplitNetwork(NamedTuple):
    body: onnx.ModelProto  # pixels -> scores, and the layers' outputs that the taps read
    taps: onnx.ModelProto  # those outputs -> the taps


def split_network(network: onnx.ModelProto) -> SplitNetwork:
    parts = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(network))
    for_scores = parts.extract_model([PIXELS], [SCORES]).graph.node
    # The taps get their own constants, and dequantise for themselves.
    copied = ("Constant", "DequantizeLinear")
    in_body = {name for node in for_scores if node.op_type not in copied for name in node.output}
    maker = {name: node for node in network.graph.node for name in node.output}
    taps = [output.name for output in network.graph.output[1:]]
    read, waiting = dict[str, None](), list(taps)
    while waiting:
        if (name := waiting.pop()) in in_body:
            read[name] = None
        elif name in maker:
            waiting += maker[name].input
    body = parts.extract_model([PIXELS], [SCORES, *read])
    split = SplitNetwork(body, parts.extract_model(list(read), taps))
    for given, taken in zip(split.body.graph.output[1:], split.taps.graph.input, strict=True):
        tensor = given.type.tensor_type
        if tensor.elem_type == onnx.TensorProto.UINT8 and len(tensor.shape.dim) == 4:
            _hand_over_channels_last(split, given, taken)
    return split


def _hand_over_channels_last(
    split: SplitNetwork, given: onnx.ValueInfoProto, taken: onnx.ValueInfoProto
) -> None:
    """ONNX Runtime keeps 8-bit maps so. Asking for another layout would slow the next layers."""
    name, turned = given.name, f"{given.name}/channels_last"
    transpose = partial(onnx.helper.make_node, "Transpose")
    split.body.graph.node.append(transpose([name], [turned], perm=[0, 2, 3, 1]))
    split.taps.graph.node.insert(0, transpose([turned], [name], perm=[0, 3, 1, 2]))
    for end in (given, taken):
        end.CopyFrom(onnx.helper.make_tensor_value_info(turned, onnx.TensorProto.UINT8, [None] * 4))
