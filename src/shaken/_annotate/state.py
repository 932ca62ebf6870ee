"""A pool's images, what its ledger holds of them today, and what that certifies."""

import math
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import safetensors.numpy
from msgspec import Struct

from shaken._annotate.ranks import PoolRanks
from shaken._annotate.selection import ErrorCurve
from shaken._arrays import Array
from shaken._data.classes import Classes
from shaken._data.decode import file_of
from shaken._data.images import Encoded, Images, Picture, Pictures, Rows, Unreadable, decoded
from shaken._data.predictions import SavedPredictions
from shaken._data.reviews import ALONE
from shaken._data.sketches import Sketches, picture_id, read_sketches, thumbnail
from shaken._data.taxonomy import Taxonomy
from shaken._labels.ledger import NO_LABEL, SKIPPED, Entry, Ledger
from shaken._labels.table import (
    LabelTable,
    copied_labels,
    copied_stretch,
    doubts_at_near_ties,
    once_a_run,
)
from shaken._report.queue import EXAMPLE_SIDE
from shaken._store.files import encoded
from shaken._store.manifest import Manifest
from shaken.stats.sequential import Inspection, level_of

Key = tuple[str, str]  # an image's name and its content
_WEIGHT_OF_THE_ROUND_BEFORE, _WEIGHT_OF_THE_OTHER_RANK = 0.4, 0.02
_QUESTIONS_THAT_TELL = 2000
_USUAL_MARGIN = 3.0  # at most, since the models of earlier rounds were less sure
_TIE = 1e-4  # at such a margin, rounding decides the answer

KNOWN = "known"  # why an image has a label that nobody asked for
IMPORTED = "imported"  # how a label from --labels was judged

POOL_TABLES = """
CREATE TABLE IF NOT EXISTS questions (
    id INTEGER PRIMARY KEY, image TEXT, picture TEXT, asked TEXT, chance REAL,
    round INTEGER, attempt INTEGER, answer INTEGER, margin REAL
);
CREATE TABLE IF NOT EXISTS state (name TEXT PRIMARY KEY, value BLOB);
"""


class _OneReaderAtATime:
    """A user's data set may not suit threads."""

    def __init__(self, pictures: Pictures) -> None:
        self._pictures, self._lock = pictures, threading.Lock()

    def __getitem__(self, row: int) -> Picture | Encoded:
        with self._lock:
            return self._pictures[row]


class Pool:
    def __init__(self, images: Images) -> None:
        self.images = replace(images, pictures=_OneReaderAtATime(images.pictures), labels=None)
        self.has_pictures = not isinstance(images.pictures, SavedPredictions)
        self.row_named = {name: row for row, name in enumerate(images.ids)}
        self.readable = np.ones(len(images), bool)
        self.sketches: Sketches | None = None  # once all images are read
        self._pictures: list[str | None] = [None] * len(images)
        self._thumbnails: dict[Key, bytes] = {}

    def __len__(self) -> int:
        return len(self.images)

    def key(self, row: int) -> Key:
        picture = self._pictures[row]
        if picture is None:
            picture = self._pictures[row] = picture_id(self.images, row)
        return self.images.ids[row], picture

    def read(self, progress: bool) -> Sketches:
        for row in range(len(self)):
            self.key(row)
        return read_sketches(self.images, progress)

    def notices_changed_files(self) -> bool:
        """Whether any has changed since it was read. Those are then read again when needed."""
        changed = False
        for row in np.flatnonzero(self.readable).tolist():
            with suppress(Unreadable):
                is_file = isinstance(file_of(self.images.source(row)), Path)
                if is_file and picture_id(self.images, row) != self._pictures[row]:
                    self._pictures[row], changed = None, True
        return changed

    def rows_of(self, keys: Sequence[Key], may_repeat: bool) -> Rows:
        """−1 for a picture that is gone. Until it is read, an image is taken by its name.

        With `may_repeat` the keys are a history, in which one picture may have had several names.
        """
        found: dict[Key, int] = {}
        for name, picture in keys:
            row = self.row_named.get(name)
            if row is not None and self._pictures[row] in (None, picture):
                found[name, picture] = row
        taken, copies = set(found.values()), dict[str | None, list[int]]()
        for row in range(len(self)) if len(found) < len(set(keys)) else ():
            copies.setdefault(self._pictures[row], []).append(row)
        for key in (key for key in reversed(keys) if key not in found and key[1]):
            own = copies.get(key[1], [])
            row = next((row for row in own if row not in taken), None)
            if row is not None or (may_repeat and len(own) == 1):
                found[key] = own[0] if row is None else row
                taken.add(found[key])
        return np.array([found.get(key, -1) for key in keys], np.int64)

    def picture(self, row: int, side: int) -> Picture | None:
        """None if the file has changed, since a label would go to the earlier picture."""
        with suppress(Unreadable):
            if self.key(row)[1] == picture_id(self.images, row):
                return decoded(self.images.source(row), side)
        return None

    def thumbnail(self, row: int) -> bytes | None:
        """It is kept, since each correction has the report written again."""
        key = self.key(row)
        if key not in self._thumbnails and (picture := self.picture(row, EXAMPLE_SIDE)) is not None:
            self._thumbnails[key] = thumbnail(picture, EXAMPLE_SIDE)
        return self._thumbnails.get(key)

    def unreadable(self) -> dict[int, str]:
        reasons = {}
        for row in np.flatnonzero(~self.readable).tolist():
            try:
                self.images[row]
                reasons[row] = "the model can't take it"
            except Unreadable as error:
                reasons[row] = str(error)
        return reasons


class PoolIdentity(Struct, frozen=True):
    """Nothing has to stay the same. Labels follow their pictures, and any limit can be tested."""


class PoolManifest(Manifest[PoolIdentity], frozen=True, kw_only=True, tag="pool"):
    pass


class PoolQuestion(NamedTuple):
    image: str
    picture: str
    asked: str
    chance: float
    round: int  # of the model that had an answer for it, or 0
    attempt: int  # the certificate that it counts towards, or 0
    answer: int
    margin: float


class Round(Struct, frozen=True):
    number: int
    learner: str
    trained: int  # on so many labels
    entries: int = msgspec.field(name="verdicts")  # so many were in the ledger
    classes: list[int]  # of the model's outputs
    keys: list[Key]  # of the images that it answered for, in the order in which to ask
    is_partial: bool = False  # if it had time for only a random part of the pool
    taxonomy: str = ""  # the fingerprint of the one by which its answers are judged


@dataclass(frozen=True)
class Ranking:
    """A model's answers for the images that had no label."""

    round: Round
    choices: Array  # the likeliest classes of each
    margins: Array  # the log of the first one's probability over the second's, or else the rest's


class Attempt(Struct, frozen=True):
    """At a certificate. While it is open, the model is frozen."""

    number: int = 0
    is_open: bool = False
    seed: int = 0
    labelled_before: list[int] = []  # places in the ranking that it doesn't speak of
    boldness: tuple[float, float] = 1.0, 1.0  # of the bets on fine answers, and on coarse ones


_NOT_ASKED = PoolQuestion("", "", KNOWN, 1.0, 0, 0, NO_LABEL, 0.0)
_NO_REVIEW = Entry("", "", NO_LABEL, "", "", 1.0, "")


class PoolState:
    """Arrays have an entry for each of the pool's rows, and then for pictures that are gone."""

    def __init__(self, pool: Pool, ledger: Ledger, limit: float) -> None:
        self.pool, self.ledger, self.limit = pool, ledger, limit
        self.ranks = PoolRanks(Taxonomy(), Classes(()), ledger)
        self.version = 0  # grows with each change that can bear on the result
        stored = partial(ledger.value, "SELECT value FROM state WHERE name = ?")
        self.attempt = msgspec.json.decode(stored("attempt") or b"{}", type=Attempt)
        self.ranking: Ranking | None = None
        if made := stored("round"):
            arrays = safetensors.numpy.load(stored("answers"))
            self.ranking = Ranking(msgspec.json.decode(made, type=Round), **arrays)
        self.bind()

    def bind(self) -> None:
        """Again once the pictures are read, since one may have another name or content by now."""
        pool, ledger, entries = self.pool, self.ledger, self.ledger.history()
        questions = [
            PoolQuestion(*row[1:]) for row in ledger.rows("SELECT * FROM questions ORDER BY id")
        ]
        self._gone: dict[Key, int] = {}
        of_entries = self._rows([entry[:2] for entry in entries]).tolist()
        of_questions = self._rows([each[:2] for each in questions]).tolist()
        self.questions = list(zip(of_questions, questions, strict=True))
        self.last_question = dict(self.questions)
        self.ranked = self._rows(self.ranking.round.keys if self.ranking else [], may_repeat=False)
        size = len(pool) + len(self._gone)
        self._labels = np.full(size, NO_LABEL)
        self.imported = np.full(size, NO_LABEL)  # the latest label that a file gave
        self._reviews = np.full(size, NO_LABEL)  # and the latest that a person gave here
        self._last_review: dict[int, Entry] = {}
        self.last_entry = np.full(size, -1)  # its place among all
        self.why = np.full(size, "", object)  # each image was first labelled
        self.entries = 0
        self._note(of_entries, entries)

    def _rows(self, keys: Sequence[Key], may_repeat: bool = True) -> Array:
        rows = self.pool.rows_of(keys, may_repeat)
        for at in np.flatnonzero(rows < 0).tolist():
            rows[at] = len(self.pool) + self._gone.setdefault(keys[at], len(self._gone))
        return rows

    def _note(self, rows: Sequence[int], entries: Sequence[Entry]) -> None:
        for row, entry in zip(rows, entries, strict=True):
            if entry.judged == IMPORTED:
                self.imported[row] = entry.label
            else:
                self._reviews[row], self._last_review[row] = entry.label, entry
            # After a skip or an undo, a file's label holds again.
            falls_back = entry.label <= SKIPPED < self.imported[row]
            self._labels[row] = self.imported[row] if falls_back else entry.label
            self.last_entry[row], self.why[row] = self.entries, self.why[row] or entry.asked
            self.entries += 1
        self._changed()

    def _changed(self) -> None:
        self.version += 1
        for cached in ("error_curves", "chances", "in_the_attempt", "is_certified"):
            vars(self).pop(cached, None)

    def record(
        self, rows: Sequence[int], labels: Sequence[int], judged: Sequence[str] = ()
    ) -> None:
        entries = []
        for row, label, how in zip(rows, labels, judged or [ALONE] * len(rows), strict=True):
            asked = self.last_question.get(row, _NOT_ASKED)
            batch = f"round {asked.round}" + (f", attempt {asked.attempt}" if asked.attempt else "")
            entries.append(Entry(*self.pool.key(row), label, how, asked.asked, asked.chance, batch))
        self.ledger.add(entries)
        self._note(rows, entries)

    def add_questions(self, questions: dict[int, PoolQuestion]) -> None:
        with self.ledger.writing() as database:
            insert = "INSERT INTO questions VALUES (NULL,?,?,?,?,?,?,?,?)"
            database.executemany(insert, questions.values())
        self.questions += questions.items()
        self.last_question |= questions
        vars(self).pop("in_the_attempt", None)

    def set_ranking(self, ranking: Ranking, rows: Array) -> None:
        arrays = {"choices": ranking.choices, "margins": ranking.margins}
        answers = safetensors.numpy.save({n: np.ascontiguousarray(v) for n, v in arrays.items()})
        self.close_attempt()
        self._store(round=encoded(ranking.round), answers=answers)
        self.ranking, self.ranked = ranking, rows
        self._changed()

    def set_attempt(self, attempt: Attempt) -> None:
        self._store(attempt=encoded(attempt))
        self.attempt = attempt
        self._changed()

    def close_attempt(self) -> None:
        if self.attempt.is_open:
            self.set_attempt(Attempt(self.attempt.number, seed=self.attempt.seed))

    def set_ranks(self, ranks: PoolRanks) -> None:
        self.ranks = ranks
        if self.is_outdated:
            self.close_attempt()
        self._changed()

    @property
    def is_outdated(self) -> bool:
        """Whether the model answered under another taxonomy."""
        return self.ranking is not None and self.ranking.round.taxonomy != self.ranks.fingerprint

    def change_class(self, old: str | None, name: str) -> None:
        """The checks so far were judged without a new class, so they no longer count."""
        if old is None:
            self.ledger.add_class(name)
            self.close_attempt()
        else:
            self.ledger.rename_class(old, name)
        self._changed()

    def _store(self, **values: bytes) -> None:
        with self.ledger.writing() as database:
            database.executemany("INSERT OR REPLACE INTO state VALUES (?, ?)", values.items())

    def places(self, rows: Collection[int]) -> dict[int, int]:
        """In the ranking, for those of these rows that it has."""
        places = np.flatnonzero(np.isin(self.ranked, list(rows)))
        return dict(zip(self.ranked[places].tolist(), places.tolist(), strict=True))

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
        """Whether an image is there and has no label."""
        is_there = np.append(self.pool.readable, np.zeros(len(self._gone), bool))
        return np.asarray(is_there & (self._labels == NO_LABEL))

    @property
    def usable(self) -> Array:
        """The rows that can train."""
        return np.flatnonzero(self.pool.readable & (self._labels[: len(self.pool)] > SKIPPED))

    @cached_property
    def error_curves(self) -> tuple[ErrorCurve, ErrorCurve]:
        """Of fine and of coarse answers, from those that models gave before they saw the label."""
        latest = 0 if self.ranking is None else self.ranking.round.number
        # Hard cases of long ago lie far from the margins that are still to be judged.
        asked = self.questions[-_QUESTIONS_THAT_TELL:]
        asked += [each for each in self.questions[: -len(asked)] if each[1].chance < 1]
        rows, rounds, answers, margins = self.suggestions(asked)
        # Without pictures nothing is learnt, so earlier rounds tell as much.
        weights = _WEIGHT_OF_THE_ROUND_BEFORE ** ((latest - rounds) * self.pool.has_pictures)
        wrong = ~self.ranks.holds(answers, self.reviews[rows])
        is_coarse = self.ranks.is_coarse(answers)
        curves = [
            ErrorCurve.fit(margins, wrong, weights * _WEIGHT_OF_THE_OTHER_RANK**others, self.limit)
            for others in ([is_coarse, ~is_coarse] if self.ranks else [is_coarse])
        ]
        return curves[0], curves[-1]

    @cached_property
    def chances(self) -> Array:
        """Of an error, for each place in the ranking."""
        assert self.ranking is not None
        fine, coarse = (curve(self.ranking.margins.astype(float)) for curve in self.error_curves)
        return np.where(self.ranks.is_coarse(self.ranking.choices[:, 0]), coarse, fine)

    def suggestions(self, asked: list[tuple[int, PoolQuestion]]) -> tuple[Array, ...]:
        """Those rows that a person reviewed after a model, and its round, answer and margin."""
        rows = np.array([row for row in dict(asked) if self.last_question[row].round], int)
        rows = rows[self._reviews[rows] != NO_LABEL]
        rounds, answers, margins = (
            np.array([getattr(self.last_question[row], name) for row in rows.tolist()], kind)
            for name, kind in (("round", int), ("answer", int), ("margin", float))
        )
        return rows, rounds, self.merged(answers), margins

    def last_review(self, row: int) -> Entry:
        return self._last_review.get(row, _NO_REVIEW)

    def _reviews_of(self, rows: Array) -> LabelTable:
        return self.ledger.table(list(map(self.last_review, rows.tolist())))

    def refuse_copies(self, rows: Array, suggested: Array, margins: Array, usual: float) -> None:
        """Labels that only repeat a model's answers are taken back, to be asked for again."""
        table, order = self._reviews_of(rows), np.argsort(self.last_entry[rows])
        is_judged = (table.judged == ALONE) & (table.label != "")
        order = order[(is_judged & (margins > _TIE))[order]]
        rows, suggested = rows[order], suggested[order]
        doubts = doubts_at_near_ties(margins[order], min(usual, _USUAL_MARGIN))
        agrees = self.reviews[rows] == suggested
        rows = rows[copied_stretch(agrees, once_a_run(doubts, suggested))]
        if copied := rows[rows < len(self.pool)].tolist():
            self.close_attempt()
            self.record(copied, [NO_LABEL] * len(copied))
            way_out = "They were set aside. Run this again, and judge each picture for itself."
            raise copied_labels(len(copied), self.pool.images.ids[copied[0]], way_out)

    @property
    def covered(self) -> Array:
        """The places in the ranking of which the open attempt speaks."""
        return np.delete(np.arange(len(self.ranked)), self.attempt.labelled_before)

    @cached_property
    def in_the_attempt(self) -> tuple[Array, Array, Array]:
        """Its questions' rows, whether each is a check, and whether it is answered."""
        number = self.attempt.number if self.attempt.is_open else None
        own = [(row, each.asked) for row, each in self.questions if each.attempt == number]
        rows = np.array([row for row, _ in own], int)
        # A picture may have been labelled for another reason, before it was drawn as a check.
        table = replace(self._reviews_of(rows), asked=np.array([why for _, why in own], object))
        is_reviewed = self._reviews[rows] != NO_LABEL
        return rows, table.in_sample, is_reviewed & (table.may_test | ~table.in_sample)

    @property
    def answers(self) -> Array:
        """The model's for each row, where it has one."""
        answers = np.full(len(self._labels), NO_LABEL)
        if self.ranking is not None:
            answers[self.ranked] = self.merged(self.ranking.choices[:, 0])
        return answers

    def least_sure_first(self) -> Array:
        """The rows that the model has answered for."""
        return self.ranked[np.argsort(self.ranking.margins) if self.ranking else slice(0)]

    @property
    def wrong(self) -> Array:
        """Of the rows that a person has reviewed. A skip counts."""
        return ~self.ranks.holds(self.answers, self.reviews)

    def strata(self) -> list["Stratum"]:
        """The fine answers and the coarse ones, so that easy answers can't hide errors."""
        ranked, is_coarse = self.ranked[self.covered], self.ranks.is_coarse(self.answers)
        kinds = np.unique(is_coarse[ranked]).tolist()
        number = self.attempt.number + (not self.attempt.is_open)
        is_covered = np.zeros(len(is_coarse), bool)
        is_covered[ranked] = True
        return [
            Stratum(self, is_covered & (is_coarse == kind), level_of(number) / len(kinds), kind)
            for kind in kinds
        ]

    @cached_property
    def is_certified(self) -> bool:
        """Of the model's labels as they are now, so after every later label too."""
        strata = self.strata() if self.attempt.is_open else []
        return any(each.left for each in strata) and all(each.is_certified for each in strata)


@dataclass(frozen=True)
class Stratum:
    """Some of the model's answers, which keep the limit by a test of their own."""

    state: PoolState
    has: Array  # a mask of its rows
    level: float
    is_coarse: bool

    @property
    def left(self) -> int:
        """To the model."""
        return int(np.sum(self.has & self.state.is_open))

    def inspection(self, wrong: Array) -> Inspection:
        """Up to the attempt's first open question. `wrong` says for each row what counts."""
        rows, random, answered = self.state.in_the_attempt
        counts = np.logical_and.accumulate(answered) & self.has[rows]
        boldness = self.state.attempt.boldness[self.is_coarse]
        return Inspection(int(self.has.sum()), wrong[rows[counts]], random[counts], boldness)

    def found(self, wrong: Array) -> int:
        return int(np.sum(wrong & self.has & (self.state.reviews != NO_LABEL)))

    @property
    def is_certified(self) -> bool:
        """To correct a wrong label adds an error to those found, and so never changes this."""
        wrong, left = self.state.wrong, self.left
        too_many = self.found(wrong) + math.floor(self.state.limit * left) + 1
        return not left or self.inspection(wrong).log_wealth(too_many) >= -math.log(self.level)
