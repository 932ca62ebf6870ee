"""Gates on saved predictions, without their model."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import as_people_save, read_rows, swatches, write_folders
from scipy.special import softmax

import shaken

pytestmark = pytest.mark.usefixtures("cli", "undrawn")


def confident(count, seed, classes=5, digits=6):
    """Calibrated answers, so that a threshold t has the true error (1 − t) / 2."""
    random = np.random.default_rng(seed)
    confidence, answers = random.uniform(0.3, 1, count), random.integers(classes, size=count)
    labels = np.where(random.random(count) < confidence, answers, (answers + 1) % classes)
    return pd.DataFrame(
        {
            "image": [f"{seed}-{row}.jpg" for row in range(count)],
            "prediction": [f"c{each}" for each in answers],
            "confidence": confidence.round(digits),
            "label": [f"c{each}" for each in labels],
        }
    )


def scored(count, seed, bias=0.0):
    random = np.random.default_rng(seed)
    logits = 3 * random.normal(size=(count, 4))
    labels = (softmax(logits, 1).cumsum(1) < random.random((count, 1))).sum(1)
    table = pd.DataFrame(logits + np.array([bias, 0, 0, 0]), columns=list("abcd"))
    table.insert(0, "image", [f"{seed}-{row}" for row in range(count)])
    return table.assign(label=np.array(list("abcd"))[labels])


def test_the_threshold_is_true_and_useful_by_repetition():
    found = [shaken.calibrate(confident(1500, seed), max_error=0.2).threshold for seed in range(40)]
    errors = np.array([0 if each is None else (1 - each) / 2 for each in found])
    assert np.sum(errors > 0.2) <= 4 and np.median(errors) > 0.15


@pytest.mark.parametrize(("digits", "whole"), [(6, 1), (1, 1), (2, 100)])
def test_one_comparison_is_the_whole_gate(digits, whole):
    known, new = confident(3000, 0, digits=digits), confident(2000, 1, digits=digits)
    for table in (known, new):
        table["confidence"] *= whole
    gate = shaken.calibrate(known, max_error=0.1)
    told, twin = (
        gate.to_dict(),
        shaken.certify(known.confidence, known.prediction == known.label, 0.1),
    )
    assert (told["certifying_images"], told["coverage"]) == (3000, twin.coverage)
    new.loc[:1, "confidence"] = gate.threshold, np.nextafter(gate.threshold, 0)
    assert gate(new).accepted.tolist() == (new.confidence >= gate.threshold).tolist()
    assert f"confidence >= {gate.threshold:g}" in " ".join(repr(gate).split())
    looser = shaken.recalibrate(gate.save("gate"), max_error=0.2)
    assert looser.threshold < gate.threshold == shaken.load("gate").threshold
    with pytest.raises(shaken.ShakenError, match="as in calibration"):
        gate(new.assign(confidence=new.confidence * (100 if whole == 1 else 0.01)))


def test_every_form_of_a_table_gives_the_same_gate(cli):
    table = confident(600, 0)
    expected = shaken.calibrate(table, max_error=0.2).threshold
    text = table.to_csv(index=False, lineterminator="\n")
    forms = as_people_save(text) | {"index": table.assign(site="north").to_csv()}
    for name, content in forms.items():
        Path("saved.csv").write_text(content, "utf-8", newline="")
        assert shaken.calibrate("saved.csv", max_error=0.2).threshold == expected, name
    table.drop(columns="label").to_parquet("saved.parquet")
    table[["image", "label"]][::-1].to_csv("labels.csv", index=False)
    words = "saved.parquet", "labels.csv", "--max-error", 0.2, "--out", "gate", "--json"
    assert cli("calibrate", *words)["threshold"] == expected
    for labels in (dict(zip(table.image, table.label, strict=True)), table.label.tolist(), table):
        assert shaken.calibrate("saved.parquet", labels, max_error=0.2).threshold == expected


def test_logits_probabilities_and_arrays_agree():
    table, new = scored(1000, 0), scored(500, 1)
    shares = table.copy()
    shares[list("abcd")] = softmax(table[list("abcd")], 1)
    numbers = table.label.map("abcd".index).to_numpy()
    gates = [
        shaken.calibrate(table, max_error=0.1, sets=0.9),
        shaken.calibrate(shares, max_error=0.1),
        shaken.calibrate(table[list("abcd")].to_numpy(), numbers, max_error=0.1),
    ]
    assert len({gate.threshold for gate in gates}) == 1
    found = gates[0](new[["label", "d", "c", "image", "b", "a"]])
    top = softmax(new[list("abcd")], 1).max(1)
    assert found.accepted.tolist() == (top >= gates[0].threshold).tolist()
    listed = [label in own for label, own in zip(new.label, found.candidates, strict=True)]
    assert 0.86 < np.mean(listed) < 0.95


def test_a_fitted_score_gains_and_says_that_it_has_no_plain_threshold():
    table = scored(6000, 0, bias=4)
    fitted = shaken.calibrate(table, max_error=0.1, answer="best")
    plain = shaken.calibrate(table, max_error=0.1, score="max-softmax")
    assert fitted.threshold is None and "no plain threshold" in " ".join(repr(fitted).split())
    assert plain.to_dict()["certifying_images"] == 6000 and fitted.coverage > plain.coverage + 0.2
    assert shaken.triage(fitted, scored(4000, 1, bias=4)).to_dict()["error"] < 0.11


def test_groups_and_missing_labels_count_as_for_a_model():
    table = confident(3000, 0).assign(site=np.arange(3000) // 30)
    assert (
        shaken.calibrate(table, max_error=0.2, group="site").to_dict()["certifying_images"] == 100
    )
    some = table.assign(label=table.label.where(table.index % 10 > 0))
    assert shaken.calibrate(some, max_error=0.3).to_dict()["skipped"] == 300
    sampled = table.assign(label=table.label.where(table.index % 4 == 0))
    assert shaken.calibrate(sampled, max_error=0.2).to_dict()["certifying_images"] == 750
    with pytest.raises(shaken.ShakenError, match="easier for the model"):
        shaken.calibrate(
            table.assign(label=table.label.where(table.confidence > 0.8)), max_error=0.2
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(label=t.prediction), "model's own answers"),
        (lambda t: t.drop(columns="prediction"), "no column 'prediction'"),
        (lambda t: t.drop(columns="label"), "true classes"),
        (lambda t: t.assign(label=t.label.str[1:]), "Name the classes alike"),
        (lambda t: scored(200, 0).assign(frame=np.arange(200)), "'frame'"),
    ],
)
def test_a_table_that_would_mislead_is_refused(change, message):
    with pytest.raises(shaken.ShakenError, match=message):
        shaken.calibrate(change(confident(1000, 0)), max_error=0.1)


def test_a_model_that_is_sure_of_everything():
    table = confident(1000, 0).assign(confidence=1.0)
    assert "same confidence" in " ".join(repr(shaken.calibrate(table, max_error=0.1)).split())
    assert shaken.calibrate(table, max_error=0.5).coverage == 1


def test_drift_is_tested_on_the_scores_and_not_on_a_sorted_tables_order():
    gate, new = shaken.calibrate(confident(2000, 0), max_error=0.1), confident(3000, 1)
    assert shaken.triage(gate, new.sort_values("confidence")).to_dict()["drift"] is False
    harder = shaken.triage(gate, new[new.confidence < 0.5])
    assert harder.to_dict()["drift"] and "scores alone" in harder.to_html()


def test_the_loop_closes_with_classes_that_calibration_never_saw(cli):
    confident(500, 0, 400).to_csv("known.csv", index=False)
    new = confident(3000, 1, 400)
    new.drop(columns="label").to_csv("new.csv", index=False)
    old = cli("calibrate", "known.csv", "--max-error", 0.2, "--out", "gate", "--json")
    cli("triage", "gate", "new.csv", "--out", "day.csv", "--spot-check", 0.5)
    decided = pd.read_csv("day.csv")
    assert decided.label.tolist() == new.prediction.tolist() and (decided.class_index > 400).any()
    new[decided.asked.notna()][["image", "label"]].to_csv("reviewed.csv", index=False)
    checked = shaken.monitor("gate", "day.csv", labels="reviewed.csv").to_dict()
    assert checked["errors"] == np.sum(decided.spot_check & (decided.label != new.label))
    learnt = shaken.learn("gate", "day.csv", labels="reviewed.csv", out="better")
    assert (
        learnt.to_dict()["certifying_images"] > 1800 and 0.58 < learnt.threshold < old["threshold"]
    )


def test_class_folders_give_the_truth_their_bursts_and_a_queue(cli):
    images, labels = swatches(300)
    paths = write_folders(
        Path("photos"), np.tile(images[:100], (3, 1, 1, 1)), np.tile(labels[:100], 3)
    )
    table = confident(300, 0).assign(image=[Path(each).name for each in paths])
    truth = np.tile(labels[:100], 3)
    table["prediction"] = np.where(table.prediction == table.label, truth, (truth + 1) % 3)
    table.drop(columns="label").to_csv("saved.csv", index=False)
    gate = shaken.calibrate("saved.csv", "photos", max_error=0.6, out="gate")
    assert gate.to_dict()["certifying_images"] <= 100
    files = "--out", "day.csv", "--report", "queue.html", "--tasks", "queue.json"
    cli("triage", "gate", "saved.csv", "--data", "photos", *files)
    asked = sum(bool(row["asked"]) for row in read_rows("day.csv"))
    assert Path("queue.json").read_text().count("data:image/jpeg") == asked > 0
    for job in (lambda: shaken.export(gate, out="g.onnx"), lambda: shaken.serve("gate", log="log")):
        with pytest.raises(shaken.ShakenError, match="no model to run"):
            job()


def test_none_of_it_imports_torch():
    scored(400, 0).to_csv("known.csv", index=False)
    scored(400, 1).to_csv("new.csv", index=False)
    code = """
import sys
from shaken._cli.commands import app
for words in (
    "calibrate known.csv --max-error 0.2 --out gate",
    "triage gate new.csv --out day.csv --spot-check 0.5",
    "monitor gate day.csv --labels new.csv",
    "learn gate day.csv --labels new.csv --out better",
):
    assert not app(words.split(), standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_table_that_predict_wrote_with_another_model_is_refused(linear, net, digits):
    images, labels = digits
    for name, model in {"known": linear, "same": linear, "other": net}.items():
        shaken.predict(model, images[:600], out=f"{name}.csv", progress=False)
    gate = shaken.calibrate("known.csv", labels[:600], max_error=0.1)
    assert shaken.triage(gate, "same.csv").accepted.any()
    with pytest.raises(shaken.ShakenError, match="another model"):
        shaken.triage(gate, "other.csv")


def test_columns_that_mean_something_else_are_refused():
    two = confident(500, 0, classes=2)
    sure = two["confidence"].clip(0.5)
    with pytest.raises(shaken.ShakenError, match="score of 'c1', also where"):
        shaken.calibrate(
            two.assign(confidence=sure.where(two["prediction"] == "c1", 1 - sure)), max_error=0.2
        )
    with pytest.raises(shaken.ShakenError, match="'latency' are high in most rows"):
        shaken.calibrate(scored(500, 0).assign(latency=np.linspace(5.1, 8.2, 500)), max_error=0.2)
    gate, new = shaken.calibrate(confident(1000, 0), max_error=0.2), confident(50, 1)
    with pytest.raises(shaken.ShakenError, match="new to the gate"):
        shaken.triage(gate, new.assign(prediction=new["prediction"].str[1:]).drop(columns="label"))


def test_label_is_the_answer_where_another_column_is_the_truth():
    table, names = (
        confident(1000, 0),
        {"prediction": "label", "confidence": "score", "label": "truth"},
    )
    expected = shaken.calibrate(table, max_error=0.2).threshold
    assert shaken.calibrate(table.rename(columns=names), max_error=0.2).threshold == expected
