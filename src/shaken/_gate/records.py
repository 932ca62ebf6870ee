"""What a gate's manifest holds. All that its table and threshold imply is derived from those."""

from functools import cached_property

from msgspec import UNSET, Struct, UnsetType, field

from shaken._data.classes import Classes
from shaken._data.predictions import Units
from shaken._data.taxonomy import Taxonomy, TaxonomyTable
from shaken._gate.certificate import Sets
from shaken._gate.policy.policy import Stage
from shaken._store.identity import Response, RunIdentity
from shaken._store.manifest import Manifest
from shaken._store.model import Origin, StoredPath
from shaken._store.run_records import EntropyWindow, FastPath, Line, NoiseLevel
from shaken.stats.logistic import Logistic

# Why earlier images no longer certify a learnt gate.
DRIFT, ERRORS, CLASSES = "drift", "errors", "classes"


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
    taxonomy: str | None = None  # its hash
    per_group: bool = False
    noise_behaviour: Response | UnsetType = UNSET


class RatedScore(Struct, frozen=True):
    score: str
    free: bool
    aurc: float
    augrc: float
    auroc: float | None
    risk_coverage: list[list[float]]


class EntropyMap(Struct, frozen=True):
    """The paper's map from an image's entropy to its accuracy."""

    score: str
    windows: list[EntropyWindow]
    regression: Line | None
    monotone: list[list[float]]


class BestAnswer(Struct, frozen=True):
    """What the likeliest class would give from the same passes. An estimate, and not certified."""

    accuracy: float
    aurc: float
    coverage: float


class Limit(Struct, frozen=True):
    max_error: float
    coverage: float


class Repeats(Struct, frozen=True):
    """What each reading of repeated images would accept by itself, of the distinct ones."""

    images: int
    coverage_if_accidental: float
    coverage_if_traffic: float


class Learnt(Struct, frozen=True, kw_only=True):
    """What `learn` did, and what the gate before it does on the same certifying images."""

    version: int  # a calibrated gate is 0
    tests: int  # of this sample, by this version and those before it
    refitted: str  # "score", "head" or "network"
    new_labels: int
    trained_on: int  # people's labels, with those that earlier versions had
    certified_on: int  # groups
    restarted: str | None
    added_classes: list[str]
    old_coverage: float  # by its threshold alone, whatever has drifted
    old_error: float | None
    old_accuracy: float
    keep_old: bool


class Quantisation(Struct, frozen=True, kw_only=True):
    """What 8 bits gained and cost. The shares are of the certifying images."""

    speed_up: float  # of a pass, over fp32 on the machine that calibrated
    changed_answers: float
    fp32_accuracy: float


class GateFacts(Struct, frozen=True, kw_only=True):
    """What a calibration found, and its table can't tell."""

    model: str
    data: str
    score: str
    passes_per_image: float
    clean_accuracy: float  # of the model's own answers, as `baseline_aurc` is
    baseline_aurc: float
    candidates: list[RatedScore]
    entropy_map: EntropyMap | None
    best_would_give: BestAnswer | None = None
    fitted: bool = True  # whether the fitting images shaped the score, or only chose its views
    views: list[str] = []
    sets: Sets | None = None
    ood_layers: list[str] | None = field(default=None, name="screened_layers")  # None without one
    fast_paths: list[FastPath] = []
    quantisation: Quantisation | None = None
    int8_would_pay: bool = False
    learnt: Learnt | None = None
    threshold: float | None = None  # on a table's own confidence, if that is the whole gate
    thresholds: dict[str, float] = {}  # or else one for some answers, and "*" for the others

    # The sample
    unreadable: dict[str, str] = {}
    groups: int | None = field(default=None, name="scenes")  # None if only copies are related
    group: str = "auto"  # the option, which `learn` carries on with
    groups_were_named: bool = False  # by the user, and not only found
    bursts_were_sought: bool = True  # which takes pictures
    seen_in_training: int = 0  # images that were left out
    unknown_classes: dict[str, int] = {}  # that the model lacks, with their numbers of images

    # What the test of the threshold said of other promises and samples
    limits: list[Limit] = []
    repeats: Repeats | None = None
    lowest_certifiable_error: float | None = None
    labels_needed: int | None = None
    lacking: dict[str, int] = {}  # about so many more of each class that has too few for its limit


class GateSetting(NoiseLevel, frozen=True, kw_only=True):
    key: str
    parameters: tuple[str, ...]
    inputs_of: tuple[str, ...] = ()
    response: Response | None = None  # without it, the noise is known by its key


class GateModel(Struct, frozen=True, dict=True):
    origin: Origin | None
    classes: tuple[str, ...]
    aliases: tuple[tuple[str, ...], ...]
    named: bool  # whether the model itself names its classes
    input_shape: tuple[int, ...]
    writes_into_input: bool
    outputs: tuple[str, ...] = ()  # their names, where a class map joins them
    part: str | None = None  # of its answer, which holds the scores
    any_size: bool = False  # whether images of another size than the calibration's are decided
    weights: StoredPath | None = None  # the folder in which `learn` put them
    taxonomy: TaxonomyTable | None = None
    # Only a gate on saved predictions has these.
    units: Units | None = None
    takes_confidences: bool = False  # with their answers, and not every class's score

    @cached_property
    def tree(self) -> Taxonomy:
        classes = Classes(self.classes, self.aliases)
        return Taxonomy() if self.taxonomy is None else self.taxonomy.of(classes)

    @cached_property
    def nodes(self) -> Classes:
        """Its classes, and then the coarser ones."""
        return self.tree.nodes(Classes(self.classes, self.aliases))


class StoredStages(Struct, frozen=True):
    """A policy without its arrays."""

    power: int
    stages: tuple[Stage, ...]
    shortlist: int = 0


class GateSearch(Struct, frozen=True, kw_only=True):
    sigma_grids: dict[str, list[float]] = field(default_factory=dict, name="ladders")
    fits_gradually: bool = True  # if not, saved work was split with a step at 1,200 labels


class GateRecord(GateSearch, frozen=True, kw_only=True):
    facts: GateFacts = field(name="summary")
    threshold: float | None = field(name="cut")
    coarse_threshold: float | None = None
    miss_thresholds: list[tuple[int, float]] = []  # by the node that may be missed
    per_group: Logistic | None = None  # turns a group's pooled score into its log-odds
    procedure: StoredStages
    settings: list[GateSetting]  # one noise, or fixed views in their order
    model: GateModel
    key: str  # covers all that decides its passes, and names a triage's saved work
    data: StoredPath | None = None  # of its labelled pictures, which `learn` reads again
    thumbnails: StoredPath | None = None  # their file, beside the gate's folder
    ancestors: list[str] = []  # the ids of the gates that it was learnt from
    graph_response: Response | None = None  # of its 8-bit graph, to seeded pictures
    exceeds_8_bits: bool | None = None  # whether its pictures did; None where that is unknown


class BegunGate(Manifest[GateIdentity], frozen=True, kw_only=True, tag="gate"):
    record: GateSearch


class GateManifest(Manifest[GateIdentity], frozen=True, kw_only=True, tag="gate"):
    record: GateRecord
