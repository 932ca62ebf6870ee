"""Ranking figures and the gate's guarantee, on scores whose true error is known."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import shaken
from shaken._gate.certificate import CalibrationSet, Promise
from shaken._gate.policy.evidence import answer_statistics
from shaken.stats.bounds import binomial_p, upper_bound
from shaken.stats.logistic import fit_logistic
from shaken.stats.selective import augrc, aurc, auroc, reliability


def population(count, random):
    odds = random.normal(3, 2.2, count)
    return CalibrationSet(
        odds, random.random(count) > expit(odds), (random.random(count) < 0.1) * 1
    )


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=5))
def test_aurc_is_the_mean_over_all_orders_of_ties(rows):
    def plain(order):
        wrong = [not right for _, right in sorted(order, key=lambda row: -row[0])]
        return np.mean(np.cumsum(wrong) / np.arange(1, len(wrong) + 1))

    scores, right = map(np.array, zip(*rows, strict=True))
    assert aurc(scores, right) == pytest.approx(np.mean(list(map(plain, permutations(rows)))))


def test_auroc_augrc_and_brier_match_their_references():
    seen = population(500, np.random.default_rng(0))
    scores, right = seen.log_odds.round(), ~seen.wrong
    area, accuracy = metrics.roc_auc_score(right, scores), right.mean()
    assert auroc(scores, right) == pytest.approx(area)
    closed = (1 - area) * accuracy * (1 - accuracy) + (1 - accuracy) ** 2 / 2
    assert augrc(scores, right) == pytest.approx(closed)
    brier = metrics.brier_score_loss(right, expit(scores))
    assert reliability(expit(scores), right).brier == pytest.approx(brier)
    assert reliability(np.full(4, 0.95), np.array([1, 1, 1, 0])).ece == pytest.approx(0.2)


def test_bounds_and_the_logistic_fit_match_their_references():
    assert binomial_p(np.array(3), np.array(200), 0.04) == pytest.approx(
        stats.binom.cdf(3, 200, 0.04)
    )
    exact = stats.binomtest(3, 200, alternative="less").proportion_ci(0.95).high
    assert upper_bound(3, 200, 0.95) == pytest.approx(exact)
    seen = population(3000, np.random.default_rng(0))
    expected = LogisticRegression().fit(seen.log_odds[:, None], ~seen.wrong).coef_[0]
    assert fit_logistic(seen.log_odds[:, None], ~seen.wrong).weights == pytest.approx(
        expected, rel=0.03
    )


def test_the_free_scores_follow_their_definitions():
    logits = np.array([[2.0, 0.0, -1.0, 3.0]])
    seen, centred = answer_statistics(logits, None, False), logits[0] - 1
    assert expit(seen["log_odds"][0]) == pytest.approx(np.exp(3) / np.exp(logits).sum())
    assert seen["normed_logit"][0, 2] == pytest.approx(2 / np.sum(np.abs(centred) ** 3) ** (1 / 3))


def true_figures(threshold, chance_of_error, scores):
    accepted = scores >= (np.inf if threshold is None else threshold)
    return accepted.mean(), chance_of_error[accepted].sum() / max(accepted.sum(), 1)


def repeated(count, limit, centre, slips, repeats=400):
    """The mean coverage and the share of false certificates, with reviewers who slip so often."""
    random = np.random.default_rng(count)
    traffic, found = random.normal(centre, 2.2, 20_000), []
    chances = slips + (1 - slips) * expit(-traffic)
    for _ in range(repeats):
        rows = random.integers(len(traffic), size=count)
        correct = random.random(count) > chances[rows]
        threshold = shaken.certify(traffic[rows], correct, limit).threshold
        coverage, error = true_figures(threshold, chances, traffic)
        found.append((coverage, error > limit))
    return np.mean(found, 0)


@pytest.mark.parametrize(
    ("centre", "slips", "at_last"), [(3, 0, 0.7), (4, 0.03, 0.45), (9, 0.03, 0.95)]
)
def test_certificates_are_true_and_more_labels_accept_more(centre, slips, at_last):
    coverages, false = np.transpose([repeated(n, 0.05, centre, slips) for n in (300, 1000, 3000)])
    assert false.max() <= 0.075  # 5%, with the sampling error of 400 repeats
    assert (np.diff(coverages) > 0).all() and coverages[-1] > at_last


@pytest.mark.parametrize("count", [150, 400, 2000])
def test_a_model_just_over_the_limit_at_every_score_is_seldom_certified(count):
    """Then every start has its chance of a false pass."""
    assert 0 < repeated(count, 0.05, 50, 0.0501, repeats=600)[1] <= 0.065


def test_a_limit_on_misses_holds_where_it_is_the_stricter_one():
    """Class 1 is missed three times as often as usual, which the error alone would allow."""
    random = np.random.default_rng(0)
    traffic, labels = random.normal(3, 2.2, 20_000), (random.random(20_000) < 0.2) * 1
    chances = (expit(-traffic) * np.where(labels, 3, 0.5)).clip(0, 1)

    def missed(promise):
        rows = random.integers(20_000, size=1500)
        sample = CalibrationSet(traffic[rows], random.random(1500) < chances[rows], labels[rows])
        accepted = traffic >= sample.rule(promise).least_for(0)
        return np.mean((chances * accepted)[labels == 1])

    assert np.mean([missed(Promise(0.06, 0.95)) > 0.08 for _ in range(20)]) > 0.8
    rates = np.array([missed(Promise(0.06, 0.95, {1: 0.08})) for _ in range(200)])
    assert np.sum(rates > 0.08) <= 17 and rates.mean() > 0.045


def test_groups_count_once_and_a_stuck_frame_as_often_as_it_comes():
    scores = np.linspace(0, 1, 30).repeat(30)
    assert shaken.certify(scores, scores >= 0, 0.05).coverage == 1
    assert not shaken.certify(scores, scores >= 0, 0.05, groups=scores).certified
    scores = np.append(np.linspace(0, 1, 900), np.full(100, 0.3))
    found = shaken.certify(scores, np.arange(1000) < 900, 0.05, groups=scores)
    assert found.threshold > 0.3 and found.coverage > 0.6


@given(st.integers(0, 1000), st.sampled_from([1, 2, 9]))
def test_the_threshold_is_the_whole_gate_in_any_order_and_on_any_scale(seed, digits):
    seen, random = population(400, np.random.default_rng(seed)), np.random.default_rng(0)
    scores, order = expit(seen.log_odds).round(digits), random.permutation(400)
    found = shaken.certify(scores, ~seen.wrong, 0.1)
    accepted = found.accepts(scores)
    assert accepted.mean() == found.coverage and not found.accepts([np.nan])[0]
    again = shaken.certify(list(100 * scores[order]), (1 - seen.wrong)[order], 0.1)
    assert np.array_equal(again.accepts(100 * scores), accepted)


@pytest.mark.parametrize(
    ("scores", "correct", "cause"),
    [
        ([0.5, np.nan], [1, 0], "Row 1 of scores holds NaN"),
        ([0.5, 0.6], [1], "correct has the shape"),
        ([[0.5, 0.5]], [1], "scores has the shape"),
        ([0.5, 0.6], [3, 0], "true or false"),
        ([0.5, 0.6], [1, None], "true or false"),
        ([0.5, 0.6], ["False", "True"], "correct"),
        ([], [], "scores has the shape"),
    ],
)
def test_bad_arrays_are_refused_by_name(scores, correct, cause):
    with pytest.raises(shaken.ShakenError, match=cause):
        shaken.certify(scores, correct, 0.05)


@pytest.mark.filterwarnings("ignore")
def test_coverage_is_ahead_of_mapies():
    from mapie.risk_control import BinaryClassificationController

    random, ours, theirs = np.random.default_rng(1), [], []
    odds = random.normal(3, 2.2, 20_000)
    for _ in range(30):
        fresh = population(1500, random)
        ours.append(shaken.certify(fresh.log_odds, ~fresh.wrong, 0.04).accepts(odds).mean())
        control = BinaryClassificationController(
            lambda rows: np.hstack([expit(-rows), expit(rows)]), "precision", 0.96, 0.95
        ).calibrate(fresh.log_odds[:, None], 1 - fresh.wrong)
        valid = control.valid_predict_params
        theirs.append(np.mean(expit(odds) >= np.min(valid)) if len(valid) else 0)
    assert np.mean(ours) > np.mean(theirs) > 0.4


def test_missing_groups_are_refused():
    with pytest.raises(shaken.ShakenError, match="groups are missing"):
        shaken.certify([0.9, 0.8, 0.7], [True] * 3, 0.1, groups=["a", None, None])
