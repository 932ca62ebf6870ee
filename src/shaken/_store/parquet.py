"""The per-image tables inside a result's folder."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from shaken._errors import explained
from shaken._store.files import replacing


def write_parquet(path: Path, table: pa.Table) -> None:
    with replacing(path) as scratch:
        pq.write_table(table, scratch, compression="zstd")


def read_parquet(path: Path) -> pa.Table:
    with explained(f"{path} is missing, cut short or not Parquet", "Copy or make it again."):
        return pq.ParquetFile(path).read()
