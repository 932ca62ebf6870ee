"""A result's folder: a manifest, one table, small pictures and a report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic

import pyarrow as pa
from msgspec.structs import replace

from shaken._store.files import write_bytes
from shaken._store.manifest import AnyManifest, read_manifest, write_manifest
from shaken._store.parquet import read_parquet, write_parquet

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
        write_manifest(folder, replace(self.manifest, finished=False))
        write_parquet(folder / _TABLES[self.manifest.kind()], self.table)
        write_parquet(folder / _PICTURES, pa.table(pictures))
        write_bytes(folder / REPORT, report.encode())
        write_manifest(folder, replace(self.manifest, finished=True))


def read_contents(folder: Path, form: type[AnyManifest]) -> Contents[AnyManifest]:
    manifest = read_manifest(folder, form)
    pictures = read_parquet(folder / _PICTURES).to_pydict()
    by_name = dict(zip(pictures["name"], pictures["jpeg"], strict=True))
    return Contents(manifest, read_parquet(folder / _TABLES[form.kind()]), by_name)
