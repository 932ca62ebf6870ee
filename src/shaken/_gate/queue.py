"""The images that people must look at, as they are shown to them."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Images, Picture, Unreadable, decoded
from shaken._data.sketches import shrunk
from shaken._data.thumbnails import thumbnail, visible
from shaken._engine.blocks import Source, source_of
from shaken._gate.acceptance import lots
from shaken._gate.decisions import Decisions
from shaken._gate.page.triage import TriagePictures
from shaken._gate.policy.predictions import Predictions
from shaken._gate.stored import StoredGate
from shaken._labels.table import RANDOM
from shaken._page.html import data_url
from shaken._page.queue import EXAMPLES_A_CLASS, Queue, Queued, side_by_side, suit_a_grid
from shaken._run.runner import Runner

_MOST_IN_A_PART, _PREVIEW = 20_000, 120
_ALL_PIXELS = 5e8  # which keeps a page of photographs near 100 MB
_LARGEST_SIDE, _PREVIEW_SIDE = 768, 160
_THREADS = 4  # that decode


@dataclass(frozen=True)
class ReviewQueue:
    """A long one has several parts, so that each fits a browser and a picture stays legible."""

    runner: Runner
    images: Images
    gate: StoredGate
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
        return self._shown(rows, _LARGEST_SIDE, f", part {at + 1}" if self.parts > 1 else "")

    def pictures(self, whole: bool) -> TriagePictures:
        """Those of the first page. Unless the `whole` queue is asked for, a few small ones do."""
        if whole:
            queue = self.part(0)
        else:
            queue = self._shown(self._shuffled(self._waiting[:_PREVIEW]), _PREVIEW_SIDE)
        changes = self.decisions._summary.changes
        examples = {self.images.ids.index(name) for change in changes for name in change.examples}
        known, stored = self.gate.manifest.record.ordinary, self.gate.pictures
        ordinary = {name: stored[name] for name in known if name in stored}
        return TriagePictures(queue, self.runner.thumbnails(self.images, examples), ordinary)

    def _shuffled(self, rows: Array) -> Array:
        """So that a spot check stands out by nothing."""
        names = [self.images.ids[row] for row in rows]
        return np.asarray(rows[np.argsort(lots(names, self.predictions.hashes[rows], "queue"))])

    def _shown(self, rows: Array, largest_side: int, which_part: str = "") -> Queue:
        classes, origin = self.gate.manifest.record.model.classes, self.decisions._provenance
        side = int(min(math.sqrt(_ALL_PIXELS / max(len(rows), 1)), largest_side))
        answers, asked = origin.answers[rows], origin.asked[rows]
        p_correct = np.where(self.predictions.foreign, 0, self.decisions.p_correct)[rows]
        grid = suit_a_grid(answers, p_correct, checks=asked == RANDOM)
        queued, looks = [], []
        for row, in_grid, picture in zip(
            rows.tolist(), grid.tolist(), self._pictures(rows), strict=True
        ):
            if in_grid:
                looks.append(shrunk(np.zeros((1, 1, 1), np.uint8) if picture is None else picture))
            queued.append(
                Queued(
                    self.images.ids[row],
                    str(origin.pictures[row]),
                    [classes[at] for at in self.predictions.choices[row] or ()],
                    in_grid,
                    str(origin.asked[row]),
                    float(origin.chances[row]),
                    None if picture is None else thumbnail(picture, side),
                )
            )
        sheets = np.flatnonzero(grid)[side_by_side(answers[grid], np.array(looks, np.float32))]
        return Queue(
            title=f"{self.decisions._summary.data}, {origin.batch}{which_part}",
            classes=classes,
            examples=class_examples(self.gate),
            images=[queued[at] for at in (*np.flatnonzero(~grid), *sheets)],
            gate=origin.gate,
            batch=origin.batch,
            left_out=len(self._waiting) - len(rows),
        )

    def _pictures(self, rows: Array) -> Iterator[Picture | None]:
        """All of each, and not only the part that the model saw."""
        sources = (source_of(self.images, row) for row in rows.tolist())
        with ThreadPoolExecutor(_THREADS) as threads:
            while some := list(islice(sources, _THREADS)):
                yield from threads.map(self._picture, some)

    def _picture(self, source: Source) -> Picture | None:
        if isinstance(source, Unreadable):
            return None
        try:
            picture = decoded(source)
        except Unreadable:
            return None
        if picture.dtype != np.uint8:
            picture = self.runner.engine.probed.preprocess.standardise(np.nan_to_num(picture))
        return visible(picture)


def class_examples(gate: StoredGate) -> dict[str, list[str]]:
    """Of the calibration's pictures. The model's surest mistakes are often wrong labels."""
    table = gate.table.select(["image", "label", "prediction", "p_correct"]).to_pylist()
    rows = [row for row in table if row["image"] in gate.pictures and row["label"]]
    rows.sort(key=lambda row: (row["p_correct"] or 0) * (-1) ** (row["label"] == row["prediction"]))
    examples: dict[str, list[str]] = {}
    for row in rows:
        own = examples.setdefault(row["label"], [])
        if len(own) < EXAMPLES_A_CLASS:
            own.append(data_url("jpeg", gate.pictures[row["image"]]))
    return examples
