"""What thresholds store, and what the jobs print as JSON."""

import numpy as np
from msgspec import Struct

from shaken._arrays import Array
from shaken._data.score_tables import ScoreOrigin
from shaken._multilabel.rules import Prevalence, SetFigures
from shaken._report.page import ShownBox
from shaken._store.manifest import Manifest
from shaken._store.run_records import FastPath
from shaken.stats.roc import BestCurve, Curve, EmpiricalCurve, SplitCurve


class ScoresSummary(Struct, frozen=True):
    images: int
    classes: int
    model: str | None = None
    views: int | str | None = None
    dtype: str | None = None
    unreadable: dict[str, str] | None = None
    fast_paths: list[FastPath] = []


class LabelSummary(SetFigures, frozen=True, kw_only=True):
    rule: str | float
    images: int
    status: dict[str, int]
    frequencies: dict[str, float] | None = None
    labelled: int | None = None
    baselines: dict[str, SetFigures] | None = None
    unnamed_classes: dict[str, int] | None = None


class Guarantee(Struct, frozen=True, kw_only=True, omit_defaults=True):
    min_recall: float | None = None
    min_precision: float | None = None
    confidence: float
    pictures: int
    certified: bool


class Tuned(SetFigures, frozen=True, kw_only=True):
    """Its figures are those on the labelled pictures themselves."""

    kind: str
    threshold: float | None  # where all classes share it
    held_out_f1: float | None  # cross-validated for this kind, which may have won by luck
    guarantee: Guarantee | None
    cuts: dict[str, float] | None  # None if the guarantee can't be given


class Expected(SetFigures, frozen=True, kw_only=True):
    """The figures of the advised rule on new pictures."""

    rule: str
    rules: dict[str, SetFigures]  # those among which it was chosen


class ThresholdSummary(Struct, frozen=True):
    images: int
    roc: Curve
    empirical_roc: EmpiricalCurve
    roc_sweep: list[SplitCurve]
    best: BestCurve | None
    best_of_large: BestCurve | None
    tuned: Tuned
    knee: dict[str, float | None]
    rules: dict[str, SetFigures]
    unnamed_classes: dict[str, int] = {}  # true ones without scores, and their pictures
    expected: Expected | None = None

    def threshold_of(self, rule: str) -> Array | float | None:
        if rule != "tuned":
            return self.roc.score_threshold
        return None if self.tuned.cuts is None else np.array(list(self.tuned.cuts.values()))

    @property
    def shown_rule(self) -> str:
        """The rule behind the table's column `named`."""
        return "knee" if self.tuned.cuts is None else "tuned"


class ThresholdsIdentity(Struct, frozen=True):
    scores: str
    truth: str
    guarantee: tuple[float | None, float | None, float, str]  # recall, precision, confidence, kind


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
    categories: dict[str, str] = {}  # a detector's, by their ids
    shown_boxes: dict[str, list[ShownBox]] = {}  # by picture
    mistakes: dict[str, Mistakes] = {}  # by rule
    cautions: list[str] = []


class ThresholdsManifest(Manifest[ThresholdsIdentity], frozen=True, kw_only=True, tag="thresholds"):
    record: ThresholdsRecord
