"""The records of a triage, and of the drift that a gate sees."""

from msgspec import Struct

from shaken._store.identity import Preprocessing
from shaken._store.manifest import Manifest
from shaken._store.run_records import FastPath


class TriageIdentity(Struct, frozen=True):
    gate: str
    data: str


class BegunTriage(Manifest[TriageIdentity], frozen=True, kw_only=True, tag="triage"):
    pass


class DriftSign(Struct, frozen=True):
    """One way in which new images differ from the calibration's."""

    what: str  # in words, such as "darker"
    size: float  # the shift of their mean rank, up to 0.5, or the growth of a class's share
    examples: list[str]


class DriftedStretch(Struct, frozen=True):
    first: str
    last: str
    images: int


class Drift(Struct, frozen=True):
    """How a running gate's traffic stands. All but `images` are of the present lapse."""

    images: int = 0
    lapsed: bool = False  # until the images are ordinary again
    lapsed_after: int | None = None  # so many images
    changes: list[DriftSign] = []
    message: str | None = None
    pictures: list[bytes] = []  # small JPEG files of images that show it


class TriageSummary(Struct, frozen=True, kw_only=True):
    data: str
    images: int
    coverage: float | None
    passes_per_image: float
    estimated_accuracy: float | None
    estimated_error: float | None
    certified: bool
    max_error: float
    drift: bool | None  # None after too few images for a test
    seen_in_calibration: int
    unreadable: dict[str, str]
    warnings: list[str]
    fast_paths: list[FastPath]
    sets_size: float | None = None
    changes: list[DriftSign] = []
    foreign: int = 0
    spot_checks: int = 0
    all_reviewed: bool = False  # for drift
    preprocessing: Preprocessing | None = None
    stretches: list[DriftedStretch] = []
    held_for_drift: int = 0  # the images of those stretches, unless drift only warns
    spot_check_share: float = 0.0  # each accepted image's chance to be drawn
    commonest_answer: str | None = None
    commonest_share: float = 0.0


class CheckedTriage(TriageSummary, frozen=True, kw_only=True):
    """With what the images' labels add."""

    accuracy: float
    error: float | None
    aurc: float
    baseline_aurc: float  # of the plain model's own answers
    sets_coverage: float | None = None
