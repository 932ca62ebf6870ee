"""The certificate of a pool, by closed forms and by repetition."""

import math

import numpy as np
import pytest
from scipy import stats

from shaken._annotate.planner import PoolPlanner
from shaken._annotate.selection import (
    UNCHECKED,
    ErrorCurve,
    Plan,
    cheapest_plan,
    diverse_sample,
    question_order,
)
from shaken._annotate.state import POOL_TABLES, Pool, PoolState, Ranking, Round
from shaken._data.open import open_images
from shaken._labels.ledger import SKIPPED, open_to_write
from shaken.stats.sequential import Inspection, level_of


def test_all_attempts_together_take_a_chance_of_5_percent():
    assert 0.0499 < sum(map(level_of, range(1, 2000))) < 0.05


@pytest.mark.parametrize(("checks", "errors"), [(150, 0), (400, 2), (900, 12)])
def test_the_bound_is_a_little_above_the_exact_one_for_a_single_look(checks, errors):
    wrong = np.random.default_rng(0).permutation(checks) < errors
    bound = Inspection(5000, wrong, np.ones(checks, bool)).most_errors(0.05)
    totals = np.arange(errors, 500)
    exact = totals[stats.hypergeom.cdf(errors, 5000, totals, checks) > 0.05].max()
    assert exact <= bound < 1.5 * exact


def test_the_true_total_is_seldom_refuted_whatever_people_label_between_checks():
    """After each wrong check they label its burst, and now and then some sure images."""
    random, refuted = np.random.default_rng(0), 0
    wrong = np.repeat(np.arange(60) % 12 == 0, 10)
    for _ in range(300):
        asked, by_lot = [], []
        for row in random.permutation(600)[:120]:
            if row not in asked:
                burst = (
                    range(row // 10 * 10, row // 10 * 10 + 10)
                    if wrong[row]
                    else [row + 1 - 2 * (row == 599)]
                )
                others = [each for each in burst if each not in [*asked, row]]
                asked += [row, *others]
                by_lot += [True] + [False] * len(others)
        looks = (
            Inspection(600, wrong[asked[:n]], np.array(by_lot[:n])) for n in range(5, len(asked), 5)
        )
        refuted += any(look.log_wealth(wrong.sum()) >= -math.log(0.1) for look in looks)
    assert 3 <= refuted <= 30


def labelled_by_a_fixed_model(
    truth, margins, seed, skipped, limit=0.05, lag=0, mends=False, then=id
):
    """The whole loop, with a model that always answers the first class and never learns.

    So many batches of labels as `lag` arrive during each training. One that `mends` is right
    everywhere once it has been checked.
    """
    pool = Pool(
        open_images(np.arange(len(truth), dtype=np.uint16).view(np.uint8).reshape(-1, 1, 2))
    )

    def review():
        rows = planner.pending() or planner.ask(12)
        state.record(rows, np.where(skipped[rows], SKIPPED, truth[rows]).tolist())

    with open_to_write(":memory:", POOL_TABLES) as ledger:
        for name in "ab":
            ledger.add_class(name)
        planner = PoolPlanner(state := PoolState(pool, ledger, limit), seed)
        planner.read(progress=False)
        while not planner.is_finished:
            if not planner.needs_training():
                review()
                continue
            planner.begin_training()
            rows = np.flatnonzero(state.is_open)
            rows = rows[np.argsort(margins[rows])]
            number = state.ranking.round.number if state.ranking else 0
            keys = list(map(pool.key, rows))
            made = Round(number + 1, "", len(state.usable), state.entries, [1, 2], keys)
            answers = truth[rows] if mends and state.attempt.number else np.ones(len(rows), int)
            for _ in range(lag):
                review()
            if planner.prefers(ranking := Ranking(made, answers[:, None], margins[rows]), rows):
                planner.adopt(ranking, rows)
            planner.is_training = False
        then(state)
    return state


def with_sure_errors(count, share):
    return 1 + (np.random.default_rng(0).random(count) < share), np.full(count, 8.0)


@pytest.mark.parametrize(("share", "limit"), [(0.055, 0.3), (0.015, 0.05), (0.15, 0.1)])
def test_an_attempt_is_not_given_up_for_a_model_that_is_no_better(share, limit):
    """Even though the reviewer labels more during a training than the next one needs."""
    truth, margins = with_sure_errors(1200 if share > limit else 4000, share)
    state = labelled_by_a_fixed_model(truth, margins, 0, truth < 0, limit, lag=25)
    assert state.attempt.number == 1 and state.entries < 1500
    assert state.is_certified == (share < limit)


def test_an_attempt_is_given_up_for_a_model_that_has_mended_its_errors():
    truth, margins = with_sure_errors(4000, 0.06)
    state = labelled_by_a_fixed_model(truth, margins, 0, truth < 0, mends=True)
    assert state.attempt.number == 2 and state.is_certified and state.entries < 1000


def test_no_correction_of_the_models_labels_loses_the_certificate():
    def correct(state):
        assert state.is_open.sum() > 300
        for row in np.flatnonzero(state.is_open)[1:].tolist():
            state.record([row], [2], ["grid"])
            assert state.is_certified

    truth, margins = with_sure_errors(600, 0.0)
    labelled_by_a_fixed_model(truth, margins, 0, truth < 0, then=correct)


@pytest.mark.parametrize("skips", [False, True])
def test_sure_errors_in_one_sorted_burst_seldom_get_a_false_certificate(skips):
    rows = np.arange(600)
    truth, margins = np.where((rows < 12) | (rows >= 565), 2, 1), np.where(rows < 24, 0.0, 8.0)
    false = 0
    for seed in range(12):
        by_model = labelled_by_a_fixed_model(truth, margins, seed, skips & (rows >= 565)).is_open
        false += np.sum(truth[by_model] != 1) > 0.05 * by_model.sum()
    assert false <= 1
    truth[565:] = 1
    assert labelled_by_a_fixed_model(truth, margins, 0, rows < 0).is_open.sum() > 380


def test_the_error_curve_is_found_again():
    random, true = np.random.default_rng(0), ErrorCurve(0.3, 1.6, 0.01)
    margins = random.uniform(0, 8, 20_000)
    fitted = ErrorCurve.fit(margins, random.random(20_000) < true(margins), np.ones(20_000), 0.02)
    assert np.allclose(fitted(np.arange(8)), true(np.arange(8)), rtol=0.25)


def test_a_plan_takes_the_hard_cases_first_and_gives_up_on_a_weak_model():
    chances = np.append(np.full(300, 0.4), np.full(9700, 0.002))
    plan = cheapest_plan(chances, UNCHECKED, 0.02, 0.04)
    assert 250 < plan.hard_cases < 350 and 161 < plan.checks < 400  # 161 without any error
    assert cheapest_plan(np.full(10_000, 0.03), UNCHECKED, 0.02, 0.04) == Plan(10_000, 0)


def test_questions_are_spread_over_bursts_and_a_first_sample_finds_rare_kinds():
    random = np.random.default_rng(0)
    burst = np.arange(900) // 6
    features = random.normal(size=(150, 40))[burst] + 0.01 * random.normal(size=(900, 40))
    order = question_order(burst / 100, features, 40)
    assert sorted(order) == list(range(900)) and len(set(burst[order[:20]])) == 20
    kinds = np.minimum(np.arange(1000) // 5, 9)
    sketches = random.integers(0, 200, (10, 192))[kinds] + random.integers(0, 9, (1000, 192))
    assert set(kinds[diverse_sample(sketches, 20, 0)]) == set(range(10))
