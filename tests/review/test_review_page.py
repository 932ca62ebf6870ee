"""The review queue, in a browser and in Label Studio's files."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import opened, read_rows
from PIL import Image
from pinned import shapes
from scipy import stats

import shaken
from shaken._data.reviews import read_reviews
from shaken._models.classifier import loaded_of
from shaken._report.queue import side_by_side

CLASSES = ["</script><script>alert(1)", "=1+1", 'a,"b"', "Ünï_猫 <img src=x onerror=alert(1)>"]
FILES = ["<b>&amp;", "=cmd()", "-2", 'x,"y"', "__proto__", "'+q", "猫 $x$", "<!--"]
NEW = shapes(200, 2)


@pytest.fixture(scope="module")
def gate(shapes_model):
    names = dict(zip(loaded_of(shapes_model).classes.ids, CLASSES, strict=True))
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


def labels_in(path):
    return {each.image: each.label for each in read_reviews(path)[0].labels if each.label}


def export(page):
    with page.expect_download() as download:
        page.click("#export")
    assert re.fullmatch(r"REVIEWED-new-b\w{10}-0\.csv", download.value.suggested_filename)
    download.value.save_as("REVIEWED.csv")
    return labels_in("REVIEWED.csv")


def reviewed(page):
    return int(page.text_content("#progress").split()[0])


def press(page, *keys):
    """After a look at the picture, as a person takes."""
    page.wait_for_timeout(180)
    for key in keys:
        page.keyboard.press(key)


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
    assert all(
        q["choices"][0] == by_name[q["image"]].label and len(q["choices"]) == 4 for q in queued
    )
    assert not any(by_name[q["image"]].spot_check for q in queued if q.get("grid"))
    marks = [by_name[q["image"]].spot_check for q in queued if not q.get("grid")]
    assert abs(stats.spearmanr(marks, range(len(marks)))[0]) < 0.35


def test_a_gate_with_sets_offers_as_many_choices_for_a_check(cli, gate):
    found = shaken.triage(shaken.recalibrate(gate, sets=0.99), NEW[0], report="queue.html")
    assert len(set(map(len, found.candidates))) > 1
    assert {len(each["choices"]) for each in queue_in("queue.html")["images"]} == {4}


def test_like_pictures_lie_side_by_side():
    random = np.random.default_rng(0)
    answers, kinds = np.repeat([0, 1], 32), np.tile(np.arange(4), 16)
    looks = random.normal(size=(64, 20)) + 20 * kinds[:, None]
    order = side_by_side(answers, looks)
    assert (
        sorted(order) == list(range(64))
        and np.count_nonzero(np.diff((4 * answers + kinds)[order])) == 7
    )


def test_a_reviewer_decides_undoes_searches_reloads_and_exports(browser, gate, batch):
    expected = {}
    with opened(browser, "queue.html") as page:

        def name():
            return page.text_content("#name")

        def decide(label, *keys):
            expected[name()] = label
            press(page, *keys)

        assert page.locator("#choices button").first.locator("img").count() == 3
        decide(CLASSES[1], "2")
        decide("none", "0")
        decide(CLASSES[3], *"uni", "Enter")
        mistaken = name()
        press(page, "1", "1")
        assert name() != mistaken and mistaken in page.text_content("#last")
        page.reload()
        press(page, "Backspace")
        assert name() == mistaken and reviewed(page) == 3
        press(page, "ArrowRight")
        decide(CLASSES[0])
        page.wait_for_timeout(400)
        page.dblclick("#choices button")
        page.click("#picture")
        press(page, "1", "0", "Escape")
        assert "5 labels are not yet exported" in page.text_content("#notice")
        assert export(page) == expected and not page.text_content("#notice")
        assert [row["label"] for row in read_rows("REVIEWED.csv")].count("") == 1  # the skipped
        page.click("[data-view=done]")
        page.click("#earlier button")
        assert name() == mistaken
        decide("none", "0")
        page.click("[data-view=single]")
        while page.is_visible("#single") and name():
            decide(CLASSES[1], "=", "Enter")
        assert export(page) == expected
    cells = [cell for row in read_rows("REVIEWED.csv") for cell in row.values()]
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)
    found = shaken.monitor(gate, "out.csv", labels="REVIEWED.csv").to_dict()
    assert found["spot_checks"] == batch.spot_check.sum() > 10 and not found["unanswered"]
    kept = "gate", "batch", "asked", "chance"
    table = {row["picture"]: row for row in read_rows("out.csv")}
    for row in read_rows("REVIEWED.csv"):
        assert [row[key] for key in kept[:3]] == [table[row["picture"]][key] for key in kept[:3]]
        assert float(row["chance"]) == float(table[row["picture"]]["chance"])
    with opened(browser, "queue.html") as elsewhere:
        Path("saved.csv").write_text(
            "A title\n" + Path("REVIEWED.csv").read_text("utf-8-sig"), "utf-8"
        )
        elsewhere.set_input_files("#file", "saved.csv")
        elsewhere.wait_for_selector("#notice:has-text('Imported')")
        assert export(elsewhere) == expected


def test_verdicts_follow_their_gate_and_picture_and_undo_its_own_tab(browser, gate, batch):
    with opened(browser, "queue.html") as page:
        other = page.context.new_page()
        other.goto(page.url)
        for _ in range(5):
            press(page, "1")
        other.wait_for_selector("#progress:has-text('5 of')")
        theirs = other.text_content("#name")
        other.wait_for_timeout(1000)
        press(other, "0")
        page.wait_for_selector("#progress:has-text('6 of')")
        page.wait_for_timeout(1000)
        press(page, "Backspace")
        given, title = export(page), page.title()
        assert len(given) == 5 and given[theirs] == "none"
        Image.fromarray(shapes(1, 9)[0][0]).save("new/0-added.png")
        shaken.triage(gate, "new", report="queue.html", spot_check=0.2)
        page.reload()
        assert export(page) == given and page.title() != title
        press(page, "1")  # and its picture then leaves the queue
        shaken.triage(shaken.recalibrate(gate, max_error=0.1), "new", report="queue.html")
        page.reload()
        assert reviewed(page) == 0
        elements = page.locator("#review *").count()
        shaken.triage(gate, shapes(3000, 3)[0], report="queue.html", spot_check=1)
        page.reload()
        assert reviewed(page) == 0 and page.locator("#review *").count() == elements
        assert page.text_content("#export-earlier") == "Export 1 of other queues"


def test_a_sheet_is_confirmed_at_once_and_its_odd_ones_are_judged_alone(cli, browser, gate):
    Path("new").mkdir()
    for at, image in enumerate(NEW[0]):
        Image.fromarray(image).save(f"new/{at}.png")
    reviewing_all = shaken.recalibrate(gate, max_error=0.0001)
    found = shaken.triage(reviewing_all, "new", report="queue.html", spot_check=0)
    with opened(browser, "queue.html") as page:
        page.click("[data-view=grid]")
        names = [each.get_attribute("title") for each in page.locator("#sheet button").all()]
        label = page.text_content("#question bdi")
        assert len(names) == 24 and {d.label for d in found if d.image in names} == {label}
        page.click("#sheet button >> nth=2")
        page.wait_for_timeout(1000)
        press(page, "ArrowRight", "Space", "Enter", "Enter")
        for key in (*"dot", *["Backspace"] * 4, "Enter"):
            press(page, key)
        assert export(page) == dict.fromkeys(names[:2] + names[4:], label)
        assert {row["judged"] for row in read_rows("REVIEWED.csv")} == {"grid"}
        page.reload()
        alone = set()
        while page.is_visible("#single"):
            alone.add(page.text_content("#name"))
            press(page, "0")
        assert set(names) & alone == set(names[2:4])


def many_classes(names):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12 * 12 * 3, len(names)))
    labels = np.resize(names, 200)
    gate = shaken.calibrate(network, (NEW[0], labels), classes=names, max_error=0.1, passes=1)
    shaken.triage(gate, NEW[0][:20], report="queue.html")


@pytest.mark.parametrize("size", [(1280, 800), (390, 700)])
def test_many_classes_are_searched_and_browsed_with_all_in_view(cli, browser, size):
    many_classes(
        [
            f"{kind} terrier_{letter}"
            for kind in ("big", "small", "toy", "fox", "wire")
            for letter in "abcdefghijklmnopqrstuvwx"
        ]
    )
    with opened(browser, "queue.html") as page:
        page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
        offered = page.locator("#choices bdi").all_text_contents()
        assert offered == sorted(offered) != queue_in("queue.html")["images"][0]["choices"]
        press(page, "Enter")
        assert reviewed(page) == 0
        press(page, "1")
        for part in ("#picture", "#choices button >> nth=4", "#skip", "#last", "#export"):
            box = page.locator(part).bounding_box()
            assert box["x"] + box["width"] <= size[0] and 0 <= box["y"] <= size[1] - box["height"]
        assert page.locator("#picture").bounding_box()["height"] > size[1] / 4
        press(page, *"terr sm")
        assert page.locator("#choices button").count() == 24 and reviewed(page) == 1
        assert page.text_content("#found") == "24 of 120 classes"
        page.click("#browse")
        assert page.locator("#choices button:has(img)").count() == 120


def test_a_suspect_shows_its_label_and_keys_outside_the_queue_leave_it(cli, browser, net, digits):
    images, labels = digits[0][:300], digits[1][:300].copy()
    labels[::14] = (labels[::14] + 1) % 10
    found = shaken.suspects(net, (images, labels), report="suspects.html")
    with opened(browser, "suspects.html") as page:
        assert page.locator("#choices bdi").all_text_contents() == list(found[0][1:3])
        assert page.text_content("#choices button:has(small) bdi") == found[0].label
        page.locator("summary").last.focus()
        page.locator("#review").evaluate("(queue) => queue.scrollIntoView()")
        press(page, "Enter", found[0].label)
        assert reviewed(page) == 0
        page.click("#choices button >> nth=1")
        with page.expect_download() as download:
            page.click("#export")
        download.value.save_as("corrected.csv")
    expected = dict(enumerate(map(str, labels))) | {int(found[0].image): found[0].suggested}
    assert {int(image): label for image, label in labels_in("corrected.csv").items()} == expected


def test_a_digit_names_its_class_where_classes_are_digits(cli, browser):
    many_classes(list("0123456789"))
    with opened(browser, "queue.html") as page:
        for digit in "270":
            press(page, digit)
            assert page.text_content("#last b") == digit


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
        assert labels_in("export.json") == expected
    least = [{"image": d.image, "label": d.label, "id": 1} for d in batch if d.label]
    Path("least.json").write_text(json.dumps(least))
    assert shaken.monitor(gate, "out.csv", labels="least.json").error == 0
    assert shaken.triage(gate, "new", labels="least.json").to_dict()["accuracy"] == 1
    with pytest.raises(shaken.ShakenError, match="something else"):
        shaken.triage(gate, "new", tasks="export.json")
    Path("export.json").write_text('{"detail": "Not found"}')
    with pytest.raises(shaken.ShakenError, match="no export of Label Studio"):
        read_reviews("export.json")
