"""A queue has spot checks and is whole, and nothing that was there before it is lost."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import Wrapped, read_rows
from pinned import shapes

import shaken

pytestmark = pytest.mark.usefixtures("cli")  # for its empty folder

IMAGES, LABELS = shapes(900, 2)


def names_in(tasks):
    return [task["data"]["image"] for task in json.loads(Path(tasks).read_text())]


def test_default_spot_checks_expose_a_grossly_false_certificate_in_one_batch(fresh_gate):
    changed = np.random.default_rng(0).random(900) < 0.25
    truth = dict(enumerate(np.where(changed, "none", LABELS)))
    for seed in range(3):
        found = shaken.triage(fresh_gate, IMAGES, out="day.csv", tasks="queue.json", seed=seed)
        checks = [row["image"] for row in read_rows("day.csv") if row["spot_check"] == "true"]
        assert 70 <= len(checks) <= 130 and not found.to_dict()["drift"]
        assert len(names_in("queue.json")) == len(checks) + np.sum(~found.accepted)
        assert shaken.monitor(fresh_gate, "day.csv", labels=truth).status == "broken"


def test_there_are_no_spot_checks_without_a_queue_or_with_a_share_of_0(fresh_gate):
    assert shaken.triage(fresh_gate, IMAGES[:100]).spot_check is None
    found = shaken.triage(fresh_gate, IMAGES[:100], tasks="queue.json", spot_check=0)
    assert len(names_in("queue.json")) == np.sum(~found.accepted)
    assert shaken.monitor(fresh_gate, found, labels=dict(enumerate(LABELS))).status == "unknown"


@pytest.mark.parametrize("table", ["day.csv", "day.parquet"])
def test_another_days_results_are_kept_and_a_rerun_leaves_no_copies(fresh_gate, table):
    files = {"out": table, "report": "queue.html", "tasks": "queue.json"}
    shaken.triage(fresh_gate, IMAGES[:60], **files)
    monday = {name: Path(name).read_bytes() for name in files.values()}
    with pytest.warns(shaken.ShakenWarning, match=f"earlier {table} is kept"):
        shaken.triage(fresh_gate, IMAGES[60:120], **files)
    shaken.triage(fresh_gate, IMAGES[60:120], **files)
    kept = {path.suffix: path for path in Path().glob("[!.]*_00?.*")}
    assert len(kept) == len(list(Path().glob("[!.]*_00?.*"))) == 3
    assert all(kept[Path(name).suffix].read_bytes() == monday[name] for name in monday)
    other = shaken.recalibrate(fresh_gate, max_error=0.02)
    with pytest.raises(shaken.ShakenError, match="another gate"):
        shaken.monitor(other, kept[Path(table).suffix], labels={})


def test_an_edited_table_is_kept_also_without_its_hidden_files(fresh_gate):
    shaken.triage(fresh_gate, IMAGES[:40], out="day.csv")
    edited = Path("day.csv").read_bytes() + b"checked by Ana\n"
    Path("mailed.csv").write_bytes(edited)
    shaken.triage(fresh_gate, IMAGES[:40], out="mailed.csv", report="queue.html")
    assert [path.read_bytes() for path in Path().glob("mailed.*_001.csv")] == [edited]


def test_a_long_queue_has_parts_and_none_is_left_of_the_one_before(fresh_gate, monkeypatch):
    monkeypatch.setattr("shaken._gate.queue._MOST_IN_A_PART", 40)
    files = {"report": "queue.html", "tasks": "queue.json", "spot_check": 1}
    with pytest.warns(shaken.ShakenWarning, match="3 parts"):
        found = shaken.triage(fresh_gate, IMAGES[:100], **files)
    stems = "queue", "queue.part-2", "queue.part-3"
    parts = [names_in(f"{stem}.json") for stem in stems]
    assert sorted(name for part in parts for name in part) == sorted(found.image)
    for stem, part in zip(stems, parts, strict=True):
        page = Path(f"{stem}.html").read_text("utf-8").partition('id="queue">')[2]
        queued = json.loads(page.partition("</script")[0])["images"]
        assert [each["image"] for each in queued] == part
    shaken.triage(fresh_gate, IMAGES[:50], **files)
    assert not Path("queue.part-3.json").exists() and not Path("queue.part-3.html").exists()


@pytest.mark.parametrize("out", ["day.csv", None])
def test_no_pass_is_repeated_after_a_crash_in_the_report(shapes_model, monkeypatch, out):
    seen = []
    module = Wrapped(shapes_model.module, before=lambda x: seen.append(len(x)) or x)
    model = shaken.Classifier(module, classes=shapes_model.classes)
    gate = shaken.calibrate(model, shapes(300, 1), max_error=0.1, passes=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("shaken._gate.queue.to_html", lambda pages: 1 / 0)
        shaken.triage(gate, IMAGES[:300], out=out, report="queue.html")
    first, seen[:] = sum(seen), []
    shaken.triage(gate, IMAGES[:300], out=out, report="queue.html")
    assert sum(seen) < 100 < first and not list(Path().glob("*.work"))


def test_a_class_with_a_control_character_goes_through_label_studio(shapes_model):
    names = {name: name for name in shapes_model.classes} | {
        "dot": "small\vdot",
        "ring": "\x1bring",
    }
    model = shaken.Classifier(shapes_model.module, classes=[names[c] for c in shapes_model.classes])
    labels = [names[label] for label in LABELS]
    gate = shaken.calibrate(model, (IMAGES[:300], labels[:300]), max_error=0.1, passes=1)
    found = shaken.triage(gate, IMAGES[300:360], tasks="queue.json", spot_check=1)
    choices = {each.get("value") for each in ElementTree.parse("queue.xml").iter("Choice")}
    tasks = json.loads(Path("queue.json").read_text())
    answers = {task["predictions"][0]["result"][0]["value"]["choices"][0] for task in tasks}
    assert len(answers) == len(names) and answers < choices
    confirmed = [task | {"annotations": task["predictions"]} for task in tasks]
    Path("export.json").write_text(json.dumps(confirmed))
    assert shaken.monitor(gate, found, labels="export.json").error == 0
