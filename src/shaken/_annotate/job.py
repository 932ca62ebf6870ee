"""Runs a campaign to its end, with people at the page or with answers that stand in for them."""

import os
import sys
import time
import webbrowser
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shaken._annotate.answers import Reviewer, as_labels
from shaken._annotate.campaign import Campaign
from shaken._annotate.desk import PoolDesk
from shaken._annotate.files import withdraw_pool_files, write_pool_files
from shaken._annotate.records import IMPORTED
from shaken._annotate.result import Annotation, annotation_of
from shaken._annotate.situation import situation_of
from shaken._annotate.teaching import Teacher
from shaken._data.images import Unreadable, name_unreadable
from shaken._errors import warn
from shaken._progress import say
from shaken._review.ledger import NO_VERDICT, SKIPPED
from shaken._review.server import review_routes, serving
from shaken._run.options import RunOptions

_ASKED_AT_ONCE = 50
_SECONDS_WITHOUT_A_PAGE = 15  # after which a finished pool's server stops


@dataclass(frozen=True)
class PoolJob:
    """Reads and trains in the caller's thread. It holds the desk's lock only for moments."""

    desk: PoolDesk
    campaign: Campaign
    teacher: Teacher
    folder: Path
    run: RunOptions
    stated: list[str]  # the classes
    known: dict[str, str]  # labels, by image

    def with_answers(self, reviewer: Reviewer) -> Annotation:
        campaign, is_warned = self.campaign, False

        def review(rows: list[int]) -> list[int]:
            labels = reviewer([campaign.pool.images.ids[row] for row in rows]) if rows else []
            return as_labels(labels, campaign.ledger, self.stated)

        self._read()
        skipped = np.flatnonzero(campaign.state.labels[: len(campaign.pool)] == SKIPPED).tolist()
        known_now = {
            row: y for row, y in zip(skipped, review(skipped), strict=True) if y != SKIPPED
        }
        campaign.record(list(known_now), list(known_now.values()))
        while (result := self._finish()) is None:
            if self._train_if_due():
                situation = situation_of(campaign)
                say(f"About {situation.left:,} are left. {situation.text}", self.run.progress)
                if situation.is_hopeless and not is_warned:
                    warn(situation.text)
                is_warned |= situation.is_hopeless
            rows = campaign.pending() or campaign.ask(_ASKED_AT_ONCE)
            campaign.record(rows, review(rows))
        return result

    def with_a_page(self, host: str, port: int | None) -> Annotation:
        """Once all is done, it serves on while a page is open, so that people can correct."""
        desk, result = self.desk, None
        if not self.campaign.state.verdicts:  # later, pictures may have been renamed
            self._take_known_labels()
        with serving(review_routes(desk), host, port) as address:
            print(f"Label the images at {address}", file=sys.stderr, flush=True)
            if sys.stderr.isatty() and (sys.platform != "linux" or "DISPLAY" in os.environ):
                webbrowser.open(address)
            self._read()
            desk.changed.set()
            while result is None or time.monotonic() - desk.last_seen < _SECONDS_WITHOUT_A_PAGE:
                try:
                    if not desk.changed.wait(1):
                        continue
                except KeyboardInterrupt:
                    if result is None:
                        raise
                    break
                desk.changed.clear()
                result = self._finish()
                if result is not None:
                    desk.last_seen = time.monotonic()
                    say(
                        "All done. To end the command, close the page or press Ctrl-C.",
                        self.run.progress,
                    )
                elif self._train_if_due():
                    desk.changed.set()
        return result

    def _read(self) -> None:
        sketches = self.campaign.pool.read(self.run.progress)
        sample = self.campaign.first_sample(sketches)
        with self.desk.lock:
            self.campaign.all_is_read(sketches, sample)
            self._take_known_labels()
        pool = self.campaign.pool
        unreadable = pool.unreadable()
        if unreadable and self.run.strict:
            row = min(unreadable)
            raise Unreadable(unreadable[row]).stops(pool.images.ids[row])
        name_unreadable(pool.images, unreadable)
        if self.campaign.state.ranking is None:
            self.teacher.prepare()

    def _take_known_labels(self) -> None:
        """A verdict from the page stays, unless the file's own label has changed since."""
        campaign, state = self.campaign, self.campaign.state
        known = {
            campaign.pool.row_named[name]: label for name, label in self.known.items() if label
        }
        rows = np.array(list(known), int)
        labels = np.array(as_labels(list(known.values()), campaign.ledger, self.stated), int)
        before = state.merged(state.imported[rows])
        is_new = np.where(before == NO_VERDICT, state.labels[rows] <= SKIPPED, before != labels)
        campaign.record(rows[is_new].tolist(), labels[is_new].tolist(), [IMPORTED] * is_new.sum())

    def _train_if_due(self) -> bool:
        with self.desk.lock:
            is_due = self.campaign.is_training = self.campaign.needs_training()
        if is_due:
            self._train()
        return is_due

    def _train(self) -> None:
        with self.desk.lock:
            lesson = self.campaign.lesson()
        say(f"Round {lesson.number}: learning from {len(lesson.rows):,} labels.", self.run.progress)
        ranking, rows = self.teacher.teach(lesson)
        with self.desk.lock:
            self.campaign.adopt(ranking, rows)
            self.campaign.is_training = False

    def _finish(self) -> Annotation | None:
        """None while there is work, which a correction or a changed file can bring back."""
        with self.desk.lock:
            if (is_finished := self.campaign.is_finished) and self.campaign.state.is_certified:
                self.campaign.require_peoples_judgement()
        if is_finished and self.campaign.pool.notices_changed_files():
            self._read()
        with self.desk.lock:
            if not self.campaign.is_finished:
                withdraw_pool_files(self.folder)
                return None
            result = annotation_of(self.campaign.state, self.desk.title)
            write_pool_files(self.folder, result, self.campaign.state)
            self.campaign.is_training = self.campaign.model_is_behind
        if self.campaign.is_training:
            self._train()
            return self._finish()
        return result
