"""`annotate` from end to end, with a table or a function as the reviewer."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, as_people_save, read_rows
from PIL import Image
from pinned import network, shapes

import shaken
from shaken._annotate import learning
from shaken._annotate.planner import PoolPlanner
from shaken._data.open import open_images
from shaken._train import learners
from shaken._train.inputs import Passes

pytestmark = pytest.mark.usefixtures("cli", "undrawn")

IMAGES, LABELS = shapes(900, 7)
TRUTH = {f"{at:03}.png": str(label) for at, label in enumerate(LABELS)}


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(learners, "_USUAL_STEPS", 15)


@pytest.fixture
def photos():
    Path("photos").mkdir()
    for name, image in zip(TRUTH, IMAGES, strict=True):
        Image.fromarray(image).save(f"photos/{name}")


@pytest.fixture
def annotate(shapes_model, photos):
    def run(truth=TRUTH, **options):
        run.asked = []

        def answers(names):
            run.asked += names
            return [truth.get(name) for name in names]

        options = {"model": shapes_model, "max_error": 0.08, "answers": answers} | options
        return shaken.annotate("photos", out="pool", progress=False, **options)

    return run


def error_of(rows, truth=TRUTH):
    return np.mean([row["label"] != truth[row["image"]] for row in rows if row["by"] == "model"])


def test_every_image_is_labelled_and_a_week_later_only_new_pictures_are_asked(annotate):
    Path("photos/broken.png").write_text("no image")
    found, rows = annotate(folders="sorted"), read_rows("pool/labels.csv")
    assert [row["image"] for row in rows] == list(TRUTH) and list(
        found.to_dict()["unreadable"]
    ) == ["broken.png"]
    assert sorted(annotate.asked) == [row["image"] for row in rows if row["by"] == "person"]
    assert found.certified and found.by_model > 500 and error_of(rows) <= 0.08
    assert (
        error_of(rows) * found.by_model <= found.to_dict()["most_errors"] <= 0.08 * found.by_model
    )
    for each in found.to_dict()["classes"]:
        assert each["interval"][0] <= np.sum(each["label"] == LABELS) <= each["interval"][1]
    assert {path.relative_to("sorted").as_posix() for path in Path("sorted").glob("*/*")} == {
        f"{row['label']}/{row['image']}" for row in rows
    }
    assert Path("pool/report.html").read_text("utf-8").count('<figure class="tile">') == 4 * 7
    assert annotate().to_dict() == found.to_dict() and not annotate.asked

    # Every file gets another's name, one is replaced, and one is added.
    Path("photos").rename("before")
    Path("photos").mkdir()
    moved = {name: f"{899 - at:03}.png" for at, name in enumerate(TRUTH)}
    for name in TRUTH:
        shutil.copy(f"before/{name}", f"photos/{moved[name]}")
    truth = {moved[name]: label for name, label in TRUTH.items()}
    replaced = moved[next(row["image"] for row in rows if row["by"] == "person")]
    for name, image in zip((replaced, "added.png"), shapes(2, 8)[0], strict=True):
        Image.fromarray(image).save(f"photos/{name}")
        truth[name] = "none"
    annotate(truth, folders="sorted")
    assert sorted(annotate.asked) == [replaced, "added.png"]
    again = read_rows("pool/labels.csv")
    assert all(row["label"] == truth[row["image"]] for row in again if row["by"] == "person")
    assert error_of(again, truth) == error_of(rows) and len(list(Path("sorted").glob("*/*"))) == 901


def test_many_new_pictures_get_a_new_attempt_where_that_is_cheaper(annotate):
    assert annotate(glob="[0-3]*", max_error=0.15).certified
    found = annotate(max_error=0.15)
    assert found.to_dict()["attempts"] == 2 and len(annotate.asked) < 250
    assert error_of(read_rows("pool/labels.csv")) <= 0.15


def test_an_interrupted_run_asks_nothing_twice_and_a_stricter_limit_goes_on(annotate):
    asked = []

    def tiring(names):
        if len(asked) > 120:
            raise KeyboardInterrupt
        asked.extend(names)
        return {name: TRUTH[name] for name in names}

    with pytest.raises(KeyboardInterrupt):
        annotate(answers=tiring)
    loose = annotate()
    assert not set(asked) & set(annotate.asked) and loose.by_person == len(asked + annotate.asked)
    strict = annotate(max_error=0.03)
    assert strict.by_person == loose.by_person + len(annotate.asked) > loose.by_person
    assert strict.to_dict()["most_errors"] <= 0.03 * strict.by_model


def test_the_first_model_answers_for_a_part_and_no_check_begins_before_it_has_all(
    annotate, monkeypatch
):
    rounds, passed, adopt, call = [], [], PoolPlanner.adopt, Passes.__call__

    def adopting(planner, ranking, rows):
        adopt(planner, ranking, rows)
        rounds.append((len(rows), len(planner.unranked), planner.state.attempt.is_open))

    def calling(passes, rows, *views):
        passed.extend(rows.tolist() if not rounds else [])
        return call(passes, rows, *views)

    monkeypatch.setattr(PoolPlanner, "adopt", adopting)
    monkeypatch.setattr(Passes, "__call__", calling)
    monkeypatch.setattr(learning, "_SECONDS_FOR_FIRST_ANSWERS", 1e-3)
    found = annotate()
    assert 0 < rounds[0][0] < 400 < rounds[0][1] and not rounds[0][2] and not rounds[1][1]
    assert len(passed) == len(set(passed)) < 520
    assert found.by_model > 500 and error_of(read_rows("pool/labels.csv")) <= 0.08


@pytest.mark.parametrize(
    ("images", "on_a_gpu", "size"), [(9, False, "small"), (9, True, "base"), (10**6, True, "small")]
)
def test_a_gpu_gets_a_larger_backbone_unless_the_pool_is_huge(images, on_a_gpu, size, monkeypatch):
    def load(name, options):
        raise LookupError(name)

    monkeypatch.setattr(learners, "load_backbone", load)
    pool = open_images(IMAGES[:1]).take(np.zeros(images, int))
    with pytest.raises(LookupError, match=size):
        learners._backbones(pool, learners._OF_A_GPU, on_a_gpu)


def test_a_useless_model_is_tuned_and_its_folder_knows_its_images(annotate, monkeypatch):
    monkeypatch.setattr(learners, "_USUAL_STEPS", 120)
    found = annotate(model=network(), max_error=0.15)
    assert found.to_dict()["learner"] == "the tuned network" and found.by_model > 300
    trained = shaken.load("pool/model", model=network())
    assert shaken.audit(trained, shapes(200, 3), noise="pixels:0").clean_accuracy > 0.7
    gate = shaken.calibrate(trained, (IMAGES, LABELS), max_error=0.3, passes=1)
    assert gate.to_dict()["seen_in_training"] >= 70


def test_a_model_that_cannot_be_trained_gets_a_head_on_its_outputs(annotate, shapes_model):
    found = annotate(
        model=lambda pixels: shapes_model.module.eval()(torch.as_tensor(pixels)).flip(1)
    )
    assert found.to_dict()["learner"] == "a new head" and found.by_model > 400
    assert error_of(read_rows("pool/labels.csv")) <= 0.08 and not Path("pool/model").exists()


def test_people_label_everything_where_nothing_can_be_learnt(annotate):
    noise = dict(zip(TRUTH, np.random.default_rng(0).permutation(LABELS), strict=True))
    with pytest.warns(shaken.ShakenWarning, match="people may label everything"):
        found = annotate(noise, limit=300)
    assert (found.by_person, found.by_model, found.certified) == (300, 0, False)


def test_known_labels_are_not_asked_and_a_rare_class_is_named(annotate):
    truth = TRUTH | {"000.png": "star", "001.png": "star"}
    Path("known.csv").write_text(
        "image,label\n" + "".join(f"{n},{truth[n]}\n" for n in list(truth)[:150])
    )
    found = annotate(truth, labels="known.csv")
    assert min(annotate.asked) >= "150.png" and "can't be shown to find 'star'" in " ".join(
        repr(found).split()
    )


def test_a_correction_outlasts_renames_and_a_model_never_passes_for_a_person(annotate):
    def known(name, label):
        Path("known.csv").write_text(f"image,label\n{name},{label}\n001.png,{TRUTH['001.png']}\n")
        return {"labels": "known.csv"}

    first = annotate(**known("000.png", "bar"))
    Path("photos/000.png").rename("photos/second.png")
    annotate(**known("second.png", "cross"))
    Path("photos/second.png").rename("photos/third.png")
    annotate()
    assert list(read_rows("pool/labels.csv")[-1].values())[:3] == ["third.png", "cross", "person"]
    Path("pool").rename("earlier")
    annotate(labels="earlier/labels.csv", max_error=0.05)
    assert annotate.asked and first.by_model > 500


def test_skips_widen_the_counts_and_are_asked_again(annotate):
    found = annotate(dict(list(TRUTH.items())[::2]), limit=60).to_dict()
    whole = annotate(limit=60).to_dict()
    assert found["skipped"] == len(annotate.asked) > 15 and not whole["skipped"]
    for some, every in zip(found["classes"], whole["classes"], strict=True):
        assert some["interval"][0] <= every["by_person"] <= some["interval"][1]


def test_files_that_change_meanwhile_get_no_label_from_their_past(annotate):
    def answers(names):
        for at in range(0, 900, 100) if Path("pool/model").exists() or len(asked) > 120 else ():
            Path(f"photos/{at:03}.png").write_text("no image")
        asked.extend(names)
        return [TRUTH[name] for name in names]

    asked = []
    found = annotate(answers=answers)
    assert len(found.to_dict()["unreadable"]) == 9 and len(read_rows("pool/labels.csv")) == 891


def test_a_result_is_withdrawn_while_there_is_work_again(annotate):
    annotate()
    with pytest.raises(ZeroDivisionError):
        annotate(max_error=0.01, answers=lambda names: 1 / 0)
    assert (
        not Path("pool/labels.csv").exists() and len(list(Path("pool").glob("labels.*.csv"))) == 1
    )


def test_names_that_differ_in_case_and_numbers_are_never_guessed_at(annotate):
    cased = {name: {"dot": "a", "ring": "A"}.get(label, "b") for name, label in TRUTH.items()}
    found = annotate(cased, classes="a,A,b", limit=30).to_arrow().to_pydict()
    assert found["label"] == [cased[name] for name in found["image"]]
    from_one = {name: at % 3 + 1 for at, name in enumerate(TRUTH)}
    with pytest.raises(shaken.ShakenError, match="numbered 0 to 2"):
        annotate(from_one, classes="a,A,b", limit=80)
    shutil.rmtree("pool")
    with pytest.raises(shaken.ShakenError, match="one class or two"):
        annotate(cased, model=network(), limit=30)


def test_answers_that_the_given_model_made_are_refused_whichever_model_is_checked():
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (3000, 4, 4), np.uint8)
    leads = (images[:, 0].sum(1).astype(int) - images[:, 1].sum(1) + 0.5) / 60

    def model(pixels):
        lead = 255 * (np.asarray(pixels)[:, 0, 0] - np.asarray(pixels)[:, 0, 1]).sum(1) + 0.5
        return np.outer(lead / 60, [-0.5, 0.5])

    def answers(names):
        return [str(int(leads[int(name)] > 0)) for name in names]

    with pytest.raises(shaken.ShakenError, match="the model's own answers"):
        shaken.annotate(
            images, max_error=0.01, model=model, classes="0,1", answers=answers, out="pool"
        )


def test_a_pool_of_one_class_is_certified_too(annotate):
    found = annotate(dict.fromkeys(TRUTH, "dot"))
    assert found.certified and found.by_person < 250


def test_the_command_reads_answers_as_people_save_them(cli, photos):
    model, text = ROOT / "tests/stored/format-3/model", "image,label\n"
    text += "".join(f"{name},{label.upper()}\n" for name, label in list(TRUTH.items())[1:])
    words = [
        "annotate",
        "photos",
        "--max-error",
        0.02,
        "--model",
        model,
        "--answers",
        "a.csv",
        "--limit",
        12,
    ]
    for name, saved in as_people_save(text).items():
        Path("a.csv").write_text(saved)
        found = cli(*words, "--out", name, "--json")
        assert (found["images"], found["by_person"], found["max_error"]) == (12, 12, 0.02)
        assert all(row["label"] == TRUTH[row["image"]] for row in read_rows(f"{name}/labels.csv"))
    assert "inside the data" in cli(*words, "--out", "x", "--folders", "photos/sorted", status=2)
    assert "other files" in cli(*words, "--out", "photos", status=2)
    Path("tabs/labels.csv").write_text(Path("tabs/labels.csv").read_text() + "mine,dot\n")
    assert "has been changed" in cli(*words, "--out", "tabs", status=2)


def test_without_a_model_it_starts_from_pretrained_ones(public_data):
    """Photographs of birds and of dogs, where frozen features win, and their head is saved."""
    files = sorted(public_data.glob("imagenet-500/*/*"))
    truth = {"bird": files[4:12] + files[40:50] + files[64:72], "dog": files[80:110]}
    images = [
        Image.open(file).convert("RGB").resize((112, 112))
        for kind in truth.values()
        for file in kind
    ]
    labels = [name for name, kind in truth.items() for _ in kind]
    found = shaken.annotate(
        images,
        max_error=0.3,
        answers=dict(zip(map(str, range(56)), labels, strict=True)),
        out="pool",
    )
    assert found.to_dict()["learner"] == "a new head"
    assert shaken.audit("pool/model", (images, labels), noise="pixels:0").clean_accuracy > 0.9
