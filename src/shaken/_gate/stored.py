"""A gate as it is stored: a policy, a certificate and a table of its images. No torch."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from shaken._arrays import Array
from shaken._data.classes import NO_LABEL, Classes, ClassMismatch, match_sample
from shaken._data.images import Labels, Rows
from shaken._data.taxonomy import Taxonomy
from shaken._errors import ShakenError, listed
from shaken._gate.certificate import (
    ACCEPT_ALL,
    AcceptanceRule,
    CalibrationSet,
    GivenAnswers,
    Promise,
)
from shaken._gate.fitting.search import every_so_often
from shaken._gate.per_group import pooled
from shaken._gate.policy.neighbours import Neighbours
from shaken._gate.policy.ood import OodDetector
from shaken._gate.policy.policy import Policy, Predictions, unless_foreign
from shaken._gate.records import GateFacts, GateIdentity, GateManifest, GateModel, GateRecord
from shaken._labels.table import LabelTable
from shaken._store.contents import Contents, class_numbers, read_contents, read_pictures
from shaken._store.files import Arrays
from shaken._store.identity import Preprocessing
from shaken._store.tables import NONE
from shaken.stats.sequential import share_of_test

# Among its arrays. The graph is the bytes of an ONNX file.
FOREIGN_SCORES, GRAPH = "examples/log_odds", "int8/graph"
_NEIGHBOURS, _OOD_DETECTOR = "neighbours", "screen"
# Among its table's columns.
LOG_P_OF_LABEL, FOREIGN, DRIFT_FEATURE = "log_p_of_label", "foreign", "sign/"
SHARE = "share/"  # and a rank

NO_MODEL = (
    "This gate decides on saved predictions, and has no model to run. Use triage, or its "
    "threshold in your own code."
)


@dataclass(frozen=True)
class StoredGate(Contents[GateManifest]):
    @property
    def identity(self) -> GateIdentity:
        return self.manifest.identity

    @property
    def record(self) -> GateRecord:
        return self.manifest.record

    @property
    def facts(self) -> GateFacts:
        return self.record.facts

    @property
    def classes(self) -> tuple[str, ...]:
        return self.record.model.classes

    @property
    def taxonomy(self) -> Taxonomy:
        return self.record.model.tree

    @property
    def names(self) -> tuple[str, ...]:
        """Of its classes, and then of the coarser ones."""
        return self.record.model.nodes.ids

    @property
    def per_group(self) -> bool:
        return self.identity.per_group

    @cached_property
    def rule(self) -> AcceptanceRule:
        thresholds = self.threshold, self.record.coarse_threshold, dict(self.record.miss_thresholds)
        return AcceptanceRule(*thresholds, self.taxonomy, self.identity.max_error)

    @property
    def lowest_threshold(self) -> float | None:
        """An image with a lower score gets no answer. A coarser one may be given at any score."""
        return self.threshold if self.record.coarse_threshold is None else ACCEPT_ALL

    @property
    def promise_in_words(self) -> str:
        return self.promise.in_words(self.names, bool(self.taxonomy))

    def pooled(self, found: Predictions, groups: Array | None) -> Predictions:
        return found if groups is None else pooled(found, groups, self.record.per_group)

    def answered(self, found: Predictions) -> GivenAnswers:
        answered = self.rule(found.answers, found.scores, found.shares(self.taxonomy))
        log_odds = np.where(answered.accepted, answered.log_odds, found.log_odds)
        return answered._replace(log_odds=log_odds)

    def numbers(self, names: Array) -> Array:
        """Of these nodes' names, and −1 for any other."""
        found = self.record.model.nodes.find(set(names.tolist()))
        return np.array([found.get(name, -1) for name in names.tolist()], int)

    def are_right(self, answers: Array, labels: Array) -> Array:
        """Both are given by their names."""
        if not self.taxonomy:
            return np.asarray(answers == labels)
        return self.taxonomy.holds(self.numbers(answers), self.numbers(labels))

    @property
    def threshold(self) -> float | None:
        """On the log-odds. None where no threshold keeps the promise."""
        return self.record.threshold

    @property
    def reads_tables(self) -> bool:
        """Whether it decides on saved predictions, and knows no model."""
        return self.record.model.units is not None

    @property
    def preprocessing(self) -> Preprocessing | None:
        return None if self.reads_tables else self.identity.preprocessing

    @cached_property
    def id(self) -> str:
        parts = [self.record.key, self.threshold, *self.record.miss_thresholds]
        parts += [self.record.coarse_threshold, self.identity.max_error] if self.taxonomy else []
        return "g" + hashlib.sha256("/".join(map(str, parts)).encode()).hexdigest()[:10]

    @cached_property
    def policy(self) -> Policy:
        procedure, layers = self.record.procedure, self.facts.ood_layers
        neighbours = self.arrays_of(_NEIGHBOURS)
        return Policy(
            procedure.stages,
            procedure.power,
            procedure.shortlist,
            Neighbours(neighbours) if neighbours else None,
            None if layers is None else OodDetector(layers, self.arrays_of(_OOD_DETECTOR)),
        )

    @property
    def promise(self) -> Promise:
        asked, learnt = self.identity, self.facts.learnt
        share = 1.0 if learnt is None else share_of_test(learnt.tests)
        return Promise(asked.max_error, asked.confidence, dict(asked.max_miss), share)

    def rows(self, *parts: str) -> pa.Table:
        """Of these parts: "fitting", "certifying", the "repeat"s of either, or a "member".

        Those are the further pictures of a group that gets one decision.
        """
        return self.table.filter(pc.field("part").isin(parts))

    @cached_property
    def sample(self) -> CalibrationSet:
        """What tests its threshold."""
        return self.labelled(self.rows("certifying", "repeat"))

    def labelled(self, rows: pa.Table) -> CalibrationSet:
        skipped = np.asarray(rows["label"].is_null())
        labels = np.where(skipped, NO_LABEL, class_numbers(rows["label"], self.names))
        answers = class_numbers(rows["prediction"], self.names)
        shares = [np.asarray(rows[SHARE + rank]) for rank in self.taxonomy.ranks]
        return CalibrationSet(
            unless_foreign(np.asarray(rows["log_odds"]), np.asarray(rows[FOREIGN], bool)),
            answers != labels,
            labels,
            np.asarray(pc.equal(rows["part"], "repeat")),
            np.asarray(rows["trained"]),
            answers,
            np.reshape(shares, (len(shares), len(rows))).T,
            self.taxonomy,
        )

    @cached_property
    def tested(self) -> CalibrationSet:
        """The sample with one image of each group, of which its figures speak."""
        return self.sample[self.sample.readings()[0]]

    @cached_property
    def groups(self) -> int:
        return self.facts.groups or len(self.table["hash"].unique())

    @cached_property
    def largest_group(self) -> int:
        return int(np.unique(self.table["group"], return_counts=True)[1].max())

    def with_record(self, **changes: Any) -> "StoredGate":
        record = structs.replace(self.record, **changes)
        return replace(self, manifest=GateManifest(identity=self.identity, record=record))

    def with_facts(self, **changes: Any) -> "StoredGate":
        return self.with_record(facts=structs.replace(self.facts, **changes))


def arrays_of(policy: Policy) -> Arrays:
    parts = {_NEIGHBOURS: policy.neighbours, _OOD_DETECTOR: policy.ood_detector}
    return {
        f"{part}/{name}": values
        for part, fitted in parts.items()
        if fitted is not None
        for name, values in fitted.arrays.items()
    }


def with_more_classes(
    model: GateModel, names: Iterable[str], keeps_others: bool = True
) -> GateModel:
    """For reading labels. Those that it lacks follow its own, the coarser ones included.

    With `keeps_others`, a class that only the taxonomy has still reads as the one that holds it.
    """
    names, nodes, added = list(names), model.nodes, dict[str, str]()
    if model.tree and not keeps_others:
        nodes = Classes(
            nodes.ids, model.aliases and (*model.aliases, *[()] * len(model.tree.coarser))
        )
    known = nodes.find(names)
    for name in (name for name in names if name not in known and name.casefold() != NONE):
        added.setdefault(name.casefold(), name)
    if not added:
        return model
    classes, aliases = (*nodes.ids, *added.values()), (*nodes.aliases, *[()] * len(added))
    aliases = aliases if nodes.aliases else ()
    return structs.replace(model, classes=classes, aliases=aliases, named=True, taxonomy=None)


def as_targets(labels: Labels, model: GateModel) -> Rows:
    """The gate knows the classes as calibration did: by their names, or else by number."""
    by_name = model.named or labels.numbers is None
    classes = model.nodes if by_name or model.tree else None
    try:
        return match_sample(labels, classes, len(model.nodes)).targets
    except ClassMismatch as error:
        raise ShakenError(
            f"The labels {listed(labels.names)} don't match the gate's classes, which are "
            f"{listed(model.nodes.ids)}. Use those names in the labels, and label images that no "
            f"class fits as {NONE!r}."
        ) from error


def read_gate(folder: Path) -> StoredGate:
    read = read_contents(folder, GateManifest)
    table, arrays = read.table, _migrated_arrays(read.arrays)
    table = table if LOG_P_OF_LABEL in table.column_names else _from_format_1(table)
    table = table if "group" in table.column_names else _from_format_3(table)
    pictures, beside = read.pictures, read.manifest.record.thumbnails
    if beside is not None:
        with suppress(ShakenError):  # a gate is meant to be copied without them
            pictures = read_pictures(Path(beside.path))
    return StoredGate(read.manifest, table, pictures, arrays)


def _from_format_3(table: pa.Table) -> pa.Table:
    """It kept no groups, so only copies are known to belong together."""
    hashes, part = np.asarray(table["hash"]), np.asarray(table["part"])
    labels = LabelTable.of(table["image"].to_pylist(), group=hashes, trained=part == "fitting")
    for name, values in labels.columns().items():
        table = table if name in table.column_names else table.append_column(name, [values])
    return table


def _from_format_1(table: pa.Table) -> pa.Table:
    """It had no OOD detector and no shortlists, and left all copies unused."""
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


def _migrated_arrays(arrays: Arrays) -> Arrays:
    """Format 2's detector had one Gaussian around the mean for each part, and no weights."""
    parts = len(arrays.get(f"{_OOD_DETECTOR}/widths", ()))
    defaults = {f"{_OOD_DETECTOR}/weights": np.ones(parts)} if parts else {}
    for part in (f"{_OOD_DETECTOR}/{at}" for at in range(parts)):
        defaults[f"{part}/centroids"] = np.zeros_like(arrays[f"{part}/along"])
    return defaults | arrays
