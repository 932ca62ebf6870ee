"""An exported file against its gate, on images that neither has seen."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import ROOT, Wrapped
from PIL import Image
from pinned import CLASSES, foreign, shapes
from torch import nn

import shaken
from shaken._engine import onnx_graphs
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._gate.export import program
from shaken._gate.gate import live_gate
from shaken._gate.policy.scores import SCORES

pytestmark = pytest.mark.usefixtures("cli", "undrawn")


@pytest.fixture
def traced_once(monkeypatch, graphs={}):  # noqa: B006
    """For the tests of `shapes_model`, since each trace takes a second or more."""
    trace = onnx_graphs.trace

    def remembered(module, example, name, outputs):
        key = example.shape, *outputs
        return graphs.get(key) or graphs.setdefault(key, trace(module, example, name, outputs))

    monkeypatch.setattr(onnx_graphs, "trace", remembered)


def calibrate(model, data=None, **options):
    options = {"max_error": 0.1, "progress": False} | options
    return shaken.calibrate(model, data or shapes(600, 1), **options)


def assert_decides_alike(gate, images=None):
    if images is None:
        images = np.vstack([shapes(400, 5)[0], foreign(20, 1)])
    shaken.export(gate, out="gate.onnx")
    session = onnxruntime.InferenceSession("gate.onnx")
    colour = images if images.ndim == 4 else images[..., None].repeat(3, 3)
    label, p_correct, accepted = session.run(None, {"image": colour})
    gate.on_drift = "warn"
    expected = gate(images)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert np.mean(np.array(classes)[label] == expected.label) >= 0.995
    assert np.mean(accepted == expected.accepted) >= 0.995 and 0 < accepted.mean() < 1
    assert np.quantile(abs(p_correct - expected.p_correct), 0.99) < 1e-3
    return expected


def test_a_gate_with_all_its_parts_and_early_stopping(shapes_model, traced_once):
    asked = {"answer": "best", "passes": 2.5, "fit_share": 0.4, "foreign": foreign(60, 0)}
    gate = calibrate(shapes_model, shapes(1500, 1), **asked)
    assert (
        live_gate(gate).stored.policy.neighbours
        and "example_weights" in live_gate(gate).stored.policy.ood_detector.arrays
    )
    expected = assert_decides_alike(gate)
    assert len(set(expected.passes)) > 2 and "foreign" in expected.reason
    onnx.checker.check_model("gate.onnx")

    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    session = onnxruntime.InferenceSession("gate.onnx", options)
    label, *_ = session.run(None, {"image": shapes(400, 5)[0]})
    events = json.loads(Path(session.end_profiling()).read_text())
    heads = [each["args"] for each in events if each.get("args", {}).get("op_name") == "Gemm"]
    passes = sum(each["input_type_shape"][0]["float"][0] for each in heads)
    assert passes == pytest.approx(expected.passes[:400].sum(), rel=0.01)
    assert session.run(None, {"image": shapes(400, 5)[0][7:8]})[0] == label[7]


@pytest.mark.parametrize("name", SCORES)
def test_every_score(shapes_model, name, traced_once):
    score = f"{name}:chosen-views" if SCORES[name].shakes else name
    assert_decides_alike(calibrate(shapes_model, score=score, max_error=0.2))


def test_every_view_and_torchs_own_resizing():
    pixels = torch.rand(2, 3, 20, 20)
    closer = pixels[:, :, 1:-1, 1:-1]
    resized = nn.functional.interpolate(closer, (20, 20), mode="bicubic", antialias=True)
    assert torch.allclose(FIXED_VIEWS["zoom-in"].show(pixels), resized.clamp(0, 1), atol=1e-5)
    assert torch.equal(FIXED_VIEWS["turn-90"].show(pixels), pixels.rot90(1, (2, 3)))
    assert torch.equal(FIXED_VIEWS["mirror+turn-270"].show(pixels), pixels.rot90(3, (2, 3)).flip(3))
    builder, last = program.GraphBuilder(), pixels.permute(0, 2, 3, 1).numpy()
    with builder.scope() as as_graph:
        given = program.Symbol(builder, "pixels", last[:1])
        shown = [
            program.in_torch(lambda each, view=view: program._shown(view, each), given)[0]
            for view in FIXED_VIEWS.values()
        ]
        inputs, outputs = (
            [program.described(each.name, np.float32) for each in some] for some in ([given], shown)
        )
        opsets = [onnx.helper.make_opsetid("", 18)]
        model = onnx.helper.make_model(
            as_graph(inputs, outputs), opset_imports=opsets, ir_version=8
        )
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"pixels": last})
    for view, each in zip(FIXED_VIEWS.values(), found, strict=True):
        assert each == pytest.approx(view.show(pixels).permute(0, 2, 3, 1).numpy(), abs=1e-5)


@pytest.mark.parametrize("outputs", ["probabilities", "sigmoids"])
def test_other_outputs_under_a_class_map(shapes_model, outputs):
    after = nn.Softmax(1) if outputs == "probabilities" else nn.Sigmoid()
    class_map = {"round": ["ring", "dot"], "straight": ["bar", "cross"]}
    model = shaken.Classifier(
        Wrapped(shapes_model.module, after),
        classes=sorted(CLASSES),
        outputs=outputs,
        class_map=class_map,
    )
    images, labels = shapes(600, 1)
    joined = np.where(np.isin(labels, class_map["round"]), "round", "straight")
    assert_decides_alike(calibrate(model, (images, joined), max_error=0.1))


def test_grey_models_and_the_command(cli, net, linear, digits, digits_file):
    known = digits[0][:1000], digits[1][:1000]
    assert_decides_alike(calibrate(net, known, max_error=0.03), digits[0][1000:])
    cli("calibrate", linear, digits_file, "--max-error", 0.03, "--out", "gate")
    assert cli("export", "gate", "--out", "gate.onnx", "--json")["same_decisions"] == 1
    facts = onnxruntime.InferenceSession("gate.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(facts["promise"]) == {"max_error": 0.03, "confidence": 0.95, "max_miss": {}}
    Path("mine.onnx").write_text("a model of my own")
    assert "something else" in cli("export", "gate", "--out", "mine.onnx", status=2)


def test_what_cannot_be_exported_is_refused_and_nothing_is_written(
    shapes_model, shapes_gate, monkeypatch
):
    module = copy.deepcopy(shapes_model.module).eval()

    def with_classes(model):
        return shaken.Classifier(model, classes=sorted(CLASSES))

    branching = Wrapped(module, before=lambda pixels: pixels if pixels.sum() > 0 else -pixels)
    for why, gate in {
        "not certified": shaken.recalibrate(shapes_gate, max_error=0.0001),
        "random noise pixels": calibrate(shapes_model, score="margin:pixels:0.05", draws=2),
        "no torch module": calibrate(with_classes(lambda pixels: module(pixels)), passes=1),
        "can't be exported": calibrate(with_classes(branching), passes=1),
    }.items():
        with pytest.raises(shaken.ShakenError, match=why):
            shaken.export(gate, out="gate.onnx")
    rightly = program.answer_statistics
    monkeypatch.setattr(
        program, "answer_statistics", lambda logits, *rest: rightly(logits / 2, *rest)
    )
    with pytest.raises(shaken.ShakenError, match="decided otherwise"):
        shaken.export(calibrate(shapes_model, score="max-softmax"), out="gate.onnx")
    assert not list(Path().iterdir())


def test_another_gates_file_is_kept_and_an_edited_one_is_refused(shapes_model):
    gate, file = calibrate(shapes_model, dtype="int8", passes=1), Path("gate.onnx")
    for _ in range(2):
        shaken.export(gate, out=file)
    assert list(Path().glob("*.onnx")) == [file]
    shipped, looser = file.read_bytes(), shaken.recalibrate(gate, max_error=0.2)
    with pytest.warns(shaken.ShakenWarning, match="is kept as"):
        shaken.export(looser, out=file)
    (kept,) = Path().glob("gate.*.onnx")
    assert kept.read_bytes() == shipped != file.read_bytes()
    file.write_bytes(edited := file.read_bytes() + b"\0")
    with pytest.raises(shaken.ShakenError, match="changed"):
        shaken.export(looser, out=file)
    assert file.read_bytes() == edited


def test_a_gate_for_more_than_8_bits_is_refused(shapes_model, traced_once):
    images, labels = shapes(300, 1)
    # Floats that hold the 256 levels lose nothing.
    shaken.export(calibrate(shapes_model, (images / 255, labels), passes=1), out="floats.onnx")
    deep = images.astype(np.uint16) * 256 + 100
    for data in (deep, deep / 65535, [*images[:-1], deep[-1]]):
        gate = calibrate(shapes_model, (data, labels), passes=1)
        with pytest.raises(shaken.ShakenError, match="more than 8 bits"):
            shaken.export(shaken.recalibrate(gate), out="gate.onnx")

    decisions = shaken.triage(gate, shapes(200, 2)[0], spot_check=1, progress=False)
    reviews = dict(enumerate(shapes(200, 2)[1]))
    shaken.learn(gate, decisions, labels=reviews, out="learnt", progress=False)
    with pytest.raises(shaken.ShakenError, match="more than 8 bits"):
        shaken.export("learnt", out="gate.onnx")
    assert not Path("gate.onnx").exists()


def test_a_gate_that_never_recorded_its_depth_is_tried(shapes_model):
    shutil.copytree(ROOT / "tests/stored/format-3/gate-learnt", "stored")
    shaken.export(shaken.load("stored", model=shapes_model), out="stored.onnx")

    # Two pixels differ only below the eighth bit, and that difference is the class.
    random, model = np.random.default_rng(0), nn.Sequential(nn.Flatten(), nn.Linear(4, 2, False))
    model[1].weight.data = torch.tensor([[2000.0, -2000, 0, 0], [0, 0, 0, 0]])
    images = random.integers(1000, 60_000, (400, 1, 1)) + random.integers(0, 100, (400, 2, 2))
    images[:, 1] = 0, 65535  # such gates kept their pictures without stretching them
    labels = (images[:, 0, 0] + random.normal(0, 10, 400) < images[:, 0, 1]).astype(int)
    gate = calibrate(model, (images.astype(np.uint16), labels), passes=1, group="none")
    live_gate(gate).stored = live_gate(gate).stored.with_record(exceeds_8_bits=None)
    with pytest.raises(shaken.ShakenError, match="8 bits would lose"):
        shaken.export(gate, out="gate.onnx")


def test_the_example_resizes_as_the_gate_and_imports_neither_torch_nor_shaken(shapes_model):
    model = shaken.Classifier(shapes_model, size=12, resize="crop")
    gate, random = calibrate(model, passes=1), np.random.default_rng(0)
    shaken.export(gate, out="gate.onnx")
    Path("new").mkdir()
    for at, image in enumerate(shapes(40, 6)[0]):
        picture = Image.fromarray(image).resize(random.integers(20, 31, 2).tolist())
        picture.putalpha(255 - 9 * (at % 4))
        picture.save(f"new/{at:02}.png")
    Path("new/.DS_Store").write_text("no picture")
    script = (
        "import runpy, sys; sys.modules |= dict.fromkeys(['torch', 'shaken']); del sys.argv[0]; "
    )
    script += "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [
        sys.executable,
        "-c",
        script,
        ROOT / "examples/exported_gate.py",
        "gate.onnx",
        "new",
        "kept",
    ]
    rows = [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]
    expected = gate("new")
    assert [row[1] for row in rows] == expected.label
    assert [float(row[2]) for row in rows] == pytest.approx(expected.p_correct, abs=0.02)
