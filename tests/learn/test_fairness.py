"""The certificates of many versions, by repetition, with a learner that memorises its scenes."""

import numpy as np
import pytest

from shaken._gate.certificate import CalibrationSet, Promise, accepted_at
from shaken._gate.fitting.search import Search, split_as_given
from shaken._gate.learn.fairness import equally_likely, lasting_drift, sample_and_training
from shaken._labels.table import LabelTable
from shaken.stats.sequential import share_of_test

LIMIT, WEEKS, SCENES, REPEATS = 0.1, 12, 1000, 60


def true_error(cut):
    """An image of sureness s is wrong with the chance 0.4 (1 − s), and s is uniform."""
    return 0.0 if cut is None else 0.2 * (1 - np.clip(cut, 0, 1))


def is_ever_false(random, frames, by_scene=True, shares=True):
    """No version is better on new scenes, but each is right on those that it has trained on.

    Its errors on the others are its own, as after training, and a team runs the most lenient one.
    """
    scene, sureness = np.zeros(0, int), np.zeros(0)
    drawn = trained = labelled = np.zeros(0, bool)
    cuts = [0.8]
    for week in range(WEEKS):
        fresh = np.repeat(np.arange(SCENES) + SCENES * week, frames)
        own = (np.repeat(random.random(SCENES), frames) + random.normal(0, 0.02, len(fresh))).clip(
            0, 1
        )
        accepted = own >= min(cuts)
        chances = np.where(accepted, 0.3, 0.15)
        lots = random.random(len(fresh)) < chances
        asked = lots | ~accepted
        fair = equally_likely(lots, np.where(lots | accepted, chances, 1), asked, random)
        is_new = np.arange(len(scene) + len(fresh)) >= len(scene)
        scene, sureness = np.append(scene, fresh), np.append(sureness, own)
        drawn, labelled = np.append(drawn, fair), np.append(labelled, asked)
        trained = np.append(trained, np.zeros(len(fresh), bool))
        units = scene if by_scene else np.arange(len(scene))
        table = LabelTable.of(
            units,
            label=np.where(labelled, "a", ""),
            asked=np.where(drawn, "random", ""),
            group=units,
        ).after_training_on(trained)
        drawn, may_train = sample_and_training(table, is_new, labelled, random)
        trained |= may_train & labelled
        table = table.after_training_on(trained)[drawn]
        wrong = random.random(scene.max() + 1)[scene] < 0.4 * (1 - sureness)
        wrong &= ~np.isin(scene, scene[trained])
        repeated = split_as_given(table, Search(), 0).repeated
        sample = CalibrationSet(
            sureness[drawn], wrong[drawn], 0 * scene[drawn], repeated, table.trained
        )
        promise = Promise(LIMIT, 0.95, share=share_of_test(week + 1) if shares else 1)
        if (cut := sample.threshold(promise)) is not None:
            cuts.append(cut)
    assert accepted_at(sureness, min(cuts)).mean() > 0.15
    return true_error(min(cuts)) > LIMIT, min(cuts)


def repeated(frames, repeats=REPEATS, **faults):
    random = np.random.default_rng(0)
    return np.mean([is_ever_false(random, frames, **faults) for _ in range(repeats)], 0)


@pytest.mark.parametrize(("frames", "repeats"), [(1, REPEATS), (4, 10)])
def test_no_version_is_false_in_many_weeks(frames, repeats):
    false, cut = repeated(frames, repeats)
    assert false <= 0.05 and cut < 0.72  # the best threshold is 0.5, and the first was 0.8


def test_the_repetition_catches_a_split_by_frames_and_a_level_that_is_not_shared():
    assert repeated(4, 10, by_scene=False)[0] > 0.8
    assert repeated(1, shares=False)[0] > 0.1


def test_refused_and_accepted_images_are_equally_likely():
    random, accepted = np.random.default_rng(0), np.arange(200_000) % 2 == 0
    chances = np.where(accepted, 0.3, 0.1)
    lots = random.random(len(accepted)) < chances
    fair = equally_likely(lots, np.where(lots | accepted, chances, 1), lots | ~accepted, random)
    assert not (fair & ~lots).any()
    assert [fair[accepted].mean(), fair[~accepted].mean()] == pytest.approx([0.1, 0.1], abs=0.004)


def test_a_small_call_that_was_refused_whole_is_no_sample():
    def fair(count):
        return equally_likely(np.zeros(count, bool), np.ones(count), np.ones(count, bool), random)

    random = np.random.default_rng(0)
    assert not fair(3).any() and fair(300).all()


@pytest.mark.parametrize(
    ("runs", "start"),
    [
        ([1000], None),
        ([1000, 400], 1000),
        ([1000, 10], None),
        ([1000, 300, 1000], None),
        ([500, 100, 2000, 300, 100, 300], 2600),
        ([0, 9000, 600], None),
    ],
)
def test_only_a_change_that_lasts_is_a_new_source(runs, start):
    assert lasting_drift(np.repeat(np.arange(len(runs)) % 2 == 1, runs)) == start
