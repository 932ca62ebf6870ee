"""What an audit stores, and what its `--json` and a comparison's hold."""

from typing import Literal

from msgspec import Struct, field

from shaken._store.files import Json
from shaken._store.identity import Response, RunIdentity
from shaken._store.manifest import Manifest
from shaken._store.run_records import (
    EntropyWindow,
    FastPath,
    Line,
    NoiseLevel,
    NoiseTarget,
    Precision,
    SigmaGrids,
)
from shaken.stats.estimate import Interval

TrainingOverlap = Literal["left out", "included"] | None  # what became of training images


def noise_name(setting: NoiseTarget) -> str:
    if setting.layers in (None, "all"):
        return setting.noise
    return f"{setting.noise} on {setting.layers}"


def setting_name(setting: NoiseLevel) -> str:
    return f"{noise_name(setting)} at σ = {setting.sigma:g}"


class AuditedSetting(NoiseLevel, frozen=True, kw_only=True):
    weights_shaken: float | None
    random: bool = True
    meaning: str | None = None  # of σ, for a corruption
    key: str  # names its saved work
    response: Response | None = None  # what the noise does; without it, the key alone decides

    def is_same_as(self, other: "AuditedSetting") -> bool:
        if self.response is None or other.response is None:
            return self.key == other.key
        return self.key == other.key and self.response.matches(other.response)


class Intervals(Struct, frozen=True):
    accuracy: Interval | None
    pi: Interval | None
    correlation: Interval | None
    entropy: Interval | None
    flips: Interval | None
    psi: dict[str, Interval | None]


class Figures(NoiseLevel, frozen=True, kw_only=True):
    """Of one audit, or the differences between two. Those that need labels may be None."""

    accuracy: float | None
    pi: float | None
    correlation: float | None
    entropy: float | None  # a noise without randomness has none
    flips: float
    psi: dict[str, float | None]
    intervals: Intervals


class ClassFigures(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str = field(name="class")
    images: int
    entropy: float | None
    accuracy: float | None = None
    certainty: float
    flips: float


class SettingResult(Figures, frozen=True, kw_only=True):
    weights_shaken: float | None
    meaning: str | None
    certainty: float
    invalid_votes: int
    fallback_classes: list[str]
    swings: list[Json]
    classes: list[ClassFigures]
    draw_correlation: float | None
    entropy_auroc: float | None
    windows: list[EntropyWindow] | None
    regression: Line | None


class Fragility(NoiseTarget, frozen=True, kw_only=True):
    """A block's figures, on average over σ."""

    weights_shaken: float | None
    flips: float
    pi: float | None


class UnderCorruption(Struct, frozen=True):
    """On average over its strengths."""

    noise: str
    meaning: str | None
    accuracy: float
    interval: Interval | None


class ClassUnderCorruption(Struct, frozen=True):
    name: str = field(name="class")
    images: int
    clean_accuracy: float
    accuracy: float


class Corruptions(Struct, frozen=True):
    """Each weighs the same, as in ImageNet-C. Without labels, clean answers stand in."""

    mean_accuracy: float
    interval: Interval | None
    worst: str
    each: list[UnderCorruption] = field(name="harms")  # the worst first
    classes: list[ClassUnderCorruption]  # those that lose most


class PairedAccuracy(Struct, frozen=True):
    under: str
    first: float
    second: float
    difference: float
    interval: Interval | None
    verdict: str


class ClassChanges(Struct, frozen=True):
    """A class is the label, or without labels the first model's answer."""

    name: str = field(name="class")
    images: int
    changed: int
    newly_wrong: int | None
    newly_right: int | None


class ChangedAnswer(Struct, frozen=True):
    image: str
    label: str | None
    first: str
    second: str


class Changes(Struct, frozen=True):
    """Of the clean answers."""

    share: float
    changed: int
    newly_wrong: int | None
    newly_right: int | None
    classes: list[ClassChanges]  # those with changes, the worst off first
    examples: list[ChangedAnswer]  # the newly wrong first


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


class Check(Struct, frozen=True):
    """What `--fail-if` found."""

    outcome: str
    criteria: list[str]
    images_needed: int | None = None  # to decide it, if it is undecided
    draws_needed: int | None = None
    skipped: float | None = None  # the share of images without a label, if they keep it undecided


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
    ladders: SigmaGrids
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
    training_images: TrainingOverlap = None
    copied_labels: int = 0  # that merely repeat the model's answers


class AuditManifest(Manifest[RunIdentity], frozen=True, kw_only=True, tag="audit"):
    record: AuditRecord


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
    best_sigma: list[Json]
    fragility: list[Fragility]
    failures: list[str]
    clean_accuracy_interval: Interval | None
    corruptions: Corruptions | None = field(name="harms")
    within: float | None
    comparison: ComparisonSummary | None  # with its baseline
    check: Check | None
    invalid_answers: int  # on clean images
    copies: int  # images that repeat another, or share its group
    training_images: TrainingOverlap
