"""Tables that a job writes to a file of the user's choice."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

from msgspec import Struct

from shaken._errors import ShakenError
from shaken._store.files import replacing, write_bytes, writing
from shaken._store.manifest import Manifest, claim, write_manifest
from shaken._store.tables import STANDARD_STREAM, csv_line

AddRows = Callable[[Iterable[Iterable[object]]], None]

REPORT_MARK = b"<title>shaken: "


def is_plain_file(path: Path) -> bool:
    """Now or once it is written, and so no standard output, pipe or device."""
    return str(path) != STANDARD_STREAM and (path.is_file() or not path.exists())


def require_replaceable(path: Path, mark: bytes) -> None:
    """Only an earlier output of the same kind, known by `mark` near its start, is overwritten."""
    if path.is_dir():
        raise ShakenError(f"{path} is a folder. Name a file.")
    if path.is_file() and path.stat().st_size:
        with writing(path), path.open("rb") as file:
            if mark not in file.read(len(mark) + 1000):
                raise ShakenError(f"{path} already holds something else. Name another file.")


def write_report(path: Path, html: str) -> None:
    require_replaceable(path, REPORT_MARK)
    write_bytes(path, html.encode())


@contextmanager
def growing_table(
    path: Path | None, header: Sequence[str], live: bool = False
) -> Iterator[AddRows]:
    """Rows go to `path.partial` as they come, which becomes `path` at the end.

    A `live` table has no end to wait for, and goes straight to `path`. So does "-".
    """

    def adding_to(file: TextIO) -> AddRows:
        def add(rows: Iterable[Iterable[object]]) -> None:
            file.writelines(map(csv_line, rows))
            file.flush()

        add([header])
        return add

    if path is None:
        yield lambda rows: None
    elif str(path) == STANDARD_STREAM:
        yield adding_to(sys.stdout)
    else:
        require_replaceable(path, csv_line(header).encode())
        direct = live or not is_plain_file(path)
        with (
            writing(path),
            nullcontext(path) if direct else replacing(path) as target,
            target.open("w", encoding="utf-8", newline="") as file,
        ):
            yield adding_to(file)


@contextmanager
def work_beside(path: Path | None, begun: Manifest[Struct]) -> Iterator[Path | None]:
    """A folder for the blocks of the job that writes `path`. It goes once the job is done."""
    if path is None or not is_plain_file(path):
        yield None
        return
    folder, done = path.with_name(path.name + ".work"), False
    with claim(folder, type(begun), begun.identity):
        try:
            write_manifest(folder, begun)
            yield folder / "blocks"
            done = True
        finally:
            if done or not (folder / "blocks").exists():
                shutil.rmtree(folder, ignore_errors=True)
