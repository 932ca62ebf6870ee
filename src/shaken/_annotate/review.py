"""A pool as its reviewers see it: its pictures for the review queue, and its progress in words."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shaken._annotate.planner import PoolPlanner
from shaken._arrays import Array
from shaken._data.images import Picture
from shaken._errors import ShakenError
from shaken._gate.policy.policy import CHOICES
from shaken._labels.ledger import NO_CLASS_FITS, NO_LABEL, SKIPPED
from shaken._report.page import DOUBTFUL, GOOD, NEUTRAL, Badge
from shaken._report.queue import EXAMPLES_A_CLASS
from shaken._report.words import percent, series
from shaken._review.queue import FEWEST_IN_A_TAB, LiveQueue, ReviewItem, SentLabel, picture_address
from shaken._store.contents import REPORT

_A_HANDFUL, _SHARE_AT_ONCE, _MOST_IN_A_TAB = 12, 0.01, 240  # a share of the labels so far
_LITTLE_SAVED = 0.2  # of the open images
_LABELS_TO_TELL, _SHARE_TO_TELL = 400, 0.2
_LIMITS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3)


class PoolProgress(NamedTuple):
    badge: Badge
    left: int
    text: str
    wording: str = "about {:,} left"

    @property
    def saves_little(self) -> bool:
        return self.badge.tone == DOUBTFUL


def progress_of(planner: PoolPlanner) -> PoolProgress:
    state, limit = planner.state, percent(planner.state.limit)
    if planner.is_finished:
        return _at_the_end(planner)
    open_images = int(state.is_open.sum())
    left = open_images if state.ranking is None else planner.labels_left()
    if state.is_certified:
        text = "The model is certified, but it has no answer for these last images."
        return PoolProgress(Badge("Certified", GOOD), left, text, "{:,} left")
    if state.attempt.is_open and left < (1 - _LITTLE_SAVED) * open_images:
        text = "The model is being checked on random pictures. A skip counts as its error."
        return PoolProgress(Badge("Checking", NEUTRAL), left, text)
    at_most = "at most {:,} left"
    if planner.is_training and not state.attempt.is_open:
        text = "A model is training. Pause until it is ready, and you will need fewer labels."
        wording = at_most if state.ranking is None else "about {:,} left after the training"
        return PoolProgress(Badge("Training", NEUTRAL), left, text, wording)
    if state.ranking is None:
        if (fewest := planner.best_case(state.limit)) <= len(state.pool) / 2:
            text = f"A model starts to learn once {planner.first_size:,} images are labelled."
            return PoolProgress(Badge("First sample", NEUTRAL), left, text, at_most)
        text = (
            f"These are few images for a limit of {limit}. Even with a good model, people label "
            f"about {fewest:,} of the {len(state.pool):,}."
        )
        costs = {each: planner.best_case(each) for each in _LIMITS if each > state.limit}
        text += _other_limits(costs, len(state.pool))
        return PoolProgress(Badge("Small pool", DOUBTFUL), left, text, at_most)
    enough = min(_LABELS_TO_TELL, _SHARE_TO_TELL * len(state.pool))
    # A table's forecast rests on nothing until some of its answers have been judged.
    has_learnt = (state.ranking.round.trained if planner.learns else state.entries) >= enough
    if left < (1 - _LITTLE_SAVED) * open_images or not has_learnt:
        text = "The model is still learning, so fewer may be left than it seems."
        text = text if planner.learns else "The least confident rows come first."
        return PoolProgress(Badge("Learning", NEUTRAL), left, text)
    text = f"So far the model saves little at a limit of {limit}, so people may label everything."
    costs = {each: planner.labels_left(each) for each in _LIMITS if each > state.limit}
    text += _other_limits(costs, open_images)
    return PoolProgress(Badge("Saves little", DOUBTFUL), left, text)


def _other_limits(costs: dict[float, int], images: int) -> str:
    better = [f"{n:,} at {percent(limit)}" for limit, n in costs.items() if n < images / 2]
    return f" Another --max-error takes fewer: about {series(better[:2])}." if better else ""


def _at_the_end(planner: PoolPlanner) -> PoolProgress:
    state = planner.state
    if planner.written != state.version:
        when = "once the training has ended" if planner.is_training else "now"
        text = f"No more labels are needed. labels.csv is written {when}."
        return PoolProgress(Badge("Saving", NEUTRAL), 0, text, "none left")
    by_model, skipped = state.is_open.sum(), np.sum(state.labels[: len(state.pool)] == SKIPPED)
    text = "All done, and labels.csv is written. " + (
        f"The model labelled the other {by_model:,}. With 95% confidence, at most "
        f"{percent(state.limit)} of those are wrong."
        if by_model
        else "People saw every image."
    )
    if skipped:
        text += f" Skipped, and so without a label: {skipped:,}. You find them under Reviewed."
    badge = Badge("Certified", GOOD) if by_model else Badge("Done", GOOD)
    return PoolProgress(badge, 0, text, "none left")


class PoolReview:
    def __init__(self, planner: PoolPlanner, title: str, folder: Path) -> None:
        self._planner, self._state, self._pool = planner, planner.state, planner.pool
        self.ledger, self._title, self._report = planner.ledger, title, folder / REPORT

    def overview(self) -> LiveQueue:
        planner, progress = self._planner, progress_of(self._planner)
        is_withdrawn = planner.written is not None and not planner.is_finished
        again = "After that change, labels.csv is set aside until more labels are given. "
        return LiveQueue(
            title=self._title,
            classes=tuple(self.ledger.names.values()),
            examples=self._examples(),
            images=[],
            done=int(np.sum(self._labels(by_model=False) != NO_LABEL)),
            left=progress.left,
            left_in_words=progress.wording.format(progress.left),
            badge=progress.badge,
            situation=(again if is_withdrawn else "") + progress.text,
            by_model=int(np.sum(self._labels(by_model=True) != NO_LABEL)),
            has_report=planner.is_finished and planner.written is not None,
            finished=planner.is_finished and planner.written == self._state.version,
        )

    def _labels(self, by_model: bool) -> Array:
        """The model's are shown only at the end, since any of them may be drawn as a check."""
        state, labels = self._state, self._state.labels
        if by_model:
            labels = np.where(state.is_open & self._planner.is_finished, state.answers, NO_LABEL)
        return labels[: len(self._pool)]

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

    def _items(self, rows: list[int]) -> list[ReviewItem]:
        state, items = self._state, []
        asked, is_check, _ = state.in_the_attempt
        checks, places = set(asked[is_check].tolist()), state.places(rows)
        labels, reviews = state.labels, state.reviews
        for row in rows:
            choices, p_correct = [], 0.0
            if state.ranking is not None and (at := places.get(row)) is not None:
                # A coarser class among the candidates would give the model's answer away.
                is_coarse = state.ranks.is_coarse(own := state.ranking.choices[at])
                choices = list(dict.fromkeys(map(self.ledger.name_of, own[~is_coarse][:CHOICES])))
                if self._pool.sketches is not None and not is_coarse[0]:  # or there is no grid
                    p_correct = 1 - float(state.chances[at])
            given = int(labels[row]), int(reviews[row]), state.last_review(row).judged
            image, picture = self._pool.key(row)
            items.append(ReviewItem(row, image, picture, choices, p_correct, row in checks, *given))
        return items

    def waiting(self, rows: Collection[int], shown: Collection[int]) -> list[ReviewItem]:
        if self._planner.is_finished:
            return []
        state, is_open = self._state, self._state.is_open
        # A new model asks other questions, but nothing changes under a reviewer's hand.
        earlier = [row for row in shown if row in state.last_question and is_open[row]]
        return self._items([row for row in {*self._planner.pending(), *earlier} if row in rows])

    def deal(self, held: int, taken: Collection[int]) -> list[ReviewItem]:
        planner = self._planner
        rows = [row for row in planner.pending() if row not in taken]
        if held + len(rows) < FEWEST_IN_A_TAB and not planner.is_finished:
            most = max(_A_HANDFUL, int(_SHARE_AT_ONCE * self._state.entries))
            if self._state.ranking is not None and progress_of(planner).saves_little:
                most = planner.round_size(len(self._state.usable))  # for grids
            rows += [row for row in planner.ask(min(most, _MOST_IN_A_TAB)) if row not in taken]
        return self._items(rows)

    def sketches(self, items: Sequence[ReviewItem]) -> Sequence[Array]:
        sketches = self._pool.sketches
        return [] if sketches is None else [sketches.values[item.row] for item in items]

    def counts(self, by_model: bool) -> Iterable[tuple[int, int]]:
        labels = self._labels(by_model)
        return Counter(labels[labels != NO_LABEL].tolist()).items()

    def labelled(self, label: int, most: int, by_model: bool) -> list[ReviewItem]:
        state = self._state
        order = state.least_sure_first() if by_model else np.argsort(-state.last_entry)
        order = order[order < len(self._pool)]
        return self._items(order[self._labels(by_model)[order] == label][:most].tolist())

    def named(self, sent: Sequence[SentLabel]) -> list[ReviewItem]:
        rows = []
        for each in sent:
            row = self._pool.row_named.get(each.image)
            if row is None or self._pool.key(row)[1] != each.picture:
                raise ShakenError(f"{each.image} is no longer that picture. Reload the page.")
            rows.append(row)
        return self._items(rows)

    def record(self, items: list[ReviewItem], labels: list[int], judged: list[str]) -> None:
        self._state.record([item.row for item in items], labels, judged)

    def cost_of_a_new_class(self) -> str:
        if self._state.ranks or not self._state.attempt.is_open or not self._state.is_open.any():
            return ""
        warning = "The checks were judged without this class, so the model must be checked again."
        if self._planner.is_finished:
            warning += " Until then labels.csv is set aside, and there is no report."
        return warning

    def change_class(self, old: str | None, name: str) -> None:
        if self._state.ranks:
            raise ShakenError("The classes are the taxonomy's. Change it, and run this again.")
        self._state.change_class(old, name)

    def picture(self, row: int, picture: str, side: int) -> Picture | None:
        is_there = row < len(self._pool) and picture == self._pool.key(row)[1]
        return self._pool.picture(row, side) if is_there else None

    def report(self) -> str | None:
        with suppress(FileNotFoundError):
            return self._report.read_text("utf-8")
        return None
