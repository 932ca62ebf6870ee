"""A service's folder: its tables in the ledger, and its decisions read back as batches."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from io import BytesIO
from itertools import groupby
from pathlib import Path

from msgspec import Struct

from shaken._data.classes import SEPARATOR
from shaken._data.decode import decode
from shaken._data.images import Encoded, Images, Unreadable
from shaken._data.reviews import IN_A_GRID, Review, ReviewedLabel
from shaken._errors import ShakenError
from shaken._gate.acceptance import UNTESTED
from shaken._gate.monitor.batches import Batch, Decided
from shaken._gate.stored import StoredGate
from shaken._labels.ledger import LEDGER, NO_LABEL, SKIPPED, Ledger, open_to_read
from shaken._labels.table import RANDOM
from shaken._store.manifest import Manifest, finished_kind

# A check needs a look of its own, even if its picture was once confirmed in a grid.
WAITS = f"(label = {NO_LABEL} OR (drawn AND judged = '{IN_A_GRID}'))"
LOG_TABLES = f"""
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
    label INTEGER DEFAULT {NO_LABEL}, judged TEXT DEFAULT '', verdict INTEGER
);
CREATE INDEX IF NOT EXISTS waiting ON queue (drawn, id) WHERE {WAITS};
CREATE INDEX IF NOT EXISTS by_label ON queue (label, verdict);
CREATE TRIGGER IF NOT EXISTS latest_verdict AFTER INSERT ON verdicts BEGIN
    UPDATE queue SET label = NEW.label, judged = NEW.judged, verdict = NEW.id
    WHERE picture = NEW.picture;
END;
CREATE TABLE IF NOT EXISTS files (picture TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS members (
    picture TEXT, place INTEGER, member TEXT NOT NULL, PRIMARY KEY (picture, place)
);
CREATE TABLE IF NOT EXISTS drift (gate TEXT PRIMARY KEY, state BLOB NOT NULL);
"""
PICTURE_FILE = "SELECT content FROM files WHERE picture = ?"
# A group with one decision is logged as one picture, whose members have the files.
MEMBERS = "SELECT member FROM members WHERE picture = ? ORDER BY place"
COUNT_WAITING = f"SELECT count(*) FROM queue WHERE {WAITS}"


class LogIdentity(Struct, frozen=True):
    """Any gate may go on with a log."""


class LogManifest(Manifest[LogIdentity], frozen=True, kw_only=True, tag="log"):
    pass


def open_log(folder: Path) -> AbstractContextManager[Ledger]:
    """Only to read it, which its service may go on writing."""
    finished_kind(folder, LogManifest.kind())
    return open_to_read(folder / LEDGER)


def read_log(
    folder: Path, source: int, gate: StoredGate, to_learn: bool
) -> tuple[list[Batch], Review]:
    with open_log(folder) as ledger:
        batches = list(_batches(ledger, str(folder), source, gate.id, whole=to_learn))
        latest = {entry.picture: entry for entry in ledger.history()}
        checks = ledger.rows(f"SELECT picture FROM queue WHERE {WAITS} AND drawn")
        members: dict[str, list[str]] = {}
        if to_learn and gate.per_group:
            for picture, member in ledger.rows(
                "SELECT picture, member FROM members ORDER BY place"
            ):
                members.setdefault(picture, []).append(member)
    if not any(batch.is_own for batch in batches):
        raise ShakenError(f"{folder} holds no decisions of this gate. Name the one that served.")
    known = {row.picture for batch in batches for row in batch.rows}
    given = [each for each in latest.values() if each.picture in known and each.label > SKIPPED]
    table = ledger.table(sorted(given, key=lambda entry: entry.label))
    # A label holds for every upload of its picture, so it names none of them.
    reviewed_labels = list(
        map(partial(ReviewedLabel, ""), table.label, table.picture, table.judged)
    )
    waiting = {picture for (picture,) in checks}
    if members:
        of_groups = {each.picture: each for each in reviewed_labels}
        reviewed_labels = [
            of_groups[row.picture]._replace(image=member.image, picture=member.picture)
            for row in (row for batch in batches for row in batch.rows if row.picture in of_groups)
            for member in _members_of(row, members)
        ]
        waiting = {members.get(picture, [picture])[0] for picture in waiting}
        batches = [
            replace(batch, rows=[each for row in batch.rows for each in _members_of(row, members)])
            for batch in batches
        ]
    if to_learn:
        batches = list(_to_learn_from(batches, folder, waiting))
    return batches, Review(str(folder), reviewed_labels)


def _members_of(row: Decided, members: dict[str, list[str]]) -> Iterator[Decided]:
    for at, member in enumerate(members.get(row.picture, [row.picture])):
        yield row._replace(
            image=f"{at}-{row.image}", picture=member, images=int(not at), group=row.image
        )


def _batches(ledger: Ledger, name: str, source: int, gate: str, whole: bool) -> Iterator[Batch]:
    """One for each day and rate of checks. With `whole`, each decision of any gate is a row.

    Otherwise only this gate's count, and those without a label are summed up, so that a long
    log takes little memory.
    """
    alone = "1" if whole else f"queue.label > {SKIPPED}"
    rows = ledger.rows(
        f"""SELECT gate, date(time) AS day, spot_check, min(decisions.id) AS first, drift,
            -- the fields of `Decided`
            decisions.image || '#' || min(decisions.id), iif({alone}, picture, ''), class_index,
            accepted, asked, chance, drift != '', drift NOT IN ('', '{UNTESTED}'), count(*),
            coalesce(decisions.p_correct, 1), coalesce(decisions.label, '')
        FROM decisions LEFT JOIN queue USING (picture) WHERE ? OR gate = ?
        GROUP BY gate, day, spot_check, iif({alone}, decisions.id, 0), class_index, accepted,
            asked, drift
        ORDER BY min(first) OVER (PARTITION BY gate, day, spot_check), first""",
        whole,
        gate,
    )
    for (maker, day, rate), group in groupby(rows, lambda row: row[:3]):
        own = list(group)
        drifts = list(dict.fromkeys(each for row in own for each in row["drift"].split(SEPARATOR)))
        changes = [each for each in drifts if each not in ("", UNTESTED)]
        tested = None if drifts == [UNTESTED] else changes
        identity, decided = f"{name}/{maker}/{day}/{rate}", [Decided(*row[5:]) for row in own]
        yield Batch(f"{name}, {day}", identity, source, decided, tested, maker == gate)


def _to_learn_from(batches: Sequence[Batch], folder: Path, waiting: set[str]) -> Iterator[Batch]:
    """With their pictures and backlogs.

    A waiting check is no error, but those answered ahead of it may be the easy ones.
    """
    is_late = False
    for batch in batches:
        waits = [row.asked == RANDOM and row.picture in waiting for row in batch.rows]
        backlog = 0 if is_late else [*waits, True].index(True)
        is_late |= backlog < len(batch.rows)
        kept = [row for row in batch.rows if row.asked]
        images = Images.numbered(_KeptFiles(folder, [row.picture for row in kept]), len(kept), None)
        data = (replace(images, ids=[row.image for row in kept]),)
        yield replace(batch, backlog=backlog, data=data)


class _KeptFiles:
    def __init__(self, folder: Path, pictures: Sequence[str]) -> None:
        self._folder, self._pictures = folder.absolute(), pictures

    def __getitem__(self, row: int) -> Encoded:
        with open_log(self._folder) as ledger:
            content = ledger.value(PICTURE_FILE, self._pictures[row])
        if content is None:
            raise Unreadable("the log no longer holds it")
        return partial(decode, BytesIO(content))
