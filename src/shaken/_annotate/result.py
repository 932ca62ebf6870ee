"""A labelled pool: each image's label, and how many each class truly has."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shaken._annotate.page import annotation_page
from shaken._annotate.records import AnnotationSummary, ClassCount
from shaken._annotate.state import PoolState
from shaken._arrays import Array
from shaken._page.page import Page
from shaken._page.result import Result
from shaken._review.ledger import NO_CLASS_FITS, SKIPPED
from shaken.stats.sequential import level_of


@dataclass(repr=False)
class Annotation(Result):
    """The result of `shaken.annotate`. Its table is `labels.csv`."""

    _figures: AnnotationSummary
    _table: pa.Table

    @property
    def _summary(self) -> AnnotationSummary:
        return self._figures

    @property
    def certified(self) -> bool:
        """False where people labelled every image, so that there is nothing to certify."""
        return self._figures.certified

    @property
    def by_person(self) -> int:
        return self._figures.by_person

    @property
    def by_model(self) -> int:
        return self._figures.by_model

    def to_arrow(self) -> pa.Table:
        return self._table

    def _page(self) -> Page:
        return annotation_page(self._figures)


def annotation_of(state: PoolState, data: str) -> Annotation:
    """Of a finished pool, whose open images the model labels."""
    pool, by_model, ranking = state.pool, state.is_open, state.ranking
    rows = np.flatnonzero(pool.readable)
    labels = np.where(by_model, state.answers, state.labels)
    p_correct = np.where(labels == SKIPPED, np.nan, 1)
    if ranking is not None:
        chances = 1 - state.error_curve()(ranking.margins.astype(np.float64))
        p_correct[state.ranked] = np.where(by_model[state.ranked], chances, p_correct[state.ranked])
    table = {
        "image": [pool.images.ids[row] for row in rows.tolist()],
        "label": pa.array(
            [state.ledger.name_of(label) or None for label in labels[rows].tolist()], pa.string()
        ),
        "by": np.where(by_model[rows], "model", "person"),
        "p_correct": pa.array(p_correct[rows].round(6), from_pandas=True),
        "picture": [pool.key(row)[1] for row in rows.tolist()],
    }
    inspection, wrong = state.inspection(), state.answers != state.reviews
    most_errors = (
        _most_unseen(state, wrong, level_of(state.attempt.number)) if by_model.any() else 0
    )
    classes = list(state.ledger.names) + [NO_CLASS_FITS] * bool(
        np.any(labels[rows] == NO_CLASS_FITS)
    )
    summary = AnnotationSummary(
        data=data,
        images=len(rows),
        by_person=len(rows) - int(by_model.sum()),
        by_model=int(by_model.sum()),
        certified=state.is_certified,
        max_error=state.limit,
        most_errors=most_errors,
        skipped=int(np.sum(labels[rows] == SKIPPED)),
        checks=int(inspection.random.sum()),
        wrong_checks=int(inspection.wrong[inspection.random].sum()),
        attempts=state.attempt.number,
        rounds=0 if ranking is None else ranking.round.number,
        learner=None if ranking is None else ranking.round.learner,
        classes=[_count(state, label, most_errors) for label in classes],
        unreadable={pool.images.ids[row]: why for row, why in pool.unreadable().items()},
    )
    return Annotation(summary, pa.table(table))


def _most_unseen(state: PoolState, wrong: Array, level: float) -> int:
    """Of such errors, among the images that the model labels."""
    return max(state.inspection(wrong).most_errors(level) - state.found(wrong), 0)


def _count(state: PoolState, label: int, most_errors: int) -> ClassCount:
    answered, given = state.answers == label, state.labels == label
    by_person = int(given[state.usable].sum())
    by_model, too_many, too_few = int(np.sum(answered & state.is_open)), 0, 0
    if most_errors:
        level, skipped = level_of(state.attempt.number) / 2, state.reviews == SKIPPED
        given = state.reviews == label
        too_many = min(_most_unseen(state, answered & ~given, level), most_errors, by_model)
        too_few = min(_most_unseen(state, ~answered & (given | skipped), level), most_errors)
    fewest, most = by_person + by_model - too_many, by_person + by_model + too_few
    most += int(np.sum(state.labels[: len(state.pool)] == SKIPPED))  # each may be of this class
    name = state.ledger.name_of(label)
    return ClassCount(name, by_person, by_model, (fewest, most), too_few >= max(fewest, 1))
