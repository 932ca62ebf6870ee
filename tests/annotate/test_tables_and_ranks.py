"""`annotate` from saved predictions, and with a taxonomy."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from helpers import read_rows
from pinned import shapes
from scipy.special import softmax

import shaken
from shaken._annotate import annotate as module
from shaken._annotate.ranks import PoolRanks
from shaken._annotate.selection import ErrorCurve
from shaken._labels.ledger import open_to_write
from shaken._review.queue import ReviewQueue
from shaken._train import learners

pytestmark = pytest.mark.usefixtures("cli", "undrawn")

CLASSES = np.array(["ant", "bee", "cat", "dog", "elm", "fir"])
KINDS = dict(zip(CLASSES, np.repeat(["insect", "pet", "tree"], 2).tolist(), strict=True))
TREE = pa.table({"label": list(KINDS), "kind": list(KINDS.values())})


def scores(count, seed=0):
    """Calibrated ones and the truth. The kind is nearly always clear, and the class often not."""
    random = np.random.default_rng(seed)
    logits = random.normal(0, 2, (count, 6))
    logits += 9 * (np.arange(6) // 2 == random.integers(3, size=(count, 1)))
    return softmax(logits, 1), CLASSES[(logits + random.gumbel(size=logits.shape)).argmax(1)]


def table_of(probabilities, classes=CLASSES):
    names = list(map(str, range(len(probabilities))))
    return pa.table({"image": names, **dict(zip(classes, probabilities.T, strict=True))})


def annotate(table, truth, out="pool", data=None, **options):
    answers = {str(at): label for at, label in enumerate(truth)}
    options = {"max_error": 0.1, "progress": False} | options
    data = table if data is None else data
    return shaken.annotate(data, model=table, answers=answers, out=out, **options)


def errors(found, truth):
    """Of the model's labels, at each rank."""
    wrong = {}
    for row in found.to_arrow().to_pylist():
        label = truth[int(row["image"])]
        if row["by"] == "model":
            right = label if row["rank"] == "label" else KINDS.get(label, label)
            wrong.setdefault(row["rank"], []).append(row["label"] != right)
    return {rank: np.mean(each) for rank, each in wrong.items()}


def test_a_table_of_confidences_needs_neither_pictures_nor_torch(cli):
    probabilities, truth = scores(1200)
    columns = {"prediction": CLASSES[probabilities.argmax(1)], "label": truth}
    columns["confidence"] = pa.array(100 * probabilities.max(1), mask=np.arange(1200) < 25)
    pyarrow.csv.write_csv(pa.table({"image": np.arange(1200), **columns}), "p.csv")
    script = """import shaken, sys
shaken.annotate("p.csv", model="p.csv", answers="p.csv", max_error=0.2, out="pool")
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
    rows = read_rows("pool/labels.csv")
    by_model = [row["label"] != truth[int(row["image"])] for row in rows if row["by"] == "model"]
    assert len(by_model) > 500 and np.mean(by_model) <= 0.2
    assert {row["by"] for row in rows[:25]} == {"person"}  # they have no answer
    words = ["annotate", "p.csv", "--model", "p.csv", "--max-error", 0.2, "--out", "pool"]
    assert cli(*words, "--answers", "p.csv", "--json")["by_model"] == len(by_model)
    assert "no pictures" in cli(*words, status=2)
    assert "needs the model itself" in cli(*words, "--size", 32, status=2)


def test_labels_outlast_new_scores_and_the_tables_own_answers_are_refused():
    probabilities, truth = scores(1000)
    few = annotate(table_of(probabilities[:30] ** 2), truth, max_error=0.05)
    found = annotate(table_of(probabilities), truth, max_error=0.25)
    assert not few.by_model and found.by_model > 400 and errors(found, truth)["label"] <= 0.25
    assert set(found.to_arrow()["by"].to_pylist()[:30]) == {"person"}
    with pytest.raises(shaken.ShakenError, match="the model's own answers"):
        annotate(table_of(probabilities), CLASSES[probabilities.argmax(1)], out="copied")


@pytest.mark.parametrize("is_good", [True, False])
def test_with_pictures_a_network_takes_over_only_from_poor_predictions(is_good, monkeypatch):
    monkeypatch.setattr(learners, "load_backbone", None)  # nothing is downloaded
    monkeypatch.setattr(learners, "_USUAL_STEPS", 60)
    images, truth = shapes(700, 7)
    classes, random = np.unique(truth), np.random.default_rng(0)
    logits = 5 * is_good * (truth[:, None] == classes) + random.normal(size=(700, 4))
    found = annotate(table_of(logits, classes), truth, data=images, max_error=0.25)
    learner = "the saved predictions" if is_good else "the tuned network"
    assert found.to_dict()["learner"] == learner and found.by_model > 200
    assert errors(found, truth)["label"] <= 0.25 and Path("pool/model").exists() != is_good
    if not is_good:
        assert shaken.audit("pool/model", shapes(200, 3), noise="pixels:0").clean_accuracy > 0.6


def test_a_coarser_class_saves_labels_and_each_rank_keeps_the_limit():
    probabilities, truth = scores(2000)
    table = table_of(probabilities)
    flat, found = annotate(table, truth, out="flat"), annotate(table, truth, taxonomy=TREE)
    ranks = found.to_dict()["ranks"]
    assert found.by_person < flat.by_person / 2 and min(ranks["label"], ranks["kind"]) > 300
    assert max(errors(found, truth).values()) <= 0.1 and "'kind'" in repr(found)
    assert list(read_rows("pool/labels.csv")[0])[-1] == "rank"
    for each in found.to_dict()["classes"]:
        count = sum(each["label"] in (label, KINDS[label]) for label in truth)
        assert each["interval"][0] <= count <= each["interval"][1]

    # The checks say nothing of another tree.
    other = TREE.set_column(1, "kind", [["insect", "pet", "pet", "tree", "tree", "insect"]])
    assert annotate(table, truth, taxonomy=TREE).to_dict() == found.to_dict()
    assert annotate(table, truth, taxonomy=other).by_person > found.by_person + 500


@pytest.mark.parametrize("rank", ["label", "kind"])
def test_right_answers_at_one_rank_hide_no_errors_at_the_other(rank, monkeypatch):
    """Sure errors are just over the limit at one rank, and all answers together are under it."""
    monkeypatch.setattr(module, "open_to_write", lambda _, more: open_to_write(":memory:", more))
    # Whatever the checks show, the sure answers stay fine and the others coarse.
    placed, curve = PoolRanks.placed, ErrorCurve(0, 1, 0)
    monkeypatch.setattr(PoolRanks, "placed", lambda *given: placed(*given[:4], [curve] * 2, 0.2))
    rows = np.arange(800)
    is_fine = rows < 400
    probabilities = np.where(is_fine[:, None], [0.9999, 0.0001], [0.5001, 0.4999])
    table = table_of(np.pad(probabilities, [(0, 0), (0, 4)]))
    truth = np.where(is_fine | (rows % 2 == 0), "ant", "bee").astype(object)
    # A person's coarse label counts against a finer answer.
    truth[(rows % 4 == 0) & (is_fine == (rank == "label"))] = "insect" if rank == "label" else "cat"
    false = 0
    for seed in range(4):
        found = annotate(table, truth, f"pool-{seed}", taxonomy=TREE, max_error=0.2, seed=seed)
        false += max(errors(found, truth).values()) > 0.2
        assert found.by_model > 50
    assert false <= 1


def test_the_page_offers_no_coarser_class_that_would_give_the_answer_away(monkeypatch):
    offered, pictures_for = [], ReviewQueue.pictures_for

    def recording(queue, tab):
        offered.extend(found := pictures_for(queue, tab))
        return found

    monkeypatch.setattr(ReviewQueue, "pictures_for", recording)
    probabilities, truth = scores(500)
    found = annotate(table_of(probabilities), truth, taxonomy=TREE, max_error=0.2)
    assert found.to_dict()["ranks"]["kind"] and {len(each.choices) for each in offered} == {5}
    assert {name for each in offered for name in each.choices} == set(CLASSES)


def test_a_model_learns_from_fine_and_coarse_labels_and_a_stray_class_is_refused(shapes_model):
    images, truth = shapes(600, 7)
    kinds = ["straight", "straight", "round", "round"]
    tree = pa.table({"label": ["bar", "cross", "dot", "ring"], "kind": kinds})
    truth = np.where(np.isin(truth, ["dot", "ring"]), "round", truth)
    options = {"max_error": 0.2, "model": shapes_model, "taxonomy": tree, "progress": False}
    answers = {str(at): label for at, label in enumerate(truth)}
    found = shaken.annotate(images, answers=answers, out="pool", **options)
    assert found.to_dict()["ranks"]["kind"] > 150 and found.by_model > 300
    with pytest.raises(shaken.ShakenError, match="lacks 'star'"):
        shaken.annotate(images, answers=lambda names: ["star"] * len(names), out="b", **options)
    with pytest.raises(shaken.ShakenError, match="lacks 'star'"):
        shaken.annotate(images, classes="bar,star", answers=answers, out="c", **options)
