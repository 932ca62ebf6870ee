"""Asks, trains and checks until a pool is done, with people at the page or with stand-ins."""

import os
import sys
import time
import webbrowser
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from shaken._annotate.planner import CHOSEN_WITHOUT_A_MODEL, PoolPlanner
from shaken._annotate.result import MODEL, Annotation, withdraw_pool_files, write_pool_files
from shaken._annotate.review import PoolReview, progress_of
from shaken._annotate.selection import question_order
from shaken._annotate.state import IMPORTED, Ranking, Round
from shaken._data.images import Unreadable, name_unreadable
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, listed, warn
from shaken._gate.policy.policy import CHOICES
from shaken._labels.ledger import NO_LABEL, SKIPPED, Ledger
from shaken._models.classifier import Classifier
from shaken._progress import say
from shaken._review.queue import ReviewQueue
from shaken._review.server import serving
from shaken._train.learners import Examples, ModelSelection, discard_model, margins_of

Reviewer = Callable[[list[str]], list[str]]  # images' names -> their labels, or "" for a skip

_ASKED_AT_ONCE = 50
_SECONDS_WITHOUT_A_PAGE = 15  # after which a finished pool's server stops
_ALL_DONE = "All done. To end the command, close the page or press Ctrl-C."


@dataclass(frozen=True)
class PoolJob:
    """Reads and trains in the caller's thread. It holds the ledger's lock only for moments."""

    planner: PoolPlanner
    model: Classifier | None
    title: str
    folder: Path
    run: RunOptions
    stated: list[str]  # the classes
    known: dict[str, str]  # labels, by image

    def with_answers(self, reviewer: Reviewer) -> Annotation:
        planner, is_warned = self.planner, False

        def review(rows: list[int]) -> list[int]:
            labels = reviewer([planner.pool.images.ids[row] for row in rows]) if rows else []
            return _as_labels(labels, planner.ledger, self.stated)

        self._read()
        skipped = np.flatnonzero(planner.state.labels[: len(planner.pool)] == SKIPPED).tolist()
        known = {row: y for row, y in zip(skipped, review(skipped), strict=True) if y != SKIPPED}
        planner.state.record(list(known), list(known.values()))
        while (result := self._finish()) is None:
            if self._train_if_due():
                progress = progress_of(planner)
                say(f"About {progress.left:,} are left. {progress.text}", self.run.progress)
                if progress.is_hopeless and not is_warned:
                    warn(progress.text)
                is_warned |= progress.is_hopeless
            rows = planner.pending() or planner.ask(_ASKED_AT_ONCE)
            planner.state.record(rows, review(rows))
        return result

    def with_a_page(self, host: str, port: int | None) -> Annotation:
        """Once all is done, it serves on while a page is open, so that people can correct."""
        queue, result = ReviewQueue(PoolReview(self.planner, self.title)), None
        if not self.planner.state.entries:  # later, pictures may have been renamed
            self._take_known_labels()
        with serving(queue.routes(), host, port) as address:
            print(f"Label the images at {address}", file=sys.stderr, flush=True)
            if sys.stderr.isatty() and (sys.platform != "linux" or "DISPLAY" in os.environ):
                webbrowser.open(address)
            self._read()
            queue.changed.set()
            is_written = False  # whether the last change has reached `result` and the files
            try:
                while result is None or queue.seconds_unseen < _SECONDS_WITHOUT_A_PAGE:
                    if not queue.changed.wait(1):
                        continue
                    is_written = False
                    queue.changed.clear()
                    result, is_written = self._finish(), True
                    if result is not None:
                        queue.last_seen = time.monotonic()
                        say(_ALL_DONE, self.run.progress)
                    elif self._train_if_due():
                        queue.changed.set()
            except KeyboardInterrupt:
                if result is not None and (queue.changed.is_set() or not is_written):
                    result = self._finish()
                if result is None:
                    raise
        return result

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
            _ = self._learners  # so that a fault shows before much is labelled

    def _take_known_labels(self) -> None:
        """A label from the page stays, unless the file's own label has changed since."""
        state = self.planner.state
        known = {state.pool.row_named[name]: label for name, label in self.known.items() if label}
        rows = np.array(list(known), int)
        labels = np.array(_as_labels(list(known.values()), state.ledger, self.stated), int)
        before = state.merged(state.imported[rows])
        is_new = np.where(before == NO_LABEL, state.labels[rows] <= SKIPPED, before != labels)
        state.record(rows[is_new].tolist(), labels[is_new].tolist(), [IMPORTED] * is_new.sum())

    def _train_if_due(self) -> bool:
        with self.planner.ledger.lock:
            is_due = self.planner.is_training = self.planner.needs_training()
        if is_due:
            self._train()
        return is_due

    @cached_property
    def _learners(self) -> ModelSelection:
        return ModelSelection(self.model, self.planner.pool.images, self.run, self.planner.seed)

    def _train(self) -> None:
        """The model is saved first, so that the ranking is never ahead of it."""
        planner, state, pool = self.planner, self.planner.state, self.planner.pool
        with planner.ledger.lock:
            number = 1 + (state.ranking.round.number if state.ranking else 0)
            entries, known, rows = state.entries, state.usable, np.flatnonzero(state.is_open)
            classes, codes = np.unique(state.labels[known], return_inverse=True)
            names = tuple(map(planner.ledger.name_of, classes.tolist()))
            is_fair = np.isin(state.why[known], CHOSEN_WITHOUT_A_MODEL)  # so it compares learners
        say(f"Round {number}: learning from {len(known):,} labels.", self.run.progress)
        choices, name = np.full((len(rows), 1), classes[0]), "the only class"
        margins = np.full(len(rows), np.log(len(known)))
        if len(classes) > 1:
            examples = Examples(pool.images, known, codes, names)
            learner, learnt = self._learners.fit(examples, is_fair)
            if len(rows):
                seen = learner.predict(rows)
                margins = margins_of(seen.probabilities)
                order = question_order(margins, seen.features, planner.round_size(len(known)))
                rows, margins = rows[order], margins[order]
                choices = classes[np.argsort(-seen.probabilities[order], 1)[:, :CHOICES]]
            assert pool.sketches is not None
            learner.save(self.folder / MODEL, learnt, pool.sketches)
            name = learner.name
        else:
            discard_model(self.folder / MODEL)
        keys = [pool.key(row) for row in rows.tolist()]
        made = Round(number, name, len(known), entries, classes.tolist(), keys)
        with planner.ledger.lock:
            planner.adopt(Ranking(made, choices, margins), rows)

    def _finish(self) -> Annotation | None:
        """None while there is work, which a correction or a changed file can bring back."""
        with self.planner.ledger.lock:
            if (is_finished := self.planner.is_finished) and self.planner.state.is_certified:
                self.planner.state.require_peoples_judgement()
        if is_finished and self.planner.pool.notices_changed_files():
            self._read()
        with self.planner.ledger.lock:
            if not self.planner.is_finished:
                withdraw_pool_files(self.folder)
                return None
            result = write_pool_files(self.folder, self.planner.state, self.title)
            self.planner.is_training = self.planner.model_is_behind
        if self.planner.is_training:
            self._train()
            return self._finish()
        return result


def _as_labels(names: Sequence[str], ledger: Ledger, stated: Sequence[str]) -> list[int]:
    """A name that is new becomes a class. `stated` are the classes that the user gave in order."""
    found, added = {"": SKIPPED}, []
    meant = {name: _meant(name, stated) for name in dict.fromkeys(filter(None, names))}
    for name, own in meant.items():
        label = ledger.find(own, formerly=True)
        if label is None:
            label = ledger.add_class(own)
            added.append(own)
        elif not stated and ledger.find(own) and ledger.name_of(label) != own:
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
