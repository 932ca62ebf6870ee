"""What to do next with a pool: which images to ask about, when to train, and when to check."""

import numpy as np

from shaken._annotate.selection import Plan, diverse_sample
from shaken._annotate.state import KNOWN, Asked, Attempt, PoolState, Ranking
from shaken._arrays import Array
from shaken._errors import ShakenError
from shaken._labels.ledger import NO_LABEL
from shaken._labels.table import RANDOM

# Why an image is asked about. A check is asked at `RANDOM`.
DIVERSE, EXPLORING, UNCERTAIN, UNRANKED = "diverse", "exploring", "uncertain", "new"
CHOSEN_WITHOUT_A_MODEL = (KNOWN, DIVERSE, EXPLORING, RANDOM)

_FIRST_SAMPLE, _FIRST_OF_A_CLASS, _LARGEST_FIRST_SAMPLE = 160, 5, 600
_GROWTH, _SMALLEST_ROUND, _GROWTH_BEFORE_CHECKS = 0.35, 100, 0.12
_FEWEST_LABELS = 20  # that are worth a training
_EXPLORED = 0.08  # of a round's questions are random, to find what the model is wrongly sure of
_CHECKS_AT_ONCE, _FEWEST_HARD_CASES = 10, 10
_CHECKS_OF_AN_ATTEMPT = 6  # about so many, over the limit


class PoolPlanner:
    """But for `read`, its caller holds the ledger's lock."""

    def __init__(self, state: PoolState, seed: int) -> None:
        self.state, self.pool, self.ledger, self.seed = state, state.pool, state.ledger, seed
        self.is_training = False
        self._waiting: list[int] = []  # rows that were asked about outside an attempt
        self._diverse = np.zeros(0, int)

    def read(self, progress: bool) -> None:
        """It takes a while, in which people can already label."""
        sketches, sample = self.pool.read(progress), np.zeros(0, int)
        if not len(readable := np.flatnonzero(sketches.hashes)):
            raise ShakenError("None of the images can be read. Check the files.")
        if self.state.ranking is None:
            sample = diverse_sample(sketches.values[readable], self._first_size, self.seed)
        with self.ledger.lock:
            self.pool.sketches, self.pool.readable = sketches, sketches.hashes != 0
            self.state.bind()
            self._diverse = readable[sample]
        given = self.state.last_entry >= 0
        if given.any() and not given[: len(self.pool)].any():
            raise ShakenError(
                "None of the pictures that were labelled in this folder is in the data. Name that "
                "data, or a new folder."
            )

    @property
    def _first_size(self) -> int:
        wanted = max(_FIRST_SAMPLE, _FIRST_OF_A_CLASS * len(self.ledger.names))
        return min(wanted, _LARGEST_FIRST_SAMPLE, max(len(self.pool) // 8, _FEWEST_LABELS))

    def round_size(self, trained: int) -> int:
        smallest = np.clip(len(self.pool) // 15, _FEWEST_LABELS, _SMALLEST_ROUND)
        return int(max(_GROWTH * trained, smallest))

    @property
    def _unranked(self) -> Array:
        """Open rows of which the model, or the open attempt, says nothing."""
        state, is_left = self.state, self.state.is_open
        is_left[state.ranked[state.covered]] = False
        return np.flatnonzero(is_left)

    @property
    def _fresh_labels(self) -> int:
        ranking = self.state.ranking
        return int(np.sum(self.state.last_entry >= (ranking.round.verdicts if ranking else 0)))

    @property
    def is_finished(self) -> bool:
        if self.pool.sketches is None:
            return False
        return not self.state.is_open.any() or (self.state.is_certified and not len(self._unranked))

    @property
    def can_train(self) -> bool:
        """One class will do, if a whole first sample has shown no other."""
        state, rows = self.state, self.state.usable
        has_two = len(np.unique(state.labels[rows])) > 1
        is_sampled = np.sum(state.why[rows] != KNOWN) >= self._first_size
        return self.pool.sketches is not None and (has_two or bool(is_sampled))

    @property
    def model_is_behind(self) -> bool:
        """Where people have labelled everything, the model that is left should know all of it."""
        is_new = self.state.ranking is None or self._fresh_labels >= _FEWEST_LABELS
        return is_new and self.can_train and not self.state.is_open.any()

    def needs_training(self) -> bool:
        state = self.state
        self._close_a_hopeless_attempt()
        if state.attempt.is_open or not self.can_train or state.is_open.sum() < _FEWEST_LABELS:
            return False
        if state.ranking is None:
            return len(state.usable) >= self._first_size
        trained, fresh = state.ranking.round.trained, self._fresh_labels
        if fresh >= self.round_size(trained) or len(self._unranked) >= _FEWEST_LABELS:
            return True
        is_worth_it = fresh >= max(_GROWTH_BEFORE_CHECKS * trained, _FEWEST_LABELS)
        return is_worth_it and _is_time_to_check(state.plan())

    def adopt(self, ranking: Ranking, rows: Array) -> None:
        self.state.set_ranking(ranking, rows)
        self._waiting, self.is_training = [], False

    def _close_a_hopeless_attempt(self) -> None:
        """Its labels then train, and the next model gets an attempt of its own."""
        state = self.state
        if not state.attempt.is_open or self.pool.sketches is None:
            return
        if len(self._unranked) > _CHECKS_OF_AN_ATTEMPT / state.limit:
            state.close_attempt()
        elif not state.is_certified:
            rows, _, answered = state.in_the_attempt()
            is_stuck = np.any(rows[~answered] >= len(self.pool))  # a picture is gone
            # A better model would have to save what a new attempt costs.
            if is_stuck or state.plan().cost > 3 * _CHECKS_OF_AN_ATTEMPT / state.limit:
                state.close_attempt()

    def pending(self) -> list[int]:
        """The rows that were asked about and still matter, the oldest first."""
        state = self.state
        rows, _, answered = state.in_the_attempt()
        needed = [] if state.is_certified else rows[~answered & (rows < len(self.pool))].tolist()
        is_open = state.is_open
        return [*needed, *(row for row in self._waiting if is_open[row])]

    def ask(self, most: int) -> list[int]:
        """Up to so many more rows. There are none only if no open row is left to ask about."""
        state, is_free = self.state, self.state.is_open
        is_free[self.pending()] = False
        if state.ranking is None:
            diverse = self._diverse[is_free[self._diverse]]
            lacking = self._first_size - len(state.usable)
            most = min(most, lacking) if lacking > 0 else most
            return self._issue(diverse[:most], DIVERSE) or self._explore(is_free, most)
        unranked = self._unranked[is_free[self._unranked]]
        ranked = state.ranked[is_free[state.ranked]]
        if state.is_certified or not len(ranked):
            return self._issue(unranked[:most], UNRANKED)
        plan = state.plan()
        count = min(most, max(plan.hard_cases // 2, _FEWEST_HARD_CASES))
        if _is_time_to_check(plan) and not state.attempt.is_open:
            self._open_attempt()
        if state.attempt.is_open:
            covered = state.ranked[state.covered]
            if _is_time_to_check(plan):
                return self._draw_checks(min(most, _CHECKS_AT_ONCE))
            unasked = covered[is_free[covered] & ~np.isin(covered, state.in_the_attempt()[0])]
            return self._issue(unasked[:count], UNCERTAIN)
        lacking = self.round_size(state.ranking.round.trained) - self._fresh_labels
        count = min(count, lacking) if lacking > 0 else count
        explored = self._explore(is_free, int(self._random().binomial(count, _EXPLORED)))
        hard_cases = ranked[~np.isin(ranked, explored)][: count - len(explored)]
        return explored + self._issue(hard_cases, UNCERTAIN)

    def _random(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, len(self.state.questions)])

    def _explore(self, is_free: Array, count: int) -> list[int]:
        rows = np.flatnonzero(is_free)
        chance = min(count / max(len(rows), 1), 1)
        return self._issue(self._random().permutation(rows)[:count], EXPLORING, chance)

    def _open_attempt(self) -> None:
        state = self.state
        if self.is_training or self.pool.sketches is None or self.needs_training():
            return
        labelled = np.flatnonzero(~state.is_open[state.ranked]).tolist()
        seed = int(self._random().integers(2**62))
        state.set_attempt(Attempt(state.attempt.number + 1, True, seed, labelled))
        self._waiting = []

    def _draw_checks(self, count: int) -> list[int]:
        """Evenly from all that the attempt has not asked about, even if they are gone."""
        state = self.state
        order = np.random.default_rng(state.attempt.seed).permutation(state.ranked[state.covered])
        unasked = order[~np.isin(order, state.in_the_attempt()[0])]
        if np.any(unasked[:count] >= len(self.pool)):
            state.close_attempt()
            return self._issue(state.ranked[state.is_open[state.ranked]][:count], UNCERTAIN)
        return self._issue(unasked[:count], RANDOM, min(count / max(len(unasked), 1), 1))

    def _issue(self, rows: Array, why: str, chance: float = 1.0) -> list[int]:
        state, ranking, questions = self.state, self.state.ranking, dict[int, Asked]()
        attempt = state.attempt.number * (state.attempt.is_open and why in (RANDOM, UNCERTAIN))
        places = state.places(rows.tolist())
        for row in rows.tolist():
            of_model: tuple[int, int, int, float] = 0, 0, NO_LABEL, 0.0
            if ranking is not None and (at := places.get(row)) is not None:
                answer, margin = int(ranking.choices[at, 0]), float(ranking.margins[at])
                of_model = ranking.round.number, attempt, answer, margin
            image, picture = self.pool.key(row)
            questions[row] = Asked(image, picture, why, chance, *of_model)
        state.add_questions(questions)
        if not attempt:
            self._waiting += questions
        return list(questions)


def _is_time_to_check(plan: Plan) -> bool:
    return plan.checks > 0 and plan.hard_cases < _FEWEST_HARD_CASES
