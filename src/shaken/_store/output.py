"""Tables and reports that people may edit or still need. None of that is ever overwritten."""

import itertools
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from shaken._errors import ShakenError, warn
from shaken._store.files import checksum_of, locked, staged, sync, write_bytes, writing
from shaken._store.manifest import Manifest, changed_since_written, claim, write_manifest
from shaken._store.tables import STANDARD_STREAM, csv_line

AddRows = Callable[[Iterable[Iterable[object]]], None]

REPORT_MARK = b"<title>shaken: "
DECISIONS_MARK = b"image,label,p_correct,accepted,entropy,passes"
_TYPES = {
    **dict.fromkeys(("p_correct", "entropy", "suspicion", "chance"), pa.float64()),
    **dict.fromkeys(("accepted", "spot_check"), pa.bool_()),
    **dict.fromkeys(("passes", "class_index"), pa.int64()),
}


def is_plain_file(path: Path) -> bool:
    """Now or once it is written, and so no standard output, pipe or device."""
    return str(path) != STANDARD_STREAM and (path.is_file() or not path.exists())


def _checksums_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.shaken")


def batch_note_of(table: Path) -> Path:
    """Where format 2 kept what a table of decisions now holds in its own columns."""
    return table.with_name(f".{table.name}.batch")


def set_aside(path: Path) -> None:
    """Rename an earlier result by the day on which it was written, with its hidden files."""
    if not path.is_file() or not path.stat().st_size:
        return
    with writing(path):
        day = date.fromtimestamp(path.stat().st_mtime)
        names = (path.with_stem(f"{path.stem}.{day}_{at:03}") for at in itertools.count(1))
        kept = next(name for name in names if not name.exists())
        path.rename(kept)
        for hidden in (_checksums_of, batch_note_of):
            if hidden(path).exists():
                hidden(path).replace(hidden(kept))
    warn(f"The earlier {path} is kept as {kept.name}.")


def discard(path: Path) -> None:
    """Remove an outdated result. One that may have been edited is set aside instead."""
    known = _checksums_of(path)
    with writing(path):
        if path.is_file() and known.exists() and checksum_of(path).encode() in known.read_bytes():
            path.unlink()
    set_aside(path)


def require_replaceable(path: Path, mark: bytes | None) -> None:
    """It must be our output of the same kind, known by `mark`: a table's header, or a title.

    If a checksum lies beside it, that must match too. A kind without a mark needs one.
    """
    if path.is_dir():
        raise ShakenError(f"{path} is a folder. Name a file.")
    if not path.is_file() or not path.stat().st_size:
        return
    with writing(path):
        known = _checksums_of(path)
        if not (known.exists() if mark is None else _has_mark(path, mark)):
            raise ShakenError(f"{path} already holds something else. Name another file.")
        if known.exists() and checksum_of(path).encode() not in known.read_bytes():
            raise changed_since_written(path)


def _has_mark(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        start = file.read(len(mark) + 1000)
    if mark.startswith(DECISIONS_MARK):  # options add columns to these
        return start.startswith(DECISIONS_MARK)
    return start.startswith(mark) if mark.endswith(b"\n") else mark in start


@contextmanager
def _only_writer(path: Path, mark: bytes | None) -> Iterator[None]:
    with locked(path, path.with_name(f".{path.name}.lock")):
        require_replaceable(path, mark)
        yield


@contextmanager
def replacing_own(path: Path, mark: bytes | None, keep: bool = False) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once the block ends well.

    With `keep`, an earlier file that differs is set aside. So is one that has lost its checksum,
    since it may have been edited.
    """
    with _only_writer(path, mark), staged(path) as scratch:
        yield scratch
        sync(scratch)
        require_replaceable(path, mark)  # again, since a job can take hours
        # The old one too, since a crash may leave either file.
        checksums = [checksum_of(each) for each in (scratch, path) if each.exists()]
        if len(set(checksums)) > 1 and (keep or not _checksums_of(path).exists()):
            set_aside(path)
        write_bytes(_checksums_of(path), "\n".join(checksums).encode())
        scratch.replace(path)


def write_report(path: Path, html: str, keep: bool = False) -> None:
    with replacing_own(path, REPORT_MARK, keep) as scratch:
        scratch.write_bytes(html.encode())


@contextmanager
def _writing_live(path: Path, mark: bytes) -> Iterator[Path]:
    with _only_writer(path, mark), writing(path):
        set_aside(path)
        _checksums_of(path).unlink(missing_ok=True)
        try:
            yield path
        finally:  # a stream is often ended by Ctrl-C
            write_bytes(_checksums_of(path), checksum_of(path).encode())


def table_mark(path: Path, header: Sequence[str]) -> bytes | None:
    return None if path.suffix.lower() == ".parquet" else csv_line(header).encode()


@contextmanager
def growing_table(
    path: Path | None, header: Sequence[str], live: bool = False, of_scores: bool = False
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

    mark = csv_line(header).encode()
    if path is None:
        yield lambda rows: None
    elif str(path) == STANDARD_STREAM:
        yield adding_to(sys.stdout)
    elif table_mark(path, header) is None:
        with (
            replacing_own(path, None, keep=True) as target,
            _growing_parquet(target, header, of_scores) as add,
        ):
            yield add
    elif not is_plain_file(path):
        require_replaceable(path, mark)
        with writing(path), path.open("w", encoding="utf-8", newline="") as file:
            yield adding_to(file)
    else:
        place = _writing_live(path, mark) if live else replacing_own(path, mark, keep=True)
        with place as target, target.open("w", encoding="utf-8", newline="") as file:
            yield adding_to(file)


@contextmanager
def _growing_parquet(path: Path, header: Sequence[str], of_scores: bool) -> Iterator[AddRows]:
    """Takes the cells that a CSV file would get. An empty one is null."""
    kinds = [pa.float32() if of_scores else _TYPES.get(name, pa.string()) for name in header[1:]]
    schema = pa.schema(zip(header, [pa.string(), *kinds], strict=True))

    def add(rows: Iterable[Iterable[object]]) -> None:
        texts = [[None if cell in (None, "") else str(cell) for cell in row] for row in rows]
        if columns := [pa.array(cells, pa.string()) for cells in zip(*texts, strict=True)]:
            writer.write_table(pa.table(columns, list(header)).cast(schema))

    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        yield add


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
