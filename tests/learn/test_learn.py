"""`learn` from end to end, with true labels in the reviewers' place."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, Wrapped, as_pixels, read_rows, write_folders
from pinned import CLASSES, network, shapes
from sklearn.linear_model import LogisticRegression

import shaken
from shaken._gate.gate import live_gate
from shaken._train.learners import fit_head

pytestmark = pytest.mark.usefixtures("cli", "undrawn")


@pytest.fixture(scope="module")
def weak():
    torch.manual_seed(0)
    module, (images, labels) = network(), shapes(160, 0)
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    targets = torch.tensor([CLASSES.index(label) for label in labels])
    adam = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(60):
        adam.zero_grad()
        torch.nn.functional.cross_entropy(module(pixels), targets).backward()
        adam.step()
    return shaken.Classifier(module.eval(), classes=CLASSES)


@pytest.fixture(scope="module")
def first_gate(weak):
    return shaken.calibrate(weak, shapes(700, 1), max_error=0.05, progress=False)


@pytest.fixture
def gate(first_gate):
    return shaken.recalibrate(first_gate)


def week(gate, images, labels, spot_check=0.1):
    """Its decisions, and the labels of just those images that were asked about."""
    decisions = shaken.triage(gate, images, spot_check=spot_check, progress=False)
    return decisions, {str(at): labels[at] for at, why in enumerate(decisions["asked"]) if why}


def learn(gate, decisions, labels, out="new", **options):
    new = shaken.learn(gate, decisions, labels=labels, out=out, progress=False, **options)
    return new, new.to_dict()["learnt"]


def on_new_images(gate, images, labels):
    found = shaken.triage(gate, (images, labels), progress=False).to_dict()
    return found["coverage"], found["error"]


def remembered(folder):
    stored = json.loads(next(Path(f"{folder}.pictures").glob("examples-*/shaken.json")).read_text())
    columns = stored["labels"] | {"version": stored["versions"], "outdated": stored["outdated"]}
    columns["drawn"] = [asked in ("random", "given") for asked in columns["asked"]]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def certifying(gate):
    return {row["hash"] for row in gate.to_arrow().to_pylist() if row["part"] != "fitting"}


def test_weeks_of_reviews_raise_the_coverage_and_keep_the_promise(gate, weak):
    weights = {name: each.clone() for name, each in weak.module.state_dict().items()}
    before, _ = on_new_images(gate, *shapes(2000, 99))
    second, learnt = learn(gate, *week(gate, *shapes(1000, 2)), out="second")
    assert learnt["refitted"] == "network" and not learnt["keep_old"]
    assert learnt["old_coverage"] == pytest.approx(before, abs=0.07)
    third, learnt = learn(second, *week(second, *shapes(1000, 3)), out="third")
    assert (learnt["version"], learnt["tests"], learnt["restarted"]) == (2, 2, None)
    assert live_gate(third).stored.promise.level == pytest.approx(0.05 / 6)
    assert shaken.recalibrate("third").coverage == third.coverage

    # It remembers, and nothing that has trained ever certifies.
    trained = {each["picture"] for each in remembered("second") if each["trained"]}
    assert len(trained) > 200
    assert trained < {each["picture"] for each in remembered("third") if each["trained"]}
    assert not [each for each in remembered("third") if each["trained"] and each["drawn"]]
    assert certifying(gate) <= certifying(second) <= certifying(third)

    shutil.rmtree("second")
    shutil.move("third", "moved")
    with pytest.raises(shaken.ShakenError, match="your own code"):
        shaken.load("moved")
    after, error = on_new_images(shaken.load("moved", model=network()), *shapes(2000, 99))
    assert after > before + 0.1 and error <= 0.05
    assert all(torch.equal(weights[name], each) for name, each in weak.module.state_dict().items())


def test_after_drift_only_the_changed_images_certify(gate):
    def darker(count, seed):
        images, labels = shapes(count, seed)
        return images // 3, labels

    usual, changed = week(gate, *shapes(300, 4)), week(gate, *darker(1600, 5))
    assert not changed[0].accepted.any() and "shaken learn" in repr(changed[0])
    new, learnt = learn(gate, [usual[0], changed[0]], [usual[1], changed[1]])
    assert (learnt["restarted"], learnt["tests"], learnt["keep_old"]) == ("drift", 1, False)
    assert {each["image"][:9] for each in remembered("new") if each["drawn"]} == {"batch 1.2"}
    of_today = [each for each in remembered("new") if not each.get("outdated")]
    assert {each["image"][:9] for each in of_today} == {"batch 1.2"}
    assert sum(each["trained"] for each in of_today) > len(of_today) / 2
    coverage, error = on_new_images(new, *darker(1500, 6))
    assert coverage > 0.2 and error <= 0.05


def test_labels_that_show_too_many_errors_retire_the_calibration(gate):
    images, labels = shapes(900, 7)
    swapped = np.select([labels == "ring", labels == "dot"], ["dot", "ring"], labels)
    _, learnt = learn(gate, *week(gate, images, swapped, 0.4))
    assert learnt["restarted"] == "errors"
    assert not any(each["drawn"] for each in remembered("new") if each["version"] == 0)


def test_good_weeks_hide_no_change_in_the_latest(gate):
    weeks = [week(gate, *shapes(500, seed), 0.4) for seed in (20, 21, 22)]
    images, labels = shapes(300, 23)
    weeks.append(week(gate, images, np.where(np.arange(300) % 7, labels, "dot"), 0.4))
    _, learnt = learn(gate, *map(list, zip(*weeks, strict=True)))
    assert learnt["restarted"] == "errors" and not learnt["keep_old"]
    assert {each["image"][:9] for each in remembered("new") if each["drawn"]} == {"batch 1.4"}


def test_a_half_corrected_copy_of_the_decisions_is_refused(gate):
    images, labels = shapes(900, 24)
    decisions = shaken.triage(gate, images, spot_check=1, progress=False)
    sheet = dict(enumerate([*labels[:200], *decisions.label[200:]]))
    with pytest.raises(shaken.ShakenError, match="model's own answers"):
        learn(gate, decisions, sheet)


def test_an_uncertified_gate_starts_the_loop_and_a_class_is_added(weak):
    images, labels = shapes(1300, 8)
    images[::5] = shapes(260, 9)[0] // [1, 3, 3]
    labels = np.where(np.arange(1300) % 5, labels, "Red")
    labels[1:9] = "rign"
    gate = shaken.calibrate(weak, shapes(45, 1), max_error=0.05, progress=False)
    assert not gate.certified
    decisions, reviewed = week(gate, images, labels, None)
    with pytest.raises(shaken.ShakenError, match="never say 'bar', and say 'bars'"):
        learn(gate, decisions, {at: each.replace("bar", "bars") for at, each in reviewed.items()})
    with pytest.warns(shaken.ShakenWarning, match="no class for 'rign'"):
        new, learnt = learn(gate, decisions, reviewed)
    assert new.classes == [*CLASSES, "Red"] and learnt["added_classes"] == ["Red"]
    assert new.certified and set(new((shapes(40, 10)[0] // [1, 3, 3]).astype("u1")).label) == {
        "Red"
    }


def test_answers_that_nobody_was_asked_about_certify_nothing(gate):
    """A team corrects the queue in the table of decisions, and gives all of it as labels."""
    images, labels = shapes(500, 11)
    decisions, reviewed = week(gate, images, labels, 0.0)
    merged = dict(zip(decisions.image, decisions.label, strict=True)) | reviewed
    new, learnt = learn(gate, decisions, merged)
    assert certifying(new) == certifying(gate) and learnt["new_labels"] == len(reviewed)


def test_skipped_checks_count_as_errors_and_the_old_gate_is_advised(gate):
    decisions, reviewed = week(gate, *shapes(900, 12), 0.3)
    refused = {name: label for name, label in reviewed.items() if not decisions[int(name)].accepted}
    new, learnt = learn(gate, decisions, dict(list(refused.items())[:20]))
    assert new.to_dict()["skipped"] > 20 and learnt["keep_old"] and "Keep the old" in repr(new)


def test_a_model_that_cannot_be_trained_gets_a_fit_on_its_outputs(linear, digits):
    module = shaken.load(linear).module.eval()
    module = Wrapped(module, lambda logits: logits + 3 * torch.eye(10)[8])  # it says 8 too often
    torch.onnx.export(
        module, (as_pixels(digits[0][:2]),), "model.onnx", dynamo=False,
        input_names=["x"], dynamic_axes={"x": {0: "n"}},
    )  # fmt: skip
    images, labels = digits[0], digits[1].astype(str)
    gate = shaken.calibrate("model.onnx", (images[:500], labels[:500]), max_error=0.03)
    new, learnt = learn(gate, *week(gate, images[500:], labels[500:], 0.05))
    assert learnt["refitted"] == "score" and not Path("new/model").exists()
    assert new.to_dict()["accuracy"] > learnt["old_accuracy"] + 0.05
    assert shaken.load("new")(images[:50]).label == new(images[:50]).label


def test_the_command_finds_the_pictures_or_is_told(cli, linear, digits):
    write_folders(Path("labelled"), digits[0][:600], digits[1][:600])
    names = write_folders(Path("monday"), digits[0][600:], ["camera"] * 797)
    cli("calibrate", linear, "labelled", "--max-error", 0.03, "--out", "gate")
    cli("triage", "gate", "monday", "--labels", "none", "--out", "t/d.csv", "--report", "q.html")
    truth = dict(zip(names, digits[1][600:], strict=True))
    rows = [
        f"{row['image']},{truth[row['image']]}\n" for row in read_rows("t/d.csv") if row["asked"]
    ]
    Path("reviewed.csv").write_text("image,label\n" + "".join(rows))
    old = {path: path.read_bytes() for path in [*Path("gate").glob("*.*"), *linear.iterdir()]}
    command = ["learn", "gate", "t/d.csv", "--labels", "reviewed.csv", "--out"]
    found = cli(*command, "new", "--json")
    assert found["learnt"]["new_labels"] == len(rows) and found["learnt"]["certified_on"] > 550
    assert old == {path: path.read_bytes() for path in old}
    assert "already holds" in cli(*command, "gate", status=2)
    assert "nothing that this gate" in cli("learn", "new", *command[2:], "newer", status=2)

    # Other pictures have taken the names, and the old ones are renamed.
    shutil.move("monday", "archive")
    write_folders(Path("monday"), digits[0][:600], ["camera"] * 600)
    for at, path in enumerate(list(Path("archive").glob("*/*"))):
        path.rename(f"archive/{at}.png")
    assert "--data" in cli(*command, "again", status=2) and not Path("again").exists()
    again = cli(*command, "again", "--data", "archive", "--json")
    assert (again["learnt"], again["coverage"]) == (found["learnt"], found["coverage"])
    assert shaken.load("new").coverage == found["coverage"]


def test_images_that_were_triaged_before_are_no_fair_sample(gate):
    images, labels = shapes(500, 13)
    second, _ = learn(gate, *week(gate, images, labels), out="second")
    decisions = shaken.triage(second, images, spot_check=0.5, seed=1, progress=False)
    with pytest.warns(shaken.ShakenWarning, match="only trains"):
        third, _ = learn(second, decisions, dict(enumerate(labels)), out="third")
    assert certifying(third) <= certifying(second)


def test_a_released_gate_learns_once_it_is_shown_its_calibration():
    stored = ROOT / "tests/stored/format-1/pinned"
    gate = shaken.load(stored / "gate-free", model=network(), weights=stored / "model")
    decisions, reviewed = week(gate, *shapes(600, 14), 0.2)
    with pytest.warns(shaken.ShakenWarning, match=r"data[`=]"):
        without, _ = learn(gate, decisions, reviewed, out="without")
    assert not certifying(without) & certifying(gate)
    shown, _ = learn(gate, decisions, reviewed, data=shapes(800, 1)[0])
    assert certifying(gate) <= certifying(shown)


def test_a_new_head_is_a_logistic_regression_and_keeps_classes_without_examples(digits):
    features, codes = digits[0].reshape(-1, 64)[:600] / 255, digits[1][:600]
    weights, biases = fit_head(features, codes, np.zeros((10, 64)), np.zeros(10))
    inputs = (features - features.mean(0)) * 20 / np.sqrt(features.var(0).sum())
    inputs = np.hstack([inputs, np.ones((600, 1))])
    twin = LogisticRegression(fit_intercept=False, tol=1e-8, max_iter=3000).fit(inputs, codes)
    ours = torch.tensor(features @ weights.T + biases).softmax(1).numpy()
    assert abs(ours - twin.predict_proba(inputs)).max() < 0.01

    later, truth = digits[0].reshape(-1, 64)[600:] / 255, digits[1][600:]
    weights, biases = fit_head(later[truth != 3][:300], truth[truth != 3][:300], weights, biases)
    assert np.mean((later[truth == 3] @ weights.T + biases).argmax(1) == 3) > 0.7
