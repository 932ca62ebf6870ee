"""Building an ONNX graph node by node, with branches and loops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Shape = Sequence[int | str]


@dataclass
class _Scope:
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)
    shapes: list[onnx.ValueInfoProto] = field(default_factory=list)


def described(name: str, dtype: Any, shape: Shape | None = None) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)


class GraphBuilder:
    """Values are known by their names. A node goes into the innermost open scope."""

    def __init__(self) -> None:
        self._numbers, self._scopes = count(), list[_Scope]()

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def constant(self, values: Any) -> str:
        self._scopes[-1].constants.append(numpy_helper.from_array(np.asarray(values), self.name()))
        return self._scopes[-1].constants[-1].name

    def node(
        self, kind: str, inputs: Sequence[str], outputs: int | Sequence[str] = 1, **attributes: Any
    ) -> list[str]:
        names = [self.name() for _ in range(outputs)] if isinstance(outputs, int) else list(outputs)
        self._scopes[-1].nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names

    def include(self, model: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        """The outputs of a whole other graph."""
        part, scope = (
            onnx.compose.add_prefix_graph(model.graph, f"{self.name()}/"),
            self._scopes[-1],
        )
        for own, given in zip(part.input, inputs, strict=True):
            self.node("Identity", [given], [own.name])
        scope.nodes += part.node
        scope.constants += part.initializer
        scope.shapes += part.input  # ONNX Runtime needs them to choose its fast layouts
        return [output.name for output in part.output]

    @contextmanager
    def scope(self) -> Iterator[Callable[..., onnx.GraphProto]]:
        """Yield a function that makes a graph of this scope, from its inputs and outputs."""
        scope = _Scope()
        self._scopes.append(scope)

        def graph(
            inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
        ) -> onnx.GraphProto:
            needed, nodes = {output.name for output in outputs}, []
            for node in reversed(scope.nodes):
                if needed.intersection(node.output):
                    needed.update(_read_by(node))
                    nodes.append(node)
            constants = [each for each in scope.constants if each.name in needed]
            shapes = [each for each in scope.shapes if each.name in needed]
            return helper.make_graph(
                nodes[::-1], self.name(), inputs, outputs, constants, value_info=shapes
            )

        yield graph
        self._scopes.pop()


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)
