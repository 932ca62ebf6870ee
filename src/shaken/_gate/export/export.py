"""Write a gate as one ONNX file."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pyarrow as pa
from msgspec import Struct

from shaken._engine.noise.fixed_views import FIXED_VIEWS, FixedView
from shaken._engine.onnx_graphs import OPSET, why_no_graph, write_graph
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, explained
from shaken._gate.gate import Gate, live_gate
from shaken._gate.passes.model_runner import ModelRunner
from shaken._gate.stored import StoredGate
from shaken._models.classifier import Model, ModelOptions
from shaken._models.predictors import why_no_onnx
from shaken._options import documented
from shaken._report.page import Page, Step
from shaken._report.result import Result
from shaken._report.words import percent
from shaken._store.files import Location, as_dict
from shaken._store.output import replacing_own, require_replaceable

if TYPE_CHECKING:
    import onnx

_IR_VERSION = 8  # the oldest for our opset, so that older runtimes open the file
_PRODUCER = "shaken"
_MARK = bytes([8, _IR_VERSION, 18, len(_PRODUCER)]) + _PRODUCER.encode()  # how such a file begins


class ExportSummary(Struct, frozen=True, kw_only=True):
    file: str
    bytes: int
    input_shape: tuple[int, int, int]  # height, width and channels
    transform: bool  # whether the user's own function prepared the pictures
    dtype: str
    checked: int  # pictures
    same_decisions: float  # the share of those


class ExportedGate(Result):
    """The result of `shaken.export`."""

    def __init__(self, summary: ExportSummary) -> None:
        self._figures = summary

    @property
    def _summary(self) -> ExportSummary:
        return self._figures

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist([self.to_dict()])

    def _page(self) -> Page:
        found = self._figures
        height, width, channels = found.input_shape
        how = "resize as its metadata says"
        if found.transform:
            how = "must prepare with your own function, as in calibration"
        decision = [
            f"The file decides as the gate does on {percent(found.same_decisions)} of "
            f"{found.checked} trial pictures.",
            f"It takes uint8 images of the shape (n, {height}, {width}, {channels}), which you "
            f"{how}, and gives label, p_correct and accepted.",
        ]
        step = Step(
            "keep spot checks going, since the file can't see drift; docs/export.md shows how"
        )
        size = f"{found.bytes / 1e6:.1f} MB in {found.dtype}"
        return Page("Exported gate", size, decision=decision, steps=[step])


@documented
def export(
    gate: Gate | Location,
    *,
    out: Location,
    model: "Model | None" = None,
    **model_options: Unpack[ModelOptions],
) -> ExportedGate:
    """One file with the gate's model, views, OOD detector, score and threshold, for ONNX Runtime.

    It is written only if it decides as the gate does. It can't see drift, and draws no spot checks.

    Args:
        gate: A gate, or the folder of one.
        out: The file to write.
        model: The gate's model, if it came from your own code or has moved.
    """
    live = live_gate(gate)
    stored = live.stored
    require_replaceable(Path(out), _MARK)
    _require_exportable(stored)
    from shaken._gate.export.check import check  # these need the extra
    from shaken._gate.export.program import Program, split_network

    runner = live.with_model(model, None, model_options, RunOptions(device="cpu")).model_runner
    probed, reducer = runner.engine.probed, runner.reducer
    if runner.engine.blueprint.quantised is None and (reason := why_no_graph(probed)):
        raise _refused(reason)
    views = [cell.setting.noise for cell in reducer.cells if cell.setting]
    fixed = [view for view in views if isinstance(view, FixedView)]
    with explained("The gate can't be exported", "`shaken serve` runs any gate."):
        program = Program(
            probed,
            split_network(_network(runner)),
            reducer.policy,
            fixed,
            reducer.renamed,
            stored.rule,
        )
        file = _with_metadata(program.graph(), stored).SerializeToString()
        agreement = check(file, stored, runner, program.input_shape)
    with replacing_own(Path(out), _MARK, keep=True) as scratch:
        scratch.write_bytes(file)
    summary = ExportSummary(
        file=str(out),
        bytes=len(file),
        input_shape=program.input_shape,
        transform=probed.preprocess.transform is not None,
        dtype=stored.identity.precision,
        checked=agreement.images,
        same_decisions=agreement.same_decisions,
    )
    return ExportedGate(summary)


def _refused(reason: str, fix: str = "`shaken serve` runs any gate.") -> ShakenError:
    return ShakenError(f"The gate can't be exported: {reason}. {fix}")


def _require_exportable(gate: StoredGate) -> None:
    if reason := why_no_onnx(to_trace=True):
        raise ShakenError(f"The gate can't be exported: {reason}")
    if gate.threshold is None:
        raise _refused("it is not certified, and would accept nothing", "See its report.")
    if gate.per_group:
        raise _refused("it decides per group, and the file would decide per picture")
    if gate.identity.precision == "bf16":
        raise _refused("it was certified in bf16", "Calibrate in fp32, or with --dtype int8.")
    if gate.record.exceeds_8_bits:
        raise _refused("its pictures have more than 8 bits, and the file takes only 8")
    if drawn := [each.noise for each in gate.record.settings if each.noise not in FIXED_VIEWS]:
        fix = "Calibrate without --noise and --score, so that it takes fixed views."
        raise _refused(f"it draws the random noise {drawn[0]}", fix)


def _network(runner: ModelRunner) -> "onnx.ModelProto":
    import onnx

    if (quantised := runner.engine.blueprint.quantised) is not None:
        return onnx.load_from_string(quantised)
    with tempfile.TemporaryDirectory() as scratch:
        write_graph(runner.engine.probed, runner.reducer.taps, Path(scratch, "model.onnx"))
        return onnx.load(Path(scratch, "model.onnx"))


def _with_metadata(graph: "onnx.GraphProto", gate: StoredGate) -> "onnx.ModelProto":
    from onnx import helper

    steps = gate.identity.preprocessing
    model = helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name=_PRODUCER,
    )
    promise = gate.promise.as_json(gate.names)
    # The file normalises by itself, so a caller is told only how to resize.
    resizing = [] if steps.transform else ["resize", "before_crop", "interpolation"]
    preprocessing = {
        key: as_dict(steps)[key] for key in ("size", "channels", "transform", *resizing)
    }
    ranks = gate.taxonomy.rank_names(np.arange(len(gate.names))).tolist()
    facts = {
        "classes": gate.names,
        "ranks": ranks,
        "promise": promise,
        "preprocessing": preprocessing,
    }
    texts = {name: json.dumps(value) for name, value in facts.items()}
    helper.set_model_props(model, texts | {"gate": gate.id})
    return model
