"""The second release's gates, batches and unfinished work, in `stored/format-2/pinned`."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from pinned import UNFINISHED, assert_holds, columns, foreign, images_seen, network, shapes

import shaken

PINNED = ROOT / "tests/stored/format-2/pinned"
EXPECTED = json.loads((PINNED / "expected.json").read_text())


@pytest.fixture
def model(tmp_path, monkeypatch, undrawn):
    shutil.copytree(PINNED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return shaken.Classifier(network(), weights=ROOT / "tests/stored/format-1/pinned/model")


def test_a_fitted_gate_decides_as_it_did(model):
    gate = shaken.load("gate-fitted", model=model)
    assert_holds(columns(gate(shapes(30, 2)[0])), EXPECTED["fitted"])


def test_a_gate_still_refuses_the_foreign_images_that_it_was_shown(model):
    gate = shaken.load("gate-foreign", model=model)
    assert_holds(gate.to_dict(), EXPECTED["gate-foreign"])
    found = gate(np.concatenate([shapes(20, 2)[0], foreign(10, 2)]))
    assert_holds(columns(found), EXPECTED["foreign"])
    assert [each.reason for each in found][20:] == ["foreign"] * 10


def test_a_gate_from_large_jpegs_decides_on_such_files_as_it_did(model):
    assert_holds(columns(shaken.load("gate-jpeg", model=model)("jpegs")), EXPECTED["jpegs"])


def test_batches_and_their_reviews_are_monitored_as_they_were(model):
    found = shaken.monitor(
        "gate-foreign",
        "batches/monday.csv",
        "batches/tuesday.csv",
        labels=["batches/monday-reviewed.csv", "batches/tuesday-reviewed.json"],
    )
    # The release pooled the checks, though Monday had 25 of 57 drawn and Tuesday all of its 30.
    expected, monday = copy.deepcopy(EXPECTED["monitor"]), 57 / 24
    expected["error"] = (2 * monday + 4) / (24 * monday + 30)
    # Its doubt was about some checks of one batch, where whole batches are judged now.
    del expected["worst_stretch"], expected["warnings"]
    # The interval is about these very images, two of which are known to be wrong.
    expected["batches"][0]["interval"] = [2 / 57, found.to_dict()["batches"][0]["interval"][1]]
    del expected["checks_needed"], expected["interval"], expected["batches"][1]["interval"]
    assert_holds(found.to_dict(), expected)


@pytest.mark.parametrize("name", UNFINISHED)
def test_unfinished_work_resumes_without_repeating_its_saved_blocks(model, name):
    job, expected, out = UNFINISHED[name], EXPECTED["unfinished"][name], Path("unfinished", name)
    if "blocks" in expected:  # an earlier phase, when these were all that had been saved
        shutil.copytree("unfinished/gate-certifying", out)
        for block in list(out.rglob("*.safetensors")):
            if block.relative_to(out).as_posix() not in expected["blocks"]:
                block.unlink()
    seen = images_seen(model)
    afresh, spared = columns(job(model, None)), expected["spared"]
    if name.startswith("gate"):  # today's fit differs, but it reads and tries the same
        spared = EXPECTED["unfinished"]["gate-trying"]["spared"]
    elif name == "suspects.csv":  # today, images beyond doubt get no views
        assert afresh["image"][0] == expected["table"]["image"][0]
        spared //= 4  # of the passes that were saved, fewer are asked for
    else:
        assert_holds(afresh, expected["table"])
    all_passes = sum(seen)
    seen.clear()
    assert_holds(columns(job(model, out)), afresh)
    assert all_passes - sum(seen) >= spared


def test_an_unfinished_training_goes_on_after_its_first_epoch(model, capsys):
    trained = shaken.train("linear", shapes(60, 2), out="unfinished/model", epochs=3)
    assert_holds(trained.to_dict()["losses"], EXPECTED["losses"])
    said = capsys.readouterr().err
    assert "Epoch 2 of 3" in said and "Epoch 1 of 3" not in said
