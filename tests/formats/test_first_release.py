"""The first release's interface and results, as `stored/format-1/pinned` holds them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from pinned import AUDIT, GATES, assert_holds, interface, network, shapes

import shaken

PINNED = ROOT / "tests/stored/format-1/pinned"
EXPECTED = json.loads((PINNED / "expected.json").read_text())
KNOWN, NEW = shapes(800, 1), shapes(300, 2)


@pytest.fixture
def model(tmp_path, monkeypatch, undrawn):
    shutil.copytree(PINNED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return shaken.Classifier(network(), weights="model")


def test_every_released_name_keyword_and_flag_is_still_there():
    now, released = interface(), EXPECTED["interface"]
    assert set(released["names"]) <= set(now["names"])
    for name, flags in released["flags"].items():
        assert {flag for flag in flags if flag.startswith("-")} <= set(now["flags"][name]), name
    for name, parameters in released["signatures"].items():
        # Users never build a Decision, and a method's keywords hold for as long as it is public.
        if name == "Decision" or ("." in name and name not in now["signatures"]):
            continue
        current = now["signatures"][name]
        for at, (keyword, kind, default) in enumerate(parameters):
            # What was required may have a default now. triage's `data` also goes by position.
            defaults = {own[0]: own[2] for own in current}
            follows_the_recipe = (name, keyword) == ("train", "epochs")
            assert default in ("required", defaults[keyword]) or follows_the_recipe, name
            if kind.startswith("POSITIONAL") and (name, keyword) != ("triage", "data"):
                assert current[at][:2] == [keyword, kind], name
        added = [parameter for parameter in current if parameter not in parameters]
        assert all(default != "required" for _, _, default in added), name


@pytest.mark.parametrize("name", GATES)
def test_a_released_gate_decides_as_it_did(model, name):
    gate, expected = shaken.load(f"gate-{name}", model=model), EXPECTED["gates"][name]
    found = shaken.triage(gate, NEW)
    assert found.label == expected["label"] and found.passes.tolist() == expected["passes"]
    assert found.accepted.tolist() == expected["accepted"]
    assert found.p_correct == pytest.approx(expected["p_correct"], abs=1e-4)
    assert_holds(found.to_dict(), expected["summary"])
    stored = json.loads(Path(f"gate-{name}/shaken.json").read_text())
    assert_holds(gate.to_dict(), stored["record"]["summary"])


def test_audits_give_the_released_figures(model):
    stored = shaken.load("audit")
    fresh = shaken.audit(model, NEW, like=stored, **AUDIT)  # which takes its sampler
    assert np.array_equal(fresh.votes, stored.votes)
    # The first two settings shake weights, whose random values are new.
    newer = shaken.audit(model, NEW, **AUDIT).votes
    assert np.array_equal(newer[2:], stored.votes[2:])
    assert (newer[:2] != stored.votes[:2]).any()
    assert_holds(stored.to_dict(), EXPECTED["audit"])
    other = shaken.audit(model, NEW, like=stored, seed=1)
    assert_holds(shaken.compare(fresh, other).to_dict(), EXPECTED["compare"], "compare")
    unlabelled = shaken.audit(model, NEW[0], noise="pixels:0.1", draws=3)
    assert_holds(unlabelled.to_dict()["results"], EXPECTED["unlabelled"]["results"])


def test_labelling_gives_the_released_figures(model):
    mosaics = shaken.mosaic(KNOWN, out="mosaics", count=150, layout="scatter")
    scores = shaken.predict(model, mosaics, views=12)
    cuts = shaken.threshold(scores, mosaics)
    sets = shaken.label(scores, rule="tuned", thresholds=cuts, truth=mosaics, adapt=True)
    results = {"mosaic": mosaics, "predict": scores, "threshold": cuts, "label": sets}
    for name, result in results.items():
        assert_holds(result.to_dict(), EXPECTED[name], name)
    guaranteed = shaken.threshold(scores, mosaics, min_recall=0.6)
    assert_holds(guaranteed.to_dict()["tuned"], EXPECTED["guarantee"])


@pytest.mark.parametrize("job", ["audit", "triage", "predict"])
def test_released_work_resumes_without_repeating_its_first_block(model, job):
    sizes = []
    model.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    gate = shaken.load("gate-early-stopping", model=model)
    quiet = {"progress": False}
    as_released = AUDIT | quiet | {"like": "audit"}
    run, name = {
        "audit": (lambda out: shaken.audit(model, NEW, out=out, **as_released), "audit"),
        "triage": (lambda out: shaken.triage(gate, NEW, out=out), "decisions.csv"),
        "predict": (
            lambda out: shaken.predict(model, NEW, out=out, views=3, **quiet),
            "scores.csv",
        ),
    }[job]
    resumed = run(f"unfinished/{name}")
    assert 256 not in sizes
    assert_holds(resumed.to_arrow().to_pydict(), run(None).to_arrow().to_pydict())
    assert 256 in sizes


def test_a_released_gate_says_once_that_it_knows_its_model_less_well(model):
    with pytest.warns(shaken.ShakenWarning, match="no record of how its model answered") as said:
        gate = shaken.load("gate-free", model=model)
        gate(NEW[0][:3]), gate(NEW[0][3:6])
    assert len(said) == 1
    gate.save("again")
    assert list(shaken.load("again", model=model)(NEW[0])) == list(gate(NEW[0]))


def test_released_work_is_not_resumed_by_a_model_with_other_code(model):
    model.module.register_forward_hook(lambda _, inputs, logits: -logits)
    with pytest.raises(shaken.ShakenError, match="no longer gives the answers"):
        shaken.audit(model, NEW, out="unfinished/audit", **AUDIT)


def test_a_released_calibration_and_a_released_training_resume(model):
    asked = {"max_error": 0.1, **GATES["views"]}
    resumed = shaken.calibrate(model, KNOWN, out="unfinished/gate", **asked)
    assert resumed.coverage == shaken.calibrate(model, KNOWN, **asked).coverage > 0.8
    losses = [
        shaken.train("linear", NEW, out=out, epochs=4).to_dict()["losses"]
        for out in ("unfinished/model", "whole")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
