"""Tables of scores from any framework: a row for each image, and a column for each class."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import field
from numpy.typing import ArrayLike

from shaken._arrays import Array
from shaken._data.classes import Classes, Names, parse_class_names
from shaken._data.decode import to_numpy
from shaken._errors import ShakenError, explained, listed
from shaken._store.files import Location
from shaken._store.identity import ModelIdentity
from shaken._store.manifest import Document, read_document
from shaken._store.run_records import FastPath
from shaken._store.tables import (
    IMAGE_COLUMNS,
    STANDARD_STREAM,
    InputTable,
    as_text,
    image_key,
    open_table,
)

ROWS_AT_ONCE = 512


class ArrowTable(Protocol):
    """Or a DataFrame of pandas or Polars."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


ScoreSource: TypeAlias = Location | ArrowTable | ArrayLike
Chunk = tuple[list[str], Array]  # images and their scores; a row of NaN is an unreadable image
Columns = tuple[list[str], Iterator[Chunk]]  # the classes, and the rows


class ScoreOrigin(ModelIdentity, frozen=True, kw_only=True):
    views: int | str  # or "auto"
    search: str | None = None  # what "auto" stood for


class ScoresNote(Document, frozen=True, kw_only=True, tag="scores"):
    """Lies beside a table that `predict` wrote, and says what made it."""

    model: str
    views: int | str
    dtype: str
    origin: ScoreOrigin
    unreadable: dict[str, str]
    classes: tuple[str, ...]
    aliases: tuple[tuple[str, ...], ...]
    fast_paths: list[FastPath] = field(default_factory=list)
    boxes: str | None = None  # their file, from the table's folder
    trained: tuple[str, ...] = ()  # the images that the model was trained on, or on their groups


def note_path(table: Path) -> Path:
    return table.with_name(table.name + ".json")


@dataclass(frozen=True)
class ScoreTable:
    """Its rows are read and checked as they are asked for. Their values may be any numbers."""

    name: str  # in messages
    classes: Classes
    chunks: Iterator[Chunk]
    note: ScoresNote | None
    live: bool  # standard input, which comes row by row and may be endless


class OtherColumns:
    """Those of a table that hold no scores. Their cells are gathered as its rows are read."""

    def __init__(self) -> None:
        self.places: dict[str, int] = {}  # by what they hold
        self.cells: dict[str, list[str]] = defaultdict(list)

    def set_aside(self, table: InputTable, columns: list[int]) -> list[int]:
        """Choose the `places` among these columns, and give those that remain."""
        return columns


@contextmanager
def open_score_table(
    given: ScoreSource, classes: Names | None = None, other: OtherColumns | None = None
) -> Iterator[ScoreTable]:
    """`classes` names the columns of an array, whose images are named by their row numbers."""
    other = other or OtherColumns()
    if not isinstance(given, str | os.PathLike):
        yield score_table("the scores", _from_object(given, classes, other), classes, other=other)
        return
    path, live = Path(given), str(given) == STANDARD_STREAM
    has_note = not live and note_path(path).is_file()
    note = read_document(note_path(path), ScoresNote) if has_note else None
    if path.suffix.lower() == ".npy":
        with explained(f"{path} is missing, cut short or no array of numbers", "Save it again."):
            columns = _from_array(np.load(path, "r"), str(path), classes)
        yield score_table(str(path), columns, classes, note)
    elif path.suffix.lower() == ".parquet":
        with explained(f"{path} is missing, cut short or not Parquet", "Copy it again."):
            file = pq.ParquetFile(path)
        columns = _from_arrow(file.schema_arrow, file.iter_batches(ROWS_AT_ONCE), str(path), other)
        yield score_table(str(path), columns, classes, note, other=other)
    else:
        with open_table(path) as text:
            yield score_table(text.name, _from_text(text, live, other), classes, note, live, other)


def score_table(
    name: str,
    columns: Columns,
    given_classes: Names | None = None,
    note: ScoresNote | None = None,
    live: bool = False,
    other: OtherColumns | None = None,
) -> ScoreTable:
    header, chunks = columns
    if given_classes is not None and parse_class_names(given_classes) != header:
        raise ShakenError(f"{name} names its classes in its header. Leave out --classes.")
    if repeated := [column for column, times in Counter(header).items() if times > 1]:
        raise ShakenError(f"{name} has several columns named {listed(repeated)}. Rename them.")
    if len(header) < 2 and not (other and "answer" in other.places):
        raise ShakenError(f"{name} needs a column for each of two or more classes. Add them.")
    aliases = {} if note is None else dict(zip(note.classes, note.aliases, strict=False))
    classes = Classes(tuple(header), tuple(aliases.get(column, ()) for column in header))
    return ScoreTable(name, classes, _checked(name, header, chunks, live), note, live)


def _checked(name: str, header: list[str], chunks: Iterator[Chunk], live: bool) -> Iterator[Chunk]:
    seen: set[str] = set()
    for images, values in chunks:
        for image in () if live else images:  # an endless stream can't be remembered
            if image in seen:
                raise ShakenError(f"{name} has two rows for {image!r}. Keep one.")
            seen.add(image)
        values = np.asarray(values, np.float64)
        missing = np.isnan(values)
        if (gaps := missing & ~missing.all(1, keepdims=True)).any():
            row, column = np.argwhere(gaps)[0]
            raise ShakenError(
                f"{name} gives {images[row]!r} the score NaN for {header[column]!r}. Fill it in, "
                "or empty the whole row."
            )
        yield images, values
    if not seen and not live:
        raise ShakenError(f"{name} has no rows. Add one row an image.")


def _from_object(given: object, classes: Names | None, other: OtherColumns) -> Columns:
    if hasattr(given, "__arrow_c_stream__"):
        arrow = pa.table(given)
        return _from_arrow(arrow.schema, iter(arrow.to_batches(ROWS_AT_ONCE)), "the scores", other)
    with explained("The scores are not a table of numbers", "Give (rows, classes)."):
        return _from_array(to_numpy(given), "the scores", classes)


def _from_array(array: Array, name: str, classes: Names | None) -> Columns:
    names = None if classes is None else parse_class_names(classes)
    if array.ndim != 2 or array.dtype.kind not in "fiub":
        raise ShakenError(f"{name} must be numbers in (rows, classes), not {array.shape}.")
    if names is not None and len(names) != array.shape[1]:
        raise ShakenError(
            f"{name} has {array.shape[1]} columns and {len(names)} names. Fix --classes."
        )
    ids = list(map(str, range(len(array))))
    parts = (slice(at, at + ROWS_AT_ONCE) for at in range(0, len(array), ROWS_AT_ONCE))
    chunks = ((ids[part], array[part]) for part in parts)
    return names or list(Classes.numbered(array.shape[1]).ids), chunks


def _image_column(table: InputTable) -> int | None:
    """The first column if its name fits, since a class too may be called "file" or "path"."""
    first = InputTable(table.name, table.header[:1], table.rows).find(IMAGE_COLUMNS)
    return table.find(IMAGE_COLUMNS) if first is None else first


def _from_arrow(
    schema: pa.Schema, batches: Iterator[pa.RecordBatch], name: str, other: OtherColumns
) -> Columns:
    image = _image_column(header := InputTable(name, schema.names))
    columns = [
        at for at, n in enumerate(schema.names) if at != image and not n.startswith("__index")
    ]
    columns = other.set_aside(header, columns)
    for kind in map(schema.field, columns):
        if not (pa.types.is_floating(kind.type) or pa.types.is_integer(kind.type)):
            raise ShakenError(f"{name} has a column {kind.name!r} that holds no scores. Drop it.")

    def chunks() -> Iterator[Chunk]:
        numbers = count()
        with explained(f"{name} is damaged", "Copy it again."):
            for batch in batches:
                ids = islice(numbers, len(batch)) if image is None else batch[image].to_pylist()
                values = [batch[at].to_numpy(zero_copy_only=False) for at in columns]
                for role, at in other.places.items():
                    other.cells[role] += map(as_text, batch[at].to_pylist())
                yield [image_key(str(each)) for each in ids], np.stack(values, 1)

    return [schema.names[at] for at in columns], chunks()


def _from_text(table: InputTable, live: bool, other: OtherColumns) -> Columns:
    found = _image_column(table)
    image = table.require(IMAGE_COLUMNS) if found is None else found
    # A column without a name is the row index that pandas writes.
    columns = [at for at, name in enumerate(table.header) if name and at != image]
    columns = other.set_aside(table, columns)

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
        while rows := list(islice(table.rows, 1 if live else ROWS_AT_ONCE)):
            for role, at in other.places.items():
                other.cells[role] += (row[at] for _, row in rows)
            yield (
                [image_key(row[image]) for _, row in rows],
                np.array([numbers(*row) for row in rows]),
            )

    return [table.header[at] for at in columns], chunks()
