"""The NumPy functions that a policy uses, each as ONNX nodes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from shaken._gate.export.symbol import Symbol, example_type
from shaken.stats.votes import agreement


def _elementwise(kind: str, out: Symbol, *operands: Any) -> str:
    return out.node(kind, *map(out.operand, operands))


def _compared(kind: str, out: Symbol, *operands: Any) -> str:
    return out.node(kind, *(out.operand(each, example_type(*operands)) for each in operands))


def _reduced(
    kind: str, out: Symbol, values: Symbol, axis: int, dtype: Any = None, keepdims: bool = False
) -> str:
    return out.node(kind, out.operand(values), out.integers(axis), keepdims=int(keepdims))


def _any(out: Symbol, values: Any, axis: int, keepdims: bool = False) -> str:
    if not values.shape[axis]:
        return out.operand(False)
    return str((values.sum(axis, keepdims=keepdims) > 0).name)


def _argmax(out: Symbol, values: Symbol, axis: int) -> str:
    return out.node("ArgMax", out.operand(values, np.float64), axis=axis, keepdims=0)


def _sorted(output: int, out: Symbol, values: Symbol, axis: int) -> str:
    """Its values or their places. Ties keep their order."""
    inputs = [values.name, out.integers(values.shape[axis])]
    return out.graph.node("TopK", inputs, 2, axis=axis, largest=0)[output]


def _clip(out: Symbol, values: Symbol, min: Any = None, max: Any = None) -> str:
    name = out.operand(values)
    name = name if min is None else out.node("Max", name, out.operand(min))
    return name if max is None else out.node("Min", name, out.operand(max))


def _where(out: Symbol, condition: Any, *choices: Any) -> str:
    return out.node("Where", out.operand(condition, bool), *map(out.operand, choices))


def _take_along_axis(out: Symbol, values: Any, places: Symbol, axis: int) -> str:
    if isinstance(values, Symbol):
        return out.node("GatherElements", values.name, places.name, axis=axis)
    (table,) = values  # the same for all images
    return out.node("Gather", out.operand(table), places.name)


def _joined(out: Symbol, parts: Sequence[Any], axis: int = 1, dtype: Any = None) -> str:
    return out.node("Concat", *map(out.operand, parts), axis=axis)


def _stack(out: Symbol, parts: Sequence[Symbol], axis: int, dtype: Any = None) -> str:
    return _joined(out, [part[(slice(None),) * axis + (None,)] for part in parts], axis)


def _move_axis(out: Symbol, values: Symbol, source: int, destination: int) -> str:
    order = [axis for axis in range(len(values.shape)) if axis != source]
    order.insert(destination, source)
    return out.node("Transpose", values.name, perm=order)


def _reduced_at(reduction: str, out: Symbol, values: Symbol, starts: Any, axis: int) -> str:
    parts = np.searchsorted(starts, np.arange(values.shape[axis]), "right") - 1
    places = out.node("Expand", out.operand(parts, np.int64), out.node("Shape", values.name))
    firsts = out.node("Gather", values.name, out.operand(starts, np.int64), axis=axis)
    begun = firsts if reduction == "max" else out.node("Sub", firsts, firsts)
    return out.node("ScatterElements", begun, places, values.name, axis=axis, reduction=reduction)


def _made_of(function: Callable[..., Any]) -> Callable[..., str]:
    return lambda out, *given, **options: out.operand(function(*given, **options))


def _nan_to_num(values: Any) -> Any:
    largest = np.finfo(values.dtype).max
    return np.where(np.isnan(values), 0, values).clip(-largest, largest)


def _norm(values: Any, power: int, axis: int) -> Any:
    return (abs(values) ** power).sum(axis) ** (1 / power)


def _is_in(values: Any, members: Sequence[int]) -> Any:
    return (values[:, None] == np.array(members, np.int64)).any(1)


_ELEMENTWISE = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow",
    "negative": "Neg", "absolute": "Abs", "sign": "Sign", "exp": "Exp", "log": "Log",
    "sqrt": "Sqrt", "rint": "Round", "matmul": "MatMul", "bitwise_and": "And", "bitwise_or": "Or",
    "invert": "Not",
}  # fmt: skip
_COMPARED = {
    "equal": "Equal", "less": "Less", "greater": "Greater", "greater_equal": "GreaterOrEqual",
    "isnan": "IsNaN",
}  # fmt: skip
_REDUCED = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax", "min": "ReduceMin"}
# ONNX Runtime lacks these, at least in float64.
_COMPOSED: dict[str, Callable[..., Any]] = {
    "all": lambda values, axis, keepdims=False: ~(~values).any(axis, keepdims=keepdims),
    "arcsinh": lambda x: np.sign(x) * np.log(abs(x) + np.sqrt(x * x + 1)),
    "astype": lambda values, dtype, copy=True: values,
    "isfinite": lambda x: abs(x) < np.inf,
    "isin": _is_in,
    "log_expit": lambda x: x.clip(max=0) - np.log(1 + np.exp(-abs(x))),
    "nan_to_num": _nan_to_num,
    "norm": _norm,
    "round": lambda x, decimals=0: np.rint(x * 10.0**decimals) / 10.0**decimals,
    "searchsorted": lambda ordered, places: (places[:, :, None] > ordered).sum(2),
    "square": lambda x: x * x,
}

Symbol.operations |= {
    **{name: partial(_elementwise, kind) for name, kind in _ELEMENTWISE.items()},
    **{name: partial(_compared, kind) for name, kind in _COMPARED.items()},
    **{name: partial(_reduced, kind) for name, kind in _REDUCED.items()},
    **{name: _made_of(function) for name, function in _COMPOSED.items()},
    "any": _any,
    "argmax": _argmax,
    "argsort": lambda out, values, axis, kind: _sorted(1, out, values, axis),
    "partition": lambda out, values, place, axis: _sorted(0, out, values, axis),
    "clip": _clip,
    "where": _where,
    "take_along_axis": _take_along_axis,
    "hstack": _joined,
    "stack": _stack,
    "moveaxis": _move_axis,
    "add.reduceat": partial(_reduced_at, "add"),
    "maximum.reduceat": partial(_reduced_at, "max"),
}


@agreement.register(Symbol)
def _agreement(votes: Any) -> Any:  # type: ignore[misc]
    """By comparing all pairs, since a graph can't count into bins and a gate has few draws."""
    return (votes[:, :, None] == votes[:, None]).sum(2)
