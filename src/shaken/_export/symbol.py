"""An array that records what NumPy does with it, as nodes of an ONNX graph."""

from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any, ClassVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper

from shaken._arrays import Array
from shaken._export.graph import GraphBuilder

_LAST = 2**62  # as the end of a slice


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
