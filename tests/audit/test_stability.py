"""Entropy, PI, PSI and their intervals, against closed forms and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from shaken.stats.votes import (
    accuracy_by_entropy,
    draw_correlation,
    entropy,
    estimates,
    fallback_classes,
    swings,
)

tables = arrays(
    np.int64, st.tuples(st.integers(2, 8), st.integers(2, 9)), elements=st.integers(-1, 4)
)


def plain_entropy(votes):
    return np.array([stats.entropy(np.unique(row, return_counts=True)[1]) for row in votes])


@given(tables)
def test_entropy_and_its_jackknife_match_scipy(votes):
    found = entropy(votes)
    assert found.terms == pytest.approx(plain_entropy(votes), abs=1e-9)
    for draw in range(votes.shape[1]):
        without = plain_entropy(np.delete(votes, draw, 1))
        assert found.without[:, draw] == pytest.approx(without, abs=1e-5)


def test_pi_and_psi_follow_their_formulas():
    random = np.random.default_rng(0)
    labels = random.integers(4, size=50)
    clean = np.where(random.random(50) < 0.9, labels, 0)
    votes = np.where(random.random((50, 10)) < random.random((50, 1)), labels[:, None], 3)
    accuracy, spread = (votes == labels[:, None]).mean(1), plain_entropy(votes)
    found = estimates(votes, clean, labels)
    assert found["pi"].value == pytest.approx((clean == labels).mean() - accuracy.mean())
    correlation = stats.pearsonr(accuracy, spread)[0]
    assert found["psi(0.5)"].value == pytest.approx(accuracy.mean() - 0.5 * correlation)
    per_draw = stats.pearsonr((votes == labels[:, None]).ravel(), spread.repeat(10))[0]
    assert draw_correlation(accuracy, spread) == pytest.approx(per_draw)


def test_psi_is_the_accuracy_where_the_correlation_is_undefined():
    labels = np.array([0, 1, 1, 1])
    found = estimates(np.ones((4, 5), int), labels, labels)
    assert "correlation" not in found
    assert found["psi(2)"].value == 0.75


def test_windows_and_their_regression():
    found = accuracy_by_entropy([0, 0.05, 0.3, 0.35], [1, 0.8, 0.4, 0.2])
    assert (found.start.tolist(), found.images.tolist()) == ([0, 0.3], [2, 2])
    assert found.line == pytest.approx((-2, 0.95))


def test_swings_count_both_directions():
    assert swings(np.array([[1, 1, 0], [0, 2, -1]]), np.array([0, 1]), 3) == [(0, 1, 3), (1, 2, 1)]


def test_collapse_is_told_from_chaos_and_from_a_common_class():
    clean, random = np.arange(200) % 10, np.random.default_rng(0)
    assert fallback_classes(np.full((200, 10), 8), clean, 10) == [8]
    assert sorted(fallback_classes(random.choice([2, 5], (200, 10)), clean, 10)) == [2, 5]
    assert fallback_classes(random.integers(10, size=(200, 10)), clean, 10) == []
    mostly_good = (np.arange(200) < 8).astype(int)
    assert fallback_classes(mostly_good[:, None].repeat(10, 1), mostly_good, 2) == []


@pytest.mark.parametrize("shared", [0.0, 0.7])
def test_intervals_cover_the_truth_at_about_their_rate(shared):
    """`shared` is the noise that one draw gives all images alike, as a weight draw does."""
    random = np.random.default_rng(1)

    def simulate(images):
        labels = random.integers(4, size=images)
        logits = random.normal(size=(images, 4)) + 2.0 * np.eye(4)[labels]
        noise = shared * random.normal(size=(10, 4)) + 0.7 * random.normal(size=(images, 10, 4))
        return estimates((logits[:, None] + noise).argmax(2), logits.argmax(1), labels)

    runs = [simulate(300) for _ in range(500)]
    for name in ("pi", "entropy", "psi(1)"):
        truth = np.mean([run[name].value for run in runs])
        bounds = np.array([run[name].interval() for run in runs])
        assert 0.9 <= np.mean((bounds[:, 0] <= truth) & (truth <= bounds[:, 1])) <= 0.995, name
