"""A campaign as the review page sees it. Each browser tab gets questions of its own."""

import threading
from collections import Counter

import numpy as np

from shaken._annotate.campaign import Campaign
from shaken._annotate.situation import Situation, situation_of
from shaken._data.verdicts import ALONE, IN_A_GRID
from shaken._errors import ShakenError
from shaken._page.queue import EXAMPLE_SIDE, EXAMPLES_A_CLASS, Queued, side_by_side, suit_a_grid
from shaken._review.hands import FEWEST_IN_HAND, LARGE_SIDE, Hand, Hands
from shaken._review.ledger import NO_CLASS_FITS, NO_VERDICT, SKIPPED
from shaken._review.server import EarlierVerdicts, LiveQueue, SentVerdict

_A_HANDFUL, _MOST_IN_HAND = 12, 240


class PoolDesk:
    def __init__(self, campaign: Campaign, title: str) -> None:
        self.lock, self.changed = threading.RLock(), threading.Event()
        self.last_seen = 0.0
        self._campaign, self.title = campaign, title
        self._hands = Hands()

    def queue(self, reviewer: str) -> LiveQueue:
        with self.lock:
            campaign, state = self._campaign, self._campaign.state
            situation = situation_of(campaign)
            hand = self._dealt(reviewer, situation)
            return LiveQueue(
                title=self.title,
                classes=tuple(campaign.ledger.names.values()),
                examples=self._examples(),
                images=self._queued(hand.in_grid),
                done=int(np.sum(state.labels[: len(state.pool)] != NO_VERDICT)),
                left=situation.left,
                situation=situation.text,
                finished=campaign.is_finished,
            )

    def _dealt(self, reviewer: str, situation: Situation) -> Hand:
        campaign, hand = self._campaign, self._hands.of(reviewer)
        self.last_seen = hand.seen
        pending = [] if campaign.is_finished else campaign.pending()
        hand.keep(set(pending), self._checks())
        held, taken = hand.in_grid, self._hands.taken(hand)
        rows = [row for row in pending if row not in taken]
        if len(held) + len(rows) < FEWEST_IN_HAND and not campaign.is_finished:
            rows += campaign.ask(_MOST_IN_HAND if situation.is_hopeless else _A_HANDFUL)
            if not held and not rows:  # the last questions, which another tab has too
                rows = campaign.pending()[::-1][:_A_HANDFUL]
        hand.in_grid |= self._sorted_into_views(rows)
        return hand

    def _checks(self) -> set[int]:
        rows, random, _ = self._campaign.state.in_the_attempt()
        return set(rows[random].tolist())

    def _sorted_into_views(self, rows: list[int]) -> dict[int, bool]:
        state = self._campaign.state
        if state.ranking is None or state.pool.sketches is None or not rows:
            return dict.fromkeys(rows, False)
        chances, chosen = np.zeros(len(state.answers)), np.array(rows)
        chances[state.ranked] = 1 - state.error_curve()(state.ranking.margins)
        answers = state.answers[chosen]
        grid = suit_a_grid(answers, chances[chosen], np.isin(chosen, list(self._checks())))
        looks = state.pool.sketches.values[chosen[grid]].astype(np.float32)
        sheets = chosen[grid][side_by_side(answers[grid], looks)]
        return dict.fromkeys(chosen[~grid].tolist(), False) | dict.fromkeys(sheets.tolist(), True)

    def _queued(self, in_grid: dict[int, bool]) -> list[Queued]:
        state, ledger = self._campaign.state, self._campaign.ledger
        choices: dict[int, list[str]] = {}
        for at in np.flatnonzero(np.isin(state.ranked, list(in_grid))):
            assert state.ranking is not None
            names = map(ledger.name_of, state.ranking.choices[at].tolist())
            choices[int(state.ranked[at])] = list(dict.fromkeys(names))
        return [
            Queued(*state.pool.key(row), choices.get(row, []), grid, url=self._address(row))
            for row, grid in in_grid.items()
        ]

    def _address(self, row: int) -> str:
        return f"pictures/{row}/{self._campaign.pool.key(row)[1] or 'unreadable'}"

    def _examples(self) -> dict[str, list[str]]:
        """The first of each class, which were not chosen for being hard."""
        state, examples = self._campaign.state, dict[str, list[str]]()
        rows = state.usable[np.argsort(state.last_verdict[state.usable])]
        labels = state.labels[rows]
        for label in np.unique(labels[labels != NO_CLASS_FITS]).tolist():
            own = rows[labels == label][:EXAMPLES_A_CLASS].tolist()
            examples[state.ledger.name_of(label)] = [f"{self._address(row)}?small" for row in own]
        return examples

    def record(self, verdicts: list[SentVerdict]) -> None:
        with self.lock:
            pool, rows = self._campaign.pool, []
            for verdict in verdicts:
                row = pool.row_named.get(verdict.image)
                if row is None or pool.key(row)[1] != verdict.picture:
                    raise ShakenError(
                        f"{verdict.image} is no longer that picture. Reload the page."
                    )
                rows.append(row)
            labels = [self._campaign.ledger.label_for(verdict.label) for verdict in verdicts]
            judged = [IN_A_GRID if verdict.judged == IN_A_GRID else ALONE for verdict in verdicts]
            self._campaign.record(rows, labels, judged)
        self.changed.set()

    def reviewed(self, label: str, count: int) -> EarlierVerdicts:
        with self.lock:
            state = self._campaign.state
            labels = state.labels[: len(state.pool)]
            counts = Counter(map(state.ledger.name_of, labels[labels != NO_VERDICT].tolist()))
            rows = np.flatnonzero(labels == (state.ledger.find(label) if label else SKIPPED))
            latest = rows[np.argsort(-state.last_verdict[rows])][:count]
            return EarlierVerdicts(
                list(counts.items()), self._queued(dict.fromkeys(latest.tolist(), False))
            )

    def change_class(self, old: str | None, name: str) -> None:
        with self.lock:
            if old is None and self._campaign.ledger.find(name.strip()) is not None:
                raise ShakenError(f"There is a class like {name!r} already.")
            if old is None:
                self._campaign.add_class(name)
            else:
                self._campaign.ledger.rename_class(old, name)
        self.changed.set()

    def jpeg(self, row: int, picture: str, small: bool) -> bytes | None:
        pool = self._campaign.pool
        if row >= len(pool) or pool.key(row)[1] != picture:
            return None
        return pool.jpeg(row, EXAMPLE_SIDE if small else LARGE_SIDE)
