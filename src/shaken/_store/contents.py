"""A result's folder: a manifest, one table, small pictures and a report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic

import pyarrow as pa
from msgspec.structs import replace

from shaken._store.manifest import (
    MANIFEST,
    AnyManifest,
    checked_file,
    read_manifest,
    write_manifest,
    write_result,
)
from shaken._store.output import REPORT_MARK, replacing_own
from shaken._store.parquet import parquet_bytes, read_parquet

REPORT = "report.html"

_PICTURES = "pictures.parquet"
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

    def write(self, folder: Path, report: str) -> None:
        pictures = {
            "name": pa.array(list(self.pictures), pa.string()),
            "jpeg": pa.array(list(self.pictures.values()), pa.binary()),
        }
        files = {
            _TABLES[self.manifest.kind()]: parquet_bytes(self.table),
            _PICTURES: parquet_bytes(pa.table(pictures)),
        }
        if not (folder / MANIFEST).exists():  # so that the folder is known as ours after a crash
            write_manifest(folder, replace(self.manifest, finished=False, files={}))
        with replacing_own(folder / REPORT, REPORT_MARK) as scratch:
            scratch.write_bytes(report.encode())
            write_result(folder, self.manifest, files)


def read_contents(folder: Path, form: type[AnyManifest]) -> Contents[AnyManifest]:
    manifest = read_manifest(folder, form)
    table = read_parquet(checked_file(folder, manifest, _TABLES[form.kind()]))
    pictures = read_parquet(checked_file(folder, manifest, _PICTURES)).to_pydict()
    return Contents(manifest, table, dict(zip(pictures["name"], pictures["jpeg"], strict=True)))
