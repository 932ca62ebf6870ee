"""A stored gate at work. Reading one needs no torch; calling it on images does."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar

import numpy as np

from shaken._arrays import Array
from shaken._data.classes import require_joinable
from shaken._data.images import Images
from shaken._data.open import Data, describe_data
from shaken._data.predictions import SavedPredictions
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, require_share, warn
from shaken._gate.acceptance import DecisionTable, ReviewOptions, Undecided, decide, fresh_draw
from shaken._gate.certificate import Misses, Promise, Sets, fit_sets, parse_misses
from shaken._gate.decisions import Decisions
from shaken._gate.drift import Drift, drift_feature_names, drift_message
from shaken._gate.drift_detector import DriftDetector, DriftFound, Traffic
from shaken._gate.figures import GateFigures, certified, figures_of, summary_of
from shaken._gate.per_group import group_names, leaders_of
from shaken._gate.policy.policy import Predictions
from shaken._gate.records import GateManifest
from shaken._gate.report import gate_page, publish, write_gate
from shaken._gate.stored import LOG_P_OF_LABEL, NO_MODEL, StoredGate, read_gate
from shaken._gate.tables import TableRunner, require_no_model_options
from shaken._labels.groups import Group, Grouping
from shaken._options import OnDrift, documented
from shaken._report.page import Page
from shaken._report.result import Stored
from shaken._store.contents import pictures_beside
from shaken._store.files import Json, Location
from shaken.stats.votes import INVALID

if TYPE_CHECKING:
    from shaken._engine.noise.settings import Noises
    from shaken._gate.passes.model_runner import ModelRunner
    from shaken._models.classifier import ModelOptions

Runner: TypeAlias = "ModelRunner | TableRunner"
Callback = TypeVar("Callback", bound=Callable[[Drift], object])


@dataclass(eq=False)
class LiveGate:
    """A stored gate with its model, and with the drift that it has seen."""

    stored: StoredGate
    detector: DriftDetector
    opened: "Runner | None"
    on_drift: OnDrift
    labelled: Images | None  # for `learn`, where they lie in no file

    @classmethod
    def of(
        cls,
        stored: StoredGate,
        opened: "Runner | None" = None,
        on_drift: OnDrift = "review",
        labelled: Images | None = None,
    ) -> "LiveGate":
        detector = DriftDetector(
            stored.table, stored.classes, stored.identity.max_error, stored.threshold
        )
        return cls(stored, detector, opened, on_drift, labelled)

    def __reduce__(self) -> tuple[object, ...]:
        """Each process follows its own traffic."""
        return LiveGate.of, (self.stored, self.opened, self.on_drift)

    @property
    def runner(self) -> "Runner":
        """A gate that was only read finds its model when that is first needed."""
        if self.opened is None:
            self.opened = self.with_model(None, None, {}, RunOptions()).runner
        return self.opened

    @property
    def model_runner(self) -> "ModelRunner":
        """For the jobs that take pictures in."""
        if isinstance(runner := self.runner, TableRunner):
            raise ShakenError(NO_MODEL)
        return runner

    def with_model(
        self,
        model: object,
        noise: "Noises | None",
        options: "ModelOptions",
        run: RunOptions,
        to_train: bool = False,
    ) -> "LiveGate":
        """The same gate, with the model that was passed or else its own, running as asked."""
        opened = self.opened
        if to_train and opened and not isinstance(opened, TableRunner) and not opened.loaded:
            opened = None
        if opened is not None and model is None and not options:
            return replace(self, opened=opened.moved(run))
        if self.stored.reads_tables:
            require_no_model_options({"model": model, **options})
            return replace(self, opened=TableRunner(self.stored))
        from shaken._gate.passes.open_model import open_model

        return replace(self, opened=open_model(self.stored, model, noise, options, run, to_train))

    def decide(
        self,
        images: Images,
        data: str,
        predictions: Predictions,
        unreadable: dict[str, str],
        options: ReviewOptions,
        groups: Array | None = None,
    ) -> DecisionTable:
        """Warns of what the guarantee doesn't cover. Each of the `groups` gets one decision."""
        predictions = self.stored.pooled(predictions, groups)
        drift = self._follow_drift(images, predictions, groups)
        cautions = [drift_message(drift.changes)] if drift.changes else []
        if seen := self.detector.seen(predictions.hashes[predictions.passes > 0]):
            cautions.append(
                f"{seen} of these images were used in calibration, so they are no fresh test of "
                "the gate."
            )
        for caution in cautions:
            warn(caution)
        remarks = {
            "data": data,
            "seen_in_calibration": seen,
            "warnings": cautions,
            "fast_paths": self.runner.fast_paths,
        }
        stored, runner = self.stored, self.runner
        batch = Undecided(
            images.ids,
            runner.picture_ids(images, predictions),
            predictions,
            runner.classes(images),
            unreadable,
            groups,
        )
        return decide(stored, batch, options, drift, remarks)

    def groups_of(self, images: Images, group: object, tables: Sequence[object]) -> Array | None:
        """Their names, if the gate decides per group. By default as in its calibration."""
        if self.stored.per_group:
            places = [*tables, images.pictures]
            return group_names(images, Grouping.of(group, places, self.stored.facts.group))
        if group is not None:
            raise ShakenError("--group is for a gate made with --per-group. Leave it out.")
        return None

    def _follow_drift(
        self, images: Images, predictions: Predictions, groups: Array | None
    ) -> DriftFound:
        # One picture of each group, as in the calibration.
        is_leader = leaders_of(groups, predictions) == np.arange(len(predictions))
        rows = np.flatnonzero(is_leader & (predictions.passes > 0))
        read, images = predictions[rows], images.take(rows)
        names = drift_feature_names(read.drift_features.shape[1])
        features = dict(zip(names, read.drift_features.T, strict=True))
        given, _, accepted = self.stored.answered(read)
        accepted &= given == read.answers
        answers = np.where(read.answers < len(self.stored.classes), read.answers, INVALID)
        traffic = Traffic(
            images.ids, read.hashes, features, read.log_odds, answers, read.foreign, accepted
        )
        found = self.detector.follow(traffic, lambda names: self.runner.thumbnails(images, names))
        drifted = np.zeros(len(predictions), bool)
        drifted[rows] = found.drifted
        return replace(found, drifted=drifted)


class Gate(Stored[GateManifest]):
    """The result of `shaken.calibrate`. Call it on images, from any number of threads.

    Its table has a row for each calibration image, with each candidate's cross-validated score.
    """

    def __init__(self, live: LiveGate) -> None:
        super().__init__(live.stored)
        self._live = live

    def __call__(
        self, images: Data, *, spot_check: float | None = None, group: Group | None = None
    ) -> Decisions:
        """Decide on one image or many.

        Args:
            images: PIL images, paths, bytes, arrays, or any other data. A gate that was
                calibrated on saved predictions takes a table of those.
            spot_check: The share of the accepted images that are drawn for a person to check.
            group: For a gate made with `per_group`: each image's group, as for `calibrate`. By
                default the pictures of a list or an array are one group.
        """
        options = ReviewOptions(self.on_drift, spot_check, fresh_draw() if spot_check else "0")
        live = self._live
        opened = live.runner.open(images, group=group)
        if group is None and live.stored.per_group and _is_one_group(images, opened):
            require_usual_size(len(opened), live.stored)
            groups: Array | None = np.full(len(opened), opened.ids[0], object)
        else:
            groups = live.groups_of(opened, group, [images])
        predictions, unreadable = live.runner.predict(opened)
        name = describe_data(images)
        return Decisions(live.decide(opened, name, predictions, unreadable, options, groups))

    @property
    def on_drift(self) -> OnDrift:
        """It accepts nothing while its images have drifted, unless this is set to "warn"."""
        return self._live.on_drift

    @on_drift.setter
    def on_drift(self, on_drift: OnDrift) -> None:
        self._live.on_drift = on_drift

    @property
    def drift(self) -> Drift:
        """Whether the latest images differ from the calibration's, and how."""
        return self._live.detector.state

    def when_drifted(self, callback: Callback) -> Callback:
        """Give `callback` the `drift` whenever the guarantee lapses, in the thread that noticed."""
        self._live.detector.callbacks.append(callback)
        return callback

    def reset_drift(self) -> None:
        """Forget the images so far, and so end a lapse at once."""
        self._live.detector.reset()

    @property
    def certified(self) -> bool:
        """If not, the gate sends every image to review."""
        return self._live.stored.threshold is not None

    @property
    def coverage(self) -> float:
        """The share of the certifying images that it accepts."""
        return self._figures.coverage

    @property
    def threshold(self) -> float | None:
        """On the confidence in a table of predictions, if `confidence >= threshold` is the gate."""
        return self._live.stored.facts.threshold

    @property
    def score(self) -> str:
        return self._live.stored.facts.score

    @property
    def classes(self) -> list[str]:
        return list(self._live.stored.classes)

    @cached_property
    def _figures(self) -> GateFigures:
        return figures_of(self._live.stored)

    @property
    def _summary(self) -> Json:
        return summary_of(self._live.stored, self._figures)

    def _written_to(self, claimed: Path | None) -> Self:
        if claimed is not None:
            write_gate(claimed, self._live.stored, self._figures, pictures_beside(claimed))
        return self

    def _page(self) -> Page:
        return gate_page(self._live.stored, self._figures)


def _is_one_group(given: object, images: Images) -> bool:
    """A folder or a table names its groups, as in calibration."""
    is_a_table = isinstance(images.pictures, SavedPredictions) and bool(images.pictures.groups)
    return len(images) == 1 or not (is_a_table or isinstance(given, str | os.PathLike))


def require_usual_size(pictures: int, gate: StoredGate) -> None:
    if pictures > 2 * (largest := gate.largest_group):
        raise ShakenError(
            f"These {pictures:,} pictures would get one decision, and the gate's groups had at "
            f"most {largest:,}. Send one group at a time, or name them with --group."
        )


def live_gate(gate: Gate | Location) -> LiveGate:
    """What a job works on, be it given a gate or the folder of one."""
    if isinstance(gate, Gate):
        return gate._live  # noqa: SLF001
    return LiveGate.of(read_gate(Path(gate)))


@documented
def recalibrate(
    gate: Gate | Location,
    *,
    out: Location | None = None,
    max_error: float | None = None,
    max_miss: Misses | None = None,
    confidence: float | None = None,
    sets: float | None = None,
) -> Gate:
    """The same gate with another promise. It needs no model and no images.

    What is not given stays as it was. The new gate goes on from the drift that the old one has
    seen, with its callbacks.

    Args:
        gate: A gate, or the folder of one.
        out: A new or empty folder.
        max_error: The largest share of wrong answers among the accepted ones.
        max_miss: As for `calibrate`. Classes that it doesn't name keep their limits.
        sets: Also give each image candidate classes, which hold its true one this often.
    """
    require_share("--sets", sets)
    old = live_gate(gate)
    before, model = old.stored.promise, old.stored.record.model
    promise = Promise.checked(
        before.error_limit if max_error is None else max_error,
        before.confidence if confidence is None else confidence,
        bool(before.max_miss),
    )
    promise = replace(promise, max_miss=before.max_miss, share=before.share)
    promise = promise.with_misses(parse_misses(max_miss), model.nodes)
    # What the best answer would cover was estimated for the old promise.
    stored = old.stored.with_facts(best_would_give=None)
    if sets is not None:
        stored = stored.with_facts(sets=_sets(sets, stored))
    stored = certified(stored, promise)
    publish(stored, None)
    runner = old.opened and old.opened.for_gate(stored)
    new = LiveGate.of(stored, runner, old.on_drift, old.labelled)
    new.detector.go_on_from(old.detector)
    return Gate(new) if out is None else Gate(new).save(out)


def _sets(level: float, gate: StoredGate) -> Sets:
    if not (shortlist := gate.record.procedure.shortlist):
        raise ShakenError(
            "This gate kept no probabilities of other classes. For --sets, calibrate again."
        )
    require_joinable(gate.classes)
    assert gate.sample.repeated is not None
    of_label = np.asarray(gate.rows("certifying", "repeat")[LOG_P_OF_LABEL])
    return fit_sets(level, of_label, gate.sample.repeated, shortlist == len(gate.classes))
