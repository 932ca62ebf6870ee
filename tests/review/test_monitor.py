import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import as_people_save
from pinned import shapes

import shaken


def write_batch(name, checks, errors, others=0):
    """As format 2 wrote it: its spot checks, and images that somebody chose to correct."""
    rows = [
        f"{name}/{at}.png,dot,0.9,true,,1,{str(at < checks).lower()}\n"
        for at in range(checks + others)
    ]
    header = "image,label,p_correct,accepted,entropy,passes,spot_check\n"
    Path(f"{name}.csv").write_text(header + "".join(rows))
    true = ["bar"] * errors + ["dot"] * (checks - errors) + ["ring"] * others
    return "".join(f"{name}/{at}.png,{label}\n" for at, label in enumerate(true))


@pytest.fixture
def monitor(cli, shapes_gate, undrawn):
    shapes_gate.save("gate")

    def run(labels, *batches, status=0):
        Path("REVIEWED.csv").write_text(
            labels if "label" in labels.lower() else "image,label\n" + labels
        )
        tables = [f"{name}.csv" for name in batches]
        return cli("monitor", "gate", *tables, "--labels", "REVIEWED.csv", "--json", status=status)

    return run


def test_only_spot_checks_count_and_a_bad_week_is_not_hidden(monitor):
    year = write_batch("year", 5000, 100, others=500)
    found = monitor(year, "year")
    assert (found["status"], found["spot_checks"], found["error"]) == ("holds", 5000, 0.02)
    assert found["interval"][0] < 0.02 < found["interval"][1] < 0.05
    assert monitor(year, "year", "year")["spot_checks"] == 5000
    found = monitor(year + write_batch("week", 200, 40), "year", "week", status=3)
    assert found["status"] == "broken" and found["error"] < 0.03
    text = repr(shaken.monitor("gate", "year.csv", "week.csv", labels="REVIEWED.csv"))
    assert "is broken" in text and "drift" in text


def test_it_says_how_many_more_checks_would_settle_it(monitor):
    found = monitor(write_batch("few", 100, 2), "few")
    assert found["status"] == "unknown"
    total = 100 + found["checks_needed"]
    for share, status in ((0.6, "unknown"), (1.1, "holds")):
        checks = round(share * total)
        assert monitor(write_batch("more", checks, checks // 50), "more")["status"] == status


def test_unanswered_and_missing_spot_checks_are_named(monitor):
    labels = write_batch("day", 40, 0).splitlines(keepends=True)
    found = monitor("".join(labels[:30]) + "day/35.png,\n", "day")
    assert (found["spot_checks"], found["unanswered"]) == (30, 10)
    assert "10 of 40 spot checks are unanswered" in found["warnings"][0]
    assert monitor("", "day")["interval"] == [0, 1]
    found = monitor(write_batch("plain", 0, 0, others=50), "plain")
    assert found["status"] == "unknown" and "--spot-check" in found["warnings"][0]


def test_tables_as_people_save_them_give_the_same_result(monitor):
    labels = "image,label\n" + write_batch("day", 40, 3).replace("0.png,bar", "0.png,None")
    expected, decisions = monitor(labels, "day"), Path("day.csv").read_text()
    assert expected["errors"] == 3
    saved = as_people_save(decisions.replace("true", "TRUE"))
    for name, text in as_people_save(labels).items():
        Path("day.csv").write_text(saved[name])
        assert monitor(text, "day") == expected, name
    assert monitor(labels.upper(), "day") == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("day/0.png,horse", "no class fits as 'none'"),
        ("day/0.png,unsure\n" + "".join(f"day/{n}.png,dot\n" for n in range(1, 30)), "'unsure'"),
        ("day/0.png,dot\nday/0.png,bar", "Keep one"),
        ("elsewhere.png,dot", "None of the labelled images"),
    ],
)
def test_labels_that_cannot_be_meant_are_refused(monitor, labels, message):
    write_batch("day", 30, 0)
    assert message in monitor(labels, "day", status=2)


@pytest.mark.painted
def test_real_batches_with_the_same_names_take_one_table_each(cli, fresh_gate):
    days = [shapes(400, 10), shapes(400, 11)]
    days[1] = days[1][0] // 2, days[1][1]
    found = [
        shaken.triage(fresh_gate, day[0], out=f"{at}.csv", spot_check=0.5, on_drift="warn")
        for at, day in enumerate(days)
    ]
    labels = [dict(enumerate(day[1])) for day in days]
    result = shaken.monitor(fresh_gate, "0.csv", "1.csv", labels=labels, report="monitor.html")
    for batch, decided, day in zip(result.to_dict()["batches"], found, days, strict=True):
        assert batch["errors"] == np.sum((np.array(decided.label) != day[1]) & decided.spot_check)
        assert batch["coverage"] == decided.accepted.mean()
    assert result.to_pandas().drift.tolist() == [False, True]
    page = Path("monitor.html").read_text("utf-8")
    assert "darker" in page and page.count("data:image/png") == 1
    assert shaken.monitor(fresh_gate, found, labels=labels).interval == result.interval
    with pytest.raises(shaken.ShakenError, match="once for each batch"):
        shaken.monitor(fresh_gate, "0.csv", "1.csv", labels=labels[0])
    with pytest.raises(shaken.ShakenError, match="another gate"):
        shaken.monitor(shaken.recalibrate(fresh_gate, max_error=0.02), "0.csv", labels=labels[0])


def test_monitoring_needs_no_torch(monitor):
    monitor(write_batch("day", 5, 0), "day")
    code = "import sys, shaken; shaken.monitor('gate', 'day.csv', labels='REVIEWED.csv')"
    subprocess.run([sys.executable, "-c", code + "; assert 'torch' not in sys.modules"], check=True)


def test_a_good_pilot_with_many_checks_does_not_hide_worse_days_with_few(monitor):
    """Pooled, the checks would show 1.6% and hold. Of all accepted images, 9% are wrong."""
    labels = write_batch("pilot", 1500, 15) + write_batch("day", 100, 10, others=11_900)
    found = monitor(labels, "pilot", "day")
    assert found["status"] == "unknown" and found["error"] == pytest.approx(1215 / 13_500)
    assert found["interval"][0] < found["error"] < found["interval"][1]


def test_nothing_holds_of_a_batch_without_an_answered_check(monitor):
    good = write_batch("good", 1000, 5)
    write_batch("unchecked", 0, 0, others=500), write_batch("unanswered", 50, 0, others=450)
    assert monitor(good, "good")["status"] == "holds"
    for other in ("unchecked", "unanswered"):
        found = monitor(good, "good", other)
        assert (found["status"], found["unchecked"]) == ("unknown", 500)
        assert found["interval"][1] > 1 / 3


def test_the_headline_names_only_the_bad_batches_and_adds_up_their_rows(monitor):
    days = {"mon": (80, 6), "tue": (90, 31), "wed": (70, 4), "thu": (63, 28), "fri": (50, 1)}
    found = monitor("".join(write_batch(day, *days[day]) for day in days), *days, status=3)
    assert [(each["spot_checks"], each["errors"]) for each in found["batches"]] == [*days.values()]
    text = " ".join(
        repr(shaken.monitor("gate", [f"{d}.csv" for d in days], labels="REVIEWED.csv")).split()
    )
    assert "broken: in tue.csv and thu.csv, 59 of 153 checks were wrong." in text


def test_a_list_of_corrections_alone_neither_breaks_nor_keeps_the_promise(monitor):
    corrections = "".join(write_batch("day", 600, 12).splitlines(keepends=True)[:12])
    assert monitor(corrections, "day")["status"] == "unknown"


def test_nothing_holds_while_the_last_batch_has_drifted_unchecked(fresh_gate):
    good = shaken.triage(fresh_gate, shapes(1500, 3)[0], spot_check=1)
    dark = shaken.triage(fresh_gate, shapes(40, 4)[0] // 3, spot_check=0)
    given = [{at: each.label for at, each in enumerate(good) if each.accepted}, {}]
    assert shaken.monitor(fresh_gate, good, labels=given[0]).status == "holds"
    found = shaken.monitor(fresh_gate, good, dark, labels=given)
    assert found.status == "unknown" and "batch 2 had drifted" in " ".join(repr(found).split())


def test_missed_classes_are_judged_too(shapes_gate):
    gate = shaken.recalibrate(shapes_gate, max_error=0.2, max_miss="ring=0.2")
    images, labels = shapes(1500, 3)
    batch = shaken.triage(gate, images, spot_check=1)
    found = shaken.monitor(gate, batch, labels=dict(enumerate(labels))).to_dict()
    assert found["status"] == found["misses"][0]["status"] == "holds"
    # Most rings go, and some that look like dots come: few errors, but nearly all rings missed.
    rows = np.flatnonzero((labels != "ring") | (np.arange(1500) % 40 == 0))
    truth = np.where((labels == "dot") & (np.arange(1500) % 7 == 0), "ring", labels)[rows]
    batch = shaken.triage(gate, images[rows], spot_check=1, on_drift="warn")
    found = shaken.monitor(gate, batch, labels=dict(enumerate(truth))).to_dict()
    missed = (batch.accepted & (np.array(batch.label) != "ring"))[truth == "ring"].mean()
    low, high = found["misses"][0]["interval"]
    assert found["status"] == "broken" and found["error"] < 0.2 < low < missed <= high


def test_an_unreviewed_batch_is_named_and_its_whole_interval_is_drawn(cli, fresh_gate):
    fresh_gate.save("gate")
    shaken.triage(fresh_gate, shapes(200, 10)[0], out="monday.csv", spot_check=0.2)
    told = cli("monitor", "gate", "monday.csv", "--report", "monitor.html")
    assert "spot checks of monday.csv are unanswered" in " ".join(told.split())
    found = shaken.monitor("gate", "monday.csv")
    assert found.status == "unknown" and Path("monitor.html").exists()
    assert found.figures()["error"].axes[0].get_ylim()[1] >= found.interval[1] > 0.9


def test_one_flag_takes_several_tables_of_labels(monitor, cli):
    for name in "ab":
        Path(f"of-{name}.csv").write_text("image,label\n" + write_batch(name, 40, 1))
    for words in (
        ("a.csv", "b.csv", "--labels", "of-a.csv", "of-b.csv"),
        ("--labels", "of-a.csv", "of-b.csv", "a.csv", "b.csv"),
    ):
        assert cli("monitor", "gate", *words, "--json")["spot_checks"] == 80
