"""Guarantees where images are copied or reused. The other worlds are in `contract`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

import shaken
from shaken._gate.certificate import CalibrationSet, Promise
from shaken._gate.fitting.search import Search, split
from shaken._labels.groups import Grouping
from shaken._multilabel.threshold import independent_pictures
from shaken._multilabel.tuning import Goal, tune

POPULATION = np.random.default_rng(0).normal(3, 2.2, 50_000)


def certified_cut(log_odds, wrong, hashes, seed, fits):
    search = Search(score="free-fusion" if fits else "max-softmax")
    parts, labels = split(hashes, hashes, search, seed), np.zeros(len(hashes), int)
    every = CalibrationSet(log_odds, wrong, labels)
    fresh = replace(every[parts.certifying], repeated=parts.repeated)
    return fresh.threshold(Promise(0.04, 0.95))


def true_error(cut):
    return expit(-POPULATION[cut <= POPULATION]).mean()


@pytest.mark.parametrize("fits", [True, False], ids=["split", "every label"])
def test_accidental_copies_of_right_answers_dont_flatter_a_gate(fits):
    false = certified = 0
    for seed in range(200):
        random = np.random.default_rng(seed)
        log_odds = random.normal(3, 2.2, 4000)
        wrong = random.random(4000) > expit(log_odds)
        rows = np.append(np.arange(4000), np.flatnonzero(~wrong)[:500].repeat(8))
        cut = certified_cut(log_odds[rows], wrong[rows], rows, seed, fits)
        certified += cut is not None
        false += cut is not None and true_error(cut) > 0.04
    assert false <= 17 and certified > 150  # 10 are allowed on average


def test_calibrate_says_when_the_two_readings_differ(net, digits):
    wrong_frame = np.full(100, (digits[1][0] + 1) % 10)
    data = np.append(digits[0], digits[0][[0] * 100], 0), np.append(digits[1], wrong_frame)
    with pytest.warns(shaken.ShakenWarning, match="if traffic repeats like this"):
        found = shaken.calibrate(net, data, max_error=0.04, score="max-softmax").to_dict()
    assert found["coverage"] < found["repeats"]["coverage_if_accidental"] - 0.1
    with pytest.warns(shaken.ShakenWarning, match="100 of the 1,497 images are copies"):
        shaken.audit(net, data, noise="pixels:0.1", draws=1)


@pytest.mark.parametrize("kind", ["shared", "per-class"])
def test_a_recall_holds_on_copies_of_few_pictures(kind):
    false = 0
    for seed in range(40):
        random = np.random.default_rng(seed)
        present = np.eye(2, dtype=bool)[np.arange(6) % 2].repeat(30, 0)
        # A present class's score is uniform, so a cut's true recall is 1 − cut.
        scores = random.random((6, 2)).repeat(30, 0) * np.where(present, 1, 0.6)
        independent = independent_pictures(
            list(map(str, range(180))), np.arange(180), scores, [], Grouping()
        )
        assert independent.sum() == 6
        cuts = tune(scores, present, "ab", kind, Goal("recall", 0.7, 0.95), independent).cuts
        false += cuts is not None and 1 - np.mean(list(cuts.values())) < 0.7
    assert false <= 4


@pytest.mark.parametrize("copies", [1, 20])
def test_mosaics_that_share_a_source_count_once(few, tmp_path, copies):
    sources = np.tile(few[0][:8], (copies, 1, 1)), np.tile(np.arange(8) % 4, copies)
    made = shaken.mosaic(sources, out=tmp_path / "known", count=40)
    scores = np.random.default_rng(0).random((40, 6)) / 4 + [0.7, 0.7, 0.7, 0.7, 0, 0]
    names = sorted(path.name for path in Path(made).glob("*.png"))
    table = shaken.Scores(names, list("012345"), scores)
    with pytest.warns(shaken.ShakenWarning, match="Only [12] of the 40 pictures count"):
        assert not shaken.threshold(table, made, min_recall=0.7).certified
