"""A service's folder: its decisions, the pictures that need a person, and their verdicts."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from io import BytesIO
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from shaken._data.classes import SEPARATOR
from shaken._data.decode import decode
from shaken._data.images import Encoded, Images, Unreadable
from shaken._data.verdicts import IN_A_GRID, Review, Verdict
from shaken._errors import ShakenError
from shaken._gate.provenance import UNTESTED
from shaken._review.batches import Batch, Decided
from shaken._review.ledger import LEDGER, NO_VERDICT, SKIPPED, Ledger, open_to_read
from shaken._store.manifest import Manifest, finished_kind

# A check needs a look of its own, even if its picture was once confirmed in a grid.
_WAITS = f"(label = {NO_VERDICT} OR (drawn AND judged = '{IN_A_GRID}'))"
_TABLES = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS decisions (
    id INTEGER PRIMARY KEY, time TEXT DEFAULT CURRENT_TIMESTAMP,
    image TEXT NOT NULL, picture TEXT NOT NULL, gate TEXT NOT NULL, label TEXT,
    class_index INTEGER NOT NULL, p_correct REAL, accepted INTEGER NOT NULL, reason TEXT,
    asked TEXT NOT NULL, chance REAL NOT NULL, spot_check REAL NOT NULL, drift TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS queue (
    id INTEGER PRIMARY KEY, picture TEXT UNIQUE NOT NULL, image TEXT NOT NULL,
    choices TEXT NOT NULL, p_correct REAL NOT NULL, drawn INTEGER NOT NULL,
    label INTEGER DEFAULT {NO_VERDICT}, judged TEXT DEFAULT '', verdict INTEGER
);
CREATE INDEX IF NOT EXISTS waiting ON queue (drawn, id) WHERE {_WAITS};
CREATE INDEX IF NOT EXISTS by_label ON queue (label, verdict);
CREATE TRIGGER IF NOT EXISTS latest_verdict AFTER INSERT ON verdicts BEGIN
    UPDATE queue SET label = NEW.label, judged = NEW.judged, verdict = NEW.id
    WHERE picture = NEW.picture;
END;
CREATE TABLE IF NOT EXISTS files (picture TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS drift (gate TEXT PRIMARY KEY, state BLOB NOT NULL);
"""
_OF_WAITING = "id, picture, image, choices, p_correct, drawn"


class LogIdentity(Struct, frozen=True):
    """Any gate may go on with a log."""


class LogManifest(Manifest[LogIdentity], frozen=True, kw_only=True, tag="log"):
    pass


class Logged(NamedTuple):
    image: str
    picture: str
    gate: str
    label: str | None
    class_index: int
    p_correct: float | None
    accepted: bool
    reason: str | None
    asked: str
    chance: float
    spot_check: float
    drift: str


class Asking(NamedTuple):
    """A picture for a person."""

    picture: str
    image: str
    choices: list[str]
    p_correct: float
    drawn: bool


class Log(Ledger):
    """Its caller keeps threads apart. Other connections can read while it writes."""

    def __init__(self, folder: Path, connection: sqlite3.Connection | None = None) -> None:
        super().__init__(folder / LEDGER, _TABLES, connection)

    def append(
        self,
        decisions: Sequence[Logged],
        questions: Sequence[tuple[Asking, bytes]],
        drift: tuple[str, bytes],
    ) -> range:
        """All in one transaction. Returns the decisions' ids."""
        columns, marks = ", ".join(Logged._fields), ",".join("?" * len(Logged._fields))
        with self._writing() as database:
            database.executemany(f"INSERT INTO decisions ({columns}) VALUES ({marks})", decisions)
            last = database.execute("SELECT coalesce(max(id), 0) FROM decisions").fetchone()[0]
            for question, content in questions:
                database.execute(
                    "INSERT INTO queue (picture, image, choices, p_correct, drawn) VALUES "
                    "(?,?,?,?,?) ON CONFLICT (picture) "
                    "DO UPDATE SET drawn = max(drawn, excluded.drawn)",
                    (*question[:2], msgspec.json.encode(question.choices).decode(), *question[3:]),
                )
                file = question.picture, content
                database.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", file)
            database.execute("INSERT OR REPLACE INTO drift VALUES (?, ?)", drift)
        return range(last + 1 - len(decisions), last + 1)

    def _one(self, query: str, *values: object) -> object:
        row = self._connection.execute(query, values).fetchone()
        return None if row is None else row[0]

    def has_decisions(self, gate: str) -> bool:
        query = "SELECT id FROM decisions WHERE gate = ? ORDER BY id DESC LIMIT 1"
        return self._one(query, gate) is not None

    def can_be_written(self) -> bool:
        """Tried with about the room that a decision and its picture take."""
        with suppress(ShakenError):
            for change in (
                "REPLACE INTO files VALUES ('', zeroblob(1e5))",
                "DELETE FROM files WHERE picture = ''",
            ):
                with self._writing() as database:
                    database.execute(change)
            return True
        return False

    def drift_state(self, gate: str) -> bytes | None:
        state = self._one("SELECT state FROM drift WHERE gate = ?", gate)
        return state if isinstance(state, bytes) else None

    def file(self, picture: str) -> bytes | None:
        content = self._one("SELECT content FROM files WHERE picture = ?", picture)
        return content if isinstance(content, bytes) else None

    def decision(self, number: int) -> tuple[Logged, str | None] | None:
        """With the label that a reviewer gave its picture."""
        query = f"SELECT {', '.join(Logged._fields)} FROM decisions WHERE id = ?"
        if (row := self._connection.execute(query, [number]).fetchone()) is None:
            return None
        label = self._one("SELECT label FROM queue WHERE picture = ?", Logged(*row).picture)
        return Logged(*row), (self.name_of(label) or None) if isinstance(label, int) else None

    def _questions(self, which: str, *values: object) -> dict[int, Asking]:
        rows = self._connection.execute(f"SELECT {_OF_WAITING} FROM queue WHERE {which}", values)
        return {
            number: Asking(picture, image, msgspec.json.decode(choices), p_correct, bool(drawn))
            for number, picture, image, choices, p_correct, drawn in rows
        }

    def waiting(self, drawn: bool, most: int) -> dict[int, Asking]:
        """The oldest first, by their numbers in the queue."""
        return self._questions(f"{_WAITS} AND drawn = ? ORDER BY id LIMIT ?", drawn, most)

    def waiting_checks(self) -> set[str]:
        """Their pictures."""
        rows = self._connection.execute(f"SELECT picture FROM queue WHERE {_WAITS} AND drawn")
        return {picture for (picture,) in rows}

    def still_waiting(self, numbers: Sequence[int]) -> dict[int, Asking]:
        return self._questions(f"{_WAITS} AND id IN ({','.join('?' * len(numbers))})", *numbers)

    def labelled(self, label: int, most: int) -> dict[int, Asking]:
        """The latest first."""
        merged = [label, *(old for old, new in self.merged.items() if new == label)]
        among = ",".join("?" * len(merged))
        return self._questions(f"label IN ({among}) ORDER BY verdict DESC LIMIT ?", *merged, most)

    def question(self, picture: str) -> Asking | None:
        return next(iter(self._questions("picture = ?", picture).values()), None)

    def count_waiting(self) -> int:
        query = f"SELECT count(*) FROM queue WHERE {_WAITS}"
        return int(self._connection.execute(query).fetchone()[0])

    def count_labels(self) -> list[tuple[int, int]]:
        query = f"SELECT label, count(*) FROM queue WHERE label > {NO_VERDICT} GROUP BY label"
        return self._connection.execute(query).fetchall()

    def review(self, name: str) -> Review:
        """A verdict holds for every upload of its picture, so it names none of them."""
        query = f"SELECT label, picture, judged FROM queue WHERE label > {SKIPPED}"
        rows = self._connection.execute(query)
        return Review(name, [Verdict("", self.name_of(label), *rest) for label, *rest in rows])

    def batches(self, name: str, source: int, gate: str, whole: bool) -> list[Batch]:
        """One for each day and rate of checks. With `whole`, each decision of any gate is a row.

        Otherwise only this gate's count, and those without a verdict are summed up, so that a long
        log takes little memory.
        """
        alone = "1" if whole else f"queue.label > {SKIPPED}"
        rows = self._connection.execute(
            f"""SELECT gate, date(time) AS day, spot_check, min(decisions.id) AS first,
                decisions.image, iif({alone}, picture, ''), class_index, accepted, asked, chance,
                drift, count(*), coalesce(decisions.p_correct, 1), coalesce(decisions.label, '')
            FROM decisions LEFT JOIN queue USING (picture) WHERE ? OR gate = ?
            GROUP BY gate, day, spot_check, iif({alone}, decisions.id, 0), class_index, accepted,
                asked, drift
            ORDER BY min(first) OVER (PARTITION BY gate, day, spot_check), first""",
            [whole, gate],
        )
        batches = []
        for (maker, day, rate), own in groupby(rows, lambda row: row[:3]):
            decided, drifts = [], dict[str, None]()
            for (
                _,
                _,
                _,
                number,
                image,
                picture,
                answer,
                accepted,
                asked,
                chance,
                drift,
                *more,
            ) in own:
                row = f"{image}#{number}", picture, answer, bool(accepted), asked, chance
                decided.append(Decided(*row, bool(drift), drift not in ("", UNTESTED), *more))
                drifts |= dict.fromkeys(drift.split(SEPARATOR))
            changes = [each for each in drifts if each not in ("", UNTESTED)]
            tested = None if list(drifts) == [UNTESTED] else changes
            identity = f"{name}/{maker}/{day}/{rate}"
            batches.append(
                Batch(f"{name}, {day}", identity, source, decided, tested, maker == gate)
            )
        return batches


@contextmanager
def open_log(folder: Path) -> Iterator[Log]:
    """Only to read it."""
    finished_kind(folder, LogManifest.kind())
    with open_to_read(folder / LEDGER) as connection:
        yield Log(folder, connection)


class _KeptFiles:
    def __init__(self, folder: Path, pictures: Sequence[str]) -> None:
        self._folder, self._pictures = folder.absolute(), pictures

    def __getitem__(self, row: int) -> Encoded:
        with open_log(self._folder) as log:
            content = log.file(self._pictures[row])
        if content is None:
            raise Unreadable("the log no longer holds it")
        return partial(decode, BytesIO(content))


def kept_images(folder: Path, rows: Sequence[Decided]) -> Images:
    """The pictures of these decisions, which must be ones that a person was asked about."""
    files = _KeptFiles(folder, [row.picture for row in rows])
    return replace(Images.numbered(files, len(rows), None), ids=[row.image for row in rows])
