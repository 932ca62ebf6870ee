"""Predictions and a threshold -> which images are accepted, and which are checked all the same."""

import hashlib
import math
import secrets
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, get_args

import numpy as np
from scipy.special import expit

from shaken._arrays import Array
from shaken._data.classes import SEPARATOR
from shaken._data.taxonomy import Taxonomy
from shaken._errors import ShakenError, require_choice
from shaken._gate.certificate import Promise, Sets
from shaken._gate.drift_detector import DriftFound
from shaken._gate.per_group import leaders_of
from shaken._gate.policy.policy import Predictions
from shaken._gate.stored import StoredGate
from shaken._labels.table import RANDOM
from shaken._options import OnDrift
from shaken._store.files import Json
from shaken._store.identity import Preprocessing
from shaken.stats.votes import INVALID

# The columns that say where a table of decisions comes from.
COLUMNS = ("picture", "gate", "batch", "class_index", "asked", "chance", "drift")
SOURCE = "source"  # where the pictures lay, as seen from the table; only a hint
GROUP = "group"  # where each group gets one decision
UNTESTED = "untested"  # in `drift`

# So many spot checks expose a grossly false certificate. A small batch gives at most this share of
# its accepted images, or else the fewest that can tell anything.
_CHECKS, _MOST_CHECKED, _FEWEST_CHECKS = 100, 0.25, 30

# A row's picture, class_index, accepted, asked, chance, and whether it has anything in `drift`.
# Spreadsheets leave these alone.
Sealed = tuple[str, int, bool, str, float, bool]


@dataclass(frozen=True)
class ReviewOptions:
    on_drift: OnDrift = "review"
    spot_check: float | None = None
    draw: str = "0"  # decides the lots
    explain: bool = False
    queued: bool = False  # whether a queue is written, which has spot checks by default

    def __post_init__(self) -> None:
        require_choice("--on-drift", self.on_drift, get_args(OnDrift))
        if self.spot_check is not None and not 0 <= self.spot_check <= 1:
            raise ShakenError(
                f"--spot-check must lie between 0 and 1 (0.02 means 2%), not {self.spot_check!r}."
            )

    def share_checked(self, accepted: int) -> float | None:
        """The chance of each of so many accepted images to be a spot check."""
        if self.spot_check is not None:
            return round(float(self.spot_check), 6)  # as a table holds it
        if not self.queued:
            return None
        checks = np.clip(_MOST_CHECKED * accepted, _FEWEST_CHECKS, _CHECKS)
        return min(_two_digits(checks / max(accepted, 1)), 1.0)


def fresh_draw() -> str:
    """For a service, or a frame that repeats would be checked always or never."""
    return secrets.token_hex(6)


def _two_digits(share: float) -> float:
    """So that a few more images seldom change which ones are drawn."""
    return round(float(f"{share:.2g}"), 6)


def lots(images: Sequence[str], hashes: Array, purpose: str) -> Array:
    """A uniform number for each image, from its name and pixels, and so blind to its score."""
    digests = [
        hashlib.sha256(f"{purpose}/{pixels}/{name}".encode()).digest()[:4]
        for name, pixels in zip(images, hashes.tolist(), strict=True)
    ]
    return np.asarray(np.frombuffer(b"".join(digests), "<u4") / 2**32)


def batch_id(gate: str, draw: str, rows: Iterable[Sealed]) -> str:
    """It names the draw of lots, and is a checksum of the rows in any order."""
    lines = sorted("{}/{}/{:d}/{}/{:.3g}/{:d}".format(*row) for row in rows)
    return f"b{hashlib.sha256(' '.join([gate, draw, *lines]).encode()).hexdigest()[:10]}-{draw}"


def index_of_a_new_class(name: str) -> int:
    """A table may answer with a class that calibration never saw. Its index checks its name."""
    return 10**6 + zlib.crc32(name.casefold().encode()) % 10**8


def draw_of(batch: str) -> str:
    """Within one draw, a picture that comes again under its name gets the same lot."""
    return batch.partition("-")[2]


@dataclass(frozen=True)
class BatchFacts:
    """What holds for all of a batch's decisions."""

    gate: str  # its id
    classes: tuple[str, ...]
    own_classes: int  # how many of those the gate knows, with the coarser ones
    taxonomy: Taxonomy
    promise: Promise
    certified: bool
    sets: Sets | None
    preprocessing: Preprocessing | None  # None for saved predictions
    options: ReviewOptions
    checked_share: float | None  # each accepted image's chance to be drawn, if any are
    drift: DriftFound
    unreadable: dict[str, str]
    remarks: Json  # for the summary: `data`, `seen_in_calibration`, `warnings`, `fast_paths`


@dataclass(frozen=True, eq=False)
class DecisionTable:
    """A gate's decisions on one batch, with a row for each image."""

    facts: BatchFacts
    images: list[str]
    pictures: Array
    predictions: Predictions
    answers: Array  # those of the predictions, or coarser ones
    log_odds: Array
    reasons: Array  # why it goes to review, or ""
    drawn: Array  # at random, for a person to judge
    chances: Array  # of being asked for that reason
    drifted: Array
    groups: Array | None = None  # their names, where each gets one decision
    targets: Array | None = None  # the images' labels, as the gate's classes
    source: str = ""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice) -> "DecisionTable":
        columns = {each.name: getattr(self, each.name) for each in fields(self)[1:-1]}
        parts: dict[str, Any] = {
            name: own[rows] for name, own in columns.items() if own is not None
        }
        return replace(self, **parts)

    @cached_property
    def leaders(self) -> Array:
        """For each row, the one that stands for its decision."""
        return leaders_of(self.groups, self.predictions)

    @cached_property
    def counted(self) -> Array:
        """A mask with one row for each decision."""
        return np.asarray(self.leaders == np.arange(len(self)))

    @cached_property
    def candidates(self) -> list[list[int]] | None:
        if (sets := self.facts.sets) is None:
            return None
        found = self.predictions
        members = sets.members(found.shortlists, found.log_p, found.answers)
        return [found.likeliest(row, own) for row, own in enumerate(members)]

    @cached_property
    def accepted(self) -> Array:
        return np.asarray(self.reasons == "")

    @cached_property
    def asked(self) -> Array:
        """Why the image goes to a person, or ""."""
        return np.where(self.drawn, RANDOM, self.reasons)

    @cached_property
    def class_indices(self) -> Array:
        known, names = self.facts.own_classes, self.facts.classes
        indices = np.array([*range(known), *map(index_of_a_new_class, names[known:]), INVALID])
        return np.asarray(indices[self.answers])

    @cached_property
    def id(self) -> str:
        has_drift = self.drifted | (not self.facts.drift.tested)
        sealed = (
            self.pictures,
            self.class_indices,
            self.accepted,
            self.asked,
            self.chances,
            has_drift,
        )
        rows = zip(*(each.tolist() for each in sealed), strict=True)
        return batch_id(self.facts.gate, self.facts.options.draw, rows)

    @cached_property
    def main_columns(self) -> dict[str, Any]:
        """The fields of `Decision`. One that these decisions don't have is None."""
        names, found, candidates = self.facts.classes, self.predictions, None
        if self.candidates is not None:
            candidates = [[names[at] for at in own] for own in self.candidates]
        return {
            "image": self.images,
            "label": [names[at] if at >= 0 else None for at in self.answers.tolist()],
            "p_correct": expit(self.log_odds),
            "accepted": self.accepted,
            "entropy": found.entropy,
            "passes": found.passes,
            "reason": [reason or None for reason in self.reasons.tolist()],
            "spot_check": None if self.facts.checked_share is None else self.accepted & self.drawn,
            "candidates": candidates,
            GROUP: None if self.groups is None else self.groups.tolist(),
            "rank": self.facts.taxonomy.rank_names(self.answers).tolist(),
        }

    def provenance(self) -> dict[str, list[Any]]:
        count, drift = len(self), self.facts.drift
        changes = SEPARATOR.join(change.what for change in drift.changes)
        in_words = np.where(self.drifted, changes, "" if drift.tested else UNTESTED)
        arrays = self.class_indices, self.asked, self.chances, in_words
        cells = [self.pictures.tolist(), [self.facts.gate] * count, [self.id] * count]
        cells += [each.tolist() for each in arrays]
        return dict(zip(COLUMNS, cells, strict=True)) | {SOURCE: [self.source] * count}

    def columns(self) -> dict[str, Any]:
        present = {name: cells for name, cells in self.main_columns.items() if cells is not None}
        if not self.facts.options.explain:
            del present["reason"]
        last = {name: present.pop(name) for name in (GROUP, "rank") if name in present}
        return present | self.provenance() | last

    def rows(self) -> Iterator[Sequence[object]]:
        """As a file holds them, after its header."""
        columns = self.columns()
        yield list(columns)
        yield from zip(*map(_as_cells, columns.values()), strict=True)


def _as_cells(column: Any) -> Sequence[object]:
    cells = column.tolist() if isinstance(column, np.ndarray) else column
    if isinstance(cells[0], bool):
        return ["true" if cell else "false" for cell in cells]
    if isinstance(cells[0], list):
        return list(map(SEPARATOR.join, cells))
    if isinstance(cells[0], float):
        return [None if math.isnan(cell) else round(cell, 6) for cell in cells]
    return list(cells)


class Undecided(NamedTuple):
    images: Sequence[str]
    pictures: Array
    predictions: Predictions
    classes: tuple[str, ...]  # the gate's, and then any others that a table answers with
    unreadable: dict[str, str]
    groups: Array | None


def decide(
    gate: StoredGate, batch: Undecided, options: ReviewOptions, drift: DriftFound, remarks: Json
) -> DecisionTable:
    images, pictures, predictions, classes, unreadable, groups = batch
    leaders, answered = leaders_of(groups, predictions), gate.answered(predictions)
    counted = leaders == np.arange(len(images))

    def of_its_group(mask: Array) -> Array:
        return np.asarray(np.bincount(leaders, mask, len(images))[leaders] > 0)

    drifted = of_its_group(drift.drifted)
    causes = {
        "unreadable": of_its_group(predictions.passes == 0),
        "invalid": predictions.log_odds == -np.inf,
        "foreign": predictions.foreign,
        "uncertain": ~answered.accepted,
        "drift": drifted & (options.on_drift == "review"),
    }
    reasons = np.select(list(causes.values()), list(causes), "")
    accepted = reasons == ""
    share = options.share_checked(int(np.sum(accepted & counted)))
    shares = np.full(len(images), share or 0.0)
    if options.spot_check is None:
        # Drawn images are judged one by one, which must not fill a queue that holds nearly all.
        shares[~accepted] = min(share or 0.0, _two_digits(2 * _CHECKS / counted.sum()))
    drawn = ~causes["unreadable"] if share else np.zeros(len(images), bool)
    if share:
        drawn &= lots(images, predictions.hashes, f"spot check {options.draw}")[leaders] < shares
    facts = BatchFacts(
        gate.id,
        classes,
        len(gate.names),
        gate.taxonomy,
        gate.promise,
        gate.threshold is not None,
        gate.facts.sets,
        gate.preprocessing,
        options,
        share,
        drift,
        unreadable,
        remarks,
    )
    chances = np.where(drawn | accepted, shares, 1.0)
    return DecisionTable(
        facts,
        list(images),
        pictures,
        predictions,
        answered.answers,
        answered.log_odds,
        reasons,
        drawn,
        chances,
        drifted,
        groups,
    )
