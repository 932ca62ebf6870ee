"""A pool as its reviewers see it: its pictures for the review queue, and its progress in words."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from shaken._annotate.planner import PoolPlanner
from shaken._annotate.selection import ErrorCurve
from shaken._arrays import Array
from shaken._data.images import Picture, Unreadable, decoded
from shaken._data.sketches import picture_id
from shaken._errors import ShakenError
from shaken._labels.ledger import NO_CLASS_FITS, NO_LABEL
from shaken._report.queue import EXAMPLES_A_CLASS
from shaken._report.words import percent, series
from shaken._review.queue import FEWEST_IN_A_TAB, LiveQueue, ReviewItem, SentLabel, picture_address

_A_HANDFUL, _MOST_IN_A_TAB = 12, 240
_LITTLE_SAVED = 0.2  # of the open images
_LABELS_TO_TELL, _SHARE_TO_TELL = 400, 0.2
_LIMITS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3)
_FEWEST_CHECKS = 4  # over the limit


class PoolProgress(NamedTuple):
    left: int  # about so many questions, or 0 if that is not known
    text: str
    is_hopeless: bool = False


def progress_of(planner: PoolPlanner) -> PoolProgress:
    state, limit = planner.state, percent(planner.state.limit)
    is_open = int(state.is_open.sum())
    if planner.is_finished:
        rest = f" The model labels the other {is_open:,}, and at most {limit} of those are wrong."
        return PoolProgress(0, "All done." + (rest if is_open else " People labelled every image."))
    if state.is_certified:
        left = is_open - len(state.left_to_the_model())
        return PoolProgress(left, "The model is certified. It says nothing of these last images.")
    if state.ranking is None:
        if len(state.pool) < _FEWEST_CHECKS / state.limit:
            text = f"Checking a limit of {limit} takes all of so few images."
            return PoolProgress(is_open, text, is_hopeless=True)
        return PoolProgress(0, "The model learns once a first sample is labelled.")
    cost = state.plan().cost
    if state.attempt.is_open:
        text = "The model is being checked. A skipped picture counts as its error."
        return PoolProgress(cost, text)
    trained = state.ranking.round.trained
    has_learnt = trained >= min(_LABELS_TO_TELL, _SHARE_TO_TELL * len(state.pool))
    if cost < (1 - _LITTLE_SAVED) * is_open or not has_learnt:
        text = "The model is still learning, so fewer may be left than it seems."
        return PoolProgress(cost, text)
    costs = {each: state.plan(each).cost for each in _LIMITS if each > state.limit}
    better = [f"about {n:,} at {percent(each)}" for each, n in costs.items() if n < is_open / 2]
    text = f"So far the model saves little at a limit of {limit}, so people may label everything."
    if better:
        text += f" With another --max-error, fewer would be left: {series(better[:2])}."
    return PoolProgress(cost, text, is_hopeless=True)


class PoolReview:
    def __init__(self, planner: PoolPlanner, title: str) -> None:
        self._planner, self._state, self._pool = planner, planner.state, planner.pool
        self.ledger, self._title = planner.ledger, title

    def overview(self) -> LiveQueue:
        progress = progress_of(self._planner)
        return LiveQueue(
            title=self._title,
            classes=tuple(self.ledger.names.values()),
            examples=self._examples(),
            images=[],
            done=int(np.sum(self._labels != NO_LABEL)),
            left=progress.left,
            situation=progress.text,
            finished=self._planner.is_finished,
        )

    @property
    def _labels(self) -> Array:
        return self._state.labels[: len(self._pool)]

    def _examples(self) -> dict[str, list[str]]:
        """The first of each class, which were not chosen for being hard."""
        state, examples = self._state, dict[str, list[str]]()
        rows = state.usable[np.argsort(state.last_entry[state.usable])]
        labels = state.labels[rows]
        for label in np.unique(labels[labels != NO_CLASS_FITS]).tolist():
            own = rows[labels == label][:EXAMPLES_A_CLASS].tolist()
            addresses = (picture_address(row, self._pool.key(row)[1]) for row in own)
            examples[self.ledger.name_of(label)] = [f"{each}?small" for each in addresses]
        return examples

    def _items(self, rows: list[int], curve: ErrorCurve | None = None) -> list[ReviewItem]:
        """Without a `curve`, none is sure enough for the grid."""
        state, items = self._state, []
        asked, is_check, _ = state.in_the_attempt()
        checks, places = set(asked[is_check].tolist()), state.places(rows)
        for row in rows:
            labels, p_correct = [], 0.0
            if state.ranking is not None and (at := places.get(row)) is not None:
                labels = state.merged(state.ranking.choices[at]).tolist()
                p_correct = 1 - float(curve(state.ranking.margins[at])) if curve else 0.0
            names, key = list(dict.fromkeys(map(self.ledger.name_of, labels))), self._pool.key(row)
            answer = next(iter(labels), NO_LABEL)
            items.append(ReviewItem(row, *key, names, row in checks, answer, p_correct))
        return items

    def waiting(self, rows: Collection[int]) -> list[ReviewItem]:
        return self._items([row for row in self._planner.pending() if row in rows])

    def deal(self, held: int, taken: Collection[int]) -> list[ReviewItem]:
        planner = self._planner
        rows = [row for row in planner.pending() if row not in taken]
        if held + len(rows) < FEWEST_IN_A_TAB:
            rows += planner.ask(_MOST_IN_A_TAB if progress_of(planner).is_hopeless else _A_HANDFUL)
            if not held and not rows:  # the last questions, which another tab has too
                rows = planner.pending()[::-1][:_A_HANDFUL]
        if not rows or self._pool.sketches is None:  # by which a grid is sorted
            return self._items(rows)
        return self._items(rows, planner.state.error_curve())

    def looks(self, items: Sequence[ReviewItem]) -> Sequence[Array]:
        sketches = self._pool.sketches
        return [] if sketches is None else [sketches.values[item.row] for item in items]

    def counts(self) -> Iterable[tuple[int, int]]:
        return Counter(self._labels[self._labels != NO_LABEL].tolist()).items()

    def labelled(self, label: int, most: int) -> list[ReviewItem]:
        rows = np.flatnonzero(self._labels == label)
        return self._items(rows[np.argsort(-self._state.last_entry[rows])][:most].tolist())

    def record(self, sent: Sequence[SentLabel], labels: list[int], judged: list[str]) -> None:
        rows = []
        for each in sent:
            row = self._pool.row_named.get(each.image)
            if row is None or self._pool.key(row)[1] != each.picture:
                raise ShakenError(f"{each.image} is no longer that picture. Reload the page.")
            rows.append(row)
        self._state.record(rows, labels, judged)

    def change_class(self, old: str | None, name: str) -> None:
        if old is None:
            self._state.add_class(name)
        else:
            self.ledger.rename_class(old, name)

    def picture(self, row: int, picture: str, side: int) -> Picture | None:
        pool = self._pool
        with suppress(Unreadable):
            # If the file has changed, a label would go to the earlier picture.
            if row < len(pool) and picture == pool.key(row)[1] == picture_id(pool.images, row):
                return decoded(pool.images.source(row), side)
        return None
