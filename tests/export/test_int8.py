"""Gates whose passes run in 8 bits."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pyarrow.compute as pc
import pytest
import timm
from pinned import CLASSES, shapes
from test_export import assert_decides_alike, calibrate

import shaken
from shaken._engine import onnx_graphs, runtimes
from shaken._gate.gate import live_gate
from shaken._gate.passes import quantising

pytestmark = pytest.mark.usefixtures("cli", "undrawn")


@pytest.fixture(scope="module")
def gate(shapes_model):
    return calibrate(shapes_model, shapes(1300, 1), dtype="int8", answer="best")


def test_it_is_certified_on_the_graph_that_it_stores(gate, shapes_model):
    images, labels = shapes(1300, 1)
    loaded = shaken.load(gate.save("gate") and "gate", model=shapes_model)
    tested = gate.to_arrow().filter(pc.field("part") == "certifying").to_pydict()
    rows = list(map(int, tested["image"]))
    for each in (loaded, pickle.loads(pickle.dumps(loaded)), shaken.recalibrate(loaded)):
        assert each(images[rows]).p_correct == pytest.approx(tested["p_correct"], abs=1e-4)
    found = shaken.triage(loaded, shapes(2000, 2), batch_size=7, progress=False).to_dict()
    assert found["error"] <= 0.1 and found["coverage"] > 0.5

    exact = shaken.predict(shapes_model, images[rows], progress=False).to_arrow()
    answers = np.array(CLASSES)[np.array([exact[name] for name in CLASSES]).argmax(0)]
    cost = gate.to_dict()["quantisation"]
    assert cost["fp32_accuracy"] == np.mean(answers == labels[rows])
    assert 0 < cost["changed_answers"] < 0.1
    assert "In int8 a pass" in " ".join(repr(gate).split())
    assert_decides_alike(loaded)


def test_it_runs_without_its_model(gate):
    gate.save("gate")
    images, alone = shapes(200, 2)[0], shaken.load("gate")
    assert not live_gate(alone).runner.engine.probed.has_weights
    assert alone(images).p_correct == pytest.approx(gate(images).p_correct, abs=1e-6)
    assert_decides_alike(alone)


def test_no_sum_can_overflow_without_vnni(gate):
    graph = live_gate(gate).runner.engine.blueprint.quantised
    constants = map(onnx.numpy_helper.to_array, onnx.load_from_string(graph).graph.initializer)
    weights = [
        abs(each.astype(int)).max() for each in constants if each.dtype == np.int8 and each.ndim > 1
    ]
    assert len(weights) == 3 and 2 * 255 * max(weights) < 2**15

    in_floats = onnxruntime.SessionOptions()
    in_floats.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    feed = {"pixels": shapes(50, 3)[0].astype(np.float32) / 255}
    plain = onnxruntime.InferenceSession(graph, in_floats).run(["scores"], feed)[0]
    assert onnx_graphs.open_session(graph).run(["scores"], feed)[0] == pytest.approx(plain, abs=0.1)


def test_a_machine_that_computes_otherwise_refuses_it(gate, shapes_model, monkeypatch):
    gate.save("gate")
    call = runtimes.Quantised.__call__
    monkeypatch.setattr(
        runtimes.Quantised, "__call__", lambda own, pixels, taps: call(own, 0.9 * pixels, taps)
    )
    with pytest.raises(shaken.ShakenError, match="Calibrate on this machine"):
        shaken.load("gate", model=shapes_model)


@pytest.mark.parametrize("options", [{}, {"passes": 1}])
def test_no_certifying_image_shapes_the_graph(shapes_model, monkeypatch, options):
    seen, quantise = [], quantising.quantise
    monkeypatch.setattr(
        quantising, "quantise", lambda *given: seen.extend(given[2]) or quantise(*given)
    )
    table = calibrate(shapes_model, dtype="int8", **options).to_arrow()
    rows = list(map(int, table.filter(pc.field("part") == "fitting")["image"].to_pylist()))
    used = {(255 * each).round().byte().permute(1, 2, 0).numpy().tobytes() for each in seen}
    assert len(used) == 60 and used == {each.tobytes() for each in shapes(600, 1)[0][rows]}


def test_a_transformer_is_quantised_in_its_products():
    network = timm.create_model("test_vit", img_size=32, num_classes=4)
    model = shaken.Classifier(network, classes=CLASSES, size=32)
    gate = calibrate(model, shapes(150, 1), dtype="int8", passes=1)
    nodes = onnx.load_from_string(live_gate(gate).runner.engine.blueprint.quantised).graph.node
    assert any(node.op_type == "QuantizeLinear" for node in nodes)
    assert 0 <= gate.to_dict()["quantisation"]["changed_answers"] < 0.3


def test_what_cannot_run_in_int8_is_refused(shapes_model, linear, digits):
    with pytest.raises(shaken.ShakenError, match="no layers that would gain"):
        calibrate(linear, digits, dtype="int8")
    with pytest.raises(shaken.ShakenError, match="changes the network"):
        calibrate(shapes_model, dtype="int8", noise="weights:0.1")
    with pytest.raises(shaken.ShakenError, match="Only a gate"):
        shaken.audit(shapes_model, shapes(8, 1), dtype="int8", progress=False)


def test_a_tapped_stem_stays_in_8_bits():
    network = timm.create_model("test_resnet", num_classes=4)
    model = shaken.Classifier(network, classes=CLASSES, size=32, mean=0.4, std=0.3)
    gate = calibrate(model, shapes(100, 1), dtype="int8", passes=1)
    nodes = onnx.load_from_string(live_gate(gate).runner.engine.blueprint.quantised).graph.node
    kinds = [node.op_type for node in nodes]
    assert "LeakyRelu" in kinds and "Relu" not in kinds
