"""Images without a label, classes that the model lacks, and a gate's answers given as labels."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shaken import ShakenError
from shaken._data.classes import NO_LABEL, Classes, ClassMismatch, match_sample
from shaken._data.images import Labels
from shaken._data.open import DataOptions
from shaken.stats.votes import NO_CLASS

pytestmark = pytest.mark.filterwarnings("error::shaken.ShakenWarning")


@pytest.fixture(autouse=True)
def four_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    for name in "abcd":
        Image.new("L", (4, 4)).save(f"set/{name}.png")


def kept(data="set", **options):
    """Each image's label, or whether it was skipped or never mentioned."""
    images = DataOptions(keeps_unlabelled=True, **options).open(data)
    labels = images.labels
    return {
        image: labels.names[code] if code >= 0 else "skipped" if skipped else "unmentioned"
        for image, code, skipped in zip(images.ids, labels.codes, labels.skipped, strict=True)
    }


@pytest.mark.parametrize("table", ["truth.csv", "set/metadata.csv"])
def test_a_table_tells_skipped_images_from_unmentioned_ones(table):
    Path(table).write_text("image,label\nd.png,-1\nb.png,cat\na.png,\n")
    options = {"labels": table} if table == "truth.csv" else {}
    whole = {"a.png": "skipped", "b.png": "cat", "c.png": "unmentioned", "d.png": "skipped"}
    assert kept(**options) == whole
    for seed in range(4):
        some = kept(**options, limit=3, seed=seed)
        assert len(some) == 3
        assert some.items() <= whole.items()


def test_numbers_as_pandas_writes_them_beside_gaps():
    Path("truth.csv").write_text("image,label\na,0.0\nb,\nc,2.0\nd,-1.0\n")
    assert list(kept(labels="truth.csv").values()) == ["0", "skipped", "2", "skipped"]


def test_another_splits_images_are_not_unlabelled():
    Path("truth.csv").write_text("image,label,split\na,cat,train\nb,dog,test\nc,,test\n")
    assert kept(labels="truth.csv") == {"b.png": "dog", "c.png": "skipped", "d.png": "unmentioned"}


def test_loose_images_beside_class_folders_are_unmentioned():
    Path("set/cat").mkdir()
    Path("set/a.png").rename("set/cat/a.png")
    assert list(kept().values()) == ["unmentioned"] * 2 + ["cat", "unmentioned"]


def test_a_cancelled_task_is_skipped():
    result = [{"value": {"choices": ["cat"]}}]
    tasks = [
        {"data": {"image": name}, "annotations": [{"result": result, "was_cancelled": cancelled}]}
        for name, cancelled in (("a.png", False), ("b.png", True))
    ]
    Path("export.json").write_text(json.dumps(tasks))
    assert list(kept(labels="export.json").values()) == ["cat", "skipped", *["unmentioned"] * 2]


@pytest.mark.parametrize("gap", [-1, None, np.nan])
def test_gaps_among_labels_in_python(gap):
    array = np.array([0, gap, 2, 0])
    for labels in (array, list(array), list(array.astype(np.float32))):
        data = np.zeros((4, 1, 4, 4), np.uint8), labels
        assert list(kept(data).values()) == ["0", "skipped", "2", "0"]


def test_a_gates_answers_are_no_labels():
    Path("decisions.csv").write_text("image,label,p_correct,accepted,truth\na.png,cat,1,True,dog\n")
    for column in (None, "Label"):
        with pytest.raises(ShakenError, match=r"gate's own answer.*label_column[`=]"):
            kept(labels="decisions.csv", label_column=column)
    assert kept(labels="decisions.csv", label_column="truth")["a.png"] == "dog"


@pytest.mark.parametrize(
    ("known", "stranger", "classes"),
    [
        (["cat", "dog"], "owl", ["cat", "dog"]),
        (["0", "1"], "owl", ["cat", "dog"]),
        (["0", "1"], "owl", None),
        (["0", "1"], "7", None),
        (["3", "5"], "0", ["3", "5"]),
    ],
)
def test_a_few_images_of_a_class_that_the_model_lacks(known, stranger, classes):
    classes = classes and Classes.named(classes)
    matched = match_sample(Labels.of([*known * 10, stranger, "", "none"]), classes, 2)
    assert matched.targets.tolist() == [*[0, 1] * 10, NO_CLASS, NO_LABEL, NO_CLASS]
    assert matched.unknown == {stranger: 1}
    with pytest.raises(ClassMismatch):
        match_sample(Labels.of([*known * 10, *[stranger] * 3]), classes, 2)


def test_as_many_classes_as_the_model_has_but_one_of_them_another():
    classes = Classes.named(["cat", "dog", "fox"])
    matched = match_sample(Labels.of([*["dog", "cat"] * 10, "owl"]), classes, 3)
    assert matched.targets.tolist() == [*[1, 0] * 10, NO_CLASS]
    assert matched.unknown == {"owl": 1}
    with pytest.raises(ClassMismatch, match="no class named '20'"):
        match_sample(Labels.of(range(1, 21)), Classes.numbered(20), 20)


def test_labels_that_count_from_one_are_still_refused():
    with pytest.raises(ClassMismatch, match="numbered 0 to 19"):
        match_sample(Labels.of([*range(1, 10), *range(11, 21)]), None, 20)
