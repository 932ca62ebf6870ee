"""What to do next with a pool: which images to ask about, when to train, and when to check."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from shaken._annotate.forecast import Plan
from shaken._annotate.pool import Pool
from shaken._annotate.records import (
    DIVERSE,
    EXPLORING,
    KNOWN,
    UNCERTAIN,
    UNRANKED,
    Asked,
    Attempt,
    PoolLedger,
    Ranking,
)
from shaken._annotate.selection import diverse_sample
from shaken._annotate.state import PoolState
from shaken._arrays import Array
from shaken._data.sketches import Sketches
from shaken._data.verdicts import ALONE
from shaken._errors import ShakenError
from shaken._labels.guards import copied_labels
from shaken._labels.table import RANDOM
from shaken._review.ledger import NO_VERDICT, SKIPPED, Entry

_FIRST_SAMPLE, _FIRST_OF_A_CLASS, _LARGEST_FIRST_SAMPLE = 160, 5, 600
_GROWTH, _SMALLEST_ROUND, _GROWTH_BEFORE_CHECKS = 0.35, 100, 0.12
_FEWEST_LABELS = 20  # that are worth a training
_EXPLORED = 0.08  # of a round's questions are random, to find what the model is wrongly sure of
_CHECKS_AT_ONCE, _FEWEST_HARD_CASES = 10, 10
_CHECKS_OF_AN_ATTEMPT = 6  # about so many, over the limit


@dataclass(frozen=True)
class Lesson:
    """What a round of training is given."""

    number: int
    verdicts: int
    rows: Array
    labels: Array
    is_fair: Array  # whether a row was chosen without a model, and so can compare learners
    names: dict[int, str]
    open_rows: Array
    questions: int  # about so many will be asked of its model


class Campaign:
    """Its caller keeps threads apart."""

    def __init__(self, pool: Pool, ledger: PoolLedger, limit: float, seed: int) -> None:
        self.pool, self.ledger, self.seed = pool, ledger, seed
        self.state = PoolState(pool, ledger, limit)
        self.is_training = False
        self._waiting: list[int] = []  # rows that were asked about outside an attempt
        self._diverse = np.zeros(0, int)

    def first_sample(self, sketches: Sketches) -> Array:
        """It takes a while, and reads nothing that changes."""
        readable = np.flatnonzero(sketches.hashes)
        if not len(readable):
            raise ShakenError("None of the images can be read. Check the files.")
        if self.state.ranking is not None:
            return readable[:0]
        return readable[diverse_sample(sketches.values[readable], self._first_size, self.seed)]

    def all_is_read(self, sketches: Sketches, first_sample: Array) -> None:
        self.pool.sketches, self.pool.readable = sketches, sketches.hashes != 0
        self.state, self._diverse = (
            PoolState(self.pool, self.ledger, self.state.limit),
            first_sample,
        )
        given = self.state.last_verdict >= 0
        if given.any() and not given[: len(self.pool)].any():
            raise ShakenError(
                "None of the pictures that were labelled in this folder is in the data. Name that "
                "data, or a new folder."
            )

    @property
    def _first_size(self) -> int:
        wanted = max(_FIRST_SAMPLE, _FIRST_OF_A_CLASS * len(self.ledger.names))
        return min(wanted, _LARGEST_FIRST_SAMPLE, max(len(self.pool) // 8, _FEWEST_LABELS))

    def _round_size(self, trained: int) -> int:
        smallest = np.clip(len(self.pool) // 15, _FEWEST_LABELS, _SMALLEST_ROUND)
        return int(max(_GROWTH * trained, smallest))

    @property
    def _unranked(self) -> Array:
        """Open rows of which the model, or the open attempt, says nothing."""
        state = self.state
        spoken_of = state.ranked[state.covered] if state.attempt.is_open else state.ranked
        return np.setdiff1d(np.flatnonzero(state.is_open), spoken_of)

    @property
    def _fresh_verdicts(self) -> int:
        ranking = self.state.ranking
        return int(np.sum(self.state.last_verdict >= (ranking.round.verdicts if ranking else 0)))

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
        is_new = self.state.ranking is None or self._fresh_verdicts >= _FEWEST_LABELS
        return is_new and self.can_train and not self.state.is_open.any()

    def needs_training(self) -> bool:
        state = self.state
        self._close_a_hopeless_attempt()
        if state.attempt.is_open or not self.can_train or state.is_open.sum() < _FEWEST_LABELS:
            return False
        if state.ranking is None:
            return len(state.usable) >= self._first_size
        trained, fresh = state.ranking.round.trained, self._fresh_verdicts
        if fresh >= self._round_size(trained) or len(self._unranked) >= _FEWEST_LABELS:
            return True
        is_worth_it = fresh >= max(_GROWTH_BEFORE_CHECKS * trained, _FEWEST_LABELS)
        return is_worth_it and _is_time_to_check(state.plan())

    def lesson(self) -> Lesson:
        state, rows = self.state, self.state.usable
        labels = state.labels[rows]
        return Lesson(
            number=1 + (state.ranking.round.number if state.ranking else 0),
            verdicts=state.verdicts,
            rows=rows,
            labels=labels,
            is_fair=np.isin(state.why[rows], [KNOWN, DIVERSE, EXPLORING, RANDOM]),
            names={label: self.ledger.name_of(label) for label in np.unique(labels).tolist()},
            open_rows=np.flatnonzero(state.is_open),
            questions=self._round_size(len(rows)),
        )

    def adopt(self, ranking: Ranking, rows: Array) -> None:
        self.close_attempt()
        self.state.set_ranking(ranking, rows)
        self._waiting = []

    def add_class(self, name: str) -> None:
        """The checks so far were judged without it, so they no longer count."""
        self.ledger.add_class(name)
        self.close_attempt()

    def require_peoples_judgement(self) -> None:
        """Labels that only confirm the model are taken back, so that they are asked for again."""
        rows = self.state.copied_rows()
        if len(rows := rows[rows < len(self.pool)]):
            self.close_attempt()
            self.record(rows.tolist(), [NO_VERDICT] * len(rows))
            way_out = "They were set aside. Run this again, and judge each picture for itself."
            raise copied_labels(len(rows), self.pool.images.ids[rows[0]], way_out)

    def close_attempt(self) -> None:
        if self.state.attempt.is_open:
            self.state.set_attempt(replace(self.state.attempt, is_open=False, labelled_before=[]))

    def _close_a_hopeless_attempt(self) -> None:
        """Its labels then train, and the next model gets an attempt of its own."""
        state = self.state
        if not state.attempt.is_open or self.pool.sketches is None:
            return
        if len(self._unranked) > _CHECKS_OF_AN_ATTEMPT / state.limit:
            self.close_attempt()
        elif not state.is_certified:
            rows, _, answered = state.in_the_attempt()
            is_stuck = np.any(rows[~answered] >= len(self.pool))  # a picture is gone
            # A better model would have to save what a new attempt costs.
            if is_stuck or state.plan().cost > 3 * _CHECKS_OF_AN_ATTEMPT / state.limit:
                self.close_attempt()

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
        if _is_time_to_check(plan) and not state.attempt.is_open:
            self._open_attempt()
        if state.attempt.is_open:
            covered = state.ranked[state.covered]
            if _is_time_to_check(plan):
                return self._draw_checks(min(most, _CHECKS_AT_ONCE))
            count = min(most, max(plan.hard_cases // 2, _FEWEST_HARD_CASES))
            unasked = covered[is_free[covered] & ~np.isin(covered, state.in_the_attempt()[0])]
            return self._issue(unasked[:count], UNCERTAIN)
        lacking = self._round_size(state.ranking.round.trained) - self._fresh_verdicts
        count = min(
            most, max(plan.hard_cases // 2, _FEWEST_HARD_CASES), lacking if lacking > 0 else most
        )
        explored = self._explore(is_free, int(self._random().binomial(count, _EXPLORED)))
        return explored + self._issue(
            ranked[~np.isin(ranked, explored)][: count - len(explored)], UNCERTAIN
        )

    def _random(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, len(self.state.questions)])

    def _explore(self, is_free: Array, count: int) -> list[int]:
        rows = np.flatnonzero(is_free)
        return self._issue(
            self._random().permutation(rows)[:count], EXPLORING, min(count / max(len(rows), 1), 1)
        )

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
            self.close_attempt()
            return self._issue(state.ranked[state.is_open[state.ranked]][:count], UNCERTAIN)
        return self._issue(unasked[:count], RANDOM, min(count / max(len(unasked), 1), 1))

    def _issue(self, rows: Array, why: str, chance: float = 1.0) -> list[int]:
        state, ranking = self.state, self.state.ranking
        counts = state.attempt.is_open and why in (RANDOM, UNCERTAIN)
        places = {int(state.ranked[at]): at for at in np.flatnonzero(np.isin(state.ranked, rows))}
        questions = []
        for row in rows.tolist():
            of_model: tuple[int, int, int, float] = 0, 0, NO_VERDICT, 0.0
            if ranking is not None and row in places:
                answer, margin = ranking.choices[places[row], 0], ranking.margins[places[row]]
                of_model = (
                    ranking.round.number,
                    state.attempt.number * counts,
                    int(answer),
                    float(margin),
                )
            image, picture = self.pool.key(row)
            questions.append(Asked(image, picture, why, chance, *of_model))
        state.add_questions(rows.tolist(), questions)
        if not counts:
            self._waiting += rows.tolist()
        return list(rows.tolist())

    def record(
        self, rows: Sequence[int], labels: Sequence[int], judged: Sequence[str] = ()
    ) -> None:
        """A row that was never asked about has a label that was known before."""
        state, entries = self.state, []
        labelled = state.labels > SKIPPED
        latest = dict(zip(state.asked_rows, state.questions, strict=True))
        for row, label, how in zip(rows, labels, judged or [ALONE] * len(rows), strict=True):
            asked = latest.get(row) or Asked("", "", KNOWN, 1.0, 0, 0, NO_VERDICT, 0.0)
            if label == SKIPPED and labelled[row]:
                label = int(state.labels[row])  # another tab was quicker
            batch = f"round {asked.round}" + (f", attempt {asked.attempt}" if asked.attempt else "")
            entries.append(Entry(*self.pool.key(row), label, how, asked.asked, asked.chance, batch))
        state.add_verdicts(rows, entries)


def _is_time_to_check(plan: Plan) -> bool:
    return plan.checks > 0 and plan.hard_cases < _FEWEST_HARD_CASES
