"""An ONNX graph, and an array that records what NumPy does with it as that graph's nodes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partialmethod
from itertools import count
from typing import Any, ClassVar

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper, numpy_helper

from shaken._arrays import Array

Shape = Sequence[int | str]
_LAST = 2**62  # as the end of a slice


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


class Symbol(NDArrayOperatorsMixin):
    """NumPy itself runs each step on `example`, which so decides the types and the shapes.

    The number of images is open, so there is no `len`, and nothing may branch on a value.
    """

    # By NumPy's names. Each takes the `Symbol` that it is to fill, and then NumPy's arguments.
    operations: ClassVar[dict[str, Callable[..., str]]] = {}

    def __init__(self, graph: GraphBuilder, name: str, example: Array) -> None:
        self.graph, self.name, self.example = graph, name, np.asarray(example)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.example.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.example.dtype

    def operand(self, value: Any, dtype: Any = None) -> str:
        """The name of a symbol or a constant, by default in the type of this one."""
        dtype = np.dtype(self.dtype if dtype is None else dtype)
        if not isinstance(value, Symbol):
            return self.graph.constant(np.asarray(value, dtype))
        return value.name if value.dtype == dtype else self.cast(value.name, dtype)

    def cast(self, name: str, dtype: Any) -> str:
        return self.node("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def integers(self, *values: int) -> str:
        return self.operand(values, np.int64)

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.graph.node(kind, inputs, **attributes)[0]

    def _traced(self, name: str, function: Callable[..., Any], *given: Any, **options: Any) -> Any:
        if name not in self.operations:
            raise NotImplementedError(f"numpy.{name} has no ONNX form")
        with np.errstate(all="ignore"):
            result = Symbol(self.graph, "", function(*map(_examples, given), **options))
        result.name = self.operations[name](result, *given, **options)
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, **options: Any) -> Any:
        options.pop("out", None)  # of `+=`, which binds the result anyway
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._traced(name, getattr(ufunc, method), *given, **options)

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: object,
        given: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        if function is np.split:
            values, ends, axis = given
            spans = zip([None, *ends], [*ends, None], strict=True)
            return [values[(slice(None),) * axis + (slice(*span),)] for span in spans]
        if function is np.put_along_axis:
            values, places, value, axis = given
            filling = self.node("Expand", values.operand(value), self.node("Shape", places.name))
            values.name = self.node("ScatterElements", values.name, places.name, filling, axis=axis)
            return None
        return self._traced(function.__name__, function, *given, **options)

    def _method(self, name: str, *given: Any, **options: Any) -> Any:
        return self._traced(name, getattr(np.ndarray, name), self, *given, **options)

    all, any = partialmethod(_method, "all"), partialmethod(_method, "any")
    max, min = partialmethod(_method, "max"), partialmethod(_method, "min")
    sum, mean = partialmethod(_method, "sum"), partialmethod(_method, "mean")
    clip, round = partialmethod(_method, "clip"), partialmethod(_method, "round")
    argmax, astype = partialmethod(_method, "argmax"), partialmethod(_method, "astype")

    def copy(self) -> "Symbol":
        return Symbol(self.graph, self.name, self.example)

    def __getitem__(self, key: Any) -> "Symbol":
        """By slices, single places and new axes."""
        name, axis = self.name, 0
        for part in key if isinstance(key, tuple) else (key,):
            if part is None:
                name = self.node("Unsqueeze", name, self.integers(axis))
            elif not isinstance(part, slice):
                name, axis = (
                    self.node("Gather", name, self.operand(part, np.int64), axis=axis),
                    axis - 1,
                )
            elif part != slice(None):
                bounds = (
                    part.start or 0,
                    _LAST if part.stop is None else part.stop,
                    axis,
                    part.step or 1,
                )
                name = self.node("Slice", name, *map(self.integers, bounds))
            axis += 1
        return Symbol(self.graph, name, self.example[key])

    def __iter__(self) -> Iterator["Symbol"]:
        """Along a first axis that is not the images'."""
        return (self[at] for at in range(self.shape[0]))

    def __bool__(self) -> bool:
        raise NotImplementedError("a branch on values has no ONNX form")

    def __array__(self, *_: object, **__: object) -> Array:
        raise NotImplementedError("a symbol has no values")


def _examples(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return type(given)(map(_examples, given))
    return given.example if isinstance(given, Symbol) else given


def example_type(*operands: Any) -> np.dtype[Any]:
    return np.result_type(*map(_examples, operands))
