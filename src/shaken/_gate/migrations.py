"""A gate's table and screen as an older format wrote them -> today's."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shaken._gate.calibration_table import FOREIGN, LOG_P_OF_LABEL
from shaken._gate.fitting.split import every_so_often
from shaken._labels.table import LabelTable
from shaken._store.files import Arrays


def todays_table(table: pa.Table) -> pa.Table:
    table = table if LOG_P_OF_LABEL in table.column_names else _from_format_1(table)
    return table if "group" in table.column_names else _from_format_3(table)


def _from_format_3(table: pa.Table) -> pa.Table:
    """It kept no groups, so only copies are known to belong together."""
    hashes, part = np.asarray(table["hash"]), np.asarray(table["part"])
    labels = LabelTable.of(table["image"].to_pylist(), group=hashes, trained=part == "fitting")
    for name, values in labels.columns().items():
        table = table if name in table.column_names else table.append_column(name, [values])
    return table


def _from_format_1(table: pa.Table) -> pa.Table:
    """It had no screen and no shortlists, and left all copies unused."""
    part = np.array(table["part"], object)
    used, copies = np.flatnonzero(part != "unused"), np.flatnonzero(part == "unused")
    used = used[np.argsort(part[used] != "fitting", kind="stable")]
    firsts = pc.index_in(table["hash"].take(copies), table["hash"].take(used).combine_chunks())
    copies, firsts = copies[np.asarray(firsts.is_valid())], np.asarray(firsts.drop_null())
    # Copies certify as often as other images do. Each fared as the image that it is a copy of.
    order = np.argsort(firsts, kind="stable")
    chosen = order[every_so_often(len(order), float(np.mean(part[used] != "fitting")))]
    source = np.arange(len(table))
    source[copies[chosen]], part[copies[chosen]] = used[firsts[chosen]], "repeat"
    columns = {name: table[name].take(source) for name in table.column_names}
    columns |= {"image": table["image"], "part": pa.array(part, pa.string())}
    columns[FOREIGN] = pa.array(np.zeros(len(table), bool), mask=part == "unused")
    columns[LOG_P_OF_LABEL] = pa.nulls(len(table), pa.float64())
    return pa.table(columns)


def todays_screen(arrays: Arrays) -> Arrays:
    """Format 2 had one Gaussian around the mean for each part, and weighed all parts alike."""
    parts = len(arrays["widths"])
    means = {f"{at}/centroids": np.zeros_like(arrays[f"{at}/along"]) for at in range(parts)}
    return {"weights": np.ones(parts)} | means | arrays
