"""The network's graph in two parts, since only the clean pass needs its taps."""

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
    return SplitNetwork(body, parts.extract_model(list(read), taps))
