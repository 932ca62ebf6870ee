"""A gate's records and its table."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from msgspec import UNSET, Struct, UnsetType
from scipy.special import expit

from shaken._stats import Array
from shaken._stats.audit_summary import Level
from shaken._stats.certify import accepted_at
from shaken._stats.fitting import Candidate
from shaken._stats.gate_summary import Decided, GateFigures
from shaken._stats.procedure import Procedure
from shaken._stats.split import Parts
from shaken._store.audit import Ladders
from shaken._store.behaviour import Response
from shaken._store.identity import RunIdentity
from shaken._store.manifest import Manifest
from shaken._store.model import Origin
from shaken._store.parquet import named_column
from shaken._store.running import FastPath


class GateIdentity(RunIdentity, frozen=True, kw_only=True):
    max_error: float
    confidence: float
    max_miss: list[tuple[int, float]]
    score: str | None
    passes: float | None
    fit_share: float | None
    draws: int
    layers: str | None
    noises: list[tuple[str, tuple[float, ...] | None]]
    precision: str
    noise_behaviour: Response | UnsetType = UNSET


class GateSummary(GateFigures, frozen=True, kw_only=True):
    model: str
    data: str
    images: int
    duplicates: int
    grouped: bool
    unreadable: dict[str, str]
    draws: int
    seed: int
    dtype: str
    fast_paths: list[FastPath] = []


class GateSetting(Level, frozen=True, kw_only=True):
    key: str
    parameters: tuple[str, ...]
    inputs_of: tuple[str, ...] = ()
    response: Response | None = None  # format 1 has none


class GateModel(Struct, frozen=True):
    origin: Origin | None
    classes: tuple[str, ...]
    aliases: tuple[tuple[str, ...], ...]
    named: bool  # whether the model itself names its classes
    input_shape: tuple[int, ...]
    writes_into_input: bool


class GateSearch(Struct, frozen=True, kw_only=True):
    ladders: Ladders


class GateRecord(GateSearch, frozen=True, kw_only=True):
    summary: GateSummary
    cut: float | None
    procedure: Procedure
    setting: GateSetting | None
    model: GateModel
    queue: list[str]  # the images that the report shows
    key: str  # covers all that decides its passes, and names a triage's saved work


class BegunGate(Manifest[GateIdentity], frozen=True, kw_only=True, tag="gate"):
    record: GateSearch


class GateManifest(Manifest[GateIdentity], frozen=True, kw_only=True, tag="gate"):
    record: GateRecord


class TriageIdentity(Struct, frozen=True):
    gate: str
    data: str


class BegunTriage(Manifest[TriageIdentity], frozen=True, kw_only=True, tag="triage"):
    pass


class TriageSummary(Struct, frozen=True, kw_only=True):
    data: str
    images: int
    coverage: float | None
    passes_per_image: float
    estimated_accuracy: float | None
    estimated_error: float | None
    certified: bool
    max_error: float
    drift: bool
    seen_in_calibration: int
    unreadable: dict[str, str]
    warnings: list[str]
    fast_paths: list[FastPath]


class CheckedTriage(TriageSummary, frozen=True, kw_only=True):
    """With what the images' labels add."""

    accuracy: float
    error: float | None
    aurc: float
    baseline_aurc: float


def calibration_table(
    ids: Sequence[str],
    hashes: Array,
    parts: Parts,
    fitted: Decided,
    fresh: Decided,
    cut: float | None,
    candidates: Sequence[Candidate],
    names: Sequence[str],
) -> pa.Table:
    """A row for each readable image. Copies that neither fit nor certify are `unused`."""
    used = np.append(parts.fitting, parts.certifying)

    def column(values: Array | pa.Array) -> pa.Array:
        """From the values of the fitting images, and then perhaps those of the certifying ones."""
        place = np.full(len(ids), -1)
        place[used[: len(values)]] = np.arange(len(values))
        return pa.array(values).take(pa.array(place, mask=place < 0))

    log_odds = np.append(fitted.outcome.log_odds, fresh.outcome.log_odds)
    answers = np.append(fitted.evidence.answers, fresh.evidence.answers)
    tests = np.where(parts.repeated, "repeat", "certifying")
    part = np.append(np.full(len(parts.fitting), "fitting"), tests)
    return pa.table(
        {
            "image": pa.array(ids, pa.string()),
            "hash": hashes,
            "part": column(part).fill_null("unused"),
            "label": column(named_column(np.append(fitted.labels, fresh.labels), names)),
            "prediction": column(named_column(answers, names)),
            "log_odds": column(log_odds),
            "p_correct": column(expit(log_odds)),
            "accepted": column(accepted_at(log_odds, cut)),
            **{candidate.name: column(candidate.held_out) for candidate in candidates},
        }
    )
