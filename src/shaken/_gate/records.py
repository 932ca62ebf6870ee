"""The records of a gate, of a triage and of the drift that a gate sees."""

from msgspec import UNSET, Struct, UnsetType

from shaken._gate.certificate import Sets
from shaken._gate.cut_figures import ForeignExamples
from shaken._gate.policy.policy import Stage
from shaken._gate.summary import GateFigures
from shaken._store.behaviour import Response
from shaken._store.identity import Preprocessing, RunIdentity
from shaken._store.manifest import Manifest
from shaken._store.model import Origin, Whereabouts
from shaken._store.run_records import FastPath, Ladders, NoiseLevel
from shaken.stats.sequential import share_of_test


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


class GateIdentity(RunIdentity, frozen=True, kw_only=True):
    max_error: float
    confidence: float
    max_miss: list[tuple[int, float]]
    score: str | None
    passes: float | None
    fit_share: float | None
    draws: int
    layers: str | None
    noises: list[tuple[str, tuple[float, ...] | None]] | UnsetType = UNSET
    precision: str
    answer: str = "model"
    sets: float | None = None
    foreign: str | None = None
    mirror: bool = True
    noise_behaviour: Response | UnsetType = UNSET


class Learnt(Struct, frozen=True, kw_only=True):
    """What `learn` did, and what the gate before it does on the same certifying images."""

    version: int  # a calibrated gate is 0
    tests: int  # of this sample, by this version and those before it
    refitted: str  # "score", "head" or "network"
    new_labels: int
    trained_on: int  # people's labels, with those that earlier versions had
    certified_on: int  # independent scenes
    restarted: str | None  # why earlier images no longer certify: "drift", "errors" or "classes"
    added_classes: list[str]
    old_coverage: float  # by its threshold alone, whatever has drifted
    old_error: float | None
    old_accuracy: float
    keep_old: bool

    @property
    def share(self) -> float:
        return share_of_test(self.tests)


class Quantisation(Struct, frozen=True, kw_only=True):
    """What 8 bits gained and cost. The shares are of the certifying images."""

    speed_up: float  # of a pass, over fp32 on the machine that calibrated
    changed_answers: float
    fp32_accuracy: float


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
    answer: str = "model"
    fitted: bool = True  # whether the fitting images shaped the score, or only chose its views
    views: list[str] = []
    sets: Sets | None = None
    screened_layers: list[str] | None = None  # None where it has no screen
    turned_away: float | None = None  # by the screen, of the certifying images that have a class
    foreign: ForeignExamples | None = None
    scenes: int | None = None  # the groups of related shots, if there are any
    group: str = "auto"  # the option, which `learn` carries on with
    groups_were_named: bool = False  # by the user, and not only found
    seen_in_training: int = 0  # images that were left out
    skipped: int = 0  # images without a label, which count as errors
    unknown_classes: dict[str, int] = {}  # that the model lacks, with their numbers of images
    learnt: Learnt | None = None
    quantisation: Quantisation | None = None
    int8_would_pay: bool = False

    @property
    def groups(self) -> int:
        return self.scenes or self.images - self.duplicates


class GateSetting(NoiseLevel, frozen=True, kw_only=True):
    key: str
    parameters: tuple[str, ...]
    inputs_of: tuple[str, ...] = ()
    response: Response | None = None  # without it, the noise is known by its key


class GateModel(Struct, frozen=True):
    origin: Origin | None
    classes: tuple[str, ...]
    aliases: tuple[tuple[str, ...], ...]
    named: bool  # whether the model itself names its classes
    input_shape: tuple[int, ...]
    writes_into_input: bool
    outputs: tuple[str, ...] = ()  # their names, where a class map joins them
    part: str | None = None  # of its answer, which holds the scores
    any_size: bool = False  # whether images of another size than the calibration's are decided
    weights: Whereabouts | None = None  # the folder in which `learn` put them


class StoredStages(Struct, frozen=True):
    """A policy without its arrays."""

    power: int
    stages: tuple[Stage, ...]
    shortlist: int = 0


class GateSearch(Struct, frozen=True, kw_only=True):
    ladders: Ladders
    fits_gradually: bool = True  # work from format 3 or earlier was split with a step


class GateRecord(GateSearch, frozen=True, kw_only=True):
    summary: GateSummary
    cut: float | None
    procedure: StoredStages
    settings: list[GateSetting]  # one noise, or fixed views in their order
    model: GateModel
    queue: list[str]  # the images that the report shows
    ordinary: list[str] = []  # and some to show beside images that have drifted
    key: str  # covers all that decides its passes, and names a triage's saved work
    data: Whereabouts | None = None  # of its labelled pictures, which `learn` reads again
    ancestors: list[str] = []  # the ids of the gates that it was learnt from
    graph_response: Response | None = None  # of its 8-bit graph, to seeded pictures
    exceeds_8_bits: bool | None = None  # whether its pictures did; None where that is unknown


class BegunGate(Manifest[GateIdentity], frozen=True, kw_only=True, tag="gate"):
    record: GateSearch


class GateManifest(Manifest[GateIdentity], frozen=True, kw_only=True, tag="gate"):
    record: GateRecord
