"""The review queue, in a browser and in Label Studio's files."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import opened, read_rows
from PIL import Image
from pinned import shapes
from scipy import stats

import shaken
from shaken._review.verdicts import read_reviews

CLASSES = ["</script><script>alert(1)", "=1+1", 'a,"b"', "Ünï_猫 <img src=x onerror=alert(1)>"]
FILES = ["<b>&amp;", "=cmd()", "-2", 'x,"y"', "__proto__", "'+q", "猫 $x$", "<!--"]
NEW = shapes(200, 2)


@pytest.fixture(scope="module")
def gate(shapes_model):
    names = dict(zip(shapes_model._as_loaded.classes.ids, CLASSES, strict=True))
    images, labels = shapes(600, 1)
    model = shaken.Classifier(shapes_model.module, classes=CLASSES)
    return shaken.calibrate(model, (images, [names[n] for n in labels]), max_error=0.04, passes=1)


@pytest.fixture
def batch(cli, gate):
    Path("new").mkdir()
    for at, image in enumerate(NEW[0]):
        Image.fromarray(image).save(f"new/{FILES[at % 8]}{at}.png")
    Path("new/broken.png").write_text("no image")
    asked = {"report": "queue.html", "tasks": "tasks.json", "spot_check": 0.2}
    return shaken.triage(gate, "new", out="out.csv", **asked)


def queue_in(path):
    return json.loads(re.search('id="queue">(.*?)</script>', Path(path).read_text("utf-8"))[1])


def export(page):
    with page.expect_download() as download:
        page.click("#export")
    download.value.save_as(download.value.suggested_filename)
    return read_reviews("REVIEWED.csv")[0]


def test_spot_checks_are_a_repeatable_draw_that_ignores_the_score(fresh_gate):
    images = shapes(6000, 3)[0]
    found = shaken.triage(fresh_gate, images, spot_check=0.1)
    drawn, chances = found.spot_check[found.accepted], found.p_correct[found.accepted]
    assert not found.spot_check[~found.accepted].any()
    assert stats.binomtest(drawn.sum(), len(drawn), 0.1).pvalue > 0.01
    assert stats.ks_2samp(chances[drawn], chances[~drawn]).pvalue > 0.01
    again = shaken.triage(fresh_gate, images[:500], spot_check=0.1, batch_size=7)
    assert np.array_equal(again.spot_check, found.spot_check[:500])
    other = shaken.triage(fresh_gate, images[:500], spot_check=0.1, seed=1)
    assert not np.array_equal(other.spot_check, again.spot_check)
    with pytest.raises(shaken.ShakenError, match="between 0 and 1"):
        fresh_gate(images[0], spot_check=2)


def test_nothing_in_the_queue_marks_a_spot_check(batch):
    queued, by_name = queue_in("queue.html")["images"], {d.image: d for d in batch}
    assert {q["image"] for q in queued} == {d.image for d in batch if d.spot_check or d.reason}
    queued = [q for q in queued if q["image"] != "broken.png"]
    assert {(*sorted(q), len(q["choices"])) for q in queued} == {("choices", "image", "jpeg", 3)}
    assert all(CLASSES[q["choices"][0]] == by_name[q["image"]].label for q in queued)
    marks = [by_name[q["image"]].spot_check for q in queued]
    assert abs(stats.spearmanr(marks, range(len(marks)))[0]) < 0.35


def test_a_reviewer_decides_undoes_searches_reloads_and_exports(browser, gate, batch):
    expected = {}
    with opened(browser, "queue.html") as page:

        def name():
            return page.text_content("#name")

        def decide(label, *keys):
            expected[name()] = label
            for key in keys:
                page.keyboard.press(key)

        assert page.locator("#picture").bounding_box()["height"] > 400
        decide(page.text_content("#choices button:nth-child(2) bdi"), "2")
        decide("none", "n")
        decide(CLASSES[3], "/", "u", "n", "i", "Enter")
        mistaken = name()
        page.keyboard.press("1")
        assert name() != mistaken
        page.keyboard.press("u")
        assert name() == mistaken
        page.keyboard.press("s")
        decide(page.text_content("#choices button bdi"))
        page.click("#choices button")
        page.reload()
        assert name() == mistaken and page.text_content("#progress").startswith("4 of")
        assert "4 verdicts are not yet exported" in page.text_content("#unexported")
        assert export(page) == expected and not page.text_content("#unexported")
        assert [row["label"] for row in read_rows("REVIEWED.csv")].count("") == 1  # the skipped
        page.keyboard.press("Backspace")
        assert "1 verdict is not yet" in page.text_content("#unexported")
        while name():
            decide(CLASSES[1], "/", "=", "Enter")
        assert export(page) == expected and "All images" in page.text_content("#message")
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    cells = [cell for row in read_rows("REVIEWED.csv") for cell in row.values()]
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)
    found = shaken.monitor(gate, "out.csv", labels="REVIEWED.csv").to_dict()
    assert found["spot_checks"] == batch.spot_check.sum() > 10 and not found["unanswered"]


def test_another_batch_at_the_same_path_starts_afresh_and_10000_images_add_no_elements(
    browser, gate, batch
):
    with opened(browser, "queue.html") as page:
        page.keyboard.press("n")
        elements = page.locator("#review *").count()
        shaken.triage(gate, shapes(10_000, 3)[0], report="queue.html", spot_check=1)
        page.reload()
        assert page.text_content("#progress") == "0 of 10,000 reviewed"
        assert page.locator("#review *").count() == elements


def annotation(label, **more):
    tags = {"from_name": "label", "to_name": "picture", "type": "choices", "id": "a1"}
    return {"id": 1, "result": [tags | {"value": {"choices": [label]}}], "lead_time": 2.5, **more}


def test_label_studios_tasks_fit_their_setup_and_its_exports_are_read(gate, batch):
    tasks, setup = json.loads(Path("tasks.json").read_bytes()), ElementTree.parse("tasks.xml")
    assert [choice.get("value") for choice in setup.iter("Choice")] == [*CLASSES, "none"]
    answers = {decision.image: decision.label for decision in batch}
    for task in tasks:
        assert task["data"][setup.find("Image").get("value")[1:]].startswith("data:image/jpeg")
        assert task["predictions"][0]["result"] == [
            {
                "from_name": setup.find("Choices").get("name"),
                "to_name": setup.find("Image").get("name"),
                "type": "choices",
                "value": {"choices": [answers[task["data"]["image"]]]},
            }
        ]
    one, two = CLASSES[:2]
    made = [
        [annotation(one)],
        [annotation(one), annotation(two), annotation(two)],
        [annotation("none", ground_truth=True), annotation(two), annotation(two)],
        [annotation(one), annotation(two)],
        [annotation(one, was_cancelled=True)],
        [],
    ]
    whole = [task | {"annotations": own} for task, own in zip(tasks, made, strict=False)]
    Path("export.json").write_text(json.dumps(whole))
    expected = dict(
        zip([task["data"]["image"] for task in tasks], [one, two, "none"], strict=False)
    )
    with pytest.warns(shaken.ShakenWarning, match="are split on"):
        assert read_reviews("export.json") == [expected]
    least = [{"image": d.image, "label": d.label, "id": 1} for d in batch if d.label]
    Path("least.json").write_text(json.dumps(least))
    assert shaken.monitor(gate, "out.csv", labels="least.json").error == 0
    assert shaken.triage(gate, "new", labels="least.json").to_dict()["accuracy"] == 1
    with pytest.raises(shaken.ShakenError, match="something else"):
        shaken.triage(gate, "new", tasks="export.json")
    Path("export.json").write_text('{"detail": "Not found"}')
    with pytest.raises(shaken.ShakenError, match="no export of Label Studio"):
        read_reviews("export.json")
