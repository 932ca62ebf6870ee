"""Another promise from a gate's stored figures. No torch."""

import dataclasses
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from msgspec.structs import asdict, replace

from shaken._data.classes import Classes, require_joinable
from shaken._errors import ShakenError, require_share, warn
from shaken._gate.certificate import Certificate, Misses, Promise, Sets, fit_sets, parse_misses
from shaken._gate.cut_figures import cut_figures, foreign_examples
from shaken._gate.gate import Gate
from shaken._gate.page.findings import gate_cautions
from shaken._gate.records import GateManifest, GateSummary
from shaken._gate.stored import FOREIGN_SCORES, StoredGate, read_gate
from shaken._gate.summary import LOG_P_OF_LABEL, table_parts, with_cut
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
    The new gate goes on from the drift that the old one has seen, with its callbacks.
    """
    require_share("--sets", sets)
    if not isinstance(gate, Gate):
        gate = Gate(read_gate(Path(gate)))
    stored, record, before = gate._contents, gate._record, gate._certificate.promise
    promise = Promise.checked(
        before.max_error if max_error is None else max_error,
        before.confidence if confidence is None else confidence,
    )
    classes = Classes(record.model.classes, record.model.aliases)
    promise = dataclasses.replace(promise, max_miss=before.max_miss, share=before.share)
    certificate = Certificate.tested(
        promise.with_misses(parse_misses(max_miss), classes), gate._certificate.sample
    )

    summary = replace(
        record.summary, **asdict(cut_figures(certificate, classes.ids, record.summary.groups))
    )
    if sets is not None:
        summary = replace(summary, sets=_sets(sets, stored, certificate))
    if summary.foreign is not None:
        tried = stored.arrays[FOREIGN_SCORES]
        summary = replace(summary, foreign=foreign_examples(tried, certificate))
    for caution in gate_cautions(summary):
        warn(caution)

    changed = _changed(stored, certificate, summary)
    runner = gate._opened and gate._opened.with_record(changed.manifest.record)
    made = Gate(changed, runner, gate.on_drift, earlier=gate)
    return made if out is None else made.save(out)


def _sets(level: float, stored: StoredGate, certificate: Certificate) -> Sets:
    record, repeated = stored.manifest.record, certificate.sample.repeated
    if not record.procedure.shortlist:
        raise ShakenError(
            "This gate kept no probabilities of other classes. For --sets, calibrate again."
        )
    require_joinable(record.model.classes)
    assert repeated is not None
    of_label = np.asarray(table_parts(stored.table)[1][LOG_P_OF_LABEL])
    all_listed = record.procedure.shortlist == len(record.model.classes)
    return fit_sets(level, of_label, repeated, all_listed)


def _changed(stored: StoredGate, certificate: Certificate, summary: GateSummary) -> StoredGate:
    promise, cut = certificate.promise, certificate.cut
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
