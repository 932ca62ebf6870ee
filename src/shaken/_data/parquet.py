"""Parquet as the Hugging Face Hub lays it out, or with a column of paths."""

import io
import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shaken._data.decode import decode
from shaken._data.folder import find_file
from shaken._data.images import Encoded, Images, Labels, Rows, Unreadable, check_size
from shaken._data.lists import names_of_numbers, require_one_image_column
from shaken._data.selection import DataRequest, Splits, split_word
from shaken._errors import ShakenError, explained, listed
from shaken._store.tables import IMAGE_COLUMNS, InputTable, image_key

UNNAMED_SPLIT = "other"

_FIX = "Download or copy it again."


def _shardless(file: Path) -> str:
    return re.split(r"(?:^|[-_.])\d", file.stem)[0]


def parquet_splits(files: Iterable[Path], request: DataRequest) -> Splits:
    """Files with "test" in their names are that split, unless they differ, as test_ood does."""
    by_word: dict[str, dict[str, list[Path]]] = {}
    for file in files:
        if file.suffix.lower() == ".parquet" and file.stem != "metadata":
            name = _shardless(file) if split_word(_shardless(file)) else file.parent.name
            word = split_word(file.stem) or split_word(name)
            named = by_word.setdefault(word or UNNAMED_SPLIT, {})
            named.setdefault(name if word else UNNAMED_SPLIT, []).append(file)
    splits: dict[str, list[Path]] = {}
    for word, named in by_word.items():
        splits |= named if len(named) > 1 else dict.fromkeys([word], *named.values())
    return {name: partial(_read_split, shards, request) for name, shards in splits.items()}


class RowGroups:
    """Reads the row group that a picture lies in, and keeps the last one."""

    def __init__(self, files: list[Path], column: str) -> None:
        self.files, self.column = files, column
        self.groups: list[tuple[Path, int]] = []
        self.starts = [0]
        self.kept: tuple[int, Any] = (-1, None)
        for file in files:
            metadata = _open(file).metadata
            for index in range(metadata.num_row_groups):
                group = metadata.row_group(index)
                check_size(f"A row group of {file}", group.total_byte_size)
                self.groups.append((file, index))
                self.starts.append(self.starts[-1] + group.num_rows)

    def __getitem__(self, row: int) -> Encoded:
        group = bisect_right(self.starts, row) - 1
        file, index = self.groups[group]
        kept = self.kept
        if kept[0] != group:
            with explained(f"{file} is damaged", _FIX):
                kept = self.kept = group, _open(file).read_row_group(index, [self.column])[0]
        cell = kept[1][row - self.starts[group]].as_py()
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if cell is None:
            raise Unreadable("its cell is empty")
        if isinstance(cell, str):
            return partial(decode, find_file(file.parent, image_key(cell)))
        return partial(decode, io.BytesIO(cell))

    def cells(self, column: str) -> list[str]:
        """Of another column, as text. There are none if the files lack it."""
        table = _table(self.files, _open(self.files[0]).schema_arrow.names)
        values = [] if (at := table.find([column])) is None else table.cells(at)
        return ["" if value is None else str(value) for value in values]

    def file_names(self, ids: Sequence[str], rows: Rows) -> Sequence[str]:
        """Embedded pictures are numbered, but may have their former paths beside them."""
        if not pa.types.is_struct(_open(self.files[0]).schema_arrow.field(self.column).type):
            return ids
        cells = _column(self.files, f"{self.column}.path")
        return [cells[row]["path"] or "" for row in rows.tolist()]


def _read_split(files: list[Path], request: DataRequest) -> Images:
    schema = _open(files[0]).schema_arrow
    table, label = _table(files, schema.names), None
    if request.takes_labels_of(table):
        at = table.label_column(request.label_column, required=False)
        at = table.find(["fine_label"]) if at is None else at
        label = None if at is None else table.header[at]
    subsets = {f"{file.parent.name}/{_shardless(file)}": file for file in files}
    if len(subsets) > 1 and request.glob != "*":
        raise ShakenError(
            f"The Parquet files belong to the subsets {listed(subsets)}, which may repeat images "
            "or number their classes differently. Choose one by its path or with --glob, or pass "
            "--glob '*' to join them."
        )
    kinds = {
        field.name: field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        for field in schema
    }
    texts = [name for name, kind in kinds.items() if kind in (pa.string(), pa.large_string())]
    column = _image_column(files, schema, texts)
    pictures, labels = RowGroups(files, column), None
    if label is not None:
        meanings = names_of_numbers(_table(files, [label, *texts]), 0)
        labels = replace(_labels(files, label), meanings=meanings)
    images = Images.numbered(pictures, pictures.starts[-1], labels)
    if column not in texts:
        return images
    require_one_image_column(_table(files, texts), texts.index(column), files[0].parent)
    return replace(images, ids=[image_key(str(path)) for path in _column(files, column)])


def _open(file: Path) -> pq.ParquetFile:
    with explained(f"{file} is cut short or not Parquet", _FIX):
        return pq.ParquetFile(file)


def _table(files: list[Path], columns: list[str]) -> InputTable:
    return InputTable(str(files[0]), columns, by_column=partial(_column, files))


def _image_column(files: list[Path], schema: pa.Schema, texts: list[str]) -> str:
    encoded = [
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    table = _table(files, encoded or texts)
    if not encoded and table.file_columns():
        return texts[table.image_column()]
    at = 0 if len(encoded) == 1 else table.find(IMAGE_COLUMNS)
    if at is None:
        raise ShakenError(
            f"{files[0]} has no column of image files or paths among {listed(schema.names)}. "
            "Name that column 'image'."
        )
    return table.header[at]


def _column(files: list[Path], name: str) -> list[Any]:
    with explained(f"Could not read {name!r} from every Parquet file in {files[0].parent}", _FIX):
        return [value for file in files for value in _open(file).read([name])[0].to_pylist()]


def _labels(files: list[Path], column: str) -> Labels:
    names = [_class_names(file, column) for file in files]
    if all(own == names[0] for own in names):
        return Labels.of(np.array(_column(files, column)), names[0])
    return Labels.joined(
        [Labels.of(_column([file], column), own) for file, own in zip(files, names, strict=True)]
    )


def _class_names(file: Path, column: str) -> list[str] | None:
    described = json.loads((_open(file).schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    names: list[str] | None = (
        described.get("info", {}).get("features", {}).get(column, {}).get("names")
    )
    return names
