"""A gate's folder <-> its policy and its certificate."""

from pathlib import Path

from shaken._gate.calibration_table import calibration_set, table_parts
from shaken._gate.certificate import Certificate, Promise
from shaken._gate.migrations import todays_screen, todays_table
from shaken._gate.policy.neighbours import Neighbours
from shaken._gate.policy.policy import Policy
from shaken._gate.policy.screen import Screen
from shaken._gate.records import GateManifest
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
