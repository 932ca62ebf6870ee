"""Comparing two models, guarding one in CI, stopping early, and doubting labels."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Wrapped, read_rows, write_folders
from pinned import images_seen, shapes
from scipy import stats
from sklearn.metrics import average_precision_score

import shaken
from shaken._audit.counting import is_enough, stages
from shaken._report.result import page_of
from shaken.stats.bounds import wilson
from shaken.stats.estimate import Estimate

NEW = shapes(800, 2)
HARMS = ["dark:0.3,0.6", "blur:0.5", "pixels:0.05"]


def changed(model, change):
    module = Wrapped(copy.deepcopy(model.module), after=change)
    return shaken.Classifier(module, classes=model.classes)


@pytest.fixture(scope="module")
def baseline(shapes_model):
    return shaken.audit(shapes_model, NEW, noise=HARMS, draws=3)


def test_the_verdict_goes_by_accuracy_and_counts_what_changed(shapes_model, baseline):
    worse = changed(shapes_model, lambda logits: logits - torch.tensor([9, 0, 0, 0]))
    audit = shaken.audit(worse, NEW, like=baseline)
    compared, reverse = shaken.compare(baseline, audit), shaken.compare(audit, baseline)
    assert (compared.verdict, reverse.verdict) == ("worse", "better")
    old, new = (run.to_pandas()[:800] for run in (baseline, audit))
    was, now = old.prediction == old.label, new.prediction == new.label
    found = compared.to_dict()
    assert found["accuracies"][0]["interval"] == pytest.approx(
        stats.ttest_rel(now * 1, was * 1).confidence_interval(), abs=0.001
    )
    changes = found["changes"]
    assert changes["changed"] == np.sum(old.prediction != new.prediction)
    assert (changes["newly_wrong"], changes["newly_right"]) == (sum(was & ~now), sum(now & ~was))
    assert changes["classes"][0]["class"] == baseline.classes[0]
    assert "B is worse than A" in repr(compared)
    gallery = page_of(compared).sections[0].parts[1]
    assert gallery.strips[0][0] == "newly wrong" and len(gallery.strips[0][1]) > 20


def test_a_slight_change_leaves_the_same_model_and_without_labels_only_counted(
    shapes_model, baseline
):
    nudged = changed(shapes_model, lambda logits: logits + torch.tensor([0, 0, 0.2, 0]))
    found = shaken.audit(nudged, NEW, baseline=baseline).to_dict()["comparison"]
    assert found["verdict"] == "same" and found["changes"]["changed"] > 0
    bare = shaken.audit(nudged, NEW[0], baseline=baseline, fail_if="changed>0")
    compared = bare.to_dict()["comparison"]
    assert compared["verdict"] is None and not compared["accuracies"] and bare.failures
    assert compared["changes"]["changed"] == found["changes"]["changed"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["onnx", "quantised"])
def test_a_model_compares_with_its_export(net, digits, tmp_path, form):
    import onnxruntime

    first = shaken.audit(net, digits, limit=300, draws=3, dtype="bf16")
    if form == "onnx":
        axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "images"}}, "dynamo": False}
        torch.onnx.export(net, torch.zeros(1, 1, 8, 8), tmp_path / "net.onnx", **axes)
        export = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    else:
        export = torch.ao.quantization.quantize_dynamic(net, {torch.nn.Linear})
    criteria = ["accuracy_drop>0.02", "changed>0.02"]
    found = shaken.audit(export, digits, baseline=first, fail_if=criteria)
    compared = found.to_dict()["comparison"]
    assert found.outcome == "passed" and compared["verdict"] in ("same", "too few images to tell")
    assert [row["under"] for row in compared["accuracies"]] == ["clean", "pixels"]


def test_the_guard_fails_a_damaged_model_and_writes_markdown(cli, linear, digits_file, undrawn):
    cli("train", "linear", digits_file, "--out", "damaged", "--limit", 40, "--epochs", 3)
    cli("audit", linear, digits_file, "--out", "old", "--noise", "camera", "--limit", 500)
    guard = digits_file, "--baseline", "old", "--fail-if", "accuracy_drop>0.02", "--json"
    assert cli("audit", linear, *guard, "--out", "same")["comparison"]["verdict"] == "same"
    words = "audit", "damaged", *guard, "--fail-if", "clean_accuracy_drop>0.02", "--out", "new"
    found = cli(*words, status=3)
    assert found["images"] == 500 and found["comparison"]["verdict"] == "worse"
    assert any("clean images" in line for line in found["failures"])
    assert shaken.load("new").failures == found["failures"]
    assert "| clean |" in Path("new/summary.md").read_text("utf-8")


@pytest.mark.parametrize("accuracy", [0.5, 0.9, 0.97, 0.99])
def test_intervals_keep_their_coverage_despite_the_stopping(accuracy):
    random, held, held_by_wilson = np.random.default_rng(0), 0, 0
    for seed in range(400):
        right, taken = random.random(4000) < accuracy, []
        for rows in stages(4000, seed):
            taken = np.append(taken, right[rows])
            if is_enough([Estimate.fixed(taken)], 0.02):
                break
        low, high = Estimate.fixed(taken).interval(cautious=True)
        assert high - low <= 0.04
        held += low <= accuracy <= high
        low, high = wilson(taken.sum(), len(taken))
        held_by_wilson += low <= accuracy <= high
    assert min(held, held_by_wilson) >= 368


def test_within_takes_a_seeded_sample_that_grows_and_is_repeated(shapes_model, tmp_path, undrawn):
    data, asked = shapes(4000, 3), {"noise": HARMS, "draws": 3, "out": tmp_path}
    rough = shaken.audit(shapes_model, data, within=0.05, **asked).to_dict()["images"]
    found = shaken.audit(shapes_model, data, within=0.03, **asked)
    count = found.to_dict()["images"]
    assert rough < count < 1500
    assert all(np.ptp(result["intervals"]["accuracy"]) <= 0.06 for result in found.results)
    plain = shaken.audit(shapes_model, data, noise=HARMS, draws=3, limit=count)
    assert np.array_equal(plain.votes, found.votes)
    assert np.array_equal(shaken.audit(shapes_model, data, baseline=tmp_path).votes, found.votes)
    with pytest.warns(shaken.ShakenWarning, match=r"raise `draws`"):
        shaken.audit(shapes_model, data, noise="weights-relative:0.5", draws=3, within=0.03)


def planted(labels, share=0.05):
    random, names = np.random.default_rng(0), np.unique(labels)
    wrong = random.random(len(labels)) < share
    moved = np.searchsorted(names, labels) + random.integers(1, len(names), len(labels))
    return np.where(wrong, names[moved % len(names)], labels), wrong


def test_suspects_beat_cleanlab_on_the_same_model(shapes_model):
    from cleanlab.rank import get_label_quality_scores

    images, true = shapes(5000, 4)
    labels, wrong = planted(true)
    found = shaken.suspects(shapes_model, (images, labels))
    table = found.to_pandas()
    assert table.suspicion.is_monotonic_decreasing and len(table) == 5000
    table = table.set_index(table.image.astype(int)).sort_index()
    scores = shaken.predict(shapes_model, images)
    numbers = np.array([list(scores.classes).index(label) for label in labels])
    theirs = average_precision_score(wrong, -get_label_quality_scores(numbers, scores.values))
    assert average_precision_score(wrong, table.suspicion) > theirs + 0.01
    assert np.mean(table.suggested[wrong] == true[wrong]) > 0.85
    own = np.mean(scores.values.argmax(1) == numbers)
    assert found.to_dict()["agreement"] == pytest.approx(own, abs=0.001)
    assert np.mean(table.suggested == table.label) > own + 0.01  # which the fit would claim
    image, label, *_ = first = found[0]
    assert (image, label) == (first.image, first["label"]) == first[:2]


def test_labels_that_the_model_is_sure_of_cost_few_views(shapes_model):
    model = copy.deepcopy(shapes_model)
    seen = images_seen(model)
    found = shaken.suspects(model, shapes(1000, 4))
    assert sum(seen) < 0.7 * 1000 * (1 + len(found.to_dict()["views"]))


def test_the_command_lists_every_image_and_shows_the_suspects(cli, linear, few, digits_file):
    labels = few[1].copy()
    labels[7] = (labels[7] + 5) % 10
    paths = write_folders(Path("data"), few[0], labels)
    Path("data", paths[0]).write_text("no image")
    cli("suspects", linear, "data", "--out", "out.csv", "--report", "page.html")
    rows = read_rows("out.csv")
    assert list(rows[0].values())[:3] == [paths[7], str(labels[7]), str(few[1][7])]
    assert list(rows[-1].items())[2:] == [("suggested", ""), ("suspicion", "")] and len(rows) == 60
    assert f"looks like “{few[1][7]}”" in Path("page.html").read_text("utf-8")
    words = "suspects", linear, digits_file, "--out", "out.csv", "--labels", "none"
    assert "no labels" in cli(*words, status=2)


def test_a_label_outside_the_likeliest_classes_is_still_ranked():
    logits = np.random.default_rng(0).random((50, 1, 6, 6), np.float32)
    labels = logits.reshape(50, -1).argsort(1)[np.arange(50), np.arange(50) % 36]
    found = shaken.suspects(lambda x: 5 * x.flatten(1), (logits, labels))
    chances = torch.tensor(5 * logits).flatten(1).softmax(1)[np.arange(50), labels]
    assert stats.spearmanr([chances[int(row.image)] for row in found], range(50))[0] > 0.98


def test_the_suspects_page_holds_every_label_in_the_models_words(linear, few, tmp_path):
    labels, names = few[1].copy(), list("abcdefghij")
    labels[::6] = (labels[::6] + 5) % 10
    paths = write_folders(tmp_path, few[0], labels)
    found = shaken.suspects(linear, tmp_path, limit=50, classes=names)
    queue = page_of(found).queue
    assert len(found) == 50 and 0 < len(queue.images) < 20
    assert queue.labels == {path: names[label] for path, label in zip(paths, labels, strict=True)}
