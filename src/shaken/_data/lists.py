"""The forms that a table of images and labels comes in."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, starmap
from pathlib import Path

from shaken._data.decode import IMAGE_SUFFIXES
from shaken._data.images import UNLABELLED
from shaken._errors import ShakenError
from shaken._store.tables import DelimitedText, open_table

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".jsonl"}

_SUFFIX = "|".join(sorted(map(re.escape, IMAGE_SUFFIXES)))
_LISTED = re.compile(
    rf'\s*"?(.+?(?:{_SUFFIX}))"?(?:[\s,;|]+"?([^,;\t]*?)"?)?[\s,;]*', re.IGNORECASE
)


@contextmanager
def open_list(path: Path) -> Iterator[DelimitedText]:
    """A table of images. It may also have no header, or be one-hot as Roboflow's _classes.csv."""
    lines = _without_header(path)
    if lines is not None:
        yield DelimitedText(
            str(path), ["image", "label"][: max(len(row) for _, row in lines)], iter(lines)
        )
        return
    with open_table(path) as table:
        yield _from_one_hot(table) if path.stem == "_classes" else table


def _without_header(path: Path) -> list[tuple[int, list[str]]] | None:
    """Its rows, if it begins with paths of images. Each may be followed by a label."""
    if path.suffix.lower() not in TABLE_SUFFIXES - {".jsonl"} or not path.is_file():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = ((at, line) for at, line in enumerate(file, 1) if line.strip(" \t\n,;"))
        first = next(lines, (0, ""))
        if not _LISTED.fullmatch(first[1]):
            return None
        rows = [(at, _LISTED.fullmatch(line)) for at, line in chain([first], lines)]
    if bad := [at for at, match in rows if match is None or "\ufffd" in match[0]]:
        raise ShakenError(
            f"{path}, line {bad[0]} is not an image's path and its label, in UTF-8. Fix it, or "
            "begin the file with a header such as image,label."
        )
    cells = [(at, [match[1], match[2] or ""]) for at, match in rows if match is not None]
    return cells if any(row[1] for _, row in cells) else [(at, row[:1]) for at, row in cells]


def _from_one_hot(table: DelimitedText) -> DelimitedText:
    image = table.image_column()

    def labelled(line: int, row: list[str]) -> tuple[int, list[str]]:
        marked = [name for name, cell in zip(table.header, row, strict=True) if cell == "1"]
        if len(marked) > 1:
            raise ShakenError(f"{table.name}, line {line} has several classes. Pass --labels none.")
        return line, [row[image], marked[0] if marked else str(UNLABELLED)]

    return DelimitedText(table.name, ["image", "label"], starmap(labelled, table.rows))
