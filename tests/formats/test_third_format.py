"""Format 3, as it is shipped: without reports and pictures."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT
from pinned import assert_holds, columns, shapes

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
