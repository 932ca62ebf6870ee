"""What `predict` returns. No torch."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from shaken._arrays import Array
from shaken._data.classes import Names
from shaken._multilabel.detections import Box, Vocabulary
from shaken._multilabel.page.thresholds import ROUGH
from shaken._multilabel.records import ScoresNote, ScoresSummary
from shaken._multilabel.score_tables import ScoreStream, checked_stream, open_score_table
from shaken._multilabel.truth import GivenTruth
from shaken._report.page import Page, Step
from shaken._report.result import Result
from shaken._store.identity import Preprocessing


@dataclass(repr=False, eq=False)
class Scores(Result):
    """The result of `shaken.predict`. An unreadable image's row of `values` is NaN."""

    images: list[str]
    classes: list[str]
    values: Array
    _note: ScoresNote | None = None  # what made them
    boxes: list[Box] = field(default_factory=list)  # with several views: where each class was seen

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)

    @property
    def _summary(self) -> ScoresSummary:
        images, classes, note = len(self.images), len(self.classes), self._note
        if note is None:
            return ScoresSummary(images, classes)
        return ScoresSummary(
            images, classes, note.model, note.views, note.dtype, note.unreadable, note.fast_paths
        )

    def to_arrow(self) -> pa.Table:
        columns = [
            pa.array(column, from_pandas=True) for column in np.ascontiguousarray(self.values.T)
        ]
        return pa.table([pa.array(self.images), *columns], ["image", *self.classes])

    @property
    def _preprocessing(self) -> Preprocessing | None:
        return None if self._note is None else self._note.origin.preprocessing

    def _page(self) -> Page:
        views = self._summary.views or 1
        looks = {1: "one look", "auto": "a search"}.get(views, f"{views} views")
        size = f"{len(self.images):,} images, {len(self.classes):,} classes"
        cuts = Step(
            "choose thresholds on pictures whose classes you know",
            "shaken threshold SCORES TRUTH --out cuts",
        )
        decision = ["Each image has a score for each class.", *([ROUGH] if self.boxes else [])]
        return Page("Scores", f"{size}, {looks} each", [], decision=decision, steps=[cuts])


def open_scores(
    given: object,
    classes: Names | None,
    truth: GivenTruth | None,
    categories: Mapping[str, str] | None = None,
) -> AbstractContextManager[ScoreStream]:
    """A detector's results take their classes' names from `categories`, or else the truth."""
    if isinstance(given, Scores):
        table = given.classes, iter([(given.images, given.values)])
        stream = checked_stream("the scores", table, classes, given._note)
        return nullcontext(replace(stream, boxes=given.boxes.copy))
    if truth is None:
        return open_score_table(given, classes, Vocabulary(categories or {}))
    known = Vocabulary(categories or {}, truth.annotations, truth.sets)
    return open_score_table(given, classes, known)
