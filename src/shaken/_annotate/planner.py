"""What to do next with a pool: which images to ask about, when to train, and when to check."""

from dataclasses import replace

import numpy as np

from shaken._annotate.selection import UNCHECKED, Plan, cheapest_plan, diverse_sample
from shaken._annotate.state import KNOWN, Attempt, PoolQuestion, PoolState, Ranking, Stratum
from shaken._arrays import Array
from shaken._errors import ShakenError
from shaken._labels.ledger import NO_LABEL
from shaken._labels.table import RANDOM
from shaken.stats.sequential import level_of

# Why an image is asked about. A check is asked at `RANDOM`.
DIVERSE, EXPLORING, UNCERTAIN, UNRANKED = "diverse", "exploring", "uncertain", "new"
CHOSEN_WITHOUT_A_MODEL = (KNOWN, DIVERSE, EXPLORING, RANDOM)

_FIRST_SAMPLE, _FIRST_OF_A_CLASS, _LARGEST_FIRST_SAMPLE = 160, 5, 600
_GROWTH, _SMALLEST_ROUND, _GROWTH_BEFORE_CHECKS = 0.35, 100, 0.12
_FEWEST_LABELS = 20  # that are worth a training
_EXPLORED = 0.08  # of a round's questions are random, to find what the model is wrongly sure of
_CHECKS_AT_ONCE, _FEWEST_HARD_CASES = 10, 10
_GAIN_OF_A_ROUND = 0.5  # of all that better models could still save
_ERROR_OF_A_GOOD_MODEL = 0.1  # of the limit
_DEAR, _LUCK = 0.2, 0.5  # a share of the images left, and a factor on the sure errors


class PoolPlanner:
    """Labels may arrive at any time, also while a model trains.

    But for `read`, its caller holds the ledger's lock.
    """

    def __init__(self, state: PoolState, seed: int) -> None:
        self.state, self.pool, self.ledger, self.seed = state, state.pool, state.ledger, seed
        self.is_training = False
        self.written: int | None = None  # the state's version that the pool's files last showed
        self._trained_at = state.ranking.round.entries if state.ranking else 0
        self._lacks_answers = False  # as for new files
        self._waiting: list[int] = []  # rows that were asked about outside an attempt
        self._diverse = np.zeros(0, int)
        self._plans: dict[tuple[int, float, float], list[Plan]] = {}  # until the next change

    def read(self, progress: bool) -> None:
        """It takes a while, in which people can already label."""
        sketches, sample = self.pool.read(progress), np.zeros(0, int)
        if not len(readable := np.flatnonzero(sketches.hashes)):
            raise ShakenError("None of the images can be read. Check the files.")
        if self.state.ranking is None and self.learns:
            sample = diverse_sample(sketches.values[readable], self.first_size, self.seed)
        with self.ledger.lock:
            self.pool.sketches, self.pool.readable = sketches, sketches.hashes != 0
            self.state.bind()
            self._diverse = readable[sample]
            # Saved predictions may have changed since the last run.
            is_stale = self.state.is_outdated or not self.learns
            self._lacks_answers = is_stale or len(self.unranked) >= _FEWEST_LABELS
        given = self.state.last_entry >= 0
        if given.any() and not given[: len(self.pool)].any():
            raise ShakenError(
                "None of the pictures that were labelled in this folder is in the data. Name that "
                "data, or a new folder."
            )

    @property
    def learns(self) -> bool:
        """Without pictures, the answers are those of a table."""
        return self.pool.has_pictures

    @property
    def first_size(self) -> int:
        wanted = max(_FIRST_SAMPLE, _FIRST_OF_A_CLASS * len(self.ledger.names))
        return min(wanted, _LARGEST_FIRST_SAMPLE, max(len(self.pool) // 8, _FEWEST_LABELS))

    def round_size(self, trained: int) -> int:
        smallest = np.clip(len(self.pool) // 15, _FEWEST_LABELS, _SMALLEST_ROUND)
        return int(max(_GROWTH * trained, smallest))

    @property
    def unranked(self) -> Array:
        """Open rows of which the model, or the open attempt, says nothing."""
        state, is_left = self.state, self.state.is_open
        is_left[state.ranked[state.covered]] = False
        return np.flatnonzero(is_left)

    @property
    def _is_partial(self) -> bool:
        """Whether the model has yet to answer for much of the pool, so that it can't be checked."""
        return self.state.ranking is not None and self.state.ranking.round.is_partial

    @property
    def is_finished(self) -> bool:
        if self.pool.sketches is None:
            return False
        return not self.state.is_open.any() or (self.state.is_certified and not len(self.unranked))

    def plan(self, limit: float | None = None) -> Plan:
        """For the present model, and its attempt if one is open."""
        plans = self._plan_of_each(limit)
        return Plan(sum(each.hard_cases for each in plans), sum(each.checks for each in plans))

    def _plan_of_each(self, limit: float | None = None, luck: float = 1.0) -> list[Plan]:
        """Of the strata. `luck` scales the model's sure errors, which only checks can show."""
        state, limit = self.state, limit or self.state.limit
        if (key := (state.version, limit, luck)) not in self._plans:
            self._plans = {own: plan for own, plan in self._plans.items() if own[0] == key[0]}
            self._plans[key] = [self._plan_of(each, limit, luck) for each in state.strata()]
        return self._plans[key]

    def _plan_of(self, stratum: Stratum, limit: float, luck: float) -> Plan:
        state, is_its = self.state, stratum.has[self.state.ranked]
        assert state.ranking is not None
        if state.attempt.is_open and limit >= state.limit and stratum.is_certified:
            return Plan(0, 0)
        margins = state.ranking.margins[is_its & state.is_open[state.ranked]]
        if self._is_partial:  # the other images are taken to be like its own
            steps = np.linspace(0, 1, round(len(self.unranked) * is_its.mean()))
            margins = np.sort(np.append(margins, np.quantile(state.ranking.margins[is_its], steps)))
        curve = state.error_curves[stratum.is_coarse]
        chances = replace(curve, floor=luck * curve.floor)(margins)
        return cheapest_plan(chances, stratum.inspection(state.wrong), limit, stratum.level)

    def labels_left(self, limit: float | None = None) -> int:
        """About so many, if the model learns no more."""
        if self.state.is_certified:
            return len(self.unranked)
        return self.plan(limit).cost + (0 if self._is_partial else len(self.unranked))

    def best_case(self, limit: float) -> int:
        """About how many labels the whole pool takes, if a good model is learnt quickly."""
        learning = min(2 * self.first_size, len(self.pool))
        chances = np.full(len(self.pool) - learning, _ERROR_OF_A_GOOD_MODEL * limit)
        return learning + cheapest_plan(chances, UNCHECKED, limit, level_of(1)).cost

    def _cost_of_a_new_attempt(self, chances: Array, answers: Array) -> int:
        is_coarse = self.state.ranks.is_coarse(answers)
        strata = [chances[is_coarse == kind] for kind in np.unique(is_coarse)]
        level = level_of(self.state.attempt.number + 1) / max(len(strata), 1)
        return sum(cheapest_plan(own, UNCHECKED, self.state.limit, level).cost for own in strata)

    def _cost_at_best(self, fine: float, coarse: float) -> int:
        """With these chances of an error."""
        answers = self.state.answers[self.state.is_open]
        chances = np.where(self.state.ranks.is_coarse(answers), coarse, fine)
        return self._cost_of_a_new_attempt(chances, answers)

    def needs_training(self) -> bool:
        state, usable, open_images = self.state, self.state.usable, int(self.state.is_open.sum())
        # A table's answers don't change, but the labels show at which ranks they are safe.
        if not self.learns and (self._lacks_answers or not state.ranks):
            return self._lacks_answers and not self.is_finished
        # One class will do, if a whole first sample has shown no other.
        is_sampled = np.sum(state.why[usable] != KNOWN) >= self.first_size
        if self.pool.sketches is None or len(np.unique(state.labels[usable])) < 2 - is_sampled:
            return False
        fresh = int(np.sum(state.last_entry >= self._trained_at))
        if not open_images:  # the model that is left should know all that people have labelled
            return state.ranking is None or fresh >= _FEWEST_LABELS
        if open_images < _FEWEST_LABELS:
            return False
        if state.ranking is None:
            return len(usable) >= self.first_size
        trained = len(usable) - fresh
        is_due = self._lacks_answers or fresh >= self.round_size(trained)
        if state.attempt.is_open:  # not even a model without errors might be worth a new one
            return is_due and self._cost_at_best(0.0, 0.0) < self.labels_left()
        is_worth_it = fresh >= max(_GROWTH_BEFORE_CHECKS * trained, _FEWEST_LABELS)
        return is_due or ((is_worth_it or self._is_partial) and self._is_ready_for_an_attempt())

    def begin_training(self) -> None:
        self.is_training, self._trained_at, self._lacks_answers = True, self.state.entries, False

    def prefers(self, ranking: Ranking, rows: Array) -> bool:
        """An attempt is given up only for a new model whose own attempt would be cheaper."""
        state, is_open = self.state, self.state.is_open[rows]
        if not state.attempt.is_open or not state.is_open.any():
            return True
        assert state.ranking is not None
        margins_before = np.zeros(len(state.answers))
        margins_before[state.ranked] = state.ranking.margins
        answers = state.merged(ranking.choices[:, 0])
        before, holds = state.answers[rows], state.ranks.holds
        differs = ~(holds(before, answers) | holds(answers, before))
        margins = ranking.margins[is_open]
        fine, coarse = (
            curve.after(margins_before[rows][is_open], margins, differs[is_open])(margins)
            for curve in state.error_curves
        )
        chances = np.where(state.ranks.is_coarse(answers[is_open]), coarse, fine)
        cost = self._cost_of_a_new_attempt(chances, answers[is_open])
        return cost + int(state.is_open.sum() - is_open.sum()) < self.labels_left()

    def adopt(self, ranking: Ranking, rows: Array) -> None:
        """Its check begins at once if it can, or quick reviewers would always outrun it."""
        self.state.set_ranking(ranking, rows)
        self._waiting = []
        if not self._is_partial and self._is_ready_for_an_attempt():
            self._open_attempt()

    def _is_ready_for_an_attempt(self) -> bool:
        """Neither more hard cases nor another round of learning would save what they cost."""
        state, plan = self.state, self.plan()
        if state.ranks and state.ranking is not None and state.ranking.round.number == 1:
            return False  # its ranks were chosen before any answer had been judged
        if not self.learns:  # some hard cases show whether the labels only repeat the table
            return _is_time_to_check(plan) and state.entries >= self.first_size
        if not _is_time_to_check(plan):
            return False
        at_best = self._cost_at_best(*(curve.floor for curve in state.error_curves))
        return _GAIN_OF_A_ROUND * (plan.cost - at_best) <= self.round_size(len(state.usable))

    def _open_attempt(self) -> None:
        state = self.state
        labelled = np.flatnonzero(~state.is_open[state.ranked]).tolist()
        seed = int(self._random().integers(2**62))
        plans = zip(state.strata(), self._plan_of_each(), strict=True)
        planned = {stratum.is_coarse: plan.boldness for stratum, plan in plans}
        boldness = planned.get(False, 1.0), planned.get(True, 1.0)
        state.set_attempt(Attempt(state.attempt.number + 1, True, seed, labelled, boldness))
        self._waiting = []

    def pending(self) -> list[int]:
        """The rows that were asked about and still matter, the oldest first."""
        state = self.state
        rows, _, answered = state.in_the_attempt
        needed = [] if state.is_certified else rows[~answered & (rows < len(self.pool))].tolist()
        is_open = state.is_open
        return [*needed, *(row for row in self._waiting if is_open[row])]

    def ask(self, most: int) -> list[int]:
        """Up to so many more rows. There are none only if no open row is left to ask about."""
        state, is_free = self.state, self.state.is_open
        if self._lacks_a_picture():
            state.close_attempt()
        is_free[self.pending()] = False
        if state.ranking is None:
            diverse = self._diverse[is_free[self._diverse]]
            return self._issue(diverse[:most], DIVERSE) or self._explore(is_free, most)
        unranked = self.unranked[is_free[self.unranked]]
        ranked = state.ranked[is_free[state.ranked]]
        if state.is_certified or not len(ranked):
            return self._issue(unranked[:most], UNRANKED)
        is_unfit = self._is_partial or state.is_outdated
        is_at_rest = not (self.is_training or is_unfit) and self.pool.sketches is not None
        may_open = is_at_rest and not state.attempt.is_open and not self.needs_training()
        if may_open and self._is_ready_for_an_attempt():
            self._open_attempt()
        # The checks wait for the hard cases of either stratum.
        strata, plans = state.strata(), self._plan_of_each()
        needs = [
            (stratum.has[ranked].any(), plan.hard_cases, plan.checks)
            for stratum, plan in zip(strata, plans, strict=True)
        ]
        at = needs.index(max(needs))
        plan, is_its = plans[at], strata[at].has
        count = min(most, max(plan.hard_cases // 2, _FEWEST_HARD_CASES))
        if not state.attempt.is_open:
            explored = self._explore(is_free, int(self._random().binomial(count, _EXPLORED)))
            hard_cases = ranked[is_its[ranked] & ~np.isin(ranked, explored)]
            return explored + self._issue(hard_cases[: count - len(explored)], UNCERTAIN)
        unasked = self._unasked(strata[at])
        # A few unlucky checks make any plan look dear, and only more checks can tell.
        is_dear = plan.cost > _DEAR * len(unasked)
        lucky = self._plan_of_each(luck=_LUCK)[at] if is_dear else plan
        if _is_time_to_check(plan) or _is_time_to_check(lucky):
            checks = unasked[: min(most, _CHECKS_AT_ONCE)]
            asked = self._issue(checks, RANDOM, len(checks) / max(len(unasked), 1))
        else:
            asked = self._issue(ranked[np.isin(ranked, unasked)][:count], UNCERTAIN)
        return asked or self._issue(unranked[:most], UNRANKED)

    def _unasked(self, stratum: Stratum) -> Array:
        """Its images in the random order of its checks, even those that are gone."""
        state = self.state
        order = np.random.default_rng(state.attempt.seed).permutation(state.ranked[state.covered])
        return np.asarray(order[stratum.has[order] & ~np.isin(order, state.in_the_attempt[0])])

    def _lacks_a_picture(self) -> bool:
        """Whether the attempt can't go on, since a picture that it must ask about is gone."""
        state = self.state
        if not state.attempt.is_open or state.is_certified:
            return False
        rows, _, answered = state.in_the_attempt
        strata = [each for each in state.strata() if not each.is_certified]
        checks = (self._unasked(each)[:_CHECKS_AT_ONCE] for each in strata)
        return bool(np.any(np.concatenate([rows[~answered], *checks]) >= len(self.pool)))

    def _random(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, len(self.state.questions)])

    def _explore(self, is_free: Array, count: int) -> list[int]:
        rows = np.flatnonzero(is_free)
        chance = min(count / max(len(rows), 1), 1)
        return self._issue(self._random().permutation(rows)[:count], EXPLORING, chance)

    def _issue(self, rows: Array, why: str, chance: float = 1.0) -> list[int]:
        state, ranking, questions = self.state, self.state.ranking, dict[int, PoolQuestion]()
        attempt = state.attempt.number * (state.attempt.is_open and why in (RANDOM, UNCERTAIN))
        places = state.places(rows.tolist())
        for row in rows.tolist():
            of_model: tuple[int, int, int, float] = 0, 0, NO_LABEL, 0.0
            if ranking is not None and (at := places.get(row)) is not None:
                answer, margin = int(ranking.choices[at, 0]), float(ranking.margins[at])
                of_model = ranking.round.number, attempt, answer, margin
            image, picture = self.pool.key(row)
            questions[row] = PoolQuestion(image, picture, why, chance, *of_model)
        state.add_questions(questions)
        if not attempt:
            self._waiting += questions
        return list(questions)


def _is_time_to_check(plan: Plan) -> bool:
    return plan.checks > 0 and plan.hard_cases < _FEWEST_HARD_CASES
