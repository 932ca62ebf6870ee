"""Decisions and verdicts stay bound to their pictures, wherever their files have been."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, as_people_save, read_rows
from PIL import Image
from pinned import shapes

import shaken
from shaken._gate.gate import live_gate

pytestmark = pytest.mark.usefixtures("cli", "undrawn")

STUDIO = ROOT / "tests/review/label-studio"  # real exports of version 1.23


def write_rows(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def day(gate, name, seed, share=0.2):
    """Its decisions, and their review as the page exports it. Every day has the same names."""
    images, labels = (np.roll(each, seed, 0) for each in shapes(500, seed))
    found = shaken.triage(gate, images, out=f"{name}.csv", spot_check=share)
    rows = zip(read_rows(f"{name}.csv"), labels, strict=True)
    kept = "image", "picture", "gate", "batch"
    verdicts = [{key: row[key] for key in kept} | {"label": y} for row, y in rows if row["asked"]]
    write_rows(f"{name}-reviewed.csv", verdicts)
    return int(np.sum(found.spot_check & (np.array(found.label) != labels)))


def figures(gate, *tables, labels):
    batches = shaken.monitor(gate, *tables, labels=labels).to_dict()["batches"]
    return [
        (each["spot_checks"], each["errors"], each["unanswered"], each["drift"]) for each in batches
    ]


def test_verdicts_find_their_pictures_among_equal_names(fresh_gate):
    errors = [day(fresh_gate, name, seed) for seed, name in enumerate(["mon", "tue"], 10)]
    both = figures(
        fresh_gate, "mon.csv", "tue.csv", labels=["tue-reviewed.csv", "mon-reviewed.csv"]
    )
    assert [each[1:] for each in both] == [(count, 0, False) for count in errors]
    write_rows("week.csv", read_rows("mon.csv") + read_rows("tue.csv"))
    write_rows("all.csv", read_rows("mon-reviewed.csv") + read_rows("tue-reviewed.csv"))
    assert figures(fresh_gate, "week.csv", labels="all.csv") == both
    assert figures(fresh_gate, "week.csv", labels="mon-reviewed.csv")[1][:3] == (0, 0, both[1][0])
    with pytest.raises(shaken.ShakenError, match="other pictures may have those names"):
        shaken.monitor(fresh_gate, "tue.csv", labels="mon-reviewed.csv")
    plain = {row["image"]: row["label"] for row in read_rows("mon-reviewed.csv")}
    assert figures(fresh_gate, "mon.csv", labels=plain) == both[:1]
    with pytest.raises(shaken.ShakenError, match="other pictures with the same names"):
        shaken.monitor(fresh_gate, "tue.csv", labels=plain)


def test_a_table_survives_a_spreadsheet_and_corrections_but_not_a_selection(fresh_gate):
    day(fresh_gate, "mon", 10)
    expected, rows = figures(fresh_gate, "mon.csv", labels="mon-reviewed.csv"), read_rows("mon.csv")
    for name, text in as_people_save(Path("mon.csv").read_text().replace("true", "TRUE")).items():
        Path("saved.csv").write_text(text.replace(".", ",") if name == "semicolons" else text)
        assert figures(fresh_gate, "saved.csv", labels="mon-reviewed.csv") == expected, name
    edited = [row | {"label": "dot", "image": f"#{row['image']}"} for row in rows[::-1]]
    write_rows("edited.csv", edited)
    assert figures(fresh_gate, "edited.csv", labels="mon-reviewed.csv") == expected
    both = shaken.monitor(fresh_gate, "mon.csv", "edited.csv", labels="mon-reviewed.csv")
    assert both.spot_checks == expected[0][0]
    check = next(at for at, row in enumerate(rows) if row["spot_check"] == "true")
    others = rows[:check] + rows[check + 1 :]
    for changed in (
        others,
        [*others, rows[check] | {"accepted": "false"}],
        [*rows, rows[0]],
        [*others, rows[check] | {"drift": "darker"}],
    ):
        write_rows("edited.csv", changed)
        with pytest.raises(shaken.ShakenError, match="removed, repeated or changed"):
            shaken.monitor(fresh_gate, "edited.csv", labels="mon-reviewed.csv")


def test_another_gates_table_is_refused_with_or_without_its_own_columns(fresh_gate):
    strict = shaken.recalibrate(fresh_gate, max_error=0.02)
    for gate, other in ((fresh_gate, strict), (strict, fresh_gate)):
        day(gate, "mon", 10)
        released = [dict(list(row.items())[:7]) for row in read_rows("mon.csv")]
        write_rows("released.csv", released)
        labels = {row["image"]: row["label"] for row in read_rows("mon-reviewed.csv")}
        for table in ("mon.csv", "released.csv"):
            assert shaken.monitor(gate, table, labels=labels).spot_checks > 50
            with pytest.raises(shaken.ShakenError, match="another gate"):
                shaken.monitor(other, table, labels=labels)


def test_a_released_table_that_no_longer_fits_its_note_is_refused():
    shutil.copytree(ROOT / "tests/stored/format-2/pinned/batches", "old")
    table, gate = Path("old/monday.csv"), ROOT / "tests/stored/format-2/pinned/gate-foreign"
    table.write_text(table.read_text().replace("1,bar", "1,dot"))
    with pytest.raises(shaken.ShakenError, match="was changed after"):
        shaken.monitor(gate, table, labels="old/monday-reviewed.csv")


def test_a_check_that_was_confirmed_in_a_grid_is_unanswered(fresh_gate):
    day(fresh_gate, "mon", 10)
    write_rows("grid.csv", [row | {"judged": "grid"} for row in read_rows("mon-reviewed.csv")])
    assert shaken.monitor(fresh_gate, "mon.csv", labels="grid.csv").spot_checks == 0


def test_a_folder_that_is_triaged_again_counts_once_and_a_repeated_call_each_time(fresh_gate):
    images, labels = shapes(300, 3)
    first, again = (shaken.triage(fresh_gate, images[:n], spot_check=0.3) for n in (299, 300))
    found = shaken.monitor(fresh_gate, first, again, labels=dict(enumerate(labels)))
    assert found.spot_checks == again.spot_check.sum()
    row = np.argmax(first.accepted)
    fresh_gate.on_drift = "warn"
    calls = [fresh_gate(images[row], spot_check=0.5) for _ in range(60)]
    checks = sum(call[0].spot_check for call in calls)
    calls = [call.to_arrow() for call in calls]
    assert 8 < checks == shaken.monitor(fresh_gate, calls, labels={0: labels[row]}).spot_checks < 52


def test_other_jobs_follow_the_pictures_too(fresh_gate):
    for folder, seed in (("mon", 10), ("tue", 11)):
        Path(folder).mkdir()
        for at, image in enumerate(shapes(40, seed)[0]):
            Image.fromarray(image).save(f"{folder}/{at:02}.png")
    shaken.triage(fresh_gate, "mon", out="mon.csv")
    kept = "image", "label", "picture", "gate"
    write_rows("reviewed.csv", [{key: row[key] for key in kept} for row in read_rows("mon.csv")])
    for file in list(Path("mon").iterdir()):
        file.rename(f"mon/renamed-{39 - int(file.stem)}.png")
    assert shaken.triage(fresh_gate, "mon", labels="reviewed.csv").to_dict()["accuracy"] == 1
    with pytest.raises(shaken.ShakenError, match="about other pictures"):
        shaken.calibrate(
            live_gate(fresh_gate).runner.engine.probed.module,
            "tue",
            labels="reviewed.csv",
            max_error=0.1,
        )


def test_real_exports_of_label_studio(shapes_model):
    """Six tasks and a second question. One has a ground truth, one was skipped, one is open."""
    gate = shaken.load(ROOT / "tests/stored/format-3/gate", model=shapes_model)
    batch = shaken.triage(gate, shapes(6, 5)[0], spot_check=1)
    assert figures(gate, batch, labels=STUDIO / "export.json")[0][:3] == (4, 1, 2)
    assert figures(gate, batch, labels=STUDIO / "agreed-min.json")[0][:3] == (3, 0, 3)
    with pytest.raises(shaken.ShakenError, match="ground truth"):
        shaken.monitor(gate, batch, labels=STUDIO / "disputed-min.json")
    other = shaken.triage(gate, shapes(6, 6)[0], spot_check=1)
    with pytest.raises(shaken.ShakenError, match="other pictures"):
        shaken.monitor(gate, other, labels=STUDIO / "export.json")
