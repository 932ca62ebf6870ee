"""The records of mosaics, score tables, thresholds and label sets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec import UNSET, Struct, UnsetType

from shaken._arrays import Array
from shaken._multilabel.prevalence import Prevalence
from shaken._multilabel.rules import MaybeSetFigures, SetFigures
from shaken._multilabel.tuning import ThresholdSummary
from shaken._report.page import ShownBox
from shaken._store.files import staged, sync
from shaken._store.identity import ModelIdentity
from shaken._store.manifest import Document, Manifest, document_bytes, read_document
from shaken._store.output import require_replaceable, set_aside, table_mark
from shaken._store.run_records import FastPath
from shaken.stats.knee import knee

FIRST_SHOWN = 12  # of the labelled pictures, in a report


class MosaicIdentity(Struct, frozen=True):
    data: str
    source: str
    layout: str
    count: int
    skew: float
    part: str | None
    tile: int
    seed: int
    pixels: str | UnsetType = UNSET  # of the source images, known once they are drawn


class MosaicSummary(Struct, frozen=True):
    images: int
    layout: str
    objects: int
    side: int
    unreadable: dict[str, str]


class MosaicObject(Struct, frozen=True):
    image: str
    label: str
    source: str
    left: int
    top: int
    side: int


class MosaicManifest(Manifest[MosaicIdentity], frozen=True, kw_only=True, tag="mosaics"):
    record: MosaicSummary | None = None
    copies: dict[str, str] = {}  # a source image -> an earlier one with the same pixels


class ScoreOrigin(ModelIdentity, frozen=True, kw_only=True):
    views: int | str  # or "auto"
    search: str | None = None  # what "auto" stood for


class ScoresIdentity(ScoreOrigin, frozen=True, kw_only=True):
    data: str
    seed: int
    precision: str


class BegunScores(Manifest[ScoresIdentity], frozen=True, kw_only=True, tag="scores"):
    pass


class ScoresNote(Document, frozen=True, kw_only=True, tag="scores"):
    """Lies beside a table of scores, and says what made it."""

    model: str
    views: int | str
    dtype: str
    origin: ScoreOrigin
    unreadable: dict[str, str]
    classes: tuple[str, ...]
    aliases: tuple[tuple[str, ...], ...]
    fast_paths: list[FastPath] = []
    boxes: str | None = None  # their file, from the table's folder
    trained: list[str] = []  # the images that the model was trained on, or on their groups


class ScoresSummary(Struct, frozen=True):
    images: int
    classes: int
    model: str | None = None
    views: int | str | None = None
    dtype: str | None = None
    unreadable: dict[str, str] | None = None
    fast_paths: list[FastPath] = []


def note_path(table: Path) -> Path:
    return table.with_name(table.name + ".json")


def require_replaceable_note(table: Path) -> None:
    require_replaceable(note_path(table), b'"kind": "scores"')
    if note_path(table).is_file() and note_path(table).stat().st_size:
        read_document(note_path(table), ScoresNote)  # an edited one fails its checksum


def write_note(table: Path, header: Sequence[str], note: ScoresNote) -> None:
    """While the new table is whole but still staged."""
    with staged(note_path(table)) as scratch:
        scratch.write_bytes(document_bytes(note))
        sync(scratch)
        # An older table must not stand beside the new model's description, even for a moment.
        require_replaceable(table, table_mark(table, header))
        earlier = note_path(table)
        if not earlier.exists() or earlier.read_bytes() != scratch.read_bytes():
            set_aside(table)
        scratch.replace(note_path(table))


class ThresholdsIdentity(Struct, frozen=True):
    scores: str
    truth: str
    guarantee: tuple[float | None, float | None, float, str]  # recall, precision, confidence, cut


class Mistake(Struct, frozen=True):
    image: str
    labels: list[str]
    named: list[str]


class Mistakes(Struct, frozen=True):
    """The pictures in which one rule names a class too many or too few."""

    pictures: int
    examples: list[Mistake]


class ThresholdsRecord(Struct, frozen=True, kw_only=True):
    summary: ThresholdSummary
    classes: tuple[str, ...]
    origin: ScoreOrigin | None
    prevalence: Prevalence
    histograms: list[list[float]]  # of the scores of present and of absent classes
    sorted_scores: list[list[float]]
    shown_rule: str
    categories: dict[str, str] = {}  # a detector's, by their ids
    shown_boxes: dict[str, list[ShownBox]] = {}  # by picture
    mistakes: dict[str, Mistakes] = {}  # for each rule whose mistakes the report shows


class ThresholdsManifest(Manifest[ThresholdsIdentity], frozen=True, kw_only=True, tag="thresholds"):
    record: ThresholdsRecord


def scored_table(
    record: ThresholdsRecord, ids: list[str], scores: Array, present: Array
) -> pa.Table:
    names = np.array(record.classes, object)

    def sets(masks: Array) -> pa.Array:
        return pa.array([names[mask].tolist() for mask in masks], pa.list_(pa.string()))

    return pa.table(
        {
            "image": ids,
            "labels": sets(present),
            "named": sets(record.summary.named(record.shown_rule, scores)),
            "top_score": scores.max(1),
            "knee": knee(scores),
        }
    )


class LabelSummary(MaybeSetFigures, frozen=True, kw_only=True):
    rule: str | float
    images: int
    status: dict[str, int]
    frequencies: dict[str, float] | None = None
    labelled: int | None = None
    baselines: dict[str, SetFigures] | None = None
    unnamed_classes: dict[str, int] | None = None
