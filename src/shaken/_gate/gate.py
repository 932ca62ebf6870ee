"""A calibrated gate. Reading one for its report needs no torch; calling it does."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shaken._data.classes import Classes, match_labels
from shaken._data.images import Labels, Rows
from shaken._gate.acceptance import Handling
from shaken._gate.calibration_table import judged_rows, surest_mistakes
from shaken._gate.decisions import Decisions
from shaken._gate.page.gate import Example, GatePictures, gate_page
from shaken._gate.records import Drift, GateManifest, GateModel, GateSummary
from shaken._page.page import Page
from shaken._page.result import Stored
from shaken._run.options import RunOptions
from shaken._store.contents import Contents
from shaken._store.identity import Preprocessing

if TYPE_CHECKING:
    from shaken._gate.model_runner import RunningGate

Callback = TypeVar("Callback", bound=Callable[[Drift], object])


class Gate(Stored[GateManifest]):
    """The result of `shaken.calibrate`. Call it on images, from any number of threads.

    Its table has a row for each calibration image, with each candidate's cross-validated score.
    With `on_drift` set to "review", it accepts nothing while its guarantee has lapsed.
    """

    def __init__(self, stored: Contents[GateManifest], running: "RunningGate | None" = None):
        super().__init__(stored)
        self.record = stored.manifest.record
        self.on_drift = "warn"
        self._running = running

    @property
    def running(self) -> "RunningGate":
        """A gate that was only read finds its model when that is first needed."""
        if self._running is None:
            from shaken._gate.open_model import start_gate

            self._running = start_gate(self._contents, None, None, {}, RunOptions())
        return self._running

    def with_record(self, stored: Contents[GateManifest]) -> "Gate":
        """The same procedure on the same model, with another promise."""
        gate = Gate(stored, None if self._running is None else self._running.with_record(stored))
        gate.on_drift = self.on_drift
        return gate

    def __call__(self, images: object, *, spot_check: float | None = None) -> Decisions:
        """Decide on one image or many: PIL images, paths, bytes, arrays, or any other data."""
        return self.running(images, Handling(self.on_drift, spot_check))

    @property
    def drift(self) -> Drift:
        """Whether the images so far have differed from the calibration's. A lapse stays."""
        return self.running.watch.state

    def when_drifted(self, callback: Callback) -> Callback:
        """Call this with `drift` when the guarantee lapses, in the thread that noticed."""
        self.running.watch.callbacks.append(callback)
        return callback

    def reset_drift(self) -> None:
        """Forget the images so far, once the cause is mended."""
        self.running.watch.reset()

    @property
    def _summary(self) -> GateSummary:
        return self.record.summary

    @property
    def certified(self) -> bool:
        """If not, the gate sends every image to review."""
        return self.record.cut is not None

    @property
    def coverage(self) -> float:
        """The share of the certifying images that it accepts."""
        return self._summary.coverage

    @property
    def score(self) -> str:
        return self._summary.score

    @property
    def classes(self) -> list[str]:
        return list(self.record.model.classes)

    @property
    def _preprocessing(self) -> Preprocessing | None:
        return self._contents.manifest.identity.preprocessing

    def _page(self) -> Page:
        table = self._contents.table
        tested = table.filter(pc.field("part") == "certifying")
        judged = judged_rows(tested, self.classes)
        surest = surest_mistakes(judged, among=np.asarray(tested["accepted"]))
        queue = table.take(pc.index_in(pa.array(self.record.queue, pa.string()), table["image"]))
        mistakes, waiting = (
            [Example(**row) for row in rows.select(Example._fields).to_pylist()]
            for rows in (tested.take(surest), queue)
        )
        return gate_page(
            self._summary, judged, GatePictures(mistakes, waiting, self._contents.pictures)
        )


def as_targets(labels: Labels, model: GateModel) -> Rows:
    """The gate knows the classes as calibration did: by their names, or else by number."""
    by_name = model.named or labels.numbers is None
    classes = Classes(model.classes, model.aliases) if by_name else None
    return match_labels(labels, classes, len(model.classes))[0]
