"""Branches, loops and torch's functions, on symbols."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch

import shaken._export.operations  # noqa: F401  (it teaches symbols NumPy's functions)
from shaken._engine.onnx_graphs import open_session
from shaken._engine.tracing import OPSET
from shaken._export.symbol import Symbol, described

Values = Sequence[Any]  # symbols, which the policy's code takes for arrays


def switch(number: Any, cases: Sequence[Callable[[], Values]], first: int = 0) -> Values:
    """The values of the case with this number. No other case is computed."""
    if len(cases) == 1:
        return cases[0]()
    graph, branches = number.graph, []
    for branch in (cases[0], lambda: switch(number, cases[1:], first + 1)):
        with graph.scope() as as_graph:
            values = branch()
            branches.append(as_graph([], _as_outputs(values)))
    names = graph.node(
        "If",
        [(number == first).name],
        len(values),
        then_branch=branches[0],
        else_branch=branches[1],
    )
    return _renamed(values, names)


def loop(most: int, state: Values, step: Callable[[Any, Values], tuple[Any, Values]]) -> Values:
    """`step` gets its number and the state. It says whether to go on, and gives the next state."""
    graph = state[0].graph
    with graph.scope() as as_graph:
        number = Symbol(graph, graph.name(), np.array(0, np.int64))
        before = _renamed(state, [graph.name() for _ in state])
        goes_on, after = step(number, before)
        inputs = [described(number.name, np.int64, ()), described(graph.name(), bool, ())]
        inputs += [described(each.name, each.dtype) for each in before]
        body = as_graph(inputs, _as_outputs([goes_on, *after]))
    limits = [graph.constant(np.int64(most)), graph.constant(True)]
    return _renamed(
        after, graph.node("Loop", [*limits, *(each.name for each in state)], len(state), body=body)
    )


def _as_outputs(values: Values) -> list[onnx.ValueInfoProto]:
    """A graph's outputs must be its own."""
    return [described(each.node("Identity", each.name), each.dtype) for each in values]


def _renamed(values: Values, names: Sequence[str]) -> Values:
    return [
        Symbol(each.graph, name, each.example) for each, name in zip(values, names, strict=True)
    ]


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Sequence[torch.Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.function(*inputs))


@torch.no_grad()
def in_torch(function: Callable[..., Sequence[torch.Tensor]], *inputs: Any) -> Values:
    """What one of our own functions of tensors gives for these symbols.

    A gate has up to a dozen. TorchScript's exporter takes 10 ms for one, and torch.export 600.
    """
    examples = {f"input{at}": torch.tensor(each.example) for at, each in enumerate(inputs)}
    file, graph = io.BytesIO(), inputs[0].graph
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Function(function),
            tuple(examples.values()),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=list(examples),
            dynamic_axes={name: {0: "images"} for name in examples},
        )
    traced = onnx.load_from_string(file.getvalue())
    given = dict(zip(examples, inputs, strict=True))
    names = graph.include(traced, [given[used.name].name for used in traced.graph.input])
    results = function(*examples.values())
    return [Symbol(graph, name, each.numpy()) for name, each in zip(names, results, strict=True)]


def in_onnx(model: onnx.ModelProto, *inputs: Any) -> Values:
    """What another graph gives for these symbols."""
    feeds = {own.name: each.example for own, each in zip(model.graph.input, inputs, strict=True)}
    examples = open_session(model.SerializeToString()).run(None, feeds)
    names = inputs[0].graph.include(model, [each.name for each in inputs])
    return [Symbol(inputs[0].graph, *output) for output in zip(names, examples, strict=True)]
