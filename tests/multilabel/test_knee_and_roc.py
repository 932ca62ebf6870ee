"""The methods of "Knee or ROC" and the tuned thresholds, against kneed, scikit-learn and MAPIE."""

from itertools import product

import numpy as np
import pytest
from kneed import KneeLocator
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics

import shaken
from shaken._multilabel.rules import Rules, SetCounts
from shaken._multilabel.tuning import class_thresholds, shared_thresholds, summarise, tune_for_f1
from shaken.stats import certify_label_sets
from shaken.stats.bounds import bounded_mean_p
from shaken.stats.roc import best_curve, binormal, empirical, paper_threshold, sweep


def pictures(count, seed=0, frequencies=(0.3,) * 6):
    random = np.random.default_rng(seed)
    present = random.random((count, len(frequencies))) < frequencies
    return expit(random.normal(size=present.shape) + 2.0 * present - 1.5), present


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("rows", "classes"), [(8000, 10), (600, 2), (600, 3), (760, 37), (40, 1000)]
)
def test_knee_equals_kneed(rows, classes):
    random = np.random.default_rng(classes)
    scores = softmax(random.normal(size=(rows, classes)) * random.gamma(2, 1.5, (rows, 1)), 1)
    scores[::4] = random.random(scores[::4].shape)
    scores[::3] = scores[::3].round(1)
    scores[::50] = 0.1
    found = [
        KneeLocator(range(classes), np.sort(row), 1, "convex", "increasing", online=True).knee
        for row in scores
    ]
    assert shaken.knee(scores).tolist() == [-1 if knee is None else knee for knee in found]


def test_the_papers_ideal_picture_has_its_knee_at_5():
    assert shaken.knee([[0.25, 0, 0, 0.25, 0, 0, 0.25, 0, 0, 0.25]]).tolist() == [5]
    with pytest.raises(shaken.ShakenError, match="Row 1"):
        shaken.knee([[0, 1], [np.nan, 1]])


def test_the_papers_worked_example():
    assert round(paper_threshold(0.098, 0.371), 3) == 0.693


@pytest.mark.parametrize("spread", [0.05, 0.1, 0.3])
def test_the_binormal_curve_against_a_fine_grid(spread):
    curve = binormal(0.5 + spread * np.array([-1, 1]), 0.3 + 0.1 * np.array([-1, 1]))
    thresholds = np.linspace(3, -3, 600_001)
    tpr, fpr = stats.norm(0.5, spread).sf(thresholds), stats.norm(0.3, 0.1).sf(thresholds)
    top = np.argmax(tpr - fpr)
    assert curve.auc == pytest.approx(stats.norm.cdf(0.2 / np.hypot(spread, 0.1)))
    assert curve.auc == pytest.approx(np.trapezoid(tpr, fpr))
    assert [*curve.knee, curve.score_threshold] == pytest.approx(
        [fpr[top], tpr[top], thresholds[top]], abs=1e-4
    )


def test_where_method_1_has_no_threshold_it_says_why():
    assert "AUC ≤ 0.5" in binormal(np.array([0.1, 0.2]), np.array([0.5, 0.7])).no_cut
    assert "zero variance" in binormal(np.ones(3), np.array([0.1, 0.2])).no_cut


def test_method_2_counts_and_winners():
    high, low = np.array([0.02, 0.3, 0.8, 0.9]), np.array([0.01, 0.04, 0.05, 0.07, 0.1])
    curves = sweep(high, low)
    assert [curve.split for curve in curves] == [0.05, 0.06, 0.07]
    counts = ("true_positives", "false_positives", "false_negatives", "true_negatives")
    assert [getattr(curves[0], name) for name in counts] == [3, 3, 1, 2]
    assert curves[1].auc == binormal(high[1:], low[3:]).auc
    assert best_curve(binormal(high, low), curves).method == 2
    assert best_curve(binormal(high, low), curves, 30).method == 1


def test_the_empirical_curve_and_set_scores_equal_scikit_learn():
    scores, present = pictures(200)
    flat, named = scores.round(1).ravel(), scores > 0.4
    fpr, tpr, thresholds = metrics.roc_curve(present.ravel(), flat)
    curve = empirical(flat, present.ravel())
    assert curve.auc == pytest.approx(metrics.auc(fpr, tpr))
    assert curve.score_threshold == thresholds[np.argmax(tpr - fpr)]
    found = SetCounts(6).add(named[:50], present[:50]).add(named[50:], present[50:]).figures()
    for prefix, average in (("", "micro"), ("macro_", "macro")):
        expected = metrics.precision_recall_fscore_support(present, named, average=average)[:3]
        assert [
            getattr(found, prefix + key) for key in ("precision", "recall", "f1")
        ] == pytest.approx(expected)
    assert found.exact_match == metrics.accuracy_score(present, named)


@pytest.mark.parametrize("seed", range(3))
def test_tuned_thresholds_are_as_good_as_trying_every_one(seed):
    scores, present = pictures(50, seed, (0.4, 0.6))

    def f1(thresholds):
        named = scores >= thresholds
        return 2 * (named & present).sum() / (named.sum() + present.sum())

    assert f1(shared := shared_thresholds(scores, present)) == max(map(f1, scores.ravel()))
    enough = np.tile(scores, (4, 1)), np.tile(present, (4, 1))  # for no pull towards the shared one
    assert f1(class_thresholds(*enough, shared)) == max(map(f1, product(*scores.T)))


def test_the_bound_for_a_mean_equals_mapies():
    from mapie.risk_control.methods import compute_hoeffding_bentkus_p_value

    means = np.array([0.013, 0.061, 0.087, 0.2])
    expected = compute_hoeffding_bentkus_p_value(means, 300, 0.1)[:, 0]
    assert bounded_mean_p(300 * means, np.array(300), 0.1) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore")
def test_the_guaranteed_recall_is_near_mapies():
    from mapie.risk_control import MultiLabelClassificationController

    scores, present = pictures(1500)
    scores, present = scores[present.any(1)], present[present.any(1)]
    theirs = MultiLabelClassificationController(
        lambda rows: rows, "recall", "rcps", 0.9, 0.95, "hoeffding"
    ).calibrate(scores, present)
    ours = certify_label_sets(scores, present, "recall", 0.9, 0.95)
    assert theirs.best_predict_param[0] - 0.01 <= ours[0] <= theirs.best_predict_param[0] + 0.08


@pytest.mark.parametrize(("measure", "least"), [("recall", 0.9), ("precision", 0.75)])
def test_guarantees_hold_over_resamples(measure, least):
    scores, present = pictures(40_000, 999)
    reached = []
    for seed in range(60):
        thresholds = certify_label_sets(*pictures(400, seed), measure, least, 0.9)
        if thresholds is not None:
            whole = (present if measure == "recall" else scores >= thresholds).sum(1)
            reached.append(
                np.mean(((scores >= thresholds) & present).sum(1)[whole > 0] / whole[whole > 0])
            )
    assert len(reached) > 30 and np.sum(np.less(reached, least)) <= 10
    assert np.mean(reached) < least + 0.15


def test_adapting_finds_new_frequencies_and_gains_f1():
    skewed = (0.9, 0.6, 0.1, 0.05, 0.03, 0.02)
    thresholds = shaken.threshold(*pictures(2000))
    scores, present = pictures(3000, 1, skewed)
    fixed, moved = (
        shaken.label(
            scores, rule="tuned", thresholds=thresholds, truth=present, adapt=adapt
        ).to_dict()
        for adapt in (False, True)
    )
    assert list(moved["frequencies"].values()) == pytest.approx(skewed, abs=0.06)
    assert moved["f1"] > fixed["f1"] + 0.05


def test_the_f1_to_expect_is_that_on_new_pictures():
    """With many classes and few pictures, each class's own threshold fits their noise."""

    def uneven(count, seed):
        scores, present = pictures(count, seed, (0.3,) * 20)
        return scores ** np.geomspace(0.3, 3, 20), present

    names, new = list(map(str, range(20))), uneven(2000, 99)
    in_sample, expected, true = [], [], []
    for seed in range(12):
        scores, present = uneven(130, seed)
        tuned, found = tune_for_f1(scores, present, names, "per-class", np.arange(130))
        summary = summarise(scores, present, Rules(scores), tuned)
        named = Rules(new[0]).named(found.rule, summary.threshold_of(found.rule))
        in_sample.append(tuned.f1)
        expected.append(found.f1)
        true.append(metrics.f1_score(new[1].ravel(), named.ravel()))
    assert np.mean(in_sample) > np.mean(true) + 0.02
    # It may run a little low, since each fold's thresholds have only four fifths of the pictures.
    assert -0.02 < np.mean(expected) - np.mean(true) < 0.005


def test_the_f1_to_expect_holds_whole_groups_out(undrawn):
    scores, present = pictures(30, 0, (0.3,) * 12)
    alone = shaken.threshold(scores, present).to_dict()["expected"]["f1"]
    copies = scores.repeat(8, 0), present.repeat(8, 0)
    frames = copies[0] * np.random.default_rng(0).uniform(0.999, 1, (240, 12)), copies[1]
    leaked = shaken.threshold(*frames).to_dict()["expected"]["f1"]
    named = shaken.threshold(*frames, group=np.arange(240) // 8)
    for found in (named, shaken.threshold(*copies)):
        assert found.to_dict()["expected"]["f1"] < min(alone + 0.02, leaked - 0.05)
    assert f"expect an F1 of {named.to_dict()['expected']['f1']:.2f}" in named.to_markdown()
    assert "may be too high" in shaken.threshold(*frames, group=np.arange(240) > 9).to_markdown()
