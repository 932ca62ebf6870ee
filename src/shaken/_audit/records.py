"""An audit's records and its table."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from shaken._arrays import Array
from shaken._audit.stability import Changes, PairedAccuracy, PerImage, Votes
from shaken._audit.summary import (
    AuditedSetting,
    BestSigma,
    Figures,
    Fragility,
    HarmSummary,
    SettingResult,
)
from shaken._store.identity import Preprocessing, RunIdentity
from shaken._store.manifest import Manifest
from shaken._store.parquet import class_numbers, named_column
from shaken._store.run_records import FastPath, Ladders, Precision
from shaken.stats.estimate import Interval
from shaken.stats.votes import INVALID

_HASHES = ("hash", "source_hash")


class ComparisonSummary(Struct, frozen=True, kw_only=True):
    """The second model minus the first."""

    models: list[str]
    images: int
    verdict: str | None  # None without labels
    clean_accuracy: float | None
    clean_accuracy_interval: Interval | None
    accuracies: list[PairedAccuracy]  # clean, under all noises, and under each
    changes: Changes
    results: list[Figures]
    warnings: list[str]


class Doubt(Struct, frozen=True):
    """A criterion that is undecided at one setting, and the sample that would decide it."""

    line: str
    images: int | None = None  # None where no number is sure to
    draws: int | None = None  # None where there are enough
    for_skips: bool = False  # it would pass, but for the images that the labellers skipped


class AuditRecord(Struct, frozen=True, kw_only=True):
    model: str
    data: str
    split: str | None
    glob: str | None = None
    group: str = "auto"
    limit: int | None
    seed: int
    draws: int
    layers: str | None
    ladders: Ladders
    precision: Precision
    classes: list[str]
    criteria: list[str]
    settings: list[AuditedSetting]
    unreadable: dict[str, str] = {}
    fast_paths: list[FastPath] = []
    within: float | None = None
    taken: int | None = None  # how many of the images that needed
    baseline: ComparisonSummary | None = None
    baseline_failures: list[str] = []
    baseline_doubts: list[Doubt] = []
    skipped: float = 0.0  # the share of the images that the labellers left open


class AuditManifest(Manifest[RunIdentity], frozen=True, kw_only=True, tag="audit"):
    record: AuditRecord


class Check(Struct, frozen=True):
    """What `--fail-if` found."""

    outcome: str
    criteria: list[str]
    images_needed: int | None = None  # to decide it, if it is undecided
    draws_needed: int | None = None
    skipped: float | None = None  # the share of images without a label, if they keep it undecided


class AuditSummary(Struct, frozen=True, kw_only=True):
    model: str
    data: str
    draws: int
    seed: int
    precision: Precision
    dtype: str
    fast_paths: list[FastPath]
    images: int
    unreadable: dict[str, str]
    clean_accuracy: float | None
    max_softmax_auroc: float | None
    results: list[SettingResult]
    best_sigma: list[BestSigma]
    fragility: list[Fragility]
    failures: list[str]
    clean_accuracy_interval: Interval | None
    harms: HarmSummary | None
    within: float | None
    comparison: ComparisonSummary | None  # with its baseline
    check: Check | None
    invalid_answers: int  # on clean images
    copies: int  # images that repeat another, or share its group


def votes_table(record: AuditRecord, found: Votes, images: Sequence[PerImage]) -> pa.Table:
    """A row for each setting and image."""
    settings, count = record.settings, len(found.ids)
    setting_of_row = np.repeat(np.arange(len(settings)), count)
    image_of_row = np.tile(np.arange(count), len(settings))
    labels = np.full(count, -1) if found.labels is None else found.labels
    accuracies = [each.accuracy for each in images if each.accuracy is not None]
    entropies = [np.full(count, np.nan) if i.entropy is None else i.entropy for i in images]
    votes = np.concatenate(found.votes)
    hashes = {}
    if found.hashes is not None:
        hashes = dict(zip(_HASHES, found.hashes[image_of_row].T, strict=True))
    if found.group is not None:
        hashes["group"] = found.group[image_of_row]
    return pa.table(
        {
            "image": pa.array(found.ids, pa.string()).take(image_of_row),
            "noise": pa.array([s.noise for s in settings], pa.string()).take(setting_of_row),
            "sigma": pa.array([s.sigma for s in settings], pa.float64()).take(setting_of_row),
            "layers": pa.array([s.layers for s in settings], pa.string()).take(setting_of_row),
            "label": named_column(labels[image_of_row], record.classes),
            "prediction": named_column(found.clean[image_of_row], record.classes),
            "confidence": found.confidence[image_of_row],
            "entropy": pa.array(np.concatenate(entropies), from_pandas=True),
            "accuracy": np.concatenate(accuracies) if accuracies else pa.nulls(len(votes), "f8"),
            "certainty": np.concatenate([each.certainty for each in images]),
            "flips": np.concatenate([each.flips for each in images]),
            "invalid_votes": (votes == INVALID).sum(1),
            "votes": pa.FixedSizeListArray.from_arrays(votes.ravel(), votes.shape[1]),
            **hashes,
        }
    )


def table_votes(record: AuditRecord, table: pa.Table) -> Votes:
    settings = len(record.settings)
    first = table.slice(0, len(table) // settings)
    votes: Array = np.asarray(pc.list_flatten(table["votes"])).reshape(settings, len(first), -1)
    hashes = [first[name] for name in _HASHES if name in first.column_names]
    return Votes(
        first["image"].to_pylist(),
        None if first["label"].null_count else class_numbers(first["label"], record.classes),
        class_numbers(first["prediction"], record.classes),
        np.asarray(first["confidence"]),
        list(votes),
        list(np.asarray(table["certainty"]).reshape(settings, -1)),
        np.stack(hashes, 1) if hashes else None,
        # Format 3 knew only of copies.
        next((np.asarray(first[n]) for n in ("group", "hash") if n in first.column_names), None),
    )


COLUMNS = ("image", "label", "suggested", "suspicion")


LIKELY = 0.99


class BegunSuspects(Manifest[RunIdentity], frozen=True, kw_only=True, tag="suspects"):
    pass


class Confusion(Struct, frozen=True):
    label: str
    suggested: str
    images: int


class SuspectsSummary(Struct, frozen=True, kw_only=True):
    model: str
    data: str
    images: int
    suspects: int  # those whose suspicion is at least `LIKELY`
    agreement: float  # the share of the labels that the model suggests too
    views: list[str]
    confusions: list[Confusion]
    unreadable: dict[str, str]
    warnings: list[str]
    preprocessing: Preprocessing
