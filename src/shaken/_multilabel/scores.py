"""The scores that `predict` gives and that `threshold` and `label` take, joined with a truth."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from shaken._arrays import Array
from shaken._data.classes import Names
from shaken._data.score_tables import (
    Chunk,
    ScoresNote,
    ScoreSource,
    ScoreTable,
    open_score_table,
    score_table,
)
from shaken._errors import ShakenError, explained, listed, warn
from shaken._multilabel.detections import Box, Detections
from shaken._multilabel.records import ScoresSummary
from shaken._multilabel.report import about_unnamed, scores_page
from shaken._multilabel.truth import PictureIndex, Truth
from shaken._report.page import Page
from shaken._report.result import Result
from shaken._store.identity import Preprocessing

_SLACK = 1e-3  # by which a rounded score may leave [0, 1]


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
        return scores_page(self._summary, bool(self.boxes))


class ScoreStream:
    """A table of scores in [0, 1], with the boxes in which they were seen."""

    def __init__(self, table: ScoreTable, boxes: Callable[[], list[Box]] = list) -> None:
        self.table, self.boxes = table, boxes
        self.origin = None if table.note is None else table.note.origin
        self.categories: dict[str, str] = {}  # a detector's, by their ids
        self.cautions: list[str] = []

    def caution(self, message: str) -> None:
        """A warning that the report repeats, so it names no path."""
        self.cautions.append(message)
        warn(message)

    def __iter__(self) -> Iterator[Chunk]:
        for images, values in self.table.chunks:
            if (outside := np.abs(values - 0.5) > 0.5 + _SLACK).any():
                row, column = np.argwhere(outside)[0]
                raise ShakenError(
                    f"{self.table.name} gives {images[row]!r} the score {values[row, column]:g} "
                    f"for {self.table.classes.ids[column]!r}. Scores lie in [0, 1]: put logits "
                    "through a softmax or sigmoid first."
                )
            yield images, values.clip(0, 1)


@contextmanager
def open_scores(
    given: Scores | ScoreSource,
    classes: Names | None,
    truth: Truth | None,
    categories: Mapping[str, str],
) -> Iterator[ScoreStream]:
    """`truth` and `categories` serve to name a detector's ids."""
    path = Path(given if isinstance(given, str | os.PathLike) else "")
    if isinstance(given, Scores):
        columns = given.classes, iter([(given.images, given.values)])
        table = score_table("the scores", columns, classes, given._note)  # noqa: SLF001
        yield ScoreStream(table, given.boxes.copy)
    elif path.suffix.lower() == ".json":
        found = Detections(path, classes, categories, truth or Truth({}))
        stream = ScoreStream(score_table(str(path), (found.classes, found.chunks())), found.boxes)
        stream.categories = found.categories
        if found.empty:
            stream.caution(
                f"{len(found.empty):,} labelled pictures have no results, and score 0. If the "
                "detector did not see them, take them out of the truth."
            )
        yield stream
    else:
        with open_score_table(given, classes) as table:
            yield ScoreStream(table, partial(_boxes_beside, path, table.note))


def _boxes_beside(table: Path, note: ScoresNote | None) -> list[Box]:
    if note is None or not note.boxes or not (path := table.parent / note.boxes).is_file():
        return []
    with explained(f"{path} holds no boxes as predict writes them", "Restore or delete it."):
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=list[Box])


class JoinedTruth:
    """A truth in the terms of some scores' classes and images."""

    def __init__(self, truth: Truth, stream: ScoreStream) -> None:
        self._truth, self._stream, classes = truth, stream, stream.table.classes
        if truth.columns not in (None, len(classes)):
            raise ShakenError(f"The truth must have a column for each of {len(classes)} classes.")
        names = sorted(frozenset[str]().union(*truth.classes_in.values()))
        # As for images' labels: bare numbers are positions, unless the classes are numbers too.
        numbered = all(name.isdecimal() and int(name) < len(classes) for name in names)
        if truth.columns or (numbered and not any(map(str.isdecimal, classes.ids))):
            place = {name: int(name) for name in names}
        else:
            place = classes.find(names)
            # Where a class map chose the classes, the truth may have others.
            if truth.is_typed and not (stream.origin and stream.origin.class_map):
                classes.require(names, truth.name)
        if names and not place:
            raise ShakenError(
                f"The scores have none of the classes in {truth.name}, such as {listed(names, 3)}. "
                "Make your classes of the model's, with predict --class-map."
            )
        self._place = classes.find(frozenset[str]().union(*truth.difficult.values())) | place
        self._met: dict[str, str] = {}  # the scores' name for each of the truth's pictures
        self._example = ""
        # A detector's pictures have been matched with the truth's already.
        self._index = PictureIndex(() if truth.is_typed or stream.categories else truth.classes_in)

    def _entry(self, image: str) -> str | None:
        found = [image] if image in self._truth.classes_in else self._index.find(image)
        if len(found) > 1:
            raise ShakenError(
                f"{image!r} could be any of {listed(found, 3)} in {self._truth.name}. Run predict "
                "on the folder that holds them all."
            )
        if found and self._met.setdefault(found[0], image) != image:
            raise ShakenError(
                f"{found[0]!r} in {self._truth.name} could be {self._met[found[0]]!r} or "
                f"{image!r}. Score only the annotated pictures."
            )
        return found[0] if found else None

    def join(self, images: Sequence[str]) -> tuple[list[int], Array, Array]:
        """Which of these images it covers, and masks of their classes and of those that count."""
        entries = {row: entry for row, entry in enumerate(map(self._entry, images)) if entry}
        self._example = images[0]

        def mask(sets: Mapping[str, frozenset[str]]) -> Array:
            marked = np.zeros((len(entries), len(self._stream.table.classes)), bool)
            for at, entry in enumerate(entries.values()):
                for name in sets.get(entry, ()):
                    if name in self._place:
                        marked[at, self._place[name]] = True
            return marked

        return list(entries), mask(self._truth.classes_in), ~mask(self._truth.difficult)

    def finish(self) -> dict[str, int]:
        """After the last image. Returns in how many pictures each class without scores is."""
        truth, unmet = self._truth, sorted(self._truth.classes_in.keys() - self._met.keys())
        if unmet and not (truth.categories and self._met):
            raise ShakenError(
                f"{truth.name} names images that have no scores: {listed(unmet, 5)}. "
                f"Name them as the scores do, such as {self._example!r}, or delete those rows."
            )
        if unmet:
            first = Path(unmet[0]).name
            self._stream.caution(f"{len(unmet):,} labelled pictures have no scores, like {first}.")
        names = (name for entry in sorted(self._met) for name in sorted(truth.classes_in[entry]))
        unnamed = dict(Counter(name for name in names if name not in self._place).most_common())
        for message in about_unnamed(unnamed):
            warn(message)
        return unnamed
