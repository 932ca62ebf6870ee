"""Format 3, as it is shipped: without reports and pictures."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT
from pinned import assert_holds, columns, images_seen, network, shapes

import shaken


@pytest.fixture
def expected(cli, undrawn):
    shutil.copytree(ROOT / "tests/stored/format-3", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_a_gate_and_its_batch(expected, shapes_model):
    gate, (images, labels) = shaken.load("gate", model=shapes_model), shapes(60, 2)
    assert_holds(columns(shaken.triage(gate, images, spot_check=1)), expected["decisions"])
    assert shaken.recalibrate(gate).coverage == expected["coverage"]
    assert gate.to_dict()["skipped"] == 4
    checked = shaken.monitor("gate", "decisions.csv", labels=dict(enumerate(labels)))
    assert checked.spot_checks == 60 and checked.error == pytest.approx(6 / 60)


def test_a_trained_folder_knows_its_images_and_is_found_by_its_gate(expected):
    gate = shaken.calibrate("model", shapes(400, 1), max_error=0.5, passes=1)
    assert gate.to_dict()["seen_in_training"] == 200
    assert len(shaken.load("gate-held-out")(shapes(5, 2)[0])) == 5


def test_an_audit_serves_as_a_baseline(expected, shapes_model):
    check = shaken.audit(
        shapes_model, shapes(60, 2), baseline="audit", fail_if="accuracy_drop>0.02"
    )
    assert check.outcome == "passed" and check.results[0]["pi"] == pytest.approx(expected["pi"])


def test_a_learnt_int8_gate_decides_alike_on_this_processor_and_learns_on(expected, shapes_model):
    gate, (images, labels) = shaken.load("gate-learnt", model=shapes_model), shapes(60, 2)
    decisions = shaken.triage(gate, images, spot_check=1)
    stored = json.loads(Path("expected-learnt.json").read_text())
    assert decisions.p_correct == pytest.approx(stored, abs=0.03)
    later = shaken.learn(gate, decisions, labels=dict(enumerate(labels)), out="later").to_dict()
    assert (later["learnt"]["version"], later["dtype"]) == (2, "int8")
    assert later["learnt"]["certified_on"] > gate.to_dict()["learnt"]["certified_on"]


@pytest.fixture
def released(cli, undrawn):
    """What the release itself wrote in the loop of reviews."""
    shutil.copytree(ROOT / "tests/stored/format-3/released", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def annotate(data, out, model, **options):
    """The pool, and the images that people were asked about."""
    asked, truth = [], shapes(400, 7)[1]

    def answers(names):
        asked.extend(names)
        return [str(truth[int(Path(name).stem)]) for name in names]

    options = {"model": model, "max_error": 0.15, "answers": answers, **options}
    return shaken.annotate(data, out=out, **options), asked


def test_a_finished_pool_asks_nothing_and_gives_the_same_labels(released, shapes_model):
    pool, asked = annotate(shapes(400, 7)[0], "pool-finished", shapes_model)
    assert not asked
    assert_holds({"summary": pool.to_dict(), "table": columns(pool)}, released["pool-finished"])


def test_an_unfinished_pool_goes_on_with_its_check(released, shapes_model):
    pool, asked = annotate(shapes(400, 7)[0], "pool-unfinished", shapes_model)
    assert asked and not set(asked) & set(released["pool-unfinished"]["asked"])
    assert_holds(pool.to_dict(), released["pool-finished"]["summary"])


def test_a_pool_still_knows_its_class_folders(released, shapes_model):
    before = {path: path.read_bytes() for path in Path("sorted").glob("*/*")}
    annotate("photos", "pool-sorted", shapes_model, folders="sorted")
    assert len(before) == 8
    assert before == {path: path.read_bytes() for path in Path("sorted").glob("*/*")}


def test_a_log_keeps_its_reviews(released):
    assert_holds(shaken.monitor("gate-served", "log").to_dict(), released["log"])


def test_a_learnt_gate_has_its_model_and_remembers_its_labels(released):
    gate, stored = shaken.load("gate-learnt", model=network()), released["gate-learnt"]
    assert_holds(gate.to_dict(), stored["summary"])
    assert_holds(columns(gate(shapes(30, 2)[0])), stored["decisions"])
    images, labels = shapes(25, 5)
    decisions = shaken.triage(gate, images, spot_check=1)
    later = shaken.learn(gate, decisions, labels=dict(enumerate(labels)), out="later").to_dict()
    known = stored["summary"]["learnt"]
    assert later["learnt"]["trained_on"] > known["trained_on"]
    assert later["learnt"]["certified_on"] >= known["certified_on"]


def test_an_unfinished_calibration_uses_its_saved_work(released):
    model = shaken.Classifier(network(), weights=ROOT / "tests/stored/format-1/pinned/model")
    seen = images_seen(model)
    gate = shaken.calibrate(model, shapes(1300, 1), max_error=0.05, passes=1, out="gate-unfinished")
    assert gate.to_dict()["aurc"] == pytest.approx(released["gate-unfinished"], rel=1e-3)
    # Another processor fits other last digits, and then only the certifying pass is repeated.
    resumed = sum(seen)
    shaken.calibrate(model, shapes(1300, 1), max_error=0.05, passes=1, fit_share=0.4)
    assert sum(seen) - resumed >= resumed + 1300
