"""Truth and detectors' scores as people have them, and what is said of few or odd scores."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import as_people_save, read_rows
from PIL import Image
from sklearn.metrics import f1_score

import shaken
from shaken._multilabel.tuning import class_thresholds, shared_thresholds

NAMES = ["cat", "dog", "no", "person"]  # YAML would read "no" as false; no score is for a person
RANDOM = np.random.default_rng(0)
PRESENT = (RANDOM.random((40, 4)) < 0.4) & (np.arange(40) > 2)[:, None]
SCORES = (0.35 * PRESENT + 0.6 * RANDOM.random((40, 4)))[:, :3].round(4)
IMAGES = [f"{row + 1:05}.jpg" for row in range(40)]
OBJECTS = np.argwhere(PRESENT).tolist()


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, newline="")
    return path


def table(header, values):
    rows = [",".join([image, *map(str, row)]) for image, row in zip(IMAGES, values, strict=True)]
    return "\n".join([",".join(["image", *header]), *rows]) + "\n"


def yolo():
    Path("set/images/val").mkdir(parents=True)
    for image, own in zip(IMAGES, PRESENT, strict=True):
        Image.new("RGB", (8, 8)).save(f"set/images/val/{image}")
        if own.any():
            lines = [f"{at} 0.5 0.5 0.2 0.2" for at in np.flatnonzero(own)]
            write(f"set/labels/val/{image[:-4]}.txt", "\n".join(lines * 2))
    write("set/data.yaml", f"path: /gone\nval: images/val\nnames: [{', '.join(NAMES)}]\n")
    return "set"


def coco():
    annotations = {
        "images": [{"id": 7 * row, "file_name": image} for row, image in enumerate(IMAGES)],
        "categories": [{"id": 9 - 2 * at, "name": name} for at, name in enumerate(NAMES)],
        "annotations": [{"image_id": 7 * row, "category_id": 9 - 2 * at} for row, at in OBJECTS],
    }
    return write("instances.json", json.dumps(annotations))


def voc():
    part = "<part><name>hand</name></part>"
    for image, own in zip(IMAGES, PRESENT, strict=True):
        objects = [f"<object><name>{name}</name>{part}</object>" for name in np.array(NAMES)[own]]
        write(f"voc/Annotations/{image[:-4]}.xml", f"<annotation>{''.join(objects)}</annotation>")
    return "voc"


def one_hot():
    return write("truth.csv", table(NAMES, PRESENT.astype(int)))


@pytest.fixture
def scores(cli):
    return write("scores.csv", table(NAMES[:3], SCORES))


@pytest.mark.parametrize("truth", [yolo, coco, voc, one_hot])
def test_every_form_of_truth_gives_scikit_learns_f1(cli, scores, truth):
    found = cli("label", scores, "--rule", "0.5", "--truth", truth(), "--out", "s.csv", "--json")
    assert found["f1"] == pytest.approx(f1_score(PRESENT[:, :3], SCORES >= 0.5, average="micro"))
    assert found["labelled"] == 40 and found["unnamed_classes"] == {"person": PRESENT[:, 3].sum()}


def test_a_one_hot_table_as_people_save_it(scores):
    clean = shaken.label(scores, rule=0.5, truth=one_hot()).to_dict()
    text = table(NAMES, PRESENT.astype(int))
    for saved in (
        *as_people_save(text).values(),
        table(NAMES, PRESENT),
        table(NAMES, PRESENT * 1.0),
    ):
        assert shaken.label(scores, rule=0.5, truth=write("truth.csv", saved)).to_dict() == clean


@pytest.mark.parametrize(
    ("truth", "file", "text", "message"),
    [
        (yolo, "set/labels/val/00001.txt", "7 0.5 0.5 0.1 0.1", "class 7"),
        (yolo, "set/data.yaml", "val: images/val", "names"),
        (yolo, "set/data.yaml", "val: a\nval: b\nnames: [cat]", "both 'a' and 'b'"),
        (yolo, "set/data.yaml", "val: a\nval: a\nnames: {0: cat, 0: dog}", "'cat' and 'dog'"),
        (coco, "instances.json", "{}", "COCO annotations"),
        (voc, "voc/Annotations/00001.xml", "<annotation>", "00001.xml"),
        (one_hot, "truth.csv", "image,cat,dog\n00001.jpg,1,2", "line 2"),
        (one_hot, "truth.csv", "image,owl,elk\n00001.jpg,1,0", "--class-map"),
    ],
)
def test_a_broken_truth_is_named(cli, scores, truth, file, text, message):
    path = truth()
    write(file, text)
    assert message in cli("threshold", scores, path, "--out", "thresholds", status=2)


def test_a_detectors_results_count_at_each_classs_best_box(cli, undrawn):
    kept = np.where(SCORES > 0.3, SCORES, 0) * (np.arange(40) != 5)[:, None]
    results = [
        {"image_id": 7 * row, "category_id": 9 - 2 * at, "bbox": [0, 0, 1, 1], "score": score}
        for row, at in np.argwhere(kept).tolist()
        for score in (kept[row, at] / 2, kept[row, at], 0.01)
    ]
    detected, truth = write("results.json", json.dumps(results)), coco()
    plain = write("plain.csv", table(NAMES, np.pad(kept, [(0, 0), (0, 1)])))
    ours, expected = (shaken.threshold(each, truth).to_dict() for each in (detected, plain))
    assert ours["tuned"] == expected["tuned"] and ours["images"] == 40
    cli("threshold", detected, truth, "--out", "thresholds")
    cli("label", detected, "--rule", "tuned", "--thresholds", "thresholds", "--out", "sets.csv")
    assert {"cat", "dog"} <= {row["labels"] for row in read_rows("sets.csv")}


def test_a_knee_that_names_dozens_is_not_ok():
    long_tail = np.concatenate([[0.4], np.linspace(0.3, 0.1, 39), np.zeros(960)])
    clear = np.concatenate([[0.5, 0.4], np.zeros(998)])
    found = shaken.label(np.stack([long_tail, clear]), rule="knee").to_pandas()
    assert found.status.tolist() == ["too-many", "ok"]


def test_a_rare_classs_threshold_stays_nearer_the_shared_one():
    def distance(pictures):
        present = np.zeros((400, 3), bool)
        present[:200, :2], present[:pictures, 2] = True, True
        scores = np.where(present, [0.9, 0.9, 0.1], [0.3, 0.3, 0.02])
        shared = shared_thresholds(scores, present)
        return abs(class_thresholds(scores, present, shared) - shared)[2]

    assert 0 == distance(2) < distance(5) < distance(20) < distance(40) == distance(80)


@pytest.mark.parametrize("listing", ["images", "categories"])
def test_coco_files_joined_without_renumbering_are_refused(scores, listing):
    truth = json.loads(Path(coco()).read_text())
    first, second = truth[listing][:2]
    truth[listing].append(second | {"id": first["id"]})
    with pytest.raises(shaken.ShakenError, match="its own id"):
        shaken.label(scores, rule=0.5, truth=write("joined.json", json.dumps(truth)))
