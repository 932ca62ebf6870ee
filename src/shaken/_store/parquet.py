"""Parquet: the tables inside a result's folder, and those that users ask for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shaken._arrays import Array
from shaken._errors import explained

_TYPES = {
    **dict.fromkeys(("p_correct", "entropy", "suspicion", "chance"), pa.float64()),
    **dict.fromkeys(("accepted", "spot_check"), pa.bool_()),
    **dict.fromkeys(("passes", "class_index"), pa.int64()),
}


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


@contextmanager
def growing_parquet(
    path: Path, header: Sequence[str], of_scores: bool
) -> Iterator[Callable[[Iterable[Iterable[object]]], None]]:
    """Takes the cells that a CSV file would get. An empty one is null."""
    kinds = [pa.float32() if of_scores else _TYPES.get(name, pa.string()) for name in header[1:]]
    schema = pa.schema(zip(header, [pa.string(), *kinds], strict=True))

    def add(rows: Iterable[Iterable[object]]) -> None:
        texts = [[None if cell in (None, "") else str(cell) for cell in row] for row in rows]
        if columns := [pa.array(cells, pa.string()) for cells in zip(*texts, strict=True)]:
            writer.write_table(pa.table(columns, list(header)).cast(schema))

    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        yield add
