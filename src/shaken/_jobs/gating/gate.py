"""A calibrated gate. Reading one for its report needs no torch; calling it does."""

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shaken._jobs.gating.decisions import Decisions
from shaken._jobs.gating.watch import Watch
from shaken._jobs.result import Stored
from shaken._report.gate import gate_page
from shaken._report.page import Page
from shaken._store.files import Json

if TYPE_CHECKING:
    from shaken._jobs.gating.live import Live


class Gate(Stored):
    """The result of `shaken.calibrate`. Call it on images, from any number of threads.

    Its table has a row for each calibration image, with each candidate's cross-validated score.
    """

    _KIND, _TABLE = "gate", "calibration.parquet"
    _live: "Live"

    def __call__(self, images: Any) -> Decisions:
        """Decide on one image or many: PIL images, paths, arrays, tensors, or any other data."""
        from shaken._jobs.gating.triage import decide_in_memory

        return decide_in_memory(self, images)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_watch"}

    def to_dict(self) -> Json:
        return copy.deepcopy(dict(self._record["summary"]))

    @property
    def certified(self) -> bool:
        """If not, the gate sends every image to review."""
        return self._record["cut"] is not None

    @property
    def coverage(self) -> float:
        """The share of the certifying images that it accepts."""
        return float(self._record["summary"]["coverage"])

    @property
    def score(self) -> str:
        return str(self._record["summary"]["score"])

    @property
    def classes(self) -> list[str]:
        return list(self._record["model"]["classes"])

    @cached_property
    def _watch(self) -> Watch:
        used = self._table.filter(pc.field("part") != "unused")
        answers = np.asarray(pc.index_in(used["prediction"], pa.array(self.classes)))
        return Watch(
            np.asarray(self._table["hash"]), np.asarray(used["log_odds"]), answers, self.classes
        )

    def _page(self) -> Page:
        queued = pc.index_in(pa.array(self._record["queue"], pa.string()), self._table["image"])
        return gate_page(
            self._record["summary"], self._table.take(queued).to_pylist(), self._pictures
        )
