"""A policy with its certificate. Reading a gate needs no torch; calling it on images does."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shaken._data.classes import Classes, match_sample
from shaken._data.images import Images, Labels, Rows
from shaken._data.open import describe_data
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, as_written, listed, warn
from shaken._gate.acceptance import ReviewOptions, decide, fresh_draw
from shaken._gate.certificate import Certificate, accepted_at
from shaken._gate.decisions import Decisions, figures_of
from shaken._gate.drift import sign_names
from shaken._gate.drift_detector import DriftDetector, DriftFound, Traffic
from shaken._gate.page.drift import drift_message
from shaken._gate.page.gate import Example, GatePictures, gate_page
from shaken._gate.policy.policy import Policy, Predictions
from shaken._gate.records import Drift, GateManifest, GateModel, GateSummary, TriageSummary
from shaken._gate.stored import StoredGate, certificate_of, policy_of
from shaken._gate.summary import calibration_set, surest_mistakes
from shaken._report.page import Page
from shaken._report.result import Stored
from shaken._store.identity import Preprocessing
from shaken._store.tables import NONE

if TYPE_CHECKING:
    from shaken._gate.passes.model_runner import ModelRunner

Callback = TypeVar("Callback", bound=Callable[[Drift], object])


class Gate(Stored[GateManifest]):
    """The result of `shaken.calibrate`. Call it on images, from any number of threads.

    Its table has a row for each calibration image, with each candidate's cross-validated score.
    It accepts nothing while its images have drifted, unless `on_drift` is set to "warn".
    """

    def __init__(
        self,
        stored: StoredGate,
        runner: "ModelRunner | None" = None,
        on_drift: str = "review",
        earlier: Self | None = None,  # of the same calibration, from whose traffic it goes on
    ) -> None:
        super().__init__(stored)
        self.on_drift = on_drift
        self._record = stored.manifest.record
        self._opened = runner
        # For `learn`, where they lie in no file.
        self._labelled: Images | None = None if earlier is None else earlier._labelled
        self._detector = DriftDetector(stored.table, self.classes, self._summary.max_error)
        if earlier is not None:
            self._detector.go_on_from(earlier._detector)

    def __reduce__(self) -> tuple[object, ...]:
        """Each process follows its own traffic."""
        return Gate, (self._contents, self._opened, self.on_drift)

    @cached_property
    def _policy(self) -> Policy:
        return policy_of(self._contents)

    @cached_property
    def _certificate(self) -> Certificate:
        return certificate_of(self._contents)

    @property
    def _runner(self) -> "ModelRunner":
        """A gate that was only read finds its model when that is first needed."""
        if self._opened is None:
            from shaken._gate.passes.open_model import open_model

            self._opened = open_model(self._contents, None, None, {}, RunOptions())
        return self._opened

    def __call__(self, images: object, *, spot_check: float | None = None) -> Decisions:
        """Decide on one image or many: PIL images, paths, bytes, arrays, or any other data."""
        draw = fresh_draw() if spot_check else "0"
        options, runner = ReviewOptions(self.on_drift, spot_check, draw), self._runner
        opened = runner.open(images)
        predictions, unreadable = runner.predict(opened)
        return self._decide(runner, opened, describe_data(images), predictions, unreadable, options)

    def _decide(
        self,
        runner: "ModelRunner",
        images: Images,
        data: str,
        predictions: Predictions,
        unreadable: dict[str, str],
        options: ReviewOptions,
    ) -> Decisions:
        """Warns of what the guarantee doesn't cover."""
        found = self._follow_drift(runner, images, predictions)
        held = found.drifted & (options.on_drift == "review")
        decisions = decide(self._record, images, predictions, options, found)
        cautions = [drift_message(found.changes)] if found.changes else []
        if known := self._detector.seen(predictions.hashes[predictions.passes > 0]):
            cautions.append(
                f"{known} of these images were used in calibration, so they are no fresh test of "
                "the gate."
            )
        for caution in cautions:
            warn(caution)
        summary = TriageSummary(
            **figures_of(decisions),
            data=data,
            certified=self.certified,
            max_error=self._summary.max_error,
            drift=bool(found.changes) if found.tested else None,
            seen_in_calibration=known,
            unreadable=unreadable,
            warnings=cautions,
            fast_paths=runner.fast_paths,
            changes=found.changes,
            all_reviewed=bool(held.any() and not decisions.accepted.any()),
            preprocessing=self._preprocessing,
            stretches=found.stretches,
            held_for_drift=int(held.sum()),
            spot_check_share=options.share_checked(int(decisions.accepted.sum())) or 0.0,
        )
        return replace(decisions, _figures=summary)

    def _follow_drift(
        self, runner: "ModelRunner", images: Images, predictions: Predictions
    ) -> DriftFound:
        rows = np.flatnonzero(predictions.passes)
        read, images = predictions[rows], images.take(rows)
        signs = dict(zip(sign_names(read.signs.shape[1]), read.signs.T, strict=True))
        accepted = accepted_at(read.scores, self._record.cut)
        traffic = Traffic(
            images.ids, read.hashes, signs, read.log_odds, read.answers, read.foreign, accepted
        )
        found = self._detector.follow(traffic, lambda names: runner.thumbnails(images, names))
        drifted = np.zeros(len(predictions), bool)
        drifted[rows] = found.drifted
        return replace(found, drifted=drifted)

    @property
    def drift(self) -> Drift:
        """Whether the latest images differ from the calibration's, and how."""
        return self._detector.state

    def when_drifted(self, callback: Callback) -> Callback:
        """Call this with `drift` whenever the guarantee lapses, in the thread that noticed."""
        self._detector.callbacks.append(callback)
        return callback

    def reset_drift(self) -> None:
        """Forget the images so far, and so end a lapse at once."""
        self._detector.reset()

    @property
    def _summary(self) -> GateSummary:
        return self._record.summary

    @property
    def certified(self) -> bool:
        """If not, the gate sends every image to review."""
        return self._record.cut is not None

    @property
    def coverage(self) -> float:
        """The share of the certifying images that it accepts."""
        return self._summary.coverage

    @property
    def score(self) -> str:
        return self._summary.score

    @property
    def classes(self) -> list[str]:
        return list(self._record.model.classes)

    @property
    def _preprocessing(self) -> Preprocessing | None:
        return self._contents.manifest.identity.preprocessing

    def _page(self) -> Page:
        table = self._contents.table
        tested = table.filter(pc.field("part") == "certifying")
        sample = calibration_set(tested, self.classes)
        surest = surest_mistakes(sample, among=np.asarray(tested["accepted"]))
        queue = table.take(pc.index_in(pa.array(self._record.queue, pa.string()), table["image"]))
        mistakes, waiting = (
            [Example(**row) for row in rows.select(Example._fields).to_pylist()]
            for rows in (tested.take(surest), queue)
        )
        pictures = GatePictures(mistakes, waiting, self._contents.pictures)
        return gate_page(self._summary, sample, pictures)


def as_targets(labels: Labels, model: GateModel) -> Rows:
    """The gate knows the classes as calibration did: by their names, or else by number."""
    by_name = model.named or labels.numbers is None
    classes = Classes(model.classes, model.aliases) if by_name else None
    try:
        return match_sample(labels, classes, len(model.classes)).targets
    except ShakenError as error:
        if "--classes" not in as_written(error):
            raise
        raise ShakenError(
            f"The labels {listed(labels.names)} don't match the gate's classes, which are "
            f"{listed(model.classes)}. Use those names in the labels, and label images that no "
            f"class fits as {NONE!r}."
        ) from error
