"""A service's log as the review page sees it."""

import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO

import numpy as np

from shaken._data.decode import decode
from shaken._data.images import Picture, Unreadable
from shaken._data.sketches import shrunk
from shaken._data.thumbnails import thumbnail
from shaken._data.verdicts import ALONE, IN_A_GRID
from shaken._errors import ShakenError
from shaken._gate.gate import Gate
from shaken._gate.queue import class_examples
from shaken._labels.table import RANDOM
from shaken._page.queue import EXAMPLE_SIDE, Queued, side_by_side, suit_a_grid
from shaken._review.hands import FEWEST_IN_HAND, LARGE_SIDE, Hand, Hands
from shaken._review.ledger import SKIPPED, Entry
from shaken._review.log import Asking, Log
from shaken._review.server import EarlierVerdicts, LiveQueue, SentVerdict

_CHECKS_IN_HAND, _OTHERS_IN_HAND = 30, 120


class LogDesk:
    def __init__(self, log: Log, title: str, gate: Gate) -> None:
        self.lock, self.log = threading.RLock(), log
        self._title, self._hands = title, Hands()
        self.show(gate)

    def show(self, gate: Gate) -> None:
        """This gate's classes and examples."""
        with self.lock:
            for name in gate.classes:
                if name not in self.log.names.values():
                    self.log.add_class(name)
            self._gate, self._examples = gate, class_examples(gate._contents)

    def queue(self, reviewer: str) -> LiveQueue:
        with self.lock:
            hand = self._hands.of(reviewer)
            held = self.log.still_waiting(list(hand.in_grid))
            hand.keep(held, {number for number, each in held.items() if each.drawn})
            if len(held) < FEWEST_IN_HAND:
                held |= self._deal(hand)
            left = self.log.count_waiting()
            idle = (
                "Other reviewers have the pictures that are left."
                if left
                else "No picture is waiting."
            )
            return LiveQueue(
                title=self._title,
                classes=tuple(self.log.names.values()),
                examples=self._examples,
                images=[_queued(row, held[row], grid) for row, grid in hand.in_grid.items()],
                done=sum(count for _, count in self.log.count_labels()),
                left=left,
                situation=self._gate.drift.message or ("" if hand.in_grid else idle),
                finished=False,
            )

    def _deal(self, hand: Hand) -> dict[int, Asking]:
        """Random images get their share of each hand, however long the others' queue is."""
        taken, dealt = self._hands.taken(hand), dict[int, Asking]()
        for drawn, most in ((True, _CHECKS_IN_HAND), (False, _OTHERS_IN_HAND)):
            waiting = self.log.waiting(drawn, most + len(taken))
            dealt |= dict([each for each in waiting.items() if each[0] not in taken][:most])
        if dealt:
            hand.in_grid |= self._sorted_into_views(dealt)
        return dealt

    def _sorted_into_views(self, questions: Mapping[int, Asking]) -> dict[int, bool]:
        rows, asked = np.array(sorted(questions)), [questions[row] for row in sorted(questions)]
        answers = np.array([next(iter(each.choices), "") for each in asked])
        checks = np.array([each.drawn for each in asked])
        grid = suit_a_grid(answers, np.array([each.p_correct for each in asked]), checks)
        pictures = (self._picture(asked[at].picture, EXAMPLE_SIDE) for at in np.flatnonzero(grid))
        looks = [shrunk(np.zeros((1, 1, 1), np.uint8) if p is None else p) for p in pictures]
        sheets = rows[grid][side_by_side(answers[grid], np.array(looks, np.float32))]
        singles = np.random.default_rng().permutation(rows[~grid])  # so that no check stands out
        return dict.fromkeys(singles.tolist(), False) | dict.fromkeys(sheets.tolist(), True)

    def record(self, verdicts: list[SentVerdict]) -> None:
        with self.lock:
            entries = []
            for verdict in verdicts:
                if (question := self.log.question(verdict.picture)) is None:
                    raise ShakenError(f"{verdict.image} is not in this queue. Reload the page.")
                label = self.log.label_for(verdict.label)
                judged = IN_A_GRID if verdict.judged == IN_A_GRID else ALONE
                asked = RANDOM if question.drawn else "refused"
                entries.append(Entry(question.image, question.picture, label, judged, asked, 1, ""))
            self.log.add(entries)

    def reviewed(self, label: str, count: int) -> EarlierVerdicts:
        with self.lock:
            counts = Counter[str]()
            for each, pictures in self.log.count_labels():
                counts[self.log.name_of(each)] += pictures
            number = self.log.find(label) if label else SKIPPED
            latest = {} if number is None else self.log.labelled(number, max(count, 0))
            shown = [_queued(row, question, False) for row, question in latest.items()]
            return EarlierVerdicts(list(counts.items()), shown)

    def change_class(self, old: str | None, name: str) -> None:
        with self.lock:
            if old in self._gate.classes:
                raise ShakenError(f"{old!r} is one of the gate's classes, which keep their names.")
            if old is not None:
                self.log.rename_class(old, name)
            elif self.log.find(name.strip()) is None:
                self.log.add_class(name)
            else:
                raise ShakenError(f"There is a class like {name!r} already.")

    def jpeg(self, row: int, picture: str, small: bool) -> bytes | None:
        side = EXAMPLE_SIDE if small else LARGE_SIDE
        found = self._picture(picture, side)
        return None if found is None else thumbnail(found, side)

    def _picture(self, picture: str, side: int) -> Picture | None:
        with self.lock:
            content = self.log.file(picture)
        with suppress(Unreadable):
            return None if content is None else decode(BytesIO(content), side)
        return None


def _queued(row: int, question: Asking, in_grid: bool) -> Queued:
    address = f"pictures/{row}/{question.picture}"
    return Queued(question.image, question.picture, question.choices, in_grid, url=address)
