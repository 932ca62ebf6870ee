"""A model's saved answers, as data whose rows stand in for the pictures. No torch."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from shaken._arrays import Array
from shaken._data.classes import Classes, Names
from shaken._data.images import MISSING, Encoded, Images, Labels, Picture, Rows, Unreadable
from shaken._data.lists import ImageNames
from shaken._data.score_tables import OtherColumns, ScoreSource, open_score_table
from shaken._errors import ShakenError, listed
from shaken._store.files import hash_of
from shaken._store.tables import LABEL_COLUMNS, InputTable

# What a table's numbers are. Probabilities may be in per cent, and need not add up to 1.
Units = Literal["shares", "per cent", "logits"]

_ROWS_THAT_TELL = 20
_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".npy")
_ANSWERS = (
    "prediction", "predicted", "pred", "predicted_label", "predicted_class", "pred_label",
    "pred_class", "y_pred", "answer",
)  # fmt: skip
_CONFIDENCES = ("confidence", "conf", "score", "probability", "prob", "p")
_ONLY_TRUTHS = ("truth", "ground_truth", "true_label", "y_true")
_TRUTHS = (*LABEL_COLUMNS, *_ONLY_TRUTHS)


def holds_predictions(given: object) -> bool:
    """Whether what stands in a model's place is a table of its answers."""
    if isinstance(given, str | os.PathLike):
        return Path(given).suffix.lower() in _SUFFIXES and not Path(given).is_dir()
    is_a_table = hasattr(given, "__arrow_c_stream__") or hasattr(given, "__array__")
    return is_a_table and not callable(given)


@dataclass(frozen=True)
class SavedPredictions:
    """Each row can pass for a picture, so that it is hashed, found again and kept as those are."""

    names: Sequence[str]
    values: Array  # (rows, classes), or (rows, 1) of confidences; NaN where there is no answer
    columns: Classes  # none with confidences
    answers: Sequence[str] = ()  # with confidences
    groups: Sequence[str] = ()  # from the column that was asked for, if the table has that

    def __getitem__(self, row: int) -> Picture:
        return np.frombuffer(self._encoded(row), np.uint8).reshape(1, -1, 1)

    def _encoded(self, row: int) -> bytes:
        answer = self.answers[row] if self.answers else ""
        return msgspec.msgpack.encode((self.names[row], answer, self.values[row].tobytes()))

    def hashes(self) -> Array:
        return np.array([hash_of(self._encoded(row)) for row in range(len(self.names))], np.int64)

    @classmethod
    def of(cls, images: Images, columns: Classes) -> "SavedPredictions":
        """The rows of these images, which may have been gathered from several tables."""
        if isinstance(whole := images.pictures, SavedPredictions):
            rows = images.rows.tolist()
            answers = [whole.answers[row] for row in rows] if whole.answers else ()
            return cls([whole.names[row] for row in rows], whole.values[rows], columns, answers)
        cells = (msgspec.msgpack.decode(images[row].tobytes()) for row in range(len(images)))
        names, answers, values = zip(*cells, strict=True)
        stacked = np.stack([np.frombuffer(each) for each in values])
        return cls(names, stacked, columns, () if len(columns) else answers)

    @property
    def units(self) -> Units:
        low, high = np.nanmin(self.values), np.nanmax(self.values)
        if low >= 0 and high <= 1 + 1e-6:
            return "shares"
        adds_up = bool(self.answers) or np.nanmax(self.values.sum(1)) <= 105
        return "per cent" if low >= 0 and high <= 100 and adds_up else "logits"


@dataclass(frozen=True)
class PredictionTable:
    images: Images  # whose pictures are `saved`, with the labels of the table's own column
    saved: SavedPredictions
    trained: Sequence[str]  # the images that `predict` knew the model to be trained on
    weights: str  # that it noted, or ""


class _BesideTheScores(OtherColumns):
    def __init__(self, label_column: str | None, group: object) -> None:
        super().__init__()
        self._label_column, self._group = label_column, group

    def set_aside(self, table: InputTable, columns: list[int]) -> list[int]:
        if table.holds_decisions:
            raise ShakenError(f"{table.name} holds a gate's decisions. Give the model's own table.")
        answer, confidence = table.find(_ANSWERS), table.find(_CONFIDENCES)
        label = table.find([self._label_column] if self._label_column else _TRUTHS)
        truth = None if self._label_column else table.find(_ONLY_TRUTHS)
        if (
            answer is None
            and truth is not None
            and None not in (confidence, table.find(LABEL_COLUMNS))
        ):
            answer, label = table.find(LABEL_COLUMNS), truth  # as a pipeline of transformers has it
        if answer is None and confidence is not None and len(set(columns) - {label}) == 1:
            raise ShakenError(
                f"{table.name} has a confidence, but no column 'prediction'. Give the model's "
                "answers that name, and keep 'label' for the truth."
            )
        group = table.find([self._group]) if isinstance(self._group, str) else None
        found = {"answer": answer, "label": label, "group": group}
        self.places = {role: at for role, at in found.items() if at is not None}
        scores = [at for at in columns if at not in self.places.values()]
        if answer is None or (confidence is None and len(scores) > 1):
            self.places.pop("answer", None)  # every class's score says more
            return scores
        return [table.require(_CONFIDENCES, "Give the confidence of each answer that name.")]


def read_predictions(
    given: ScoreSource,
    classes: Names | None = None,
    label_column: str | None = None,
    group: object = None,
) -> PredictionTable:
    """`group` may name a column. A row whose label is empty was put before nobody."""
    other = _BesideTheScores(label_column, group)
    with open_score_table(given, classes, other) as table:
        chunks = list(table.chunks)
    names = [name for own, _ in chunks for name in own]
    values, columns = np.vstack([own for _, own in chunks]), table.classes
    answers = _as_names(other.cells.get("answer", []))
    if answers:
        values[np.array(answers, object) == ""], columns = np.nan, Classes(())
    else:
        _require_only_scores(table.name, values, columns)
    if np.isnan(values).all():
        raise ShakenError(f"{table.name} holds no answers. Check how it was saved.")
    saved = SavedPredictions(names, values, columns, answers, other.cells.get("group", ()))
    labels = None
    if any(cells := _as_names(other.cells.get("label", []))):
        labels = Labels.of(cells)
        labels = replace(labels, skipped=labels.skipped & (np.array(cells, object) != ""))
    images = Images(saved, np.arange(len(names)), names, labels)
    if table.note is None:
        return PredictionTable(images, saved, (), "")
    return PredictionTable(images, saved, table.note.trained, table.note.origin.weights)


def _as_names(cells: list[str]) -> list[str]:
    """pandas writes whole numbers as 1.0 in a column with gaps."""
    whole = {cell: cell.removesuffix(".0") for cell in set(cells)}
    names = {cell: short if short.isdecimal() else cell for cell, short in whole.items()}
    return ["" if cell in MISSING else names[cell] for cell in cells]


def _require_only_scores(name: str, values: Array, columns: Classes) -> None:
    """A frame's number or a time would otherwise win in every row."""
    read = values[~np.isnan(values[:, 0])]
    are_shares, are_whole = ((read >= 0) & (read <= 1)).all(0), (read % 1 == 0).all(0)
    odd = ~are_shares if are_shares.sum() > 1 else are_whole & (read != 0).any(0)
    is_in_per_cent = np.allclose(read.sum(1), 100, atol=5)
    if len(read) >= _ROWS_THAT_TELL and odd.any() and not odd.all() and not is_in_per_cent:
        raise ShakenError(
            f"The columns {listed(np.array(columns.ids)[odd])} of {name} don't look like the "
            "scores of classes, as the others do. Drop them, or name one with --group."
        )


def pictures_of(rows: Images, pictures: Images) -> Rows:
    """For each row, the place of its picture among these, or −1."""
    among_pictures, among_rows = ImageNames(pictures.ids), ImageNames(rows.ids)
    places, files = np.full(len(rows), -1), Counter(name.rpartition("/")[2] for name in rows.ids)
    # Either side may have the longer paths.
    for place, name in enumerate(pictures.ids):
        if len(found := among_rows.find(name)) == 1:
            places[min(found)] = place
    for row in np.flatnonzero(places < 0).tolist():
        found = among_pictures.find(rows.ids[row])
        if not found and files[file := rows.ids[row].rpartition("/")[2]] == 1:
            found = among_pictures.find(file)  # it was sorted into its class's folder since
        if len(found) > 1:
            meant = listed(sorted(pictures.ids[each] for each in found), 3)
            raise ShakenError(
                f"The row {rows.ids[row]!r} could be any of {meant}. Give each its own name."
            )
        places[row] = min(found, default=-1)
    if places.max() < 0:
        raise ShakenError(
            f"No row of the predictions, such as {rows.ids[0]!r}, names one of the pictures, such "
            f"as {pictures.ids[0]!r}. Name the folder that they were made from."
        )
    return places


@dataclass(frozen=True)
class _OfRows:
    pictures: Images
    places: Rows

    def __getitem__(self, row: int) -> Picture | Encoded:
        if self.places[row] < 0:
            raise Unreadable("no picture has its name")
        return self.pictures.source(int(self.places[row]))


def pictures_for(rows: Images, pictures: Images) -> Images:
    """These pictures in the order and under the names of the rows."""
    return Images(_OfRows(pictures, pictures_of(rows, pictures)), np.arange(len(rows)), rows.ids)
