"""Delimited text, read as spreadsheets save it and written so that they can open it safely."""

import csv
import io
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from shaken._errors import ShakenError, explained, listed, settle

IMAGE_COLUMNS = (
    "image", "path", "file", "filename", "filepath", "imagepath", "imagename", "imageid", "img",
    "id",
)  # fmt: skip
LABEL_COLUMNS = ("label", "labels", "class", "classes", "classname", "category", "target")
STANDARD_STREAM = "-"
NONE = "none"  # the label that says that no class fits, unless the model has such a class

_SEPARATORS = (",", ";", "\t", "|")
_MOST_LINES_ABOVE_HEADER = 50
_NUMBER_OR_GAP = re.compile(r"(-?\d+(\.0)?)?")
_PICTURE_ID = re.compile("p[0-9a-f]{16}", re.IGNORECASE)
_FILE_NAME = "filename"  # the Hugging Face Hub reads every column whose name ends so as files
# A spreadsheet that splits at semicolons or tabs starts cells and rows inside ours, quoted or not.
_FORMULA_PLACES = (r"^{}(?='*[=+\-@\t\r])", r"""(?<=[;\t\r\n]){}(?=['" ]*[=+\-@])""")
_BEFORE_FORMULA, _GUARD = (
    re.compile("|".join(place.format(mark) for place in _FORMULA_PLACES)) for mark in ("", "'")
)


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def image_key(name: str) -> str:
    """One spelling for a path, whichever system wrote it."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def is_picture_id(cell: str) -> bool:
    """A user's own table may have a column `picture` too."""
    return _PICTURE_ID.fullmatch(cell) is not None


@dataclass
class InputTable:
    """A header, and rows (with their line numbers) that are read as they are asked for."""

    name: str
    header: list[str]
    rows: Iterator[tuple[int, list[str]]] = field(default_factory=lambda: iter(()))
    by_column: Callable[[str], list[Any]] | None = None  # reads a source that has no rows of text

    def find(self, names: Sequence[str]) -> int | None:
        """The column with the earliest of these names, in any letter case."""
        keys = [column_key(cell) for cell in self.header]
        for key in map(column_key, names):
            if keys.count(key) > 1:
                raise ShakenError(f"{self.name} has two columns named {key!r}. Rename one.")
            if key in keys:
                return keys.index(key)
        return None

    def require(self, names: Sequence[str], fix: str = "Rename the right one.") -> int:
        column = self.find(names)
        if column is None:
            raise ShakenError(
                f"{self.name} has no column named {names[0]!r}; it has {listed(self.header)}. {fix}"
            )
        return column

    @property
    def holds_decisions(self) -> bool:
        """Whether triage wrote it, so that its `label` is a gate's answer."""
        keys = set(map(column_key, self.header))
        is_ours = {"pcorrect", "accepted"} <= keys or {"classindex", "gate"} <= keys
        return is_ours and "label" in keys and "prediction" not in keys

    def file_columns(self) -> list[int]:
        keys = map(column_key, self.header)
        return [at for at, key in enumerate(keys) if key.endswith(_FILE_NAME)]

    def image_column(self) -> int:
        """A column such as `photo_file_name` goes before one of ids, and after the others."""
        column = self.find([name for name in IMAGE_COLUMNS if not name.endswith("id")])
        if column is not None or not self.file_columns():
            return self.require(IMAGE_COLUMNS)
        return settle(
            f"Which column of {self.name} holds the images?",
            {self.header[at]: at for at in self.file_columns()},
            "Name that one file_name.",
            lambda at: column_key(self.header[at]).removesuffix(_FILE_NAME) in IMAGE_COLUMNS,
            lambda at: "mask" not in column_key(self.header[at]),
        )

    def label_column(self, asked: str | None, required: bool = True) -> int | None:
        """The column that --label-column names, or else the one that is named as labels are."""
        if self.holds_decisions and column_key(asked or "label") == "label":
            raise ShakenError(
                f"{self.name} holds a gate's decisions, so its column 'label' is the gate's own "
                "answer. Put people's labels in another column, and name it with --label-column."
            )
        names = [asked] if asked else LABEL_COLUMNS
        if asked or required:
            self.require(names, "Name the one with the labels with --label-column.")
        found = [at for name in names if (at := self.find([name])) is not None]
        if not found or column_key(self.header[found[0]]) in ("label", "labels"):
            return next(iter(found), None)
        return settle(
            f"Which column of {self.name} holds the labels?",
            {self.header[at]: at for at in found},
            "Name it with --label-column.",
            lambda at: any(map(as_text, self.cells(at))),
            same=lambda one, other: _same_labels(self.cells(one), self.cells(other)),
        )

    def cells(self, column: int) -> list[Any]:
        """A whole column. The rows can still be read afterwards."""
        if self.by_column is not None:
            return self.by_column(self.header[column])
        rows = list(self.rows)
        self.rows = iter(rows)
        return [row[column] for _, row in rows]


def _same_labels(one: list[Any], other: list[Any]) -> bool:
    """Also where one column has the numbers of the classes that the other names."""
    pairs = set(zip(map(as_text, one), map(as_text, other), strict=True))
    firsts, seconds = {first for first, _ in pairs}, {second for _, second in pairs}
    numbered = [all(map(_NUMBER_OR_GAP.fullmatch, side)) for side in (firsts, seconds)]
    if numbered[0] != numbered[1]:
        return len(pairs) == len(firsts) == len(seconds)
    return all(first == second for first, second in pairs)


@contextmanager
def open_table(path: Path, keys: Sequence[str] = IMAGE_COLUMNS) -> Iterator[InputTable]:
    """Open a UTF-8 table whose header names one of `keys`. `-` is standard input."""
    if path.suffix.lower() in (".parquet", ".jsonl"):
        from pyarrow import json, parquet

        with explained(f"{path} is missing or unreadable", "Check the path, or save it as CSV."):
            table = (json.read_json if path.suffix.lower() == ".jsonl" else parquet.read_table)(
                path
            )
        yield from_arrow(str(path), table)
        return
    piped = str(path) == STANDARD_STREAM
    name = "Standard input" if piped else str(path)
    try:
        stream = sys.stdin.buffer if piped else path.open("rb")
    except OSError as error:
        raise ShakenError(f"Could not open {path}: {error.strerror}. Check the path.") from error
    with io.TextIOWrapper(stream, encoding="utf-8-sig", newline="") as text:
        try:
            yield _parse(name, text, keys)
        except (UnicodeDecodeError, csv.Error) as error:
            raise ShakenError(
                f"{name} is not a UTF-8 text table ({error}). Save it as 'CSV UTF-8'."
            ) from error


def from_arrow(name: str, table: Any) -> InputTable:
    columns = ([as_text(cell) for cell in column.to_pylist()] for column in table.columns)
    return InputTable(name, table.column_names, enumerate(map(list, zip(*columns, strict=True)), 1))


def as_text(cell: object) -> str:
    if isinstance(cell, list):
        return "|".join(map(as_text, cell))
    return "" if cell is None else str(cell).strip()


def _parse(name: str, lines: Iterator[str], keys: Sequence[str] = IMAGE_COLUMNS) -> InputTable:
    above, lone_word = [], 0
    for number, line in enumerate(islice(lines, _MOST_LINES_ABOVE_HEADER), 1):
        for separator in _SEPARATORS:
            try:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            except csv.Error:  # a wide header is one overlong cell under a wrong separator
                continue
            header = [_unguarded(cell.strip()) for cell in cells]
            while header and not header[-1]:
                header.pop()
            named = [column_key(cell) for cell in header if cell]
            has_files = keys is IMAGE_COLUMNS and any(key.endswith(_FILE_NAME) for key in named)
            if len(named) > 1 and (has_files or any(key in keys for key in named)):
                return InputTable(name, header, _rows(name, lines, separator, header, number))
        above.append(line)
        if keys is IMAGE_COLUMNS and column_key(line.strip().strip('"')) in keys:
            lone_word = number
    if lone_word:  # such as "image", which was no title, since no header has followed
        rest = chain(above[lone_word:], lines)
        return InputTable(name, ["image"], _rows(name, rest, ",", ["image"], lone_word))
    example = "image,label" if keys is IMAGE_COLUMNS else f"class,{keys[0]}"
    raise ShakenError(
        f"{name} has no header with an {keys[0]!r} column. Add one, such as {example}."
    )


def _rows(
    name: str, lines: Iterable[str], separator: str, header: list[str], header_line: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    width = len(header)
    for cells in reader:
        row = [_unguarded(cell.strip()) for cell in cells]
        line = header_line + reader.line_num
        if any(row[width:]):
            raise ShakenError(
                f"{name}, line {line} has more cells than the header's {width}. "
                f"Put quotes around any cell that holds {separator!r}."
            )
        row = row[:width] + [""] * (width - len(row))
        if any(row) and row != header:
            yield line, row


def _unguarded(cell: str) -> str:
    return _GUARD.sub("", cell) if "'" in cell else cell


def csv_line(cells: Iterable[object]) -> str:
    """One row. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    line = io.StringIO()
    csv.writer(line).writerow(
        _BEFORE_FORMULA.sub("'", cell) if isinstance(cell, str) else cell for cell in cells
    )
    return line.getvalue()[:-2] + "\n"
