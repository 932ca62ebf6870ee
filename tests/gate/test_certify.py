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

from shaken._gate.certificate.certify import CalibrationSet, certify
from shaken._gate.certificate.promise import Promise
from shaken._gate.policy.evidence import answer_statistics
from shaken._stats.bounds import binomial_p, upper_bound
from shaken._stats.logistic import fit_logistic
from shaken._stats.ranking import augrc, aurc, auroc, reliability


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


def test_a_95_percent_bound_is_broken_at_most_17_times_in_200():
    random = np.random.default_rng(0)
    odds, promise = random.normal(3, 2.2, 200_000), Promise(0.04, 0.95, {1: 0.06})
    cuts = [
        certify(population(1000, random), population(1500, random), promise) for _ in range(200)
    ]
    accepted = [odds >= cut for cut in cuts if cut is not None]
    chance = expit(-odds)
    broken = [chance[a].mean() > 0.04 or (chance * a).mean() > 0.06 for a in accepted]
    assert sum(broken) <= 17
    assert len(accepted) > 190 and np.mean(accepted) > 0.5


@pytest.mark.filterwarnings("ignore")
def test_coverage_is_within_3_points_of_mapies():
    from mapie.risk_control import BinaryClassificationController

    random, ours, theirs = np.random.default_rng(1), [], []
    odds = random.normal(3, 2.2, 20_000)
    for _ in range(30):
        fitting, fresh = population(1000, random), population(1500, random)
        cut = certify(fitting, fresh, Promise(0.04, 0.95))
        ours.append(0 if cut is None else np.mean(odds >= cut))
        control = BinaryClassificationController(
            lambda rows: np.hstack([expit(-rows), expit(rows)]), "precision", 0.96, 0.95
        ).calibrate(fresh.log_odds[:, None], 1 - fresh.wrong)
        valid = control.valid_predict_params
        theirs.append(np.mean(expit(odds) >= np.min(valid)) if len(valid) else 0)
    assert np.mean(theirs) > 0.4
    assert np.mean(ours) >= np.mean(theirs) - 0.03
