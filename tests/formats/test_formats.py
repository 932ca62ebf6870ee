"""What a released format stored must open, whole, and give the same answers.

Never make these samples again. A new format gets a folder of its own beside them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, read_rows
from pinned import shapes

import shaken


def bars(count, seed):
    """Three classes: which pair of rows is brighter."""
    random, labels = np.random.RandomState(seed), np.arange(count) % 3
    images = (
        random.randint(0, 170, (count, 6, 6))
        + 40 * (np.arange(6) // 2 == labels[:, None])[..., None]
    )
    return images.astype(np.uint8), labels


@pytest.fixture
def stored(cli):
    shutil.copytree(ROOT / "tests/stored/format-1", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_a_stored_audit_opens_and_grows(stored):
    audit = shaken.load("audit")
    assert [result["pi"] for result in audit.results] == pytest.approx(stored["pi"])
    grown = shaken.audit("model", bars(30, 1), out="audit", like=audit, draws=4)
    assert np.array_equal(grown.votes[..., :3], audit.votes)
    assert np.array_equal(shaken.audit("model", bars(30, 1), like=audit).votes, audit.votes)


@pytest.mark.parametrize("noise", ["weights", "pixels", "views"])
def test_a_stored_gate_gives_its_answers(stored, noise):
    found = shaken.load(f"gate-{noise}", model="model")(bars(8, 3)[0])
    assert found.p_correct == pytest.approx(stored[noise]["p_correct"], abs=1e-4)
    assert found.accepted.tolist() == stored[noise]["accepted"]


def test_stored_thresholds_take_stored_and_new_scores(stored):
    again = shaken.predict("model", "mosaics", views=16)
    for scores in ("scores.csv", again):
        sets = shaken.label(scores, rule="tuned", thresholds="thresholds", truth="mosaics")
        assert sets.to_dict()["f1"] == pytest.approx(stored["f1"])
    assert float(read_rows("scores.csv")[0]["2"]) == pytest.approx(again.values[0, 2], abs=1e-5)


def test_stored_results_make_a_report(stored):
    page = shaken.report("audit", "gate-pixels", "thresholds").read_text("utf-8")
    assert page.count("<article>") == 3 and "image/jpeg" in page


def test_a_newer_or_damaged_folder_gets_a_message(stored):
    manifest = Path("audit/shaken.json")
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 99'))
    Path("thresholds/pictures.parquet").write_bytes(b"PAR1")
    for folder, message in (
        ("audit", "Upgrade shaken"),
        ("thresholds", "cut short"),
        (".", "has no"),
    ):
        with pytest.raises(shaken.ShakenError, match=message):
            shaken.load(folder)


@pytest.fixture
def second(cli):
    shutil.copytree(ROOT / "tests/stored/format-2", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["fitted", "few"])
def test_a_format_2_gate_gives_its_answers(second, shapes_model, name):
    found = shaken.load(f"gate-{name}", model=shapes_model.module)(shapes(60, 2)[0])
    expected = second["gates"][name]
    assert found.p_correct == pytest.approx(expected["p_correct"], abs=1e-3)
    for column in ("label", "accepted", "passes", "candidates"):
        assert list(found[column]) == expected[column]


def test_the_rest_of_format_2_opens_and_is_repeated(second, shapes_model, undrawn):
    module, named, new = shapes_model.module, {"classes": shapes_model.classes}, shapes(60, 2)
    audit = shaken.load("audit")
    assert [result["pi"] for result in audit.results] == pytest.approx(second["pi"])
    assert np.array_equal(shaken.audit(module, new, like=audit, **named).votes, audit.votes)
    assert shaken.Classifier("model").classes == shapes_model.classes
    checked = shaken.monitor("gate-few", "decisions.csv", labels=dict(enumerate(new[1])))
    assert checked.to_dict()["spot_checks"] == sum(second["gates"]["few"]["accepted"])

    mapped = {"class_map": {name: name for name in ("bar", "dot", "ring")}, "size": 12, **named}
    for scores in ("scores.csv", shaken.predict(module, "mosaics", views="auto", **mapped)):
        sets = shaken.label(scores, rule="tuned", thresholds="thresholds", truth="mosaics")
        assert sets.to_dict()["f1"] == pytest.approx(second["f1"])
    page = shaken.report("audit", "gate-fitted", "thresholds").read_text("utf-8")
    assert page.count("<article") == 3 and 'class="box"' in page
