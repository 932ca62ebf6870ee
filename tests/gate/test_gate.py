import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SmallNet, Wrapped, as_pixels, read_rows, write_folders
from PIL import Image
from torch import nn

import shaken
from shaken._gate.fitting.search import Search, split
from shaken._gate.gate import live_gate
from shaken._gate.policy.evidence import (
    ANSWER_FIELDS,
    CLEAN_FIELDS,
    Evidence,
    answer_statistics,
    packed,
)
from shaken._gate.policy.scores import SCORES

SHAKING = {"max_error": 0.04, "score": "fusion:views:0.3", "progress": False}


@pytest.fixture(scope="module")
def known(digits):
    return digits[0][:1000], digits[1][:1000]


@pytest.fixture(scope="module")
def new(digits):
    return digits[0][1000:], digits[1][1000:]


@pytest.fixture(scope="module")
def gate(net, known):
    return shaken.calibrate(net, known, **SHAKING)


def test_calibrate_and_triage_from_the_command_line(cli, linear, known, new):
    np.savez("known.npz", images=known[0], labels=known[1])
    paths = write_folders(Path("new"), *new)
    Path("new", paths[0]).write_bytes(b"no image")
    made = cli("calibrate", linear, "known.npz", "--out", "gate", "--max-error", 0.04, "--json")
    assert made["certified"] and made["coverage"] > 0.6 and made["confidence"] == 0.95
    kinds = {candidate["score"].partition(":")[0] for candidate in made["candidates"]}
    assert {"max-softmax", "max-logit-pnorm", "entropy", "probability", "fusion"} <= kinds
    assert made["entropy_map"]["regression"]["slope"] < 0
    found = cli("triage", "gate", "new", "--out", "out.csv", "--report", "queue.html", "--json")
    rows = {row["image"]: row for row in read_rows("out.csv")}
    assert list(rows[paths[0]].items())[1:7] == [
        ("label", ""), ("p_correct", ""), ("accepted", "false"), ("entropy", ""), ("passes", "0"),
        ("spot_check", "false"),
    ]  # fmt: skip
    accepted = [row for row in rows.values() if row["accepted"] == "true"]
    assert found["coverage"] == len(accepted) / len(paths) > 0.6
    assert found["error"] == np.mean([row["label"] != row["image"][0] for row in accepted]) < 0.05
    assert found["estimated_accuracy"] == pytest.approx(found["accuracy"], abs=0.04)
    assert not found["drift"] and "<title>shaken: Triage of" in Path("queue.html").read_text(
        "utf-8"
    )


def test_too_little_data_exits_3_with_a_gate_that_reviews_everything(cli, linear, digits_file):
    words = "calibrate", linear, digits_file, "--out", "gate", "--score", "max-softmax"
    made = cli(*words, "--max-error", 0.002, "--limit", 400, "--json", status=3)
    assert made["coverage"] == 0 and made["labels_needed"] > 1500
    assert cli("triage", "gate", digits_file, "--out", "out.csv", "--json")["coverage"] == 0
    lowest = made["lowest_certifiable_error"]
    again = shaken.calibrate(linear, digits_file, max_error=lowest, limit=400, score="max-softmax")
    assert again.certified


def test_clear_cases_stop_early_and_agree_with_all_draws(net, known, new, gate):
    found = gate(new[0])
    assert 1 < found.passes.mean() <= 3.5 and found.passes.max() == 11
    assert np.array_equal(np.isnan(found.entropy), found.passes == 1)
    full = shaken.calibrate(net, known, passes=11, **SHAKING)(new[0])
    assert (full.passes == 11).all() and np.mean(full.accepted == found.accepted) > 0.95


def test_new_images_get_the_procedure_that_was_certified(gate, known):
    table = gate.to_pandas()
    with pytest.warns(shaken.ShakenWarning, match="1000 of these images were used in calibration"):
        found = gate(known[0])
    assert found.p_correct == pytest.approx(table.p_correct.to_numpy(), abs=1e-4)
    # The table's other images were screened by a fold that had not seen them.
    certifying = (table.part == "certifying").to_numpy()
    assert np.array_equal(found.accepted[certifying], table.accepted[certifying])


def test_a_block_whose_images_all_stop_early_spoils_no_other(net, known):
    # 257 certify, so the last block holds one image.
    gate = shaken.calibrate(net, known, fit_share=0.743, **SHAKING)
    assert gate.to_dict()["certifying_images"] == 257
    assert gate(known[0]).p_correct == pytest.approx(gate.to_pandas().p_correct, abs=1e-4)


def test_an_answer_depends_on_neither_batch_nor_name_nor_thread(gate, new, tmp_path):
    together = gate(new[0][:80])
    with ThreadPoolExecutor(4) as threads:
        alone = [each[0] for each in threads.map(gate, map(Image.fromarray, new[0][:80]))]
    assert [d.p_correct for d in alone] == pytest.approx(together.p_correct, abs=1e-5)
    assert [(d.label, d.accepted, d.passes) for d in alone] == [
        (d.label, d.accepted, d.passes) for d in together
    ]
    Image.fromarray(new[0][5]).save(tmp_path / "any name.png")
    assert gate(tmp_path / "any name.png")[0].p_correct == pytest.approx(
        alone[5].p_correct, abs=1e-5
    )


def test_a_saved_gate_needs_the_same_weights_and_runs_no_code(gate, net, new, tmp_path):
    gate.save(tmp_path)
    again = shaken.load(tmp_path, model=net)
    assert list(again(new[0])) == list(gate(new[0]))
    assert again.to_dict() == json.loads(json.dumps(gate.to_dict()))
    for options, message in [
        ({}, "your own code"),
        ({"model": SmallNet()}, "other weights"),
        ({"model": net, "mean": 0.5, "std": 0.5}, "with the mean"),
    ]:
        with pytest.raises(shaken.ShakenError, match=message):
            shaken.load(tmp_path, **options)


def test_a_gate_can_be_sent_to_another_process(gate, new):
    expected = list(gate(new[0][:20]))
    assert list(pickle.loads(pickle.dumps(gate))(new[0][:20])) == expected


def test_a_colour_array_is_one_image_also_for_a_grey_model(gate, new):
    assert list(gate(new[0][0, ..., None].repeat(3, 2))) == list(gate(new[0][0]))


def test_drift_is_reported_for_batches_and_for_a_stream_of_single_images(gate, new):
    noisy = (new[0] + np.random.default_rng(0).normal(0, 110, new[0].shape)).clip(0, 255)
    assert not gate(new[0]).to_dict()["drift"]
    with pytest.warns(shaken.ShakenWarning, match="guarantee lapses"):
        assert gate(noisy.astype(np.uint8)).to_dict()["drift"]
    assert any(gate(image).to_dict()["drift"] for image in noisy.astype(np.uint8))


def parts_and_defects(count, seed):
    """One pixel is the model's logit. It passes about half of the 3% that are defects."""
    random = np.random.default_rng(seed)
    labels = (random.random(count) < 0.03).astype(int)
    images = random.random((count, 1, 2, 2), np.float32)
    images[:, 0, 0, 0] = (0.25 + 0.25 * labels + 0.07 * random.normal(size=count)).clip(0, 1)
    return images, labels


def test_a_rare_class_does_not_hide_in_the_total():
    model = shaken.Classifier(lambda x: 20 * x[:, 0, 0, 0] - 10, classes=["good", "defect"])
    options = {"max_error": 0.025, "score": "max-softmax"}
    with pytest.warns(shaken.ShakenWarning, match="hides many misses of “defect”"):
        loose = shaken.calibrate(model, parts_and_defects(8000, 0), **options)
    assert loose.to_dict()["classes"][1]["miss_rate"] > 0.3
    strict = shaken.calibrate(model, parts_and_defects(8000, 0), max_miss="defect=0.1", **options)
    images, labels = parts_and_defects(30_000, 1)
    found = strict(images)
    assert strict.coverage > 0.6
    assert np.mean((found.accepted & (np.array(found.label) == "good"))[labels == 1]) <= 0.1


def test_duplicates_and_related_shots_do_not_pass_for_evidence(net, few):
    options = {"max_error": 0.05, "score": "max-softmax"}
    copies = np.tile(few[0], (20, 1, 1)), np.tile(few[1], 20)
    found = shaken.calibrate(net, copies, **options).to_dict()
    assert found["duplicates"] == 19 * 60 and not found["certified"]
    groups = np.arange(600) % 50
    parts = split(np.arange(600), groups, Search(passes=1, fit_share=0.4), 0)
    evidence = parts.certifying[~parts.repeated]
    assert not set(groups[parts.fitting]) & set(groups[evidence])
    assert len(evidence) == len(set(groups[evidence])) == 30


@pytest.mark.parametrize("how", ["folder", r"regex:^(\d)/", "shot"])
def test_groups_come_from_folders_names_or_a_column(net, few, tmp_path, how):
    paths = write_folders(tmp_path, *few)
    rows = "".join(f"{path},{path[0]},s{path[0]}\n" for path in paths)
    (tmp_path / "all.csv").write_text("image,label,shot\n" + rows)
    gate = shaken.calibrate(net, tmp_path / "all.csv", max_error=0.1, passes=1, group=how)
    assert gate.to_dict()["certifying_images"] == 10


def test_certifying_images_play_no_part_in_the_score(net, known, gate):
    fresh = (gate.to_pandas().part == "certifying").to_numpy()
    spoilt = shaken.calibrate(net, (known[0], (known[1] + fresh) % 10), **SHAKING)
    assert live_gate(spoilt).stored.record.procedure == live_gate(gate).stored.record.procedure
    assert not spoilt.certified


def test_shaking_is_taken_only_where_it_earns_its_cost():
    """The second pixel says how far noise moves the logit. Errors follow it, or else the logit."""
    random = np.random.default_rng(0)
    images = random.uniform(0.2, 0.8, (2000, 1, 2, 2)).astype(np.float32)
    images[:, 0, 1] = 0.5

    class Fickle(nn.Module):
        def forward(self, x):
            return 10 * (x[:, 0, 0, 0] - 0.5) + 150 * (x[:, 0, 0, 1] > 0.5) * (x[:, 0, 1, 0] - 0.5)

    logit = Fickle()(torch.from_numpy(images)).numpy()
    fickle_ones_err = (logit > 0) ^ ((images[:, 0, 0, 1] > 0.5) & (random.random(2000) < 0.4))
    calibrated = random.random(2000) < 1 / (1 + np.exp(-logit))
    chosen = [
        shaken.calibrate(Fickle(), (images, labels), max_error=0.1, noise="pixels:0.03").score
        for labels in (fickle_ones_err, calibrated)
    ]
    assert chosen[0].endswith(":pixels:0.03") and chosen[1] == "max-softmax"


def test_agreement_on_another_class_is_no_confidence(net, known):
    clean = answer_statistics(np.array([[3.0, 0, 0]] * 2), None, False)
    shaken_once = answer_statistics(np.array([[3.0, 0, 0], [0, 9, 0]]), np.zeros(2, int), False)
    clean, shaken_once = packed(clean, CLEAN_FIELDS), packed(shaken_once, ANSWER_FIELDS)
    evidence = Evidence(np.arange(2), clean, shaken_once[:, None].repeat(5, 1))
    loyal, collapsed = SCORES["entropy"].features(evidence, 2)["agreement"]
    assert loyal == 0 and collapsed < -np.log(5)

    class Blank(shaken.PixelNoise):
        def shake(self, pixels, normal, sigma):
            return pixels * 0

    with pytest.raises(shaken.ShakenError, match="fallback class"):
        shaken.calibrate(net, known, max_error=0.1, score="entropy", noise=Blank(), sigma=1)


def test_an_image_with_invalid_votes_goes_to_review(net, known, new):
    def fails_on_bright_corners(pixels):
        return pixels / (pixels[:, :, :1, :1] < 0.9)

    model = Wrapped(net, before=fails_on_bright_corners)
    gate = shaken.calibrate(model, known, max_error=0.2, score="probability:pixels:0.05")
    pixels = as_pixels(new[0][:3])
    pixels[1:, 0, 0, 0] = torch.tensor([0.895, 1])
    found = gate(pixels)
    assert list(found.accepted) == [True, False, False] and list(found.p_correct[1:]) == [0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--max-error 2", "between 0 and 1"),
        ("--max-error 0.1 --max-miss cat=0.1", "Unknown classes in --max-miss"),
        ("--max-error 0.1 --max-miss 3", "CLASS=RATE"),
        ("--max-error 0.1 --score luck", "no score 'luck'"),
        ("--max-error 0.1 --score entropy:pixels:x --noise pixels:0.1", "takes numbers"),
        ("--max-error 0.1 --labels none", "needs labels"),
        ("--max-error 0.1 --group site", "No table has a column"),
    ],
)
def test_bad_options_get_one_message(cli, linear, digits_file, options, message):
    words = "calibrate", linear, digits_file, "--out", "gate", *options.split()
    assert message in cli(*words, status=2)


def test_a_class_is_judged_by_its_accepted_images_too(shapes_gate):
    table = shapes_gate.to_pandas().query("part == 'certifying' and accepted")
    wrong = (table.label != table.prediction).groupby(table.label)
    found = {row["class"]: row for row in shapes_gate.to_dict()["classes"]}
    assert {name: row["error"] for name, row in found.items()} == wrong.mean().to_dict()
    worst = found[wrong.mean().idxmax()]
    assert f"<b>{worst['misses']} of {worst['accepted']}</b>" in shapes_gate.to_html()
