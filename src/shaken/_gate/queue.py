"""The images that people must look at, as they are shown to them."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shaken._data.images import Images, Unreadable
from shaken._data.thumbnails import thumbnail
from shaken._gate.acceptance import lots
from shaken._gate.decisions import Decisions
from shaken._gate.page.triage import TriagePictures
from shaken._gate.policy.predictions import Predictions
from shaken._gate.stored import StoredGate
from shaken._page.page import Queue, Queued
from shaken._run.runner import Runner
from shaken._stats import Array

_MOST_IN_A_PART, _PREVIEW = 20_000, 120
_ALL_PIXELS = 5e8  # which keeps a page of photographs near 100 MB
_LARGEST_SIDE, _PREVIEW_SIDE = 768, 160


@dataclass(frozen=True)
class ReviewQueue:
    """A long one has several parts, so that each fits a browser and a picture stays legible."""

    runner: Runner
    images: Images
    classes: tuple[str, ...]
    predictions: Predictions
    decisions: Decisions

    @cached_property
    def _waiting(self) -> Array:
        """The spot checks, and then the others from the least trusted on."""
        drawn = self.decisions.spot_check
        checks = np.flatnonzero([] if drawn is None else drawn)
        return np.append(checks, np.array(self.decisions._queue(len(self.decisions)), int))

    @property
    def parts(self) -> int:
        return max(math.ceil(len(self._waiting) / _MOST_IN_A_PART), 1)

    def part(self, at: int) -> Queue:
        rows = np.array_split(self._shuffled(self._waiting), self.parts)[at]
        return self._shown(rows, _LARGEST_SIDE, f"-{at + 1}" if at else "")

    def pictures(self, gate: StoredGate, whole: bool) -> TriagePictures:
        """Those of the first page. Unless the `whole` queue is asked for, a few small ones do."""
        if whole:
            queue = self.part(0)
        else:
            queue = self._shown(self._shuffled(self._waiting[:_PREVIEW]), _PREVIEW_SIDE)
        changes = self.decisions._summary.changes
        examples = {self.images.ids.index(name) for change in changes for name in change.examples}
        known = gate.manifest.record.ordinary
        ordinary = {name: gate.pictures[name] for name in known if name in gate.pictures}
        return TriagePictures(queue, self.runner.thumbnails(self.images, examples), ordinary)

    def _shuffled(self, rows: Array) -> Array:
        """So that a spot check stands out by nothing."""
        names = [self.images.ids[row] for row in rows]
        return np.asarray(rows[np.argsort(lots(names, self.predictions.hashes[rows], "queue"))])

    def _shown(self, rows: Array, largest_side: int, key_ending: str = "") -> Queue:
        ids, predictions = self.images.ids, self.predictions
        side = int(min(math.sqrt(_ALL_PIXELS / max(len(rows), 1)), largest_side))
        batch = hashlib.sha256("\0".join(ids).encode() + predictions.hashes.tobytes())
        return Queue(
            key=batch.hexdigest()[:24] + key_ending,
            classes=self.classes,
            images=[
                Queued(
                    ids[row],
                    predictions.choices[row] or [],
                    _picture(self.runner, self.images, row, side),
                )
                for row in rows.tolist()
            ],
            left_out=len(self._waiting) - len(rows),
        )


def _picture(runner: Runner, images: Images, row: int, side: int) -> bytes | None:
    """All of it, and not only the part that the model saw."""
    try:
        picture = images[row]
    except Unreadable:
        return None
    if picture.dtype != np.uint8:
        picture = runner.engine.probed.preprocess.standardise(np.nan_to_num(picture))
    return thumbnail(picture, side)
