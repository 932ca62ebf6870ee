"""A result's folder: a manifest and one table, and a report with its pictures, which may go."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Generic

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors.numpy
from msgspec.structs import replace

from shaken._arrays import Array
from shaken._errors import explained
from shaken._store.files import Arrays, scratch_of
from shaken._store.manifest import (
    MANIFEST,
    AnyManifest,
    checked_file,
    read_manifest,
    write_manifest,
    write_result,
)
from shaken._store.model import absolute_path, relative_path, with_paths
from shaken._store.output import REPORT_MARK, replacing_own

REPORT, SUMMARY = "report.html", "summary.md"

_PICTURES = "pictures.parquet"
_ARRAYS = "arrays.safetensors"
_TABLES = {
    "audit": "images.parquet",
    "gate": "calibration.parquet",
    "thresholds": "pictures-scored.parquet",
}


@dataclass(frozen=True)
class Contents(Generic[AnyManifest]):
    manifest: AnyManifest
    table: pa.Table
    pictures: dict[str, bytes]  # JPEG files, by the images' names
    arrays: Arrays = field(default_factory=dict)  # a gate's, each named PART/NAME

    def arrays_of(self, part: str) -> Arrays:
        start = part + "/"
        return {n.removeprefix(start): v for n, v in self.arrays.items() if n.startswith(start)}

    def write(self, folder: Path, report: str) -> None:
        files = {_TABLES[self.manifest.kind()]: parquet_bytes(self.table)}
        if self.pictures:
            files[_PICTURES] = pictures_bytes(self.pictures)
        if self.arrays:
            plain = {name: np.ascontiguousarray(each) for name, each in self.arrays.items()}
            files[_ARRAYS] = safetensors.numpy.save(plain)
        manifest = with_paths(self.manifest, partial(relative_path, folder=folder))
        if not (folder / MANIFEST).exists():  # so that the folder is known as ours after a crash
            write_manifest(folder, replace(manifest, finished=False, files={}))
        with replacing_own(folder / REPORT, REPORT_MARK) as scratch:
            scratch.write_bytes(report.encode())
            write_result(folder, manifest, files)


def read_contents(folder: Path, form: type[AnyManifest]) -> Contents[AnyManifest]:
    manifest = read_manifest(folder, form)
    table = read_parquet(checked_file(folder, manifest, _TABLES[form.kind()]))
    arrays = {}
    if _ARRAYS in manifest.files:
        arrays = safetensors.numpy.load(checked_file(folder, manifest, _ARRAYS).read_bytes())
    manifest = with_paths(manifest, partial(absolute_path, folder=folder))
    return Contents(manifest, table, _pictures(folder, manifest), arrays)


def _pictures(folder: Path, manifest: AnyManifest) -> dict[str, bytes]:
    """None of them, where the user has deleted their file."""
    if not ((folder / _PICTURES).exists() or scratch_of(folder / _PICTURES).exists()):
        return {}
    return read_pictures(checked_file(folder, manifest, _PICTURES))


def pictures_beside(gate: Path) -> Path:
    """A gate gets copied to other machines, so the user's pictures lie beside it and not in it."""
    return Path(f"{gate.resolve() if gate.name in ('', '..') else gate}.pictures")


def pictures_bytes(pictures: dict[str, bytes]) -> bytes:
    return parquet_bytes(pa.table({"name": list(pictures), "jpeg": list(pictures.values())}))


def read_pictures(path: Path) -> dict[str, bytes]:
    pictures = read_parquet(path).to_pydict()
    return dict(zip(pictures["name"], pictures["jpeg"], strict=True))


def named_column(numbers: Array, names: Sequence[str]) -> pa.Array:
    """Class numbers as names. A negative one is null."""
    return pa.array(names, pa.string()).take(pa.array(numbers, mask=numbers < 0))


def class_numbers(column: pa.ChunkedArray, names: Sequence[str]) -> Array:
    """The reverse of `named_column`."""
    return np.asarray(pc.index_in(column, pa.array(names, pa.string())).fill_null(-1))


def parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return bytes(sink.getvalue())


def read_parquet(path: Path) -> pa.Table:
    with explained(f"{path} is missing, cut short or not Parquet", "Copy or make it again."):
        return pq.ParquetFile(path).read()
