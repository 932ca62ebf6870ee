"""Drift holds images back, and ordinary traffic in any order is left alone."""

import io

import numpy as np
import pyarrow as pa
import pytest
from helpers import read_rows, write_folders
from PIL import Image
from pinned import shapes
from scipy import ndimage, stats

import shaken
from shaken._gate.drift import Reference, drift_feature_names
from shaken._gate.drift_detector import DriftDetector, Traffic

IMAGES, LABELS = shapes(600, 2)
SPOILT = {
    "darker": lambda x: x * 0.4,
    "brighter": lambda x: x + 50.0,
    "blurrier": lambda x: ndimage.gaussian_filter(x * 1.0, (0, 1, 1, 0)),
    "less colourful": lambda x: x.mean(3, keepdims=True).repeat(3, 3),
}


def spoilt(how, images):
    return SPOILT[how](images).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("how", SPOILT)
def test_a_service_stops_within_50_images_says_why_and_recovers(fresh_gate, how):
    calls = []
    fresh_gate.when_drifted(calls.append)
    fresh_gate(IMAGES[:300])
    assert not fresh_gate.drift.lapsed
    accepted = [fresh_gate(image)[0].accepted for image in spoilt(how, IMAGES[300:370])]
    state = fresh_gate.drift
    assert len(calls) == 1 and 300 < calls[0].lapsed_after == state.lapsed_after <= 350
    assert how in state.message and state.images == 370 and not any(accepted[50:])
    assert Image.open(io.BytesIO(state.pictures[0])).size == (12, 12)
    again = [fresh_gate(image)[0] for image in IMAGES[400:470]]
    assert "drift" in [each.reason for each in again[:10]] and not fresh_gate.drift.lapsed
    assert "drift" not in [each.reason for each in again[60:]] and len(calls) == 1


def test_only_the_drifted_stretch_of_a_batch_goes_to_review(fresh_gate):
    images, calls = IMAGES.copy(), []
    images[250:350] = spoilt("blurrier", images[250:350])
    usual = shaken.recalibrate(fresh_gate)(IMAGES).accepted
    fresh_gate.when_drifted(calls.append)
    fresh_gate.when_drifted(lambda drift: 1 / 0)
    with pytest.warns(shaken.ShakenWarning, match="callback for drift failed"):
        found = shaken.triage(fresh_gate, images)
    far = np.r_[:220, 380:600]
    assert not found.accepted[250:350].any() and np.array_equal(found.accepted[far], usual[far])
    (stretch,) = found.to_dict()["stretches"]
    assert f"from {stretch['first']} to {stretch['last']}" in " ".join(repr(found).split())
    assert len(calls) == 1 and not fresh_gate.drift.lapsed
    changed = found.to_html().partition("What has changed")[2]
    assert "images of the calibration" in changed and changed.count("data:image/jpeg") >= 10


def test_a_drifted_folder_is_found_though_the_list_takes_turns(fresh_gate, tmp_path):
    images, bad = IMAGES[:300].copy(), np.arange(300) % 10 == 0
    images[bad] = spoilt("blurrier", images[bad])
    paths = write_folders(tmp_path, images, np.where(bad, "bad", "good"))
    (tmp_path / "list.txt").write_text("\n".join(paths))
    found = fresh_gate(tmp_path / "list.txt")
    assert found.image == paths
    assert not found.accepted[bad].any() and found.accepted[~bad].mean() > 0.5
    assert found.to_dict()["drift"]


def test_the_command_exits_with_3_unless_drift_only_warns(cli, linear, digits):
    shaken.calibrate(
        linear, (digits[0][:1000], digits[1][:1000]), max_error=0.1, passes=1, out="gate"
    )
    images = digits[0][1000:].copy()
    images[200:] = images[200:] * 0.6
    np.savez("dim.npz", images=images)
    words = "triage", "gate", "dim.npz", "--explain", "--json", "--out"
    assert cli(*words, "warned.csv", "--on-drift", "warn")["drift"]
    assert not cli(*words, "held.csv", status=3)["all_reviewed"]
    warned, held = read_rows("warned.csv"), read_rows("held.csv")
    reasons = {(one["reason"], two["reason"]) for one, two in zip(warned, held, strict=True)}
    assert [row | {"batch": ""} for row in held[:150]] == [
        row | {"batch": ""} for row in warned[:150]
    ]
    assert ("", "drift") in reasons
    assert {row["accepted"] for row in held[200:]} == {"false"}


def test_a_lapse_outlives_recalibration_but_not_a_reset_or_an_ordinary_batch(fresh_gate):
    assert not fresh_gate(spoilt("darker", IMAGES[:100])).accepted.any()
    first, second, third = (shaken.recalibrate(fresh_gate, max_error=0.06) for _ in range(3))
    assert first.drift.lapsed and not first(IMAGES[100:110]).accepted.any()
    second.reset_drift()
    assert second(IMAGES[100:110]).accepted.any() and fresh_gate.drift.lapsed
    assert third(IMAGES[100:400]).to_dict()["drift"] is False


def test_no_drift_is_claimed_only_after_a_test(fresh_gate):
    fresh_gate.reset_drift()
    found = fresh_gate(IMAGES[:10].repeat(10, 0))
    assert found.to_dict()["drift"] is None and "No drift" not in repr(found)
    assert "No drift" in repr(fresh_gate(IMAGES[10:60]))


def test_retries_of_an_odd_upload_raise_no_alarm(fresh_gate):
    odd = spoilt("darker", IMAGES[:1])[0]
    in_turns = [each for other in IMAGES[:40] for each in (other, odd)]
    for image in [odd] * 40 + in_turns:
        assert fresh_gate(image)[0].reason != "drift"


def test_a_few_foreign_images_hold_back_no_others(fresh_gate):
    images = np.concatenate([IMAGES[:15], spoilt("blurrier", IMAGES[:8]), IMAGES[15:30]])
    found = fresh_gate(images)
    assert found.reason[15:23] == ["foreign"] * 8 and "drift" not in found.reason


def test_ranks_among_the_same_answer_give_the_true_normal_scores():
    random = np.random.default_rng(0)
    answers, true = random.integers(3, size=9000), random.normal(size=9000)
    values = np.array([-5, 0, 9])[answers] + np.array([2, 1, 1.5])[answers] * true
    reference = Reference({"score": values[:8000]}, answers[:8000], 3)
    found = reference.normal_scores(reference.scaled({"score": values[8000:]}), answers[8000:])
    assert np.abs(found[:, 0] - true[8000:]).mean() < 0.08
    assert stats.kstest(found[:, 0], "norm").statistic < 0.06


def test_a_score_with_many_ties_raises_no_alarm_in_sorted_traffic():
    """As vote entropy does in a gate without a screen. One class never splits the votes."""
    random = np.random.default_rng(0)
    answers = np.sort(random.integers(4, size=(2, 1000)))
    scores = np.where(random.random(answers.shape) < 0.1 * answers, -1.0, 2.6)
    known = dict.fromkeys(("label", "prediction"), answers[0].astype(str))
    known |= {"hash": range(1000), "part": ["certifying"] * 1000, "log_odds": scores[0]}
    detector = DriftDetector(pa.table(known | {"accepted": scores[0] > 0}), list("0123"), 0.05)
    for harder, drifted in ((0, False), (3, True)):
        columns = scores[1] - harder, answers[1], np.zeros(1000, bool), scores[1] > 0
        found = detector.follow(Traffic([""] * 1000, np.arange(1000), {}, *columns), lambda _: {})
        assert found.tested and (found.drifted.mean() > 0.5 if drifted else not found.changes)


class World:
    """Eight signs and a score, which differ much between classes and somewhat within a burst."""

    def __init__(self, seed, classes=10, scenes=1000, shots=1, errors=0.0):
        self.random = np.random.default_rng(seed)
        self.means = self.random.normal(size=(classes, 9))
        self.shares = stats.zipfian.pmf(np.arange(1, classes + 1), 1, classes)
        labels = self.labels(scenes).repeat(shots)
        known = self.traffic(labels[::shots], shots)
        wrong = self.random.random(len(labels)) < np.where(labels == classes - 1, errors, 0.01)
        table = {
            "hash": np.arange(len(labels)),
            "part": np.where(np.arange(len(labels)) % shots, "repeat", "certifying"),
            "label": labels.astype(str),
            "prediction": np.where(wrong, (labels + 1) % classes, labels).astype(str),
            "log_odds": known.log_odds,
            "accepted": known.accepted,
        }
        table |= {f"sign/{name}": values for name, values in known.features.items()}
        self.detector = DriftDetector(pa.table(table), list(map(str, range(classes))), 0.05)

    def labels(self, count):
        return self.random.choice(len(self.means), count, p=self.shares)

    def traffic(self, labels, shots=1, harder=0):
        scenes = self.means[labels] + self.random.normal(size=(len(labels), 9))
        values = scenes.repeat(shots, 0) + self.random.normal(0, 0.2, (len(labels) * shots, 9))
        drift_features = dict(zip(drift_feature_names(8), values.T, strict=False))
        names, accepted = [""] * len(values), np.ones(len(values), bool)
        return Traffic(
            names,
            values[:, 0],
            drift_features,
            values[:, 8] - harder,
            labels.repeat(shots),
            ~accepted,
            accepted,
        )

    def drifted(self, *arguments, **options):
        return self.detector.follow(self.traffic(*arguments, **options), lambda names: {}).drifted


@pytest.mark.parametrize(
    ("classes", "scenes", "shots"), [(10, 1000, 1), (100, 200, 1), (10, 100, 30), (40, 100, 30)]
)
def test_sorted_traffic_with_bursts_or_rare_classes_is_seldom_held_back(classes, scenes, shots):
    worlds = [World(seed, classes, scenes, shots) for seed in range(20)]
    held = [world.drifted(np.sort(world.labels(3000 // shots)), shots).mean() for world in worlds]
    assert np.mean(held) < 0.01 and np.count_nonzero(held) <= 4


@pytest.mark.parametrize(("shots", "harder"), [(1, 1.2), (30, 5)])
def test_a_service_accepts_at_most_50_images_after_a_change(shots, harder):
    accepted = []
    for world in (World(seed, shots=shots, scenes=300) for seed in range(20)):
        world.drifted(world.labels(60), shots)
        calls = world.labels(180 // shots).reshape(-1, 5 if shots == 1 else 1)
        accepted.append(sum((~world.drifted(each, shots, harder)).sum() for each in calls))
    assert np.median(accepted) <= 35 and np.count_nonzero(np.array(accepted) > 60) <= 1


def test_another_mix_of_classes_counts_only_if_it_breaks_the_limit():
    for errors in (0.0, 0.3):
        world = World(0, classes=5, errors=errors)
        assert not world.drifted(world.labels(1000)).any()
        found = world.detector.follow(world.traffic(np.full(500, 4)), lambda names: {})
        assert found.drifted.mean() == (errors > 0)
    assert found.changes[-1].what == "another mix of classes (more 4)"
