"""Coarser classes, one decision for a group, and limits on misses."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import as_people_save, read_rows
from PIL import Image
from scipy.special import softmax

import shaken

pytestmark = pytest.mark.usefixtures("cli", "undrawn")

CLASSES = [f"{family}{genus}{at}" for family in "AB" for genus in "xy" for at in "12"]
TREE = pd.DataFrame(
    {"label": CLASSES, "genus": [each[:2] for each in CLASSES], "family": [c[0] for c in CLASSES]}
)
DIGITS = pd.DataFrame({"label": range(10), "shape": list("olcclcolcl")}).replace(
    {"o": "round", "l": "straight", "c": "curly"}
)
PARTS = pd.DataFrame({"label": ["good", "crack", "hole"], "quality": ["", "defect", "defect"]})
QUIET = {"progress": False}


def animals(count, seed):
    """Calibrated scores, which tell the families apart best. So a row's risk is known exactly."""
    random = np.random.default_rng(seed)
    logits = sum(
        spread * random.normal(size=(count, nodes)).repeat(8 // nodes, 1)
        for nodes, spread in ((2, 3.0), (4, 2.5), (8, 3.0))
    )
    table = pd.DataFrame(chances := softmax(logits, 1), columns=CLASSES)
    truth = (chances.cumsum(1) < random.random((count, 1))).sum(1)
    table.insert(0, "image", [f"{seed}-{row}" for row in range(count)])
    return table.assign(label=np.array(CLASSES)[truth])


def risks(table, answers):
    holds = np.array([[name.startswith(answer) for name in CLASSES] for answer in answers])
    return 1 - (table[CLASSES].to_numpy() * holds).sum(1)


def parts(count, seed):
    """Each has one to six exposures, which show its class through independent noise."""
    random = np.random.default_rng(seed)
    truth = random.choice(3, count, p=[0.7, 0.15, 0.15])
    part = np.arange(count).repeat(random.integers(1, 7, count))
    means = np.array([[2, 0, 0], [0, 2, 1.6], [0, 1.6, 2]])
    logits = means[truth[part]] + 1.3 * random.normal(size=(len(part), 3))
    table = pd.DataFrame(softmax(logits, 1), columns=PARTS["label"])
    table.insert(0, "image", [f"{seed}-{row}" for row in range(len(part))])
    return table.assign(label=PARTS["label"].to_numpy()[truth[part]], part=[f"p{p}" for p in part])


def decided(gate, table, **options):
    return shaken.triage(gate, table, on_drift="warn", **options)


def test_the_limit_holds_for_fine_and_coarse_answers_alone_and_costs_few_fine_ones():
    new, false, answered, fine, without = animals(3000, 999), 0, [], [], []
    for seed in range(30):
        known = animals(1000, seed)
        found = decided(shaken.calibrate(known, max_error=0.1, taxonomy=TREE), new)
        risk, is_fine = risks(new, found.label), np.array(found.rank) == "label"
        kinds = found.accepted & is_fine, found.accepted & ~is_fine
        false += any(risk[own].sum() > 0.1 * own.sum() for own in kinds)
        answered.append(found.accepted.mean()), fine.append(kinds[0].mean())
        if seed < 15:
            without.append(shaken.calibrate(known, max_error=0.1).coverage)
    assert false <= 4
    assert np.mean(answered) > max(0.8, 1.5 * np.mean(without))
    assert np.mean(fine[:15]) > 0.85 * np.mean(without)
    assert {
        len(label) for label, rank in zip(found.label, found.rank, strict=True) if rank == "genus"
    } == {2}


def test_a_coarse_label_is_wrong_against_a_finer_answer_and_right_against_its_own():
    known = animals(2000, 0)
    fine = shaken.calibrate(known, max_error=0.1, taxonomy=TREE).to_dict()["ranks"]
    known["label"] = known["label"].str[0]
    coarse = shaken.calibrate(known, max_error=0.4, taxonomy=TREE.drop(columns="genus")).to_dict()
    assert fine[0]["accepted"] and not coarse["ranks"][0]["accepted"]
    assert coarse["certified"] and coarse["ranks"][1]["coverage"] == 1 and not coarse["skipped"]


def test_the_command_reads_a_taxonomy_as_people_save_it_and_recalibrates(cli):
    animals(1000, 0).to_csv("known.csv", index=False)
    animals(300, 1).to_csv("new.csv", index=False)
    Path("tree.csv").write_text(text := TREE.to_csv(index=False))
    result = cli(
        *["calibrate", "known.csv", "--max-error", "0.1", "--taxonomy", "tree.csv", "--out", "gate"]
    )
    assert "at the rank 'genus'" in " ".join(result.split())
    cli("triage", "gate", "new.csv", "--out", "decisions.csv")
    rows = read_rows("decisions.csv")
    assert list(rows[0])[-1] == "rank" and {row["rank"] for row in rows} == set(TREE.columns)
    ranks = shaken.load("gate").to_dict()["ranks"]
    reversed_ranks = TREE[["family", "genus", "label"]].to_csv()
    for content in (*as_people_save(text).values(), reversed_ranks):
        Path("saved.csv").write_text(content)
        found = shaken.calibrate("known.csv", max_error=0.1, taxonomy="saved.csv").to_dict()
        assert [each["accepted"] for each in found["ranks"]] == [each["accepted"] for each in ranks]
    looser = shaken.calibrate("known.csv", max_error=0.2, taxonomy="tree.csv").to_dict()["ranks"]
    assert shaken.recalibrate("gate", max_error=0.2).to_dict()["ranks"] == looser != ranks


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (TREE[1:], "lacks 'Ax1'"),
        (
            pd.concat([TREE, TREE[:1].assign(genus="Ay")], ignore_index=True),
            "'Ax1' has two parents",
        ),
        (TREE.assign(family=list("ABAABBBB")), "'Ax' has two parents"),
        (TREE.replace({"Ax": "Ax1"}), "'Ax1' is a class, and holds others"),
        (TREE[["label"]].assign(kingdom="animal"), "no class apart"),
    ],
)
def test_a_wrong_taxonomy_is_refused_by_name(tree, message):
    with pytest.raises(shaken.ShakenError, match=message):
        shaken.calibrate(animals(300, 0), max_error=0.1, taxonomy=tree)


def test_monitor_lets_no_easy_answer_hide_an_error_and_learn_keeps_the_ranks():
    gate, new = shaken.calibrate(animals(2000, 0), max_error=0.15, taxonomy=TREE), animals(3000, 1)
    found = decided(gate, new.drop(columns="label"), spot_check=1)
    labels = dict(zip(new["image"], new["label"], strict=True))
    assert shaken.monitor(gate, found, labels=labels).status != "broken"
    learnt = shaken.learn(gate, found, labels=labels, out="learnt").to_dict()
    assert all(each["accepted"] for each in learnt["ranks"])
    # A sister of every fine answer is wrong, and leaves all coarse answers right.
    for at, each in enumerate(found):
        if each.accepted:
            sister = each.label[:2] + "21"[each.label[-1] == "2"]
            coarse = (each.label + "x1")[:2] + "1"
            labels[each.image] = (
                (each.label if at % 11 < 9 else sister) if each.rank == "label" else coarse
            )
    result = shaken.monitor(gate, found, labels=labels)
    assert result.error < 0.15 and result.status == "broken"
    assert result.to_dict()["ranks"]["coarse"]["errors"] == 0


def test_a_group_gets_one_decision_from_its_mean_and_the_promise_is_over_groups():
    new, false, gains = parts(1500, 999), 0, []
    for seed in range(20):
        known = parts(400, seed)
        gate = shaken.calibrate(known, max_error=0.15, per_group=True, group="part")
        found = decided(gate, new)
        firsts = ~new["part"].duplicated().to_numpy() & found.accepted
        false += np.sum((found.label != new["label"])[firsts]) > 0.15 * firsts.sum()
        if seed < 5:
            gains.append(
                gate.coverage - shaken.calibrate(known, max_error=0.15, group="part").coverage
            )
    assert false <= 3 and np.mean(gains) > 0.1
    means = new.groupby("part")[list(PARTS["label"])].transform("mean")
    assert found.label == means.idxmax(axis=1).tolist() and found.group == new["part"].tolist()
    assert (found.to_pandas().groupby("group")[["accepted", "p_correct"]].nunique() == 1).all(
        axis=None
    )
    assert found.to_dict()["groups"] == 1500 and gate.to_dict()["certifying_images"] == 400


def test_groups_must_be_named_whole_and_of_one_label():
    known, options = parts(300, 0), {"max_error": 0.2, "per_group": True, "group": "part"}
    gate = shaken.calibrate(known, **options)
    one_each = known.assign(label=known["label"].mask(known["part"].duplicated(), ""))
    assert shaken.calibrate(one_each, **options).coverage == gate.coverage
    mixed = known.assign(part=known["part"].replace({"p7": "p8"}))
    mixed.loc[mixed["part"] == "p8", "label"] = np.resize(
        ["good", "hole"], sum(mixed["part"] == "p8")
    )
    for call, message in [
        (lambda: shaken.calibrate(mixed, **options), "'p8' has the labels"),
        (lambda: shaken.calibrate(known, limit=100, **options), "take groups apart"),
        (
            lambda: shaken.calibrate(known.drop(columns="part"), max_error=0.2, per_group=True),
            "know the groups",
        ),
        (lambda: shaken.triage(gate, known.drop(columns="part")), "know the groups"),
        (lambda: gate(known.drop(columns="part")), "would get one decision"),
    ]:
        with pytest.raises(shaken.ShakenError, match=message):
            call()


def test_monitor_and_learn_count_groups_however_the_table_is_sorted():
    gate = shaken.calibrate(parts(300, 0), max_error=0.2, per_group=True, group="part")
    new = parts(500, 1)
    new.drop(columns="label").to_csv("new.csv", index=False)
    found = decided(gate, "new.csv", spot_check=0.6, out="decisions.csv")
    pd.read_csv("decisions.csv").sample(frac=1, random_state=0).to_csv("sorted.csv", index=False)
    asked = new[np.array(found["asked"]) != ""].drop_duplicates("part", keep="last")
    labels = dict(zip(asked["image"], asked["label"], strict=True))
    by_group = dict(zip(asked["part"], asked["label"], strict=True))
    assert not shaken.monitor(gate, found, labels=by_group).to_dict()["unanswered"]
    checks = len(set(np.array(found.group)[found.spot_check]))
    for table in ("decisions.csv", "sorted.csv"):
        result = shaken.monitor(gate, table, labels=labels)
        assert result.spot_checks == checks and not result.to_dict()["unanswered"]
    learnt = shaken.learn(gate, "decisions.csv", labels=labels, out="learnt")
    table = learnt.to_pandas().query("part != 'fitting'")
    assert 300 < learnt.to_dict()["certifying_images"] == table["group"].nunique() < len(table) / 3
    assert learnt.coverage >= gate.coverage - 0.05


def test_a_limit_on_misses_stands_alone_and_holds_back_no_reject():
    new, false, passed = parts(2000, 999).drop(columns="part"), 0, []
    is_defect = (new["label"] != "good").to_numpy()
    for seed in range(30):
        known = parts(300, seed).drop(columns="part")
        gate = shaken.calibrate(known, max_miss="defect=0.05", taxonomy=PARTS)
        found = decided(gate, new)
        as_good = np.array(found.label) == "good"
        assert found.accepted[~as_good].all()
        false += np.mean((found.accepted & as_good)[is_defect]) > 0.05
        passed.append(np.mean((found.accepted & as_good)[~is_defect]))
    assert false <= 4 and np.mean(passed) > 0.4
    (misses,) = found.to_dict()["misses"]
    assert misses["class"] == "defect" and misses["max_miss"] == 0.05
    assert misses["others_taken"] == np.sum(~as_good & ~is_defect)
    assert misses["misses"] == np.sum(found.accepted & as_good & is_defect)
    assert "where the limit is 5" in " ".join(str(found).split())
    assert gate.to_dict()["max_error"] is None
    labels = dict(zip(new["image"], new["label"], strict=True))
    checked = shaken.monitor(gate, decided(gate, new, spot_check=1), labels=labels).to_dict()
    assert checked["misses"][0]["missed"] == misses["misses"] and checked["status"] != "broken"


def test_both_limits_hold_together_and_each_answer_has_its_plain_threshold():
    def two_classes(count, seed):
        random = np.random.default_rng(seed)
        chance = random.beta(0.3, 0.6, count)
        answers, truth = chance > 0.5, random.random(count) < chance
        names = np.array(["good", "defect"])
        table = {"image": range(count), "prediction": names[1 * answers], "label": names[1 * truth]}
        return pd.DataFrame(table).assign(confidence=np.maximum(chance, 1 - chance).round(3))

    new, false = two_classes(8000, 999), 0
    chance = np.where(new["prediction"] == "defect", new["confidence"], 1 - new["confidence"])
    for seed in range(60):
        gate = shaken.calibrate(two_classes(1500, seed), max_error=0.06, max_miss={"defect": 0.02})
        least = gate.to_dict()["thresholds"]
        accepted = new["confidence"] >= new["prediction"].map(least).fillna(least["*"])
        missed = chance[accepted & (new["prediction"] == "good")].sum() / chance.sum()
        false += missed > 0.02 or (1 - new["confidence"][accepted]).mean() > 0.06
    assert false <= 6 and least["defect"] < least["*"] and gate.threshold is None
    assert np.array_equal(decided(gate, new).accepted, accepted)


def test_a_gate_needs_some_limit_and_says_how_many_images_it_lacks():
    known = parts(100, 0).drop(columns="part")
    with pytest.raises(shaken.ShakenError, match="needs a limit"):
        shaken.calibrate(known)
    gate = shaken.calibrate(known, max_miss="defect=0.01", taxonomy=PARTS)
    assert not gate.certified
    assert gate.to_dict()["lacking"] == {"defect": 299 - np.sum(known["label"] != "good")}


def test_an_exported_file_gives_the_coarse_answers_too(linear, digits):
    images, labels = digits
    options = {"taxonomy": DIGITS, "max_miss": "round=0.08", **QUIET}
    labels = np.where((labels == 8) & (np.arange(len(labels)) % 2 == 0), 3, labels)
    images = np.where(np.random.default_rng(0).random(images.shape) < 0.25, 0, images)
    gate = shaken.calibrate(linear, (images[:1000], labels[:1000]), max_error=0.05, **options)
    shaken.export(gate, out="gate.onnx")
    session, found = onnxruntime.InferenceSession("gate.onnx"), gate(images[1000:])
    answers, _, accepted = session.run(None, {"image": images[1000:, ..., None].repeat(3, 3)})
    names = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert np.mean(np.array(names)[answers] == found.label) > 0.99
    assert np.mean(accepted == found.accepted) > 0.99 and "shape" in found.rank


def test_a_reviewer_sees_a_group_together_and_an_unreadable_picture_fails_it(linear, digits):
    images, labels = digits
    order = np.argsort(labels[:1000], kind="stable")
    groups = labels[order] * 1000 + np.arange(1000) // 4
    known = images[order], labels[order]
    gate = shaken.calibrate(linear, known, max_error=0.03, per_group=True, group=groups, **QUIET)
    for at, row in enumerate(np.flatnonzero(labels[1000:] == 0)[:12] + 1000):
        Path(f"new/part-{at // 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[row]).save(f"new/part-{at // 4}/{at}.png")
    Path("new/part-2/broken.png").write_bytes(b"no picture")
    options = {"labels": "none", "spot_check": 1, "tasks": "tasks.json", **QUIET}
    found = shaken.triage(gate, "new", group="folder", **options)
    assert found.reason == [None] * 8 + ["unreadable"] * 5
    tasks = json.loads(Path("tasks.json").read_text())
    sheet = Image.open(io.BytesIO(base64.b64decode(tasks[0]["data"]["picture"].split(",")[1])))
    assert len(tasks) == 3 and np.asarray(sheet.convert("L").resize((2, 2), Image.BOX)).min() > 5
    assert len(set(gate(images[1000:1004]).p_correct)) == 1
    with pytest.raises(shaken.ShakenError, match="per group"):
        shaken.export(gate, out="gate.onnx")


def test_a_confidence_keeps_its_plain_thresholds_under_a_coarser_class():
    table = parts(600, 0)
    scores = table[list(PARTS["label"])]
    table = table[["image", "label"]].assign(
        prediction=scores.idxmax(axis=1), confidence=scores.max(axis=1)
    )
    gate = shaken.calibrate(table, max_miss="defect=0.05", taxonomy=PARTS)
    least = gate.to_dict()["thresholds"]
    assert least == {"crack": 0, "hole": 0, "*": least["*"]}
    expected = (table["prediction"] != "good") | (table["confidence"] >= least["*"])
    assert np.array_equal(decided(gate, table).accepted, expected) and not expected.all()
