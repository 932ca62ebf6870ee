"""A service's log as the review queue sees it."""

import random
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from io import BytesIO

import msgspec
import numpy as np

from shaken._arrays import Array
from shaken._data.decode import decode
from shaken._data.images import Picture, Unreadable
from shaken._data.sketches import shrunk
from shaken._errors import ShakenError
from shaken._gate.gate import LiveGate
from shaken._gate.monitor.log import COUNT_WAITING, PICTURE_FILE, WAITS
from shaken._gate.queue import class_examples
from shaken._labels.ledger import NO_LABEL, Entry, Ledger
from shaken._labels.table import RANDOM
from shaken._report.queue import EXAMPLE_SIDE
from shaken._review.queue import FEWEST_IN_A_TAB, LiveQueue, ReviewItem, SentLabel

_CHECKS_IN_A_TAB, _OTHERS_IN_A_TAB = 30, 120


class LogReview:
    def __init__(self, ledger: Ledger, title: str, gate: LiveGate) -> None:
        self.ledger, self._title = ledger, title
        self.show(gate)

    def show(self, gate: LiveGate) -> None:
        """This gate's classes and examples."""
        with self.ledger.lock:
            for name in gate.stored.classes:
                if name not in self.ledger.names.values():
                    self.ledger.add_class(name)
            self._gate, self._examples = gate, class_examples(gate.stored)

    def overview(self) -> LiveQueue:
        return LiveQueue(
            title=self._title,
            classes=tuple(self.ledger.names.values()),
            examples=self._examples,
            images=[],
            done=sum(count for _, count in self.counts()),
            left=self.ledger.value(COUNT_WAITING),
            situation=self._gate.detector.state.message or "",
        )

    def _items(self, which: str, *values: object) -> list[ReviewItem]:
        query = f"SELECT id, image, picture, choices, drawn, p_correct FROM queue WHERE {which}"
        items = []
        for row, image, picture, stored, drawn, p_correct in self.ledger.rows(query, *values):
            choices = msgspec.json.decode(stored)
            answer = next(iter(choices), "")
            items.append(ReviewItem(row, image, picture, choices, bool(drawn), answer, p_correct))
        return items

    def waiting(self, rows: Collection[int]) -> list[ReviewItem]:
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

    def looks(self, items: Sequence[ReviewItem]) -> Sequence[Array]:
        pictures = (self.picture(item.row, item.picture, EXAMPLE_SIDE) for item in items)
        return [shrunk(np.zeros((1, 1, 1), np.uint8) if p is None else p) for p in pictures]

    def counts(self) -> Iterable[tuple[int, int]]:
        query = f"SELECT label, count(*) FROM queue WHERE label > {NO_LABEL} GROUP BY label"
        return [(label, count) for label, count in self.ledger.rows(query)]

    def labelled(self, label: int, most: int) -> list[ReviewItem]:
        merged = [label, *(old for old, new in self.ledger.merged.items() if new == label)]
        among = ",".join("?" * len(merged))
        return self._items(f"label IN ({among}) ORDER BY verdict DESC LIMIT ?", *merged, most)

    def record(self, sent: Sequence[SentLabel], labels: list[int], judged: list[str]) -> None:
        entries = []
        for each, label, how in zip(sent, labels, judged, strict=True):
            if not (found := self._items("picture = ?", each.picture)):
                raise ShakenError(f"{each.image} is not in this queue. Reload the page.")
            asked = RANDOM if found[0].is_check else "refused"
            entries.append(Entry(found[0].image, each.picture, label, how, asked, 1, ""))
        self.ledger.add(entries)

    def change_class(self, old: str | None, name: str) -> None:
        if old in self._gate.stored.classes:
            raise ShakenError(f"{old!r} is one of the gate's classes, which keep their names.")
        if old is None:
            self.ledger.add_class(name)
        else:
            self.ledger.rename_class(old, name)

    def picture(self, row: int, picture: str, side: int) -> Picture | None:
        content = self.ledger.value(PICTURE_FILE, picture)
        with suppress(Unreadable):
            return None if content is None else decode(BytesIO(content), side)
        return None
