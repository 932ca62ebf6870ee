"""A service as its reviewers see it: the pictures in its log, and how its gate is doing."""

import random
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import msgspec
import numpy as np

from shaken._arrays import Array
from shaken._data.decode import decode
from shaken._data.images import Picture, Unreadable
from shaken._data.sketches import shrunk, visible
from shaken._errors import ShakenError
from shaken._gate.gate import LiveGate
from shaken._gate.monitor.log import COUNT_WAITING, MEMBERS, PICTURE_FILE, WAITS
from shaken._gate.monitor.monitor import Monitoring, judged
from shaken._gate.monitor.promise import BROKEN, HOLDS, UNKNOWN
from shaken._gate.monitor.reading import read_reviewed
from shaken._gate.per_group import contact_sheet
from shaken._gate.queue import class_examples
from shaken._labels.ledger import NO_LABEL, Entry, Ledger
from shaken._labels.table import RANDOM
from shaken._report.page import BAD, DOUBTFUL, GOOD, NEUTRAL, Badge
from shaken._report.queue import EXAMPLE_SIDE
from shaken._report.words import percent
from shaken._review.queue import FEWEST_IN_A_TAB, LiveQueue, ReviewItem, SentLabel

_CHECKS_IN_A_TAB, _OTHERS_IN_A_TAB = 30, 120
_RECENT_IMAGES = 1000
_SHARE_OF_TIME_FOR_THE_PROMISE = 0.02
_PROMISES = {
    HOLDS: (Badge("Promise holds", GOOD), "holds"),
    BROKEN: (Badge("Promise broken", BAD), "is broken"),
    UNKNOWN: (Badge("Promise unknown", NEUTRAL), "is neither shown to hold nor broken yet"),
}


class LogReview:
    def __init__(self, ledger: Ledger, folder: Path, gate: LiveGate) -> None:
        self.ledger, self._folder = ledger, folder
        self.show(gate)

    def show(self, gate: LiveGate) -> None:
        """This gate's classes, examples and status."""
        with self.ledger.lock:
            for name in gate.stored.names:
                if name not in self.ledger.names.values():
                    self.ledger.add_class(name)
            self.gate, self._examples = gate, class_examples(gate.stored)
            self._monitoring: Monitoring | None = None
            self._judged_rows: tuple[int, ...] = (0, 0)
            self._due = 0.0

    def judge(self) -> None:
        """As `monitor` does. That reads the whole log, so the longer it is, the less often."""
        latest = "SELECT coalesce(max(id), 0) FROM {}"
        rows = tuple(self.ledger.value(latest.format(each)) for each in ("decisions", "verdicts"))
        if rows == self._judged_rows or (started := time.monotonic()) < self._due:
            return
        found, gate = None, self.gate.stored
        # Whatever goes wrong, the service goes on. `monitor` says why this log proves nothing.
        with suppress(Exception):
            found = Monitoring(judged(gate, read_reviewed(gate, [self._folder], None, None)))
        self._monitoring, self._judged_rows = found, rows
        self._due = started + (time.monotonic() - started) / _SHARE_OF_TIME_FOR_THE_PROMISE

    @property
    def promise(self) -> str:
        return UNKNOWN if (found := self._monitoring) is None else found.status

    def recent(self) -> tuple[int, float | None]:
        """How many of the latest images this gate has decided, and the share that it accepted."""
        latest = f"SELECT gate, accepted FROM decisions ORDER BY id DESC LIMIT {_RECENT_IMAGES}"
        query = f"SELECT count(*), avg(accepted) FROM ({latest}) WHERE gate = ?"
        images, coverage = self.ledger.rows(query, self.gate.stored.id)[0]
        return images, coverage

    def report(self) -> str | None:
        return None if (found := self._monitoring) is None else found.to_html()

    def overview(self) -> LiveQueue:
        gate, drift = self.gate.stored, self.gate.detector.state
        (badge, status), (images, coverage) = _PROMISES[self.promise], self.recent()
        if drift.lapsed and self.promise != BROKEN:
            badge = Badge("Drift", DOUBTFUL)
        did = f"accepted {percent(coverage)} of the latest {images:,} images"
        sentences = [
            f"Gate {gate.id} {did if images else 'has decided nothing yet'}.",
            f"Its promise that {gate.promise_in_words} {status}.",
            drift.message or "No drift was seen.",
        ]
        waiting = self.ledger.value(COUNT_WAITING)
        return LiveQueue(
            title=self._folder.absolute().name,
            classes=tuple(self.ledger.names.values()),
            examples=self._examples,
            images=[],
            done=sum(count for _, count in self.counts(by_model=False)),
            left=waiting,
            left_in_words=f"{waiting:,} waiting",
            badge=badge,
            situation=" ".join(sentences),
            has_report=self._monitoring is not None,
        )

    def _items(self, which: str, *values: object) -> list[ReviewItem]:
        items = []
        for row in self.ledger.rows(f"SELECT * FROM queue WHERE {which}", *values):
            label = self.ledger.merged.get(row["label"], row["label"])
            asked = msgspec.json.decode(row["choices"]), row["p_correct"], bool(row["drawn"])
            given = label, label, row["judged"]
            items.append(ReviewItem(row["id"], row["image"], row["picture"], *asked, *given))
        return items

    def waiting(self, rows: Collection[int], shown: Collection[int]) -> list[ReviewItem]:
        return self._items(f"{WAITS} AND id IN ({','.join('?' * len(rows))})", *rows)

    def deal(self, held: int, taken: Collection[int]) -> list[ReviewItem]:
        """Random images get their share of each tab, however long the others' queue is."""
        if held >= FEWEST_IN_A_TAB:
            return []
        dealt = []
        for drawn, most in ((True, _CHECKS_IN_A_TAB), (False, _OTHERS_IN_A_TAB)):
            which = f"{WAITS} AND drawn = ? ORDER BY id LIMIT ?"
            oldest = self._items(which, drawn, most + len(taken))
            dealt += [item for item in oldest if item.row not in taken][:most]
        return random.SystemRandom().sample(dealt, len(dealt))  # so that no check stands out

    def sketches(self, items: Sequence[ReviewItem]) -> Sequence[Array]:
        pictures = (self.picture(item.row, item.picture, EXAMPLE_SIDE) for item in items)
        return [shrunk(np.zeros((1, 1, 1), np.uint8) if p is None else p) for p in pictures]

    def counts(self, by_model: bool) -> Iterable[tuple[int, int]]:
        query = f"SELECT label, count(*) FROM queue WHERE label > {NO_LABEL} GROUP BY label"
        return [] if by_model else [(label, count) for label, count in self.ledger.rows(query)]

    def labelled(self, label: int, most: int, by_model: bool) -> list[ReviewItem]:
        merged = [label, *(old for old, new in self.ledger.merged.items() if new == label)]
        among = ",".join("?" * len(merged))
        which = f"label IN ({among}) ORDER BY verdict DESC LIMIT ?"
        return [] if by_model else self._items(which, *merged, most)

    def named(self, sent: Sequence[SentLabel]) -> list[ReviewItem]:
        items = []
        for each in sent:
            if not (found := self._items("picture = ?", each.picture)):
                raise ShakenError(f"{each.image} is not in this queue. Reload the page.")
            items += found
        return items

    def record(self, items: list[ReviewItem], labels: list[int], judged: list[str]) -> None:
        self.ledger.add(
            Entry(
                item.image, item.picture, label, how, RANDOM if item.is_check else "refused", 1, ""
            )
            for item, label, how in zip(items, labels, judged, strict=True)
        )

    def cost_of_a_new_class(self) -> str:
        return ""

    def change_class(self, old: str | None, name: str) -> None:
        if old in self.gate.stored.names:
            raise ShakenError(f"{old!r} is one of the gate's classes, which keep their names.")
        if old is None:
            self.ledger.add_class(name)
        else:
            self.ledger.rename_class(old, name)

    def picture(self, row: int, picture: str, side: int) -> Picture | None:
        members = [member for (member,) in self.ledger.rows(MEMBERS, picture)] or [picture]
        contents = [self.ledger.value(PICTURE_FILE, member) for member in members]
        with suppress(Unreadable):
            if read := [visible(decode(BytesIO(each), side)) for each in contents if each]:
                return contact_sheet(read, side)
        return None
