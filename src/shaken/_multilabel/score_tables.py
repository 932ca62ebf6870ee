"""SCORES: one row an image and one column a class, from any framework."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shaken._arrays import Array
from shaken._data.arrays import to_numpy
from shaken._data.classes import Classes, Names, parse_class_names
from shaken._errors import ShakenError, explained, listed
from shaken._multilabel.detections import Box, Detections, Vocabulary, read_detections
from shaken._multilabel.records import ScoreOrigin, ScoresNote, note_path
from shaken._store.manifest import read_document
from shaken._store.tables import (
    IMAGE_COLUMNS,
    STANDARD_STREAM,
    DelimitedText,
    image_key,
    open_table,
)

Chunk = tuple[list[str], Array]  # images and their scores; a row of NaN is an unreadable image
Columns = tuple[list[str], Iterator[Chunk]]  # the classes, and the rows

_ROWS_AT_ONCE = 512
_SLACK = 1e-3


@dataclass(frozen=True)
class ScoreStream:
    name: str
    classes: Classes
    origin: ScoreOrigin | None  # the model and views, where we wrote the table
    chunks: Iterator[Chunk]
    live: bool = False
    boxes: Callable[[], list[Box]] = list
    categories: Mapping[str, str] = field(default_factory=dict)  # a detector's, by their ids
    trained: Sequence[str] = ()  # as in `ScoresNote`

    @property
    def is_mapped(self) -> bool:
        return self.origin is not None and bool(self.origin.class_map)


@contextmanager
def open_score_table(
    given: object, classes: Names | None, known: Vocabulary
) -> Iterator[ScoreStream]:
    """`classes` names the columns of an array, which has no header."""
    if not isinstance(given, str | os.PathLike):
        yield checked_stream("the scores", _from_object(given, classes), classes)
        return
    path, live = Path(given), str(given) == STANDARD_STREAM
    name, note = "Standard input" if live else str(path), None
    if not live and note_path(path).is_file():
        note = read_document(note_path(path), ScoresNote)
    if path.suffix.lower() == ".json":
        yield _from_results(path, classes, known)
    elif path.suffix.lower() == ".npy":
        with explained(f"{path} is missing, cut short or no array of numbers", "Save it again."):
            columns = _from_array(np.load(path, "r"), name, classes)
        yield checked_stream(name, columns, classes, note)
    elif path.suffix.lower() == ".parquet":
        with explained(f"{path} is missing, cut short or not Parquet", "Copy it again."):
            file = pq.ParquetFile(path)
        columns = _from_arrow(file.schema_arrow, file.iter_batches(_ROWS_AT_ONCE), name)
        yield _with_boxes(checked_stream(name, columns, classes, note), path, note)
    else:
        with open_table(path) as table:
            stream = checked_stream(name, _from_text(table, live), classes, note, live)
            yield _with_boxes(stream, path, note)


def _with_boxes(stream: ScoreStream, table: Path, note: ScoresNote | None) -> ScoreStream:
    if note is None or not note.boxes or not (table.parent / note.boxes).is_file():
        return stream
    return replace(stream, boxes=partial(_boxes_in, table.parent / note.boxes))


def _boxes_in(path: Path) -> list[Box]:
    results = read_detections(path)
    return Detections(path, results, Vocabulary()).boxes() if results else []


def _from_results(path: Path, classes: Names | None, known: Vocabulary) -> ScoreStream:
    found = Detections(path, read_detections(path), replace(known, classes=classes))
    stream = checked_stream(str(path), (found.classes, found.chunks()), None)
    return replace(stream, boxes=found.boxes, categories=found.categories)


def _from_object(given: object, classes: Names | None) -> Columns:
    if hasattr(given, "__arrow_c_stream__"):
        arrow = pa.table(given)
        return _from_arrow(arrow.schema, iter(arrow.to_batches(_ROWS_AT_ONCE)), "the scores")
    with explained("The scores are not a table of numbers", "Give (rows, classes)."):
        return _from_array(to_numpy(given), "the scores", classes)


def checked_stream(
    name: str,
    columns: Columns,
    given_classes: Names | None,
    note: ScoresNote | None = None,
    live: bool = False,
) -> ScoreStream:
    header, chunks = columns
    if given_classes is not None and parse_class_names(given_classes) != header:
        raise ShakenError(f"{name} names its classes in its header. Leave out --classes.")
    if repeated := [column for column, times in Counter(header).items() if times > 1]:
        raise ShakenError(f"{name} has several columns named {listed(repeated)}. Rename them.")
    if len(header) < 2:
        raise ShakenError(f"{name} needs a column for each of two or more classes. Add them.")
    aliases = {} if note is None else dict(zip(note.classes, note.aliases, strict=False))
    classes = Classes(tuple(header), tuple(aliases.get(column, ()) for column in header))
    return ScoreStream(
        name,
        classes,
        None if note is None else note.origin,
        _checked(name, header, chunks, live),
        live,
        trained=() if note is None else note.trained,
    )


def _checked(name: str, header: list[str], chunks: Iterator[Chunk], live: bool) -> Iterator[Chunk]:
    seen: set[str] = set()
    for images, values in chunks:
        for image in () if live else images:  # an endless stream can't be remembered
            if image in seen:
                raise ShakenError(f"{name} has two rows for {image!r}. Keep one.")
            seen.add(image)
        values = np.asarray(values, np.float64)
        missing = np.isnan(values)
        for bad, fault in (
            (missing & ~missing.all(1, keepdims=True), "Fill it in, or empty the whole row."),
            (
                np.abs(values - 0.5) > 0.5 + _SLACK,
                "Scores lie in [0, 1]: put logits through a softmax or sigmoid first.",
            ),
        ):
            if bad.any():
                row, column = np.argwhere(bad)[0]
                raise ShakenError(
                    f"{name} gives {images[row]!r} the score {values[row, column]:g} for "
                    f"{header[column]!r}. {fault}".replace("score nan", "score NaN")
                )
        yield images, values.clip(0, 1)
    if not seen and not live:
        raise ShakenError(f"{name} has no rows. Add one row an image.")


def _from_array(array: Array, name: str, classes: Names | None) -> Columns:
    names = None if classes is None else parse_class_names(classes)
    if array.ndim != 2 or array.dtype.kind not in "fiub":
        raise ShakenError(f"{name} must be numbers in (rows, classes), not {array.shape}.")
    if names is not None and len(names) != array.shape[1]:
        raise ShakenError(
            f"{name} has {array.shape[1]} columns and {len(names)} names. Mend --classes."
        )
    spans = (
        range(at, min(at + _ROWS_AT_ONCE, len(array))) for at in range(0, len(array), _ROWS_AT_ONCE)
    )
    chunks = ((list(map(str, span)), array[span.start : span.stop]) for span in spans)
    return names or list(Classes.numbered(array.shape[1]).ids), chunks


def _image_column(table: DelimitedText) -> int | None:
    """The first column if its name fits, since a class too may be called "file" or "path"."""
    first = DelimitedText(table.name, table.header[:1], table.rows).find(IMAGE_COLUMNS)
    return table.find(IMAGE_COLUMNS) if first is None else first


def _from_arrow(schema: pa.Schema, batches: Iterator[pa.RecordBatch], name: str) -> Columns:
    image = _image_column(DelimitedText(name, schema.names, iter(())))
    columns = [
        at for at, n in enumerate(schema.names) if at != image and not n.startswith("__index")
    ]
    for kind in map(schema.field, columns):
        if not (pa.types.is_floating(kind.type) or pa.types.is_integer(kind.type)):
            raise ShakenError(f"{name} has a column {kind.name!r} that holds no scores. Drop it.")

    def chunks() -> Iterator[Chunk]:
        numbers = count()
        with explained(f"{name} is damaged", "Copy it again."):
            for batch in batches:
                ids = islice(numbers, len(batch)) if image is None else batch[image].to_pylist()
                values = [batch[at].to_numpy(zero_copy_only=False) for at in columns]
                yield [image_key(str(each)) for each in ids], np.stack(values, 1)

    return [schema.names[at] for at in columns], chunks()


def _from_text(table: DelimitedText, live: bool) -> Columns:
    found = _image_column(table)
    image = table.require(IMAGE_COLUMNS) if found is None else found
    # A column without a name is the row index that pandas writes.
    columns = [at for at, name in enumerate(table.header) if name and at != image]

    def numbers(line: int, row: Sequence[str]) -> list[float]:
        if not row[image]:
            raise ShakenError(f"{table.name}, line {line} names no image. Fix or delete that row.")
        values = []
        for at in columns:
            # No score reaches 1,000, so a comma can only be a decimal one.
            cell = row[at].replace(",", ".") or "nan"
            try:
                values.append(float(cell[:-1]) / 100 if cell.endswith("%") else float(cell))
            except ValueError:
                raise ShakenError(
                    f"{table.name}, line {line} has {row[at]!r} under {table.header[at]!r}, which "
                    "is no number. Fix it, or drop that column or row."
                ) from None
        return values

    def chunks() -> Iterator[Chunk]:
        while rows := list(islice(table.rows, 1 if live else _ROWS_AT_ONCE)):
            yield (
                [image_key(row[image]) for _, row in rows],
                np.array([numbers(*row) for row in rows]),
            )

    return [table.header[at] for at in columns], chunks()
