"""Where the labelling of a pool stands: the ledger, bound to the images that are there today."""

import math
from collections.abc import Sequence

import numpy as np

from shaken._annotate.forecast import ErrorCurve, Plan, cheapest_plan
from shaken._annotate.pool import Key, Pool
from shaken._annotate.records import IMPORTED, Asked, Attempt, PoolLedger, Ranking
from shaken._arrays import Array
from shaken._data.verdicts import ALONE
from shaken._labels.guards import copied_stretch, doubts_at_near_ties, once_a_run
from shaken._labels.table import RANDOM
from shaken._review.ledger import NO_VERDICT, SKIPPED, Entry
from shaken.stats.sequential import Inspection, level_of

_WEIGHT_OF_THE_ROUND_BEFORE = 0.4
_USUAL_MARGIN = 3.0  # at most, since the models of earlier rounds were less sure


class PoolState:
    """Arrays have an entry for each of the pool's rows, and then for pictures that are gone."""

    def __init__(self, pool: Pool, ledger: PoolLedger, limit: float) -> None:
        self.pool, self.ledger, self.limit = pool, ledger, limit
        entries, self.questions = ledger.entries(), ledger.questions()
        self.ranking, self.attempt = ledger.ranking(), ledger.attempt()
        self._gone: dict[Key, int] = {}
        of_entries = self._rows([entry[:2] for entry in entries])
        self.asked_rows = self._rows([each[:2] for each in self.questions]).tolist()
        self.ranked = self._rows(self.ranking.round.keys if self.ranking else [], may_repeat=False)
        size = len(pool) + len(self._gone)
        self._labels, self._is_alone = np.full(size, NO_VERDICT), np.zeros(size, bool)
        self._reviews = np.full(size, NO_VERDICT)  # those that people gave here, which alone test
        self.imported = np.full(size, NO_VERDICT)  # the latest label that a file gave
        self.last_verdict = np.full(size, -1)  # its place among all
        self.why = np.full(size, "", object)  # each image was first labelled
        self.verdicts = 0
        self._note(of_entries.tolist(), entries)

    def _rows(self, keys: Sequence[Key], may_repeat: bool = True) -> Array:
        rows = self.pool.rows_of(keys, may_repeat)
        for at in np.flatnonzero(rows < 0).tolist():
            rows[at] = len(self.pool) + self._gone.setdefault(keys[at], len(self._gone))
        return rows

    def _note(self, rows: Sequence[int], entries: Sequence[Entry]) -> None:
        for row, entry in zip(rows, entries, strict=True):
            self._labels[row] = entry.label
            if entry.judged == IMPORTED:
                self.imported[row] = entry.label
            else:
                self._reviews[row], self._is_alone[row] = entry.label, entry.judged == ALONE
            self.last_verdict[row], self.why[row] = self.verdicts, self.why[row] or entry.asked
            self.verdicts += 1

    def add_verdicts(self, rows: Sequence[int], entries: Sequence[Entry]) -> None:
        self.ledger.add(entries)
        self._note(rows, entries)

    def add_questions(self, rows: Sequence[int], questions: list[Asked]) -> None:
        self.ledger.add_questions(questions)
        self.questions += questions
        self.asked_rows += rows

    def set_ranking(self, ranking: Ranking, rows: Array) -> None:
        self.ledger.set_ranking(ranking)
        self.ranking, self.ranked = ranking, rows

    def set_attempt(self, attempt: Attempt) -> None:
        self.ledger.set_attempt(attempt)
        self.attempt = attempt

    def merged(self, labels: Array) -> Array:
        labels = labels.copy()
        for old, new in self.ledger.merged.items():
            labels[labels == old] = new
        return labels

    @property
    def labels(self) -> Array:
        return self.merged(self._labels)

    @property
    def reviews(self) -> Array:
        return self.merged(self._reviews)

    @property
    def is_open(self) -> Array:
        """Whether an image is there and has no verdict."""
        is_there = np.append(self.pool.readable, np.zeros(len(self._gone), bool))
        return np.asarray(is_there & (self._labels == NO_VERDICT))

    @property
    def usable(self) -> Array:
        """The rows that can train."""
        return np.flatnonzero(self.pool.readable & (self._labels[: len(self.pool)] > SKIPPED))

    def error_curve(self) -> ErrorCurve:
        """From the answers that models gave before they saw the label."""
        latest = 0 if self.ranking is None else self.ranking.round.number
        at = list({row: at for at, row in enumerate(self.asked_rows)}.values())
        rounds, answers, margins = (
            np.array([getattr(self.questions[each], name) for each in at])
            for name in ("round", "answer", "margin")
        )
        labels = self.reviews[np.array(self.asked_rows, int)[at]]
        told = (labels != NO_VERDICT) & (rounds > 0)
        weights = _WEIGHT_OF_THE_ROUND_BEFORE ** (latest - rounds[told])
        wrong = self.merged(answers[told]) != labels[told]
        return ErrorCurve.fit(margins[told], wrong, weights, self.limit)

    def copied_rows(self) -> Array:
        """A stretch of questions whose answers merely repeat what the model suggested."""
        if self.ranking is None:
            return np.arange(0)
        asked = dict(zip(self.asked_rows, self.questions, strict=True))
        rows = np.array([row for row, each in asked.items() if each.round], int)
        rows = rows[self._is_alone[rows] & (self._reviews[rows] > SKIPPED)]
        rows = rows[np.argsort(self.last_verdict[rows])]
        suggested = self.merged(np.array([asked[row].answer for row in rows], int))
        margins = np.array([asked[row].margin for row in rows])
        doubts = doubts_at_near_ties(margins, min(np.median(self.ranking.margins), _USUAL_MARGIN))
        agrees = self.reviews[rows] == suggested
        return np.asarray(rows[copied_stretch(agrees, once_a_run(doubts, suggested))])

    @property
    def covered(self) -> Array:
        """The places in the ranking of which the open attempt speaks."""
        return np.delete(np.arange(len(self.ranked)), self.attempt.labelled_before)

    def in_the_attempt(self) -> tuple[Array, Array, Array]:
        """Its questions' rows, whether each is a check, and whether it is answered."""
        own = [at for at, each in enumerate(self.questions) if each.attempt == self.attempt.number]
        own = own if self.attempt.is_open else []
        rows = np.array([self.asked_rows[at] for at in own], int)
        random = np.array([self.questions[at].asked == RANDOM for at in own], bool)
        return rows, random, (self._reviews[rows] != NO_VERDICT) & (self._is_alone[rows] | ~random)

    @property
    def answers(self) -> Array:
        """The model's for each row, where it has one."""
        answers = np.full(len(self._labels), NO_VERDICT)
        if self.ranking is not None:
            answers[self.ranked] = self.merged(self.ranking.choices[:, 0])
        return answers

    def inspection(self, wrong: Array | None = None) -> Inspection:
        """Up to the first open question. `wrong` says for each row what counts; a skip does."""
        rows, random, answered = self.in_the_attempt()
        count = int(np.logical_and.accumulate(answered).sum())
        wrong = self.answers != self.reviews if wrong is None else wrong
        return Inspection(len(self.covered), wrong[rows[:count]], random[:count])

    def left_to_the_model(self) -> Array:
        rows = self.ranked[self.covered]
        return np.asarray(rows[self.is_open[rows]])

    def found(self, wrong: Array) -> int:
        rows = self.ranked[self.covered]
        return int(np.sum(wrong[rows] & (self._reviews[rows] != NO_VERDICT)))

    @property
    def is_certified(self) -> bool:
        """Of the model's labels as they are now, so after every later verdict too."""
        if not self.attempt.is_open or not (left := len(self.left_to_the_model())):
            return False
        too_many = self.found(self.answers != self.reviews) + math.floor(self.limit * left) + 1
        return self.inspection().log_wealth(too_many) >= -math.log(level_of(self.attempt.number))

    def plan(self, limit: float | None = None) -> Plan:
        assert self.ranking is not None
        chances = self.error_curve()(self.ranking.margins[self.is_open[self.ranked]])
        level = level_of(self.attempt.number + (not self.attempt.is_open))
        return cheapest_plan(chances, self.inspection(), limit or self.limit, level)
