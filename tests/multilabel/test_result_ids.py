"""A perfect detector is rated as perfect however it numbers things, or else it is refused."""

import json
from pathlib import Path

import numpy as np
import pytest

import shaken

NAMES = ["cat", "dog", "fox", "owl"]
BOX = "0.5 0.5 0.1 0.1"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def results(pairs, **more):
    found = [{"image_id": image, "category_id": kind, "score": 0.9} for image, kind in pairs]
    for field, values in more.items():
        found = [each | {field: value} for each, value in zip(found, values, strict=True)]
    return write("found.json", found)


def coco(categories, objects):
    """`objects` are (image id, file name, category id)."""
    content = {
        "categories": [{"id": at, "name": name} for at, name in categories.items()],
        "images": [{"id": at, "file_name": name} for at, name, _ in objects],
        "annotations": [{"image_id": at, "category_id": kind} for at, _, kind in objects],
    }
    return write("truth.json", content)


def yolo(names=NAMES, **splits):
    """Each split has its pictures' classes by their numbers."""
    for split, kinds in splits.items():
        for at, kind in kinds.items():
            write(f"images/{split}/{at}.jpg", "")
            if kind is not None:
                write(f"labels/{split}/{at}.txt", f"{kind} {BOX}")
    return write("data.yaml", {"names": names} | {split: f"images/{split}" for split in splits})


def rated(scores, truth, **options):
    figures = shaken.label(scores, rule=0.5, truth=truth, **options).to_dict()
    return figures["precision"], figures["recall"], figures["labelled"]


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("offset", [0, 100], ids=["the same file names", "other file names"])
@pytest.mark.parametrize("split", ["train", "val"])
def test_results_for_one_split_of_a_yolo_set(start, offset, split):
    splits = {
        "train": {at + offset: 1 + at // 2 % 2 for at in range(12)},
        "val": {at: 1 + at % 2 for at in range(12)},
    }
    found = results((at, kind + start) for at, kind in splits[split].items())
    assert rated(found, yolo(**splits)) == (1, 1, 12)


def test_cocos_ids_for_its_80_classes():
    truth = yolo([f"class {at}" for at in range(80)], val={1: 0, 2: 11, 3: 24, 4: 60})
    assert rated(results([(1, 1), (2, 13), (3, 27), (4, 67)]), truth) == (1, 1, 4)


def test_thresholds_remember_how_the_ids_count():
    kinds = {at: 1 + at % 2 for at in range(12)}
    found = results((at, kind + 1) for at, kind in kinds.items())
    thresholds = shaken.threshold(found, yolo(val=kinds))
    assert shaken.label(results([(7, 2)]), rule=0.5, thresholds=thresholds).labels == [["dog"]]


def test_ids_that_nothing_settles_are_refused_until_they_are_named():
    truth, found = yolo(val={1: 0, 2: 1}), results([(1, 1), (2, 1)])
    with pytest.raises(shaken.ShakenError, match=r"from 1.*classes[`=]"):
        rated(found, truth)
    assert rated(found, truth, classes={1: "cat", 2: "dog"}) == (0.5, 0.5, 2)


def test_a_weak_detectors_ids_are_not_misread():
    """It is right half the time and never names the first or last class, so both counts fit."""
    random, outcomes = np.random.default_rng(0), []
    kinds = random.integers(1, 5, 100)
    truth = yolo([*NAMES, "elk", "eel"], val=dict(enumerate(kinds.tolist())))
    for start in [0, 1] * 10:
        said = np.where(random.random(100) < 0.5, kinds, random.integers(1, 5, 100))
        found = results(enumerate((said + start).tolist()))
        outcomes.append(rated(found, truth)[0] == pytest.approx(np.mean(said == kinds)))
    assert all(outcomes)


@pytest.mark.parametrize("shift", [0, -1])
def test_a_parent_category_may_be_counted_or_not(shift):
    objects = [(at, f"p{at}.jpg", 1 + at % 3) for at in range(9)]
    truth = coco(dict(enumerate(["animals", *NAMES])), objects)
    assert rated(results((at, kind + shift) for at, _, kind in objects), truth) == (1, 1, 9)


@pytest.mark.parametrize("by", ["id", "number", "number and file_name"])
def test_image_ids_against_numbered_file_names(by):
    objects = [(at, f"{(at + 1) % 9}.jpg", 1 + at % 4) for at in range(9)]
    pairs = [(at if by == "id" else int(name[:-4]), kind) for at, name, kind in objects]
    files = {"file_name": [name for _, name, _ in objects]} if "file_name" in by else {}
    assert rated(results(pairs, **files), coco(dict(enumerate(NAMES, 1)), objects)) == (1, 1, 9)


def test_a_coco_truth_for_a_sample_takes_no_other_image_by_its_file_name():
    truth = coco(dict(enumerate(NAMES, 1)), [(1, "3.jpg", 1), (2, "8.jpg", 2)])
    assert rated(results([(1, 1), (2, 2), (3, 4)]), truth) == (1, 1, 2)


def test_equal_file_names_in_two_folders():
    seen = {"north/a.jpg": "cat", "south/a.jpg": "dog", "north/b.jpg": "dog"}
    found = results(seen.items())
    sets = shaken.label(found, rule=0.5, truth={"north/a.jpg": "cat", "north/b.jpg": "dog"})
    assert dict(zip(sets.images, sets.labels, strict=True)) == {i: [c] for i, c in seen.items()}
    with pytest.raises(shaken.ShakenError, match=r"north/a.jpg', 'south/a.jpg"):
        rated(found, {"a.jpg": "cat", "b.jpg": "dog"})
    truth = coco({1: "cat", 2: "dog"}, [(1, "north/a.jpg", 1), (2, "south/a.jpg", 2)])
    assert rated(results([(1, 1), (2, 2)], file_name=["a.jpg"] * 2), truth) == (1, 1, 2)
    with pytest.raises(shaken.ShakenError, match="folder into its file_name"):
        rated(found, coco({1: "cat", 2: "dog"}, [(1, "a.jpg", 1), (2, "a.jpg", 2)]))


def test_blank_lines_among_the_names():
    names = write("names.txt", "cat\n\ndog\nfox\nowl\n\n")
    for dog in (1, 2):
        found = results([("a", 0), ("b", dog), ("c", dog)])
        assert rated(found, {"a": "cat", "b": "dog", "c": "dog"}, classes=names) == (1, 1, 3)
    with pytest.raises(shaken.ShakenError, match="blank lines"):
        shaken.label(found, rule=0.5, classes=names)
    last = shaken.label(results([("a", 0), ("b", 4)]), rule=0.5, classes=names)
    assert last.labels == [["cat"], ["owl"]]


def test_yolo_labels_beside_their_pictures_and_a_split_without_any():
    scores = write("scores.csv", "image,cat,dog\nval/1.jpg,1,0\nval/2.jpg,0,1\ntest/3.jpg,1,0\n")
    truth = yolo(val={1: 0, 2: None}, test={3: None})
    write("images/val/1.txt", "a caption")
    write("images/val/2.txt", f"1 {BOX}")
    assert rated(scores, truth) == (1, 1, 2)
    write("images/val/1.txt", f"1 {BOX}")
    with pytest.raises(shaken.ShakenError, match="Which label file"):
        rated(scores, truth)


def test_a_difficult_object_is_neither_a_hit_nor_a_miss():
    for at, flags in enumerate([[1], [1], [1, 0], [0], []]):
        dogs = [f"<object><name>dog</name><difficult>{f}</difficult></object>" for f in flags]
        cat = "<object><name>cat</name></object>" * (at < 3)
        write(f"voc/{at}.xml", f"<annotation>{cat}{''.join(dogs)}</annotation>")
    rows = ["0,0.9,0.9", "1,0.9,0.1", "2,0.9,0.9", "3,0.1,0.9", "4,0.1,0.1"]
    scores = write("scores.csv", "\n".join(["image,cat,dog", *rows]))
    assert rated(scores, "voc") == (1, 1, 5)
    thresholds = shaken.threshold(scores, "voc")
    assert (
        shaken.label(scores, rule="tuned", thresholds=thresholds, truth="voc").to_dict()["f1"] == 1
    )
