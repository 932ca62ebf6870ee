"""What to do next with a pool: which images to ask about, when to train, and when to check."""

import numpy as np

from shaken._annotate.selection import UNCHECKED, Plan, cheapest_plan, diverse_sample
from shaken._annotate.state import KNOWN, Attempt, PoolQuestion, PoolState, Ranking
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
_DEAR, _LUCK = 0.2, 0.5  # a share of the images left, and a factor on the errors


class PoolPlanner:
    """Labels may arrive at any time, also while a model trains.

    But for `read`, its caller holds the ledger's lock.
    """

    def __init__(self, state: PoolState, seed: int) -> None:
        self.state, self.pool, self.ledger, self.seed = state, state.pool, state.ledger, seed
        self.is_training = False
        self.written: int | None = None  # the state's version that the pool's files last showed
        self._trained_at = state.ranking.round.entries if state.ranking else 0
        self._has_new_files = False  # that no model has answered for
        self._waiting: list[int] = []  # rows that were asked about outside an attempt
        self._diverse = np.zeros(0, int)
        self._plans: dict[tuple[int, float, float], Plan] = {}  # until the next change

    def read(self, progress: bool) -> None:
        """It takes a while, in which people can already label."""
        sketches, sample = self.pool.read(progress), np.zeros(0, int)
        if not len(readable := np.flatnonzero(sketches.hashes)):
            raise ShakenError("None of the images can be read. Check the files.")
        if self.state.ranking is None:
            sample = diverse_sample(sketches.values[readable], self.first_size, self.seed)
        with self.ledger.lock:
            self.pool.sketches, self.pool.readable = sketches, sketches.hashes != 0
            self.state.bind()
            self._diverse = readable[sample]
            self._has_new_files = len(self.unranked) >= _FEWEST_LABELS
        given = self.state.last_entry >= 0
        if given.any() and not given[: len(self.pool)].any():
            raise ShakenError(
                "None of the pictures that were labelled in this folder is in the data. Name that "
                "data, or a new folder."
            )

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

    def plan(self, limit: float | None = None, luck: float = 1.0) -> Plan:
        """For the present model, and its attempt if one is open. `luck` scales its errors."""
        state, limit = self.state, limit or self.state.limit
        assert state.ranking is not None
        if (key := (state.version, limit, luck)) not in self._plans:
            margins = state.ranking.margins[state.is_open[state.ranked]]
            if self._is_partial:  # the others are taken to be like its own
                others = np.quantile(state.ranking.margins, np.linspace(0, 1, len(self.unranked)))
                margins = np.sort(np.append(margins, others))
            chances = luck * state.error_curve(margins)
            level = level_of(state.attempt.number + (not state.attempt.is_open))
            self._plans = {own: plan for own, plan in self._plans.items() if own[0] == key[0]}
            self._plans[key] = cheapest_plan(chances, state.inspection(), limit, level)
        return self._plans[key]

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

    def _cost_of_a_new_attempt(self, chances: Array) -> int:
        level = level_of(self.state.attempt.number + 1)
        return cheapest_plan(chances, UNCHECKED, self.state.limit, level).cost

    def needs_training(self) -> bool:
        state, usable, open_images = self.state, self.state.usable, int(self.state.is_open.sum())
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
        is_due = self._has_new_files or fresh >= self.round_size(trained)
        if state.attempt.is_open:  # not even a model without errors might be worth a new one
            flawless = np.zeros(open_images)
            return is_due and self._cost_of_a_new_attempt(flawless) < self.labels_left()
        is_worth_it = fresh >= max(_GROWTH_BEFORE_CHECKS * trained, _FEWEST_LABELS)
        return is_due or ((is_worth_it or self._is_partial) and self._is_ready_for_an_attempt())

    def begin_training(self) -> None:
        self.is_training, self._trained_at, self._has_new_files = True, self.state.entries, False

    def prefers(self, ranking: Ranking, rows: Array) -> bool:
        """An attempt is given up only for a new model whose own attempt would be cheaper."""
        state, is_open = self.state, self.state.is_open[rows]
        if not state.attempt.is_open or not state.is_open.any():
            return True
        assert state.ranking is not None
        margins_before = np.zeros(len(state.answers))
        margins_before[state.ranked] = state.ranking.margins
        differs = state.answers[rows] != state.merged(ranking.choices[:, 0])
        curve = state.error_curve.after(
            margins_before[rows][is_open], ranking.margins[is_open], differs[is_open]
        )
        return self._cost_of_a_new_attempt(curve(ranking.margins[is_open])) < self.labels_left()

    def adopt(self, ranking: Ranking, rows: Array) -> None:
        """Its check begins at once if it can, or quick reviewers would always outrun it."""
        self.state.set_ranking(ranking, rows)
        self._waiting = []
        if not self._is_partial and self._is_ready_for_an_attempt():
            self._open_attempt()

    def _is_ready_for_an_attempt(self) -> bool:
        """Neither more hard cases nor another round of learning would save what they cost."""
        state, plan = self.state, self.plan()
        if not _is_time_to_check(plan):
            return False
        at_best = self._cost_of_a_new_attempt(np.full(state.is_open.sum(), state.error_curve.floor))
        return _GAIN_OF_A_ROUND * (plan.cost - at_best) <= self.round_size(len(state.usable))

    def _open_attempt(self) -> None:
        state = self.state
        labelled = np.flatnonzero(~state.is_open[state.ranked]).tolist()
        seed = int(self._random().integers(2**62))
        state.set_attempt(Attempt(state.attempt.number + 1, True, seed, labelled))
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
        is_at_rest = not (self.is_training or self._is_partial) and self.pool.sketches is not None
        may_open = is_at_rest and not state.attempt.is_open and not self.needs_training()
        if may_open and self._is_ready_for_an_attempt():
            self._open_attempt()
        plan = self.plan()
        count = min(most, max(plan.hard_cases // 2, _FEWEST_HARD_CASES))
        if not state.attempt.is_open:
            explored = self._explore(is_free, int(self._random().binomial(count, _EXPLORED)))
            hard_cases = ranked[~np.isin(ranked, explored)][: count - len(explored)]
            return explored + self._issue(hard_cases, UNCERTAIN)
        unasked = self._unasked()
        # A few unlucky checks make any plan look dear, and only more checks can tell.
        is_dear = plan.cost > _DEAR * len(unasked)
        if _is_time_to_check(plan) or (is_dear and _is_time_to_check(self.plan(luck=_LUCK))):
            checks = unasked[: min(most, _CHECKS_AT_ONCE)]
            asked = self._issue(checks, RANDOM, len(checks) / max(len(unasked), 1))
        else:
            asked = self._issue(ranked[np.isin(ranked, unasked)][:count], UNCERTAIN)
        return asked or self._issue(unranked[:most], UNRANKED)

    def _unasked(self) -> Array:
        """The attempt's images in the random order of its checks, even those that are gone."""
        state = self.state
        order = np.random.default_rng(state.attempt.seed).permutation(state.ranked[state.covered])
        return np.asarray(order[~np.isin(order, state.in_the_attempt[0])])

    def _lacks_a_picture(self) -> bool:
        """Whether the attempt can't go on, since a picture that it must ask about is gone."""
        state = self.state
        if not state.attempt.is_open or state.is_certified:
            return False
        rows, _, answered = state.in_the_attempt
        needed = np.append(rows[~answered], self._unasked()[:_CHECKS_AT_ONCE])
        return bool(np.any(needed >= len(self.pool)))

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
