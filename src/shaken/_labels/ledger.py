"""People's labels on disk, for pools and logs. None is changed: a later one outranks it."""

import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from shaken._data.classes import Classes
from shaken._errors import ShakenError, explained
from shaken._labels.table import LabelTable
from shaken._store.tables import NONE

LEDGER = "ledger.sqlite"
# A stored label is the id of a class, or one of these.
NO_LABEL, SKIPPED, NO_CLASS_FITS = -2, -1, 0

_LONGEST_NAME = 200
# A commit outlasts a power cut. The defaults depend on the build, and don't sync a pool's folder
# once its journal is deleted, nor the drive's cache on macOS.
_DURABLE = "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON;"
_WITHOUT_LOCKS = "win32-none" if os.name == "nt" else "unix-none"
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


_ENTRY = ", ".join(Entry._fields)


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # without its extension
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise ShakenError(f"{path} is damaged ({error}). Restore it from a copy.") from error
        raise ShakenError(
            f"Could not open {path} ({error}). Check its permissions, and the space on its disk."
        ) from error


@contextmanager
def open_to_write(path: Path, more_tables: str) -> Iterator["Ledger"]:
    """A job keeps its own tables in the same file, so that one transaction can span them all."""
    with _opening(path):
        connection = sqlite3.connect(path, check_same_thread=False)
        connection.executescript(_DURABLE + _TABLES + more_tables)
        ledger = Ledger(path, connection)
    with closing(connection):
        yield ledger


@contextmanager
def open_to_read(path: Path) -> Iterator["Ledger"]:
    """For a ledger with a write-ahead log. It makes no file, so the volume may be read-only."""
    path = path.resolve()
    # SQLite keeps its locks in the -shm file, and would make one. If none is there, nobody writes.
    has_locks, ahead = Path(f"{path}-shm").exists(), Path(f"{path}-wal")
    if has_locks:
        options, setup = "", ""
    elif ahead.exists() and ahead.stat().st_size:  # its rows would be missed by `immutable`
        options, setup = f"&vfs={_WITHOUT_LOCKS}", "PRAGMA locking_mode = EXCLUSIVE"
    else:
        options, setup = "&immutable=1", ""
    address = f"{path.as_uri()}?mode=ro{options}"
    with _opening(path), closing(sqlite3.connect(address, uri=True)) as connection:
        written = path.stat().st_mtime_ns
        connection.execute(setup)
        try:
            yield Ledger(path, connection)
        finally:
            if not has_locks and path.stat().st_mtime_ns != written:
                raise ShakenError(f"A service began to write {path} while it was read. Try again.")


class Ledger:
    """Any thread may call it, and holds `lock` over several calls that belong together."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        connection.row_factory = sqlite3.Row
        self._path, self._connection, self.lock = path, connection, threading.RLock()
        self._read_classes()

    def rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self.lock:
            return self._connection.execute(query, values).fetchall()

    def value(self, query: str, *values: object) -> Any:
        """The first that the query finds, or None."""
        return next((row[0] for row in self.rows(query, *values)), None)

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """All or nothing, and on disk when it ends."""
        explaining = explained(f"Could not write {self._path}", "Free some space.")
        with self.lock, explaining, self._connection:
            yield self._connection

    def add(self, entries: Iterable[Entry]) -> None:
        with self.writing() as database:
            database.executemany(f"INSERT INTO verdicts ({_ENTRY}) VALUES (?,?,?,?,?,?,?)", entries)

    def history(self) -> list[Entry]:
        """The oldest first."""
        return [Entry(*row) for row in self.rows(f"SELECT {_ENTRY} FROM verdicts ORDER BY id")]

    def table(self, entries: Sequence[Entry]) -> LabelTable:
        """With the names that the classes have now."""
        as_stored = ("picture", "judged", "asked", "chance")
        return LabelTable.of(
            [each.image for each in entries],
            label=[self.name_of(each.label) for each in entries],
            **{name: [getattr(each, name) for each in entries] for name in as_stored},
        )

    def _read_classes(self) -> None:
        rows = self.rows("SELECT * FROM classes ORDER BY id")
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
        if name in (names := tuple(self.names.values())):  # other spellings are slow among many
            return int(list(self.names)[names.index(name)])
        if found := Classes(names).find([name]):
            return int(list(self.names)[found[name]])
        if name.casefold() == NONE:
            return NO_CLASS_FITS
        return self._former.get(name.casefold()) if formerly else None

    def merges_into(self, old: str, name: str) -> int | None:
        """The other class that has this name already, exactly or else but for the letter case."""
        name = _checked(name)
        if name.casefold() == NONE:
            return NO_CLASS_FITS
        alike = {
            own: number for number, own in self.names.items() if own.casefold() == name.casefold()
        }
        other = alike.get(name, next(iter(alike.values()), None))
        return None if other == self.find(old) else other

    def add_class(self, name: str) -> int:
        if _checked(name) in self.names.values():
            raise ShakenError(f"There is a class {name!r} already.")
        with self.writing() as database:
            added = database.execute("INSERT INTO classes (name) VALUES (?)", [_checked(name)])
        self._read_classes()
        return int(added.lastrowid or 0)

    def rename_class(self, old: str, name: str) -> None:
        """To the name of another class, which merges the two."""
        name = _checked(name)
        number, other = self.find(old), self.merges_into(old, name)
        if number not in self.names:
            raise ShakenError(f"There is no class {old!r} any more.")
        with self.writing() as database:
            if other is None:
                former = "INSERT INTO classes (name, merged_into) VALUES (?, ?)"
                database.execute(former, [self.names[number], number])
                database.execute("UPDATE classes SET name = ? WHERE id = ?", [name, number])
            else:
                merge = "UPDATE classes SET merged_into = ? WHERE ? IN (id, merged_into)"
                database.execute(merge, [other, number])
        self._read_classes()


def _checked(name: str) -> str:
    if not 0 < len(name.strip()) <= _LONGEST_NAME:
        raise ShakenError(f"A class needs a name of 1 to {_LONGEST_NAME} characters.")
    return name.strip()
