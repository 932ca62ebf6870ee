"""`shaken.stats` as users meet it: its examples run, and it gives what the jobs give."""

import doctest
import importlib
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import entropy

import shaken
from shaken import stats


@pytest.mark.parametrize("name", [each.name for each in pkgutil.iter_modules(stats.__path__)])
def test_the_examples_run(name):
    assert doctest.testmod(importlib.import_module(f"shaken.stats.{name}")).failed == 0


def test_every_function_has_an_example():
    functions = [name for name in stats.__all__ if name[0].islower()]
    assert not [name for name in functions if ">>>" not in getattr(stats, name).__doc__]


def test_it_loads_nothing_but_numpy_and_scipy():
    code = (
        "import shaken, sys; shaken.certify([1], [1], 0.5); shaken.stats.knee([0, 1]);"
        "assert not {'torch', 'pyarrow', 'msgspec', 'PIL', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_vote_entropy_is_scipys():
    votes = np.random.default_rng(0).integers(4, size=(50, 7))
    expected = [entropy(np.bincount(row)) for row in votes]
    assert stats.vote_entropy(votes.tolist()) == pytest.approx(expected)


def test_stability_is_the_audits(net, few):
    audit = shaken.audit(net, few, noise="pixels:0.3", group="none", progress=False)
    clean = list(map(int, audit.to_arrow()["prediction"].to_pylist()))
    found, result = stats.stability(audit.votes[0], few[1], clean), audit.results[0]
    assert (found.pi, found.psi(2)) == pytest.approx((result["pi"], result["psi"]["2"]))
    assert found.intervals["pi"] == pytest.approx(result["intervals"]["pi"])


def test_certify_is_the_gates_test(net, digits):
    gate = shaken.calibrate(net, digits, max_error=0.03, score="max-softmax", progress=False)
    table = gate.to_pandas().query("part == 'certifying'")
    scores = np.where(table.foreign, -np.inf, table.log_odds)
    found = shaken.certify(scores, table.label == table.prediction, 0.03)
    assert 0.5 < found.coverage == gate.coverage < 1


def test_the_knee_of_one_picture_is_one_number():
    scores = [0] * 6 + [0.25] * 4
    assert shaken.knee(scores).shape == () and shaken.knee(scores) == shaken.knee([scores])[0] == 5


def test_monitors_interval_misses_at_most_one_time_in_twenty():
    random, lots = np.random.default_rng(0), stats.Lots(np.full(40, 500), np.full(40, 0.2))
    intervals = np.array([lots.intervals(random.binomial(25, 0.2, 40)) for _ in range(100)])
    missed = (intervals[..., 0] > 0.05) | (intervals[..., 1] < 0.05)
    assert missed.any(1).sum() <= 5 and np.ptp(intervals[:, -1], axis=1).mean() < 0.03
