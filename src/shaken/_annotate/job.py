"""Asks, trains and checks until a pool is done, with people at the page or with stand-ins."""

import os
import sys
import time
import webbrowser
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shaken._annotate.answers import Answerer, Answers, SavedAnswers
from shaken._annotate.planner import PoolPlanner
from shaken._annotate.result import (
    LABELS,
    MODEL,
    Annotation,
    annotation_of,
    withdraw_pool_files,
    write_pool_files,
)
from shaken._annotate.review import PoolReview, progress_of
from shaken._annotate.selection import question_order
from shaken._annotate.state import IMPORTED, PoolState, Ranking, Round
from shaken._arrays import Array
from shaken._data.images import Unreadable, name_unreadable
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, listed, warn
from shaken._gate.policy.policy import CHOICES
from shaken._labels.ledger import NO_LABEL, SKIPPED
from shaken._progress import say
from shaken._review.queue import ReviewQueue, SentLabel, Tab
from shaken._review.server import serving

if TYPE_CHECKING:
    from shaken._models.classifier import Classifier

Reviewer = Callable[[list[str]], list[str]]  # images' names -> their labels, or "" for a skip

_SECONDS_WITHOUT_A_PAGE = 15  # after which a finished pool's server stops
_ALL_DONE = "All done. To end the command, close the page or press Ctrl-C."


@dataclass
class PoolJob:
    """Reads and trains in the caller's thread. It holds the ledger's lock only for moments."""

    planner: PoolPlanner
    model: "Classifier | SavedAnswers | None"
    title: str
    folder: Path
    run: RunOptions
    stated: list[str]  # the classes
    known: dict[str, str]  # labels, by image
    _result: Annotation | None = None  # while the pool is finished, and its files are written
    _warned_of: set[str] = field(default_factory=set)

    @cached_property
    def _queue(self) -> ReviewQueue:
        return ReviewQueue(PoolReview(self.planner, self.title, self.folder))

    def with_answers(self, reviewer: Reviewer) -> Annotation:
        """The reviewer works the same queue as a browser tab does."""
        state, ledger = self.planner.state, self.planner.ledger

        def labels_of(names: list[str]) -> list[int]:
            return as_labels(reviewer(names) if names else [], state, self.stated)

        def review(result: Annotation | None) -> bool:
            if result is not None:
                return False
            # Not in the order of the grid, which is that of the model's answers.
            images = sorted(self._queue.pictures_for(Tab()), key=lambda each: each.picture)
            labels = map(ledger.name_of, labels_of([each.image for each in images]))
            sent = zip(images, labels, strict=True)
            self._queue.record([SentLabel(each.image, each.picture, y) for each, y in sent])
            return True

        self._read()
        skipped = np.flatnonzero(state.labels[: len(state.pool)] == SKIPPED).tolist()
        labels = labels_of([state.pool.images.ids[row] for row in skipped])
        known = {row: label for row, label in zip(skipped, labels, strict=True) if label != SKIPPED}
        state.record(list(known), list(known.values()))
        return self._work(review)

    def with_a_page(self, host: str, port: int | None) -> Annotation:
        """Once all is done, it serves on while a page is open, so that people can correct."""
        queue, announced = self._queue, None

        def wait(result: Annotation | None) -> bool:
            nonlocal announced
            if result is not None and announced is None:
                queue.last_seen = time.monotonic()
                say(_ALL_DONE, self.run.progress)
            is_busy = result is None and len(self._answerer.prepare(1))
            announced, has_changed = result, queue.changed.wait(0 if is_busy else 1)
            queue.changed.clear()
            is_watched = time.monotonic() - queue.last_seen < _SECONDS_WITHOUT_A_PAGE
            return result is None or has_changed or is_watched

        if not self.planner.state.entries:  # later, pictures may have been renamed
            self._take_known_labels()
        with serving(queue.routes(), host, port) as address:
            print(f"Label the images at {address}", file=sys.stderr, flush=True)
            if sys.stderr.isatty() and (sys.platform != "linux" or "DISPLAY" in os.environ):
                webbrowser.open(address)
            self._read()
            return self._work(wait)

    def _work(self, review: Callable[[Annotation | None], bool]) -> Annotation:
        """`review` returns when there may be new labels. Given a result, it may say to stop."""
        if self.planner.learns:
            self._tell_progress()
        try:
            while True:
                self._update_files()
                if not self._train_if_due() and not review(self._result):
                    break
        except KeyboardInterrupt:
            if self._result is not None:  # a last correction may be yet to be written
                self._update_files()
            if self._result is None:
                raise
        assert self._result is not None
        return self._result

    def _tell_progress(self) -> None:
        with self.planner.ledger.lock:
            progress, left = progress_of(self.planner), not self.planner.is_finished
        if progress.saves_little and progress.badge.words not in self._warned_of:
            self._warned_of.add(progress.badge.words)
            warn(progress.text)
        elif left:
            figure = progress.wording.format(progress.left).capitalize()
            say(f"{figure}. {progress.text}", self.run.progress)

    def _read(self) -> None:
        self.planner.read(self.run.progress)
        with self.planner.ledger.lock:
            self._take_known_labels()
        pool, unreadable = self.planner.pool, self.planner.pool.unreadable()
        if unreadable and self.run.strict:
            row = min(unreadable)
            raise Unreadable(unreadable[row]).stops(pool.images.ids[row])
        name_unreadable(pool.images, unreadable)
        if self.planner.state.ranking is None:
            self._answerer.prepare(0)  # so that a fault shows before much is labelled

    def _take_known_labels(self) -> None:
        """A label from the page stays, unless the file's own label has changed since."""
        state = self.planner.state
        known = {state.pool.row_named[name]: label for name, label in self.known.items() if label}
        rows = np.array(list(known), int)
        labels = np.array(as_labels(list(known.values()), state, self.stated), int)
        before = state.merged(state.imported[rows])
        is_new = np.where(before == NO_LABEL, state.labels[rows] <= SKIPPED, before != labels)
        state.record(rows[is_new].tolist(), labels[is_new].tolist(), [IMPORTED] * is_new.sum())

    @cached_property
    def _answerer(self) -> Answerer:
        if isinstance(self.model, SavedAnswers) and not self.planner.learns:
            return self.model
        from shaken._annotate.learning import PoolLearning  # only learning needs torch

        return PoolLearning(self.planner, self.model, self.folder / MODEL, self.run)

    def _train_if_due(self) -> bool:
        with self.planner.ledger.lock:
            if not self.planner.needs_training():
                return False
            self.planner.begin_training()
        self._train()
        self.planner.is_training = False
        self._tell_progress()
        return True

    def _train(self) -> None:
        planner, state = self.planner, self.planner.state
        with planner.ledger.lock:
            entries, trained = state.entries, len(state.usable)
        ranking, rows = self._ranked(self._answerer.answer(), trained, entries)
        with planner.ledger.lock:
            if not planner.prefers(ranking, rows):
                return
            # Wherever this is interrupted, no certificate is left beside another model.
            state.close_attempt()
        self._answerer.save()
        with planner.ledger.lock:
            planner.adopt(ranking, rows)

    def _ranked(self, found: Answers, trained: int, entries: int) -> tuple[Ranking, Array]:
        """In the order in which to ask, and each at the rank at which it is safe."""
        state, choices, margins = self.planner.state, found.choices, found.margins
        if state.ranks:
            with state.ledger.lock:
                curves = state.error_curves
            choices, margins = state.ranks.placed(
                choices, found.probabilities, found.log_odds, curves, state.limit
            )
        order = question_order(margins, found.features, self.planner.round_size(trained))
        made = Round(
            number=1 + (state.ranking.round.number if state.ranking else 0),
            learner=found.learner,
            trained=trained,
            entries=entries,
            classes=found.classes.tolist(),
            keys=[state.pool.key(row) for row in found.rows[order].tolist()],
            is_partial=found.is_partial,
            taxonomy=state.ranks.fingerprint,
        )
        margins = margins[order].astype(np.float32)
        return Ranking(made, choices[order, : CHOICES + 1], margins), found.rows[order]

    def _update_files(self) -> None:
        """They are withdrawn while there is work, which a correction or a file can bring back."""
        planner, state = self.planner, self.planner.state
        with planner.ledger.lock:
            if planner.written == state.version:
                return
            is_finished, is_certified = planner.is_finished, state.is_certified
        if is_finished and is_certified and not (self.folder / LABELS).exists():
            self._answerer.require_peoples_judgement()
        if is_finished and planner.pool.notices_changed_files():
            vars(self).pop("_answerer", None)  # with what it has kept of them
            self._read()
        with planner.ledger.lock:
            version = state.version
            result = annotation_of(state, self.title) if planner.is_finished else None
        if result is None:
            withdraw_pool_files(self.folder)
        else:
            write_pool_files(self.folder, result, state)
            planner.written = version
        self._result = result


def as_labels(names: Sequence[str], state: PoolState, stated: Sequence[str]) -> list[int]:
    """A name that is new becomes a class. `stated` are the classes that the user gave in order."""
    ledger, found, added = state.ledger, {"": SKIPPED}, []
    meant = {name: _meant(name, stated) for name in dict.fromkeys(filter(None, names))}
    for name, own in meant.items():
        label = ledger.find(own, formerly=True)
        if label is None:
            state.ranks.refuse_a_new_class(own)
            label = ledger.add_class(own)
            added.append(own)
        elif not stated and ledger.name_of(label) != own and ledger.find(own):
            raise ShakenError(
                f"The labels have both {ledger.name_of(label)!r} and {own!r}. Say with --classes "
                "whether those are one class or two."
            )
        found[name] = label
    if added and stated:
        warn(f"The labels name {listed(added)}, which --classes lacks. They become classes too.")
    return [found[name] for name in names]


def _meant(name: str, stated: Sequence[str]) -> str:
    """A number is a position, unless classes are named by numbers."""
    if not name.isdecimal() or not stated or any(map(str.isdecimal, stated)):
        return name
    if int(name) >= len(stated):
        raise ShakenError(
            f"The labels have the number {name}, but the {len(stated)} classes are numbered 0 to "
            f"{len(stated) - 1}. Give the classes' names."
        )
    return stated[int(name)]
