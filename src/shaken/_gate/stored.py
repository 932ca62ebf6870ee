"""A gate's folder, in any format <-> its policy and its certificate."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shaken._gate.certificate import Certificate, Promise
from shaken._gate.fitting.split import every_so_often
from shaken._gate.policy.neighbours import Neighbours
from shaken._gate.policy.policy import Policy
from shaken._gate.policy.screen import Screen
from shaken._gate.records import GateManifest
from shaken._gate.summary import FOREIGN, LOG_P_OF_LABEL, calibration_set, table_parts
from shaken._labels.table import LabelTable
from shaken._store.contents import Contents, read_contents
from shaken._store.files import Arrays

StoredGate = Contents[GateManifest]

_NEIGHBOURS, _SCREEN = "neighbours", "screen"
FOREIGN_SCORES = "examples/log_odds"  # among its arrays
GRAPH = "int8/graph"  # so are the bytes of this ONNX file


def read_gate(folder: Path) -> StoredGate:
    stored = read_contents(folder, GateManifest)
    return Contents(stored.manifest, todays_table(stored.table), stored.pictures, stored.arrays)


def arrays_of(policy: Policy) -> Arrays:
    parts = {_NEIGHBOURS: policy.neighbours, _SCREEN: policy.screen}
    return {
        f"{part}/{name}": values
        for part, fitted in parts.items()
        if fitted is not None
        for name, values in fitted.arrays.items()
    }


def policy_of(stored: StoredGate) -> Policy:
    record = stored.manifest.record
    neighbours, layers = stored.arrays_of(_NEIGHBOURS), record.summary.screened_layers
    return Policy(
        record.procedure.stages,
        record.procedure.power,
        record.procedure.shortlist,
        Neighbours(neighbours) if neighbours else None,
        None if layers is None else Screen(layers, todays_screen(stored.arrays_of(_SCREEN))),
    )


def certificate_of(stored: StoredGate) -> Certificate:
    asked, record = stored.manifest.identity, stored.manifest.record
    share = 1.0 if record.summary.learnt is None else record.summary.learnt.share
    return Certificate(
        Promise(asked.max_error, asked.confidence, dict(asked.max_miss), share),
        record.cut,
        calibration_set(table_parts(stored.table)[1], record.model.classes),
    )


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
