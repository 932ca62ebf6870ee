"""Another promise from a gate's stored figures. No torch."""

import dataclasses
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import asdict, replace

from shaken._data.classes import Classes, require_joinable
from shaken._errors import ShakenError, require_share, warn
from shaken._gate.calibration_table import LOG_P_OF_LABEL, judged_rows, table_parts, with_cut
from shaken._gate.certify import Promise, certify
from shaken._gate.conformal import Sets, fit_sets
from shaken._gate.cut_figures import cut_figures, foreign_examples
from shaken._gate.gate import Gate
from shaken._gate.page.findings import gate_cautions
from shaken._gate.promise import Limits, Misses
from shaken._gate.records import EXAMPLES, GateManifest, GateRecord, GateSummary
from shaken._stats import Array
from shaken._store.contents import Contents, read_contents
from shaken._store.files import Location


def recalibrate(
    gate: Gate | Location,
    *,
    out: Location | None = None,
    max_error: float | None = None,
    max_miss: Misses | None = None,
    confidence: float | None = None,
    sets: float | None = None,
) -> Gate:
    """The same gate, or the folder of one, with another promise. It needs no model and no images.

    What is not given stays as it was, and so do the limits of classes that `max_miss` doesn't name.
    """
    require_share("--sets", sets)
    stored = gate._contents if isinstance(gate, Gate) else read_contents(Path(gate), GateManifest)
    record, names = stored.manifest.record, stored.manifest.record.model.classes
    promise = _promise(stored.manifest, max_error, confidence, max_miss)

    fitting, certifying = table_parts(stored.table)
    fitted = judged_rows(fitting, names) if record.summary.fitted else None
    tested = judged_rows(certifying, names)
    cut = certify(fitted, tested, promise)
    summary = replace(record.summary, **asdict(cut_figures(fitted, tested, cut, promise, names)))
    if sets is not None:
        summary = replace(summary, sets=_sets(sets, record, certifying, tested.repeated))
    if summary.foreign is not None:
        tried = stored.arrays_of(EXAMPLES)["log_odds"]
        summary = replace(summary, foreign=foreign_examples(tried, cut, promise.confidence))
    for caution in gate_cautions(summary):
        warn(caution)

    changed = _changed(stored, promise, cut, summary)
    made = gate.with_record(changed) if isinstance(gate, Gate) else Gate(changed)
    return made if out is None else made.save(out)


def _promise(
    stored: GateManifest, max_error: float | None, confidence: float | None, misses: Misses | None
) -> Promise:
    before, model = stored.identity, stored.record.model
    asked = Limits(
        before.max_error if max_error is None else max_error,
        before.confidence if confidence is None else confidence,
        misses,
    ).promise(Classes(model.classes, model.aliases))
    return dataclasses.replace(asked, max_miss={**dict(before.max_miss), **asked.max_miss})


def _sets(level: float, record: GateRecord, certifying: pa.Table, repeated: Array | None) -> Sets:
    if LOG_P_OF_LABEL not in certifying.column_names:
        raise ShakenError(
            "This gate is from format 1, which kept no probabilities of other classes. For "
            "--sets, calibrate again."
        )
    require_joinable(record.model.classes)
    assert repeated is not None
    all_listed = record.procedure.shortlist == len(record.model.classes)
    return fit_sets(level, np.asarray(certifying[LOG_P_OF_LABEL]), repeated, all_listed)


def _changed(
    stored: Contents[GateManifest], promise: Promise, cut: float | None, summary: GateSummary
) -> Contents[GateManifest]:
    table = with_cut(stored.table, cut)
    reviewed = set(table.filter(~pc.field("accepted"))["image"].to_pylist())
    queue = [image for image in stored.manifest.record.queue if image in reviewed]
    identity = replace(
        stored.manifest.identity,
        max_error=promise.max_error,
        confidence=promise.confidence,
        max_miss=sorted(promise.max_miss.items()),
        sets=None if summary.sets is None else summary.sets.level,
    )
    # What the best answer would cover was estimated for the old promise.
    summary = replace(summary, best_would_give=None)
    record = replace(stored.manifest.record, summary=summary, cut=cut, queue=queue)
    return dataclasses.replace(
        stored, manifest=GateManifest(identity=identity, record=record), table=table
    )
