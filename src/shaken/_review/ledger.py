"""People's verdicts on disk. None is ever changed: a later one on the same picture outranks it."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from shaken._data.classes import Classes
from shaken._errors import ShakenError, explained
from shaken._store.tables import NONE

LEDGER = "ledger.sqlite"
# A verdict's label is the id of a class, or one of these.
NO_VERDICT, SKIPPED, NO_CLASS_FITS = -2, -1, 0

_LONGEST_NAME = 200
_TABLES = """
CREATE TABLE IF NOT EXISTS classes (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL, merged_into INTEGER
);
CREATE TABLE IF NOT EXISTS verdicts (
    id INTEGER PRIMARY KEY, time TEXT DEFAULT CURRENT_TIMESTAMP,
    image TEXT NOT NULL, picture TEXT NOT NULL, label INTEGER NOT NULL,
    judged TEXT NOT NULL, asked TEXT NOT NULL, chance REAL NOT NULL, batch TEXT NOT NULL
);
"""


class Entry(NamedTuple):
    image: str
    picture: str
    label: int
    judged: str
    asked: str
    chance: float
    batch: str


class Ledger:
    """Its caller keeps threads apart."""

    def __init__(self, path: Path, more_tables: str = "") -> None:
        self._path = path
        with explained(
            f"{path} is damaged, or can't be written", "Restore it, or free some space."
        ):
            self._connection = sqlite3.connect(path, check_same_thread=False)
            self._connection.executescript(_TABLES + more_tables)
            self._read_classes()

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """All or nothing, and on disk when it ends."""
        with explained(f"Could not write {self._path}", "Free some space."), self._connection:
            yield self._connection

    def add(self, entries: Iterable[Entry]) -> None:
        columns = ", ".join(Entry._fields)
        with self._writing() as database:
            database.executemany(
                f"INSERT INTO verdicts ({columns}) VALUES (?,?,?,?,?,?,?)", entries
            )

    def entries(self) -> list[Entry]:
        """The oldest first."""
        rows = self._connection.execute(
            f"SELECT {', '.join(Entry._fields)} FROM verdicts ORDER BY id"
        )
        return [Entry(*row) for row in rows]

    def _read_classes(self) -> None:
        rows = self._connection.execute("SELECT * FROM classes ORDER BY id").fetchall()
        self.names = {number: name for number, name, merged in rows if merged is None}
        self.merged = {number: merged for number, _, merged in rows if merged is not None}
        # A command or a table may still use a name that the page has changed.
        self._former = {
            name.casefold(): self.merged.get(number, number) for number, name, _ in rows
        }

    def name_of(self, label: int) -> str:
        label = self.merged.get(label, label)
        return NONE if label == NO_CLASS_FITS else self.names.get(label, "")

    def find(self, name: str, formerly: bool = False) -> int | None:
        """In any spelling that is unambiguous."""
        if found := Classes(tuple(self.names.values())).find([name]):
            return int(list(self.names)[found[name]])
        if name.casefold() == NONE:
            return NO_CLASS_FITS
        return self._former.get(name.casefold()) if formerly else None

    def label_for(self, name: str | None) -> int:
        """Of what the page sends: "" skips a picture, and None takes its verdict back."""
        if not name:
            return NO_VERDICT if name is None else SKIPPED
        if (label := self.find(name, formerly=True)) is None:
            raise ShakenError(f"There is no class {name!r}. Add it under Classes.")
        return label

    def _spelt_alike(self, name: str) -> int | None:
        """Exactly, or else but for the letter case."""
        if name.casefold() == NONE:
            return NO_CLASS_FITS
        alike = {
            own: number for number, own in self.names.items() if own.casefold() == name.casefold()
        }
        return alike.get(name, next(iter(alike.values()), None))

    def add_class(self, name: str) -> int:
        if _checked(name) in self.names.values():
            raise ShakenError(f"There is a class {name!r} already.")
        with self._writing() as database:
            added = database.execute("INSERT INTO classes (name) VALUES (?)", [_checked(name)])
        self._read_classes()
        return int(added.lastrowid or 0)

    def rename_class(self, old: str, name: str) -> None:
        """To the name of another class, which merges the two."""
        number, other = self.find(old), self._spelt_alike(_checked(name))
        if number not in self.names:
            raise ShakenError(f"There is no class {old!r} any more.")
        with self._writing() as database:
            if other is None or other == number:
                former = "INSERT INTO classes (name, merged_into) VALUES (?, ?)"
                database.execute(former, [self.names[number], number])
                database.execute(
                    "UPDATE classes SET name = ? WHERE id = ?", [_checked(name), number]
                )
            else:
                merge = "UPDATE classes SET merged_into = ? WHERE ? IN (id, merged_into)"
                database.execute(merge, [other, number])
        self._read_classes()


def _checked(name: str) -> str:
    if not 0 < len(name.strip()) <= _LONGEST_NAME:
        raise ShakenError(f"A class needs a name of 1 to {_LONGEST_NAME} characters.")
    return name.strip()
