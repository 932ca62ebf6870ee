"""Format 4, as it is shipped: without reports and pictures."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT
from pinned import assert_holds, columns, in_parts, shapes

import shaken


@pytest.fixture
def expected(cli, undrawn):
    shutil.copytree(ROOT / "tests/stored/format-4", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_a_trained_folder_hands_on_its_groups(expected):
    in_parts("known", range(60))
    found = shaken.calibrate("model", "known", max_error=0.5, passes=1).to_dict()
    assert found["group"] == r"regex:(part-\d+)_"
    assert found["seen_in_training"] == 60 and found["certifying_images"] == 30


def test_scores_know_their_training_images(expected):
    truth = {name: [label] for name, label in in_parts("known", range(60)).items()}
    assert shaken.threshold("scores.csv", truth).to_dict()["images"] == 60


def test_a_learnt_gate_decides_alike_and_counts_a_part_that_comes_back_once(expected, shapes_model):
    gate = shaken.load("gate-learnt", model=shapes_model)
    assert_holds(gate.to_dict()["learnt"], expected["learnt"])
    assert_holds(columns(gate(shapes(200, 2)[0][:30])), expected["decisions"])
    in_parts("known", range(60))
    in_parts("new", range(50, 100))
    reviews = in_parts("later", range(90, 120))
    decisions = shaken.triage(gate, "later", labels="none", spot_check=1)
    later = shaken.learn(gate, decisions, labels=reviews, out="out").to_arrow().to_pydict()
    rows = zip(later["image"], later["part"], strict=True)
    tested = [Path(name).name.partition("_")[0] for name, part in rows if part == "certifying"]
    assert len(tested) == len(set(tested)) >= gate.to_dict()["certifying_images"]


def test_a_check_stays_undecided_for_its_skipped_images(expected):
    check = shaken.load("audit")
    assert check.outcome == "undecided" and check.to_dict()["check"]["skipped"] == 0.3
