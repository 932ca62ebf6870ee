"""`monitor`'s guarantees, by repetition of the lots over fixed images."""

import numpy as np
import pytest
from scipy import stats

from shaken._gate.monitor.promise import Checks, promise_status
from shaken.stats.sequential import Lots


def drawn(random, images, wrong, chances, skips=0.0):
    """Checks of batches with so many wrong images. A reviewer skips this share of the errors."""
    errors, right = random.binomial(wrong, chances), random.binomial(images - wrong, chances)
    skipped = random.binomial(errors, skips)
    return Checks(Lots(images, chances), right + errors - skipped, errors - skipped, skipped)


def status(checks):
    return promise_status(checks, 0.05, 0.05, 0.05).status


@pytest.mark.parametrize("skips", [0, 0.7])
def test_the_interval_holds_at_every_look_in_bursts_and_with_any_shares(skips):
    random, missed, widths = np.random.default_rng(0), 0, []
    bursts = random.integers(5, 150, 25)
    images, wrong = 30 * bursts, 30 * random.binomial(bursts, np.linspace(0, 0.15, 25))
    chances = np.append(1, random.choice([0.01, 0.05, 0.5], 24))
    true = wrong.cumsum() / images.cumsum()
    for _ in range(200):
        low, high = drawn(random, images, wrong, chances, skips).intervals(0.05).T
        missed += np.any((true < low - 1e-9) | (true > high + 1e-9))
        widths.append(high[-1] - low[-1])
    assert missed <= 10 and np.median(widths) < 0.12


@pytest.mark.parametrize("errors", [0, 3, 20])
def test_one_batchs_bound_is_a_little_above_the_exact_one_for_a_single_look(errors):
    bound = Lots(np.array([1e5]), np.array([0.01])).at_most(np.array([errors]), 0.05)[0]
    exact = stats.gamma.ppf(0.95, errors + 1) / 0.01
    assert exact < bound < 1.7 * exact
    least = Lots(np.array([1e5]), np.array([0.01])).at_least(np.array([errors + 20]), 0.05)[0]
    assert 0.6 < least / (stats.gamma.ppf(0.05, errors + 20) / 0.01) < 1


def test_batches_just_over_the_limit_seldom_hold_and_those_at_it_are_seldom_broken():
    random, images, chances = np.random.default_rng(0), np.full(40, 1000), np.full(40, 0.1)
    over = [drawn(random, images, np.full(40, 51), chances) for _ in range(200)]
    assert sum(each.intervals(0.05)[:, 1].min() <= 0.05 for each in over) <= 10
    at = [drawn(random, images, np.full(40, 50), chances) for _ in range(200)]
    assert sum(status(each) == "broken" for each in at) <= 10


@pytest.mark.parametrize("good_batches", [0, 20])
def test_a_tripled_error_is_caught_within_200_checks(good_batches):
    random, wrong = np.random.default_rng(0), np.append(np.full(good_batches, 40), [150, 150])
    batches = np.full(len(wrong), 1000), wrong, np.full(len(wrong), 0.1)
    assert sum(status(drawn(random, *batches)) == "broken" for _ in range(200)) >= 170
