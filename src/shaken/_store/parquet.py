"""The Parquet tables inside a result's folder."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shaken._arrays import Array
from shaken._errors import explained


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
