"""A gate's policy and network -> one graph.

The graph is a loop over the passes, so that it holds the network once. Each pass takes only the
images that are still unclear. All arithmetic is traced from the policy's own code.
"""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch

import shaken._gate.export.operations  # noqa: F401  (it teaches symbols NumPy's functions)
from shaken._engine.noise.fixed_views import FixedView
from shaken._engine.onnx_graphs import OPSET, PIXELS, SCORES, open_session
from shaken._gate.certificate import AcceptanceRule
from shaken._gate.export.symbol import GraphBuilder, Symbol, described
from shaken._gate.passes.reducers import descriptors_of
from shaken._gate.policy.evidence import (
    Columns,
    Evidence,
    Shortlists,
    answer_statistics,
    shortlist_of,
    shortlist_statistics,
)
from shaken._gate.policy.neighbours import KINDS
from shaken._gate.policy.policy import Policy, unless_foreign
from shaken._models.preprocess import LUMA
from shaken._models.probe import Probed
from shaken._models.structure import FEATURES

Values = Sequence[Any]  # symbols, which the policy's code takes for arrays
IMAGE = "image"
OUTPUTS = {"label": np.int64, "p_correct": np.float32, "accepted": np.bool_}

_EXAMPLES = 3  # images to trace with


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


class SplitNetwork(NamedTuple):
    """In two parts, since only the clean pass needs its taps."""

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


class _State(NamedTuple):
    """What the loop knows of each image."""

    unclear: Any
    logits: Any  # (images, passes, classes)
    nearness: Any
    foreign: Any
    answers: Any
    log_odds: Any
    log_p: Any  # (images, shortlist)


class _Records:
    """Columns of symbols, in the place of a structured array."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.shape = next(iter(columns.values())).shape

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._columns[key].astype(np.float32)  # as the gate stores them
        return _Records({name: values[key] for name, values in self._columns.items()})

    @classmethod
    def of_passes(cls, passes: Sequence[Columns]) -> Any:
        return cls({name: np.stack([each[name] for each in passes], 1) for name in passes[-1]})


@dataclass(frozen=True)
class Program:
    probed: Probed
    network: SplitNetwork
    policy: Policy
    views: Sequence[FixedView]  # one for each draw
    renamed: Mapping[str, str]  # the OOD detector's layers, as the network spells them
    rule: AcceptanceRule

    @property
    def input_shape(self) -> tuple[int, int, int]:
        height, width, channels = self.probed.input_shape
        return height, width, 3 if channels == 1 else channels

    def graph(self) -> onnx.GraphProto:
        builder = GraphBuilder()
        with builder.scope() as as_graph:
            image = Symbol(builder, IMAGE, np.zeros((_EXAMPLES, *self.input_shape), np.uint8))
            step = partial(self._step, self._in_its_channels(image))
            last = _State(*loop(1 + self.policy.draws, self._at_first(image), step))
            scores = unless_foreign(last.log_odds, last.foreign)
            answers, log_odds, accepted = self.rule(last.answers, scores, self._shares(last))
            results = (
                answers,
                1 / (1 + np.exp(-np.where(accepted, log_odds, last.log_odds))),
                accepted,
            )
            for (name, dtype), values in zip(OUTPUTS.items(), results, strict=True):
                builder.node("Identity", [image.operand(values, dtype)], [name])
            return as_graph(
                [described(IMAGE, np.uint8, ("images", *self.input_shape))],
                [described(name, dtype, ("images",)) for name, dtype in OUTPUTS.items()],
            )

    def _shares(self, state: _State) -> Any:
        if not self.rule.taxonomy:
            return None
        classes = shortlist_of(state.logits[:, 0], self.policy.shortlist)
        return self.rule.taxonomy.shares_above(state.answers, classes, np.exp(state.log_p))

    def _in_its_channels(self, image: Any) -> Any:
        if self.probed.input_shape[2] == 1:
            return (image @ LUMA[:, None]).round().astype(np.uint8)
        return image

    def _at_first(self, image: Any) -> _State:
        zeros, classes = image[:, 0, 0, 0].astype(np.float32) * 0, self.probed.reading.count
        logits = np.zeros((1 + self.policy.draws, classes), np.float32)
        nearness = np.zeros((min(self.policy.shortlist, classes), len(KINDS)), np.float32)
        return _State(
            unclear=zeros == 0,
            logits=zeros[:, None, None] + logits,
            nearness=zeros[:, None, None] + nearness,
            foreign=zeros > 0,
            answers=zeros.astype(np.int64),
            log_odds=zeros.astype(np.float64),
            log_p=zeros[:, None] + np.zeros(len(nearness)),
        )

    def _step(self, image: Any, number: Any, before: Values) -> tuple[Any, Values]:
        state, graph = _State(*before), image.graph
        rows = image.node("Transpose", image.node("NonZero", state.unclear.name))
        chosen = Symbol(graph, image.node("GatherND", image.name, rows), image.example)
        pixels = chosen.astype(np.float32) / 255
        views = [partial(in_torch, partial(_shown, view), pixels) for view in self.views]
        (shown,) = switch(number, [lambda: [pixels], *views])
        scores, *layers = in_onnx(self.network.body, shown)
        (logits,) = in_torch(lambda each: [self.probed.reading.logits(each)], scores)

        others = state.logits[:, 0]  # what other images get here is never read
        of_all: Any = Symbol(
            graph, image.node("ScatterND", others.name, rows, logits.name), others.example
        )
        is_this_pass = number == np.arange(1 + self.policy.draws)[:, None]
        state = state._replace(logits=np.where(is_this_pass, of_all[:, None], state.logits))
        after_views = [partial(self._rated, state, 1 + draw) for draw in range(len(self.views))]
        after_clean = partial(self._after_the_clean_pass, state, pixels, layers)
        state = _State(*switch(number, [after_clean, *after_views]))
        return state.unclear.any(0), state

    def _after_the_clean_pass(self, state: _State, pixels: Any, layers: Values) -> _State:
        ood_detector, neighbours = self.policy.ood_detector, self.policy.neighbours
        names = [output.name for output in self.network.taps.graph.output]
        taps = dict(zip(names, in_onnx(self.network.taps, *layers) if names else (), strict=True))
        if ood_detector is not None:
            layers = [taps[self.renamed.get(name, name)] for name in ood_detector.layers]
            parts = in_torch(
                lambda seen, *rest: descriptors_of(seen.permute(0, 3, 1, 2), *rest),
                pixels,
                *layers,
            )
            state = state._replace(foreign=ood_detector(np.hstack(parts)).foreign)
        if neighbours is not None and self.policy.shortlist:
            classes = shortlist_of(state.logits[:, 0], self.policy.shortlist)
            nearness = neighbours.nearness_at_once(taps[FEATURES], classes, np.matmul)
            state = state._replace(nearness=nearness.astype(np.float32))
        return self._rated(state, 0)

    def _rated(self, state: _State, draws: int) -> _State:
        """By the stage that ends after so many draws, if there is one."""
        for stage in self.policy.stages:
            if stage.draws == draws:
                evidence = self._evidence(state, draws)
                answers, log_odds = stage(evidence, self.policy.power)
                if self.rule.taxonomy:
                    log_p = stage.posterior(evidence, best=np.array(True)).log_p
                    state = state._replace(
                        log_p=np.where(state.unclear[:, None], log_p, state.log_p)
                    )
                state = state._replace(
                    answers=np.where(state.unclear, answers, state.answers),
                    log_odds=np.where(state.unclear, log_odds, state.log_odds),
                    unclear=state.unclear & stage.is_unclear(log_odds),
                )
        return state

    def _evidence(self, state: _State, draws: int) -> Evidence:
        passes, independent = (
            [state.logits[:, at] for at in range(1 + draws)],
            self.probed.reading.independent,
        )
        clean: Any = answer_statistics(passes[0], None, independent)
        # With the clean pass at first, since there may be no other to stack.
        each = _Records.of_passes(
            [answer_statistics(own, clean["vote"], independent) for own in passes]
        )
        shortlists = None
        if self.policy.shortlist:
            classes = shortlist_of(passes[0], self.policy.shortlist)
            listed = _Records.of_passes([shortlist_statistics(own, classes) for own in passes])
            nearness = None if self.policy.neighbours is None else state.nearness
            shortlists = Shortlists(classes, listed, nearness)
        columns: Any = _Records(clean)
        return Evidence(np.zeros(0), columns, each[:, 1:], shortlists)


def _shown(view: FixedView, pixels: torch.Tensor) -> list[torch.Tensor]:
    return [view.show(pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)]
