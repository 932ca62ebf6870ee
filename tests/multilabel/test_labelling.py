import re
import subprocess
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import as_people_save, read_rows
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import shaken
from shaken._multilabel.windows import filled, pool, windows

SCORES = """image,cat,dog,fox,owl,elk,hen
a/1.png,0.9,0.02,0.02,0.02,0.02,0.02
a/2.png,0.45,0.45,0.05,0.05,0,0
a/3.png,0.08,0.1,0.6,0.08,0.07,0.07
a/4.png,0.25,0.25,0.25,0.25,0.25,0.25
a/5.png,0.2,0.21,0.25,0.34,0.2,0.2
"""
TRUTH = "image,labels\na/5.png,owl\na/2.png,dog|cat\na/1.png,cat\na/3.png,fox|dog\n"


@pytest.fixture
def tables(cli):
    Path("scores.csv").write_text(SCORES)
    Path("truth.csv").write_text(TRUTH)


def test_a_grid_holds_four_classes_at_full_size(digits, tmp_path):
    made = shaken.mosaic(digits, out=tmp_path / "a", count=20, seed=1)
    for row in read_rows(made.truth):
        assert len(set(row["labels"].split("|"))) == 4
    for part in made.to_arrow().to_pylist():
        picture = np.asarray(Image.open(made.folder / part["image"]))
        tile = picture[part["top"] :, part["left"] :][:8, :8]
        assert np.array_equal(tile, digits[0][int(part["source"])])
        assert part["label"] == str(digits[1][int(part["source"])])
    again = shaken.mosaic(digits, out=tmp_path / "b", count=20, seed=1)
    assert again.to_arrow() == made.to_arrow()


def test_scatter_skew_and_disjoint_parts(digits, tmp_path):
    options = {"count": 100, "layout": "scatter", "skew": 2}
    one, other = (
        shaken.mosaic(digits, out=tmp_path / str(k), part=f"{k}/2", seed=k, **options).to_pandas()
        for k in (1, 2)
    )
    assert set(Counter(one.image).values()) == {1, 2, 3, 4}
    assert one.side.nunique() > 3
    assert one.label.value_counts().max() > 5 * one.label.value_counts().min()
    assert not set(one.source) & set(other.source)


def test_views_find_what_one_look_misses(cli):
    """The classes are colours, and the model sees only a picture's mean colour."""
    colours, labels = torch.tensor(list(product((0.0, 1.0), repeat=3))), np.arange(80) % 8
    grain = torch.rand(80, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    data = 0.8 * colours[labels, :, None, None] + 0.2 * grain, labels
    model = shaken.Classifier(lambda x: -8 * torch.cdist(x.mean((2, 3)), colours), size=16)
    sets = [shaken.mosaic(data, out=f"m{k}", count=60, part=f"{k}/2", seed=k) for k in (1, 2)]
    f1 = {}
    for views in (1, 64):
        for made in sets:
            shaken.predict(model, made, views=views, out=f"{made.folder}-{views}.csv")
        thresholds = shaken.threshold(f"m1-{views}.csv", sets[0].truth)
        found = shaken.label(f"m2-{views}.csv", rule="tuned", thresholds=thresholds, truth=sets[1])
        f1[views] = found.to_dict()["f1"]
    assert found.to_dict()["baselines"]["all_classes"]["f1"] == pytest.approx(2 / 3)
    assert f1[64] > 0.95 and f1[1] < 0.85
    with pytest.raises(shaken.ShakenError, match=r"differ from these in `views`"):
        shaken.label("m2-1.csv", rule="tuned", thresholds=thresholds)
    shaken.predict(model, sets[1], views=64, mean=0.1, std=1, out="other.csv")
    with pytest.raises(shaken.ShakenError, match="preprocessing"):
        shaken.label("other.csv", rule="tuned", thresholds=thresholds)


def test_pooled_scores_do_not_depend_on_the_other_pictures(net, digits):
    pictures = digits[0][:40].reshape(10, 16, 16)
    together = shaken.predict(net, pictures, size=8, views=40).values
    assert shaken.predict(net, pictures[7:8], size=8, views=40).values[0] == pytest.approx(
        together[7], abs=1e-4
    )


def test_the_knee_rule_and_its_statuses(cli, tables):
    Path("scores.csv").write_text(SCORES + "a/6.png,,,,\n")
    cli("label", "scores.csv", "--rule", "knee", "--out", "sets.csv")
    assert [(row["labels"], row["status"]) for row in read_rows("sets.csv")] == [
        ("cat", "ok"),
        ("cat|dog", "ok"),
        ("fox", "ok"),
        ("", "no-knee"),
        ("owl|fox", "low-top-score"),
        ("", "unreadable"),
    ]


def test_a_number_is_a_threshold_and_rows_are_joined_by_image(cli, tables):
    words = "label", "scores.csv", "--rule", 0.4, "--out", "sets.csv"
    found = cli(*words, "--truth", "truth.csv", "--json")
    assert (found["precision"], found["recall"], found["exact_match"]) == (1, 4 / 6, 0.5)
    assert found["baselines"]["top_1"]["recall"] == 4 / 6
    assert read_rows("sets.csv")[4]["status"] == "empty"


def test_threshold_feeds_the_roc_hybrid_and_tuned_rules(cli, tables):
    found = cli("threshold", "scores.csv", "truth.csv", "--out", "thresholds", "--json")
    assert {"roc", "roc_sweep", "best", "tuned"} <= set(found) and found["images"] == 4

    def sets(rule):
        cli(
            "label", "scores.csv", "--rule", rule, "--thresholds", "thresholds", "--out", "sets.csv"
        )
        return [row["labels"] for row in read_rows("sets.csv")]

    assert sets("roc") == sets(found["roc"]["score_threshold"])
    assert sets("hybrid") == sets("knee")[:3] + sets("roc")[3:]
    assert sets("tuned") == sets(found["tuned"]["threshold"])


def test_a_guarantee_that_the_data_cannot_give_exits_3(cli, tables):
    words = "threshold", "scores.csv", "truth.csv", "--out", "thresholds", "--min-precision", 0.9
    assert cli(*words, "--json", status=3)["tuned"]["guarantee"]["certified"] is False
    words = (
        "label",
        "scores.csv",
        "--rule",
        "tuned",
        "--thresholds",
        "thresholds",
        "--out",
        "sets.csv",
    )
    assert "could not certify" in cli(*words, status=2)


def test_tables_as_spreadsheets_and_other_frameworks_save_them(tables):
    expected = shaken.threshold("scores.csv", "truth.csv").to_dict()
    forms = as_people_save(SCORES), as_people_save(TRUTH)
    forms[0]["decimal commas"] = re.sub(r"0\.", "0,", SCORES.replace(",", ";"))
    for name, text in forms[0].items():
        Path("s.csv").write_bytes(text.encode())
        Path("t.csv").write_bytes(forms[1].get(name, TRUTH).encode())
        assert shaken.threshold("s.csv", "t.csv").to_dict() == expected, name
    frame = pd.read_csv("scores.csv")
    frame[::-1].to_parquet("s.parquet")
    assert shaken.threshold("s.parquet", "truth.csv").to_dict() == expected
    np.save("s.npy", frame.to_numpy()[:, 1:].astype(float))
    truth = {4: "owl", 1: ["dog", "cat"], 0: "cat", 2: "fox|dog"}
    assert shaken.threshold("s.npy", truth, classes="cat,dog,fox,owl,elk,hen").to_dict() == expected


@pytest.mark.parametrize(
    ("scores", "truth", "message"),
    [
        (SCORES.replace("0.9", "NaN"), TRUTH, "'a/1.png' the score NaN"),
        (SCORES.replace("0.9", "4.2"), TRUTH, "put logits through"),
        (SCORES.replace("0.9", "high"), TRUTH, "is no number"),
        (SCORES.replace("a/4", "a/1"), TRUTH, "two rows for 'a/1.png'"),
        (SCORES, TRUTH + "b.png,cat\n", "have no scores: 'b.png'"),
        (SCORES, TRUTH + "a/1.png,dog\n", "repeats"),
        (SCORES, TRUTH.replace("owl", "emu"), "Unknown classes in truth.csv: 'emu'"),
        (SCORES, "image,labels\na/1.png,\na/2.png,\n", "0 classes are present"),
    ],
)
def test_bad_tables_get_a_clear_answer(cli, scores, truth, message):
    Path("scores.csv").write_text(scores)
    Path("truth.csv").write_text(truth)
    assert message in cli("threshold", "scores.csv", "truth.csv", "--out", "thresholds", status=2)
    assert not Path("thresholds").exists()


def test_an_input_is_never_overwritten(cli, tables):
    for name, text in (("scores.csv", SCORES), ("truth.csv", TRUTH)):
        assert "something else" in cli(
            "label", "scores.csv", "--rule", 0.5, "--out", name, status=2
        )
        assert Path(name).read_text() == text


def test_label_answers_each_line_as_it_comes():
    command = [sys.executable, "-m", "shaken", "label", "-", "--rule", "knee", "--out", "-"]
    header, first, second, *_ = SCORES.splitlines(keepends=True)
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as live:
        for line, answer in (
            (header, "image,labels,status\n"),
            (first, "a/1.png,cat,ok\n"),
            (second, "a/2.png,cat|dog,ok\n"),
        ):
            print(line, end="", file=live.stdin, flush=True)
            assert live.stdout.readline() == answer
        live.stdin.close()
    assert live.returncode == 0


@pytest.mark.parametrize(
    "words",
    [
        "--help",
        "threshold scores.csv truth.csv --out thresholds",
        "label scores.csv --rule knee --out sets.csv",
    ],
)
def test_commands_that_only_read_tables_import_no_torch(tables, words):
    command = [sys.executable, "-X", "importtime", "-m", "shaken", *words.split()]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "typer" in imported and "torch" not in imported


@given(st.integers(2, 300), st.integers(10, 500), st.integers(10, 500))
def test_there_are_as_many_windows_as_asked_and_all_lie_inside(views, height, width):
    boxes = windows(height, width, views)
    assert boxes.shape == (views, 4) and boxes[0].tolist() == [0, 0, 1, 1]
    assert boxes.min() >= 0 and boxes.max() <= 1 + 1e-9 and (boxes[:, 2:] > boxes[:, :2]).all()


def test_pooling_keeps_what_holds_and_dims_the_parts_of_a_surer_object():
    same, apart, part = [0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1], [0, 0, 0.05, 0.05]
    boxes, seen = np.array([same] * 3 + [apart] * 3 + [part]), np.eye(5)[[0, 0, 0, 1, 2, 3, 4]]
    steady, flickering, lone = (3 / 4.2) ** 2, (1 / 4.2) ** 2, (1 / 2.2) ** 2
    expected = np.array([steady, *[flickering] * 3, lone]) / steady
    assert pool(boxes, seen, np.ones(7), exclusive=False) == pytest.approx(expected, abs=1e-4)
    second = 1 - flickering
    expected[2:] *= [second, second * (1 - flickering * second), 1 - steady]
    assert pool(boxes, seen, np.ones(7), exclusive=True) == pytest.approx(expected, abs=1e-4)


def test_a_blank_window_counts_for_little():
    grey = np.full((64, 64), 255.0)
    grey[:, :30] = np.random.default_rng(0).uniform(0, 255, (64, 30))
    boxes = np.array([[0, 0, 0.4, 0.4], [0.6, 0, 1, 0.4]])
    assert pool(boxes, np.eye(2), filled(grey, boxes), True) == pytest.approx([1, 0.1])
    assert filled(grey * 0, boxes).tolist() == [1, 1]
