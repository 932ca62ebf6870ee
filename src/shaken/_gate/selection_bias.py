"""Whether the labelled images are a review queue, and so no fair sample of the traffic."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from shaken._errors import ShakenError, warn
from shaken._gate.drift import SCORE, Reference
from shaken._gate.reducers import Observe, evidence_of
from shaken._run.options import DataOptions
from shaken._run.workspace import Workspace
from shaken._stats import Array

_SAMPLE = 300
_DEVIATIONS = 3.5  # for a single test

_WHY = (
    "A review queue holds the hard cases and hardly any that a gate accepts, so a certificate "
    "from it says little about your traffic. Label a random sample instead: "
    "shaken triage GATE DATA --limit 500 --spot-check 1 --report FILE.html."
)


def warn_of_a_queue(work: Workspace, log_odds: Array) -> None:
    """By the model's confidence where the data has unlabelled images too, and else by name."""
    data, table = work.data, work.options.data.labels
    if table not in (None, "none", "folders") and isinstance(data, str | os.PathLike):
        with suppress(ShakenError):  # the split may be the table's own
            whole = DataOptions("none", work.options.data.split).open(data)
            if len(whole) > len(work.images):
                _compare(work.on(whole.sample(_SAMPLE, 0)), log_odds)
                return
    for source in (table, data):
        if isinstance(source, str | os.PathLike) and "reviewed" in Path(source).name.casefold():
            warn(f"{Path(source).name} may hold reviewed images only. {_WHY}")
            return


def _compare(whole: Workspace, labelled: Array) -> None:
    state = whole.run("Sampling all images", Observe(), name="unlabelled")
    if not state:
        return
    usual = evidence_of(state).clean["log_odds"]
    reference = Reference({SCORE: usual}, np.zeros(len(usual), int), 1)
    ranked = reference.rank({SCORE: labelled}, np.zeros(len(labelled), int))
    if any(shift.by < 0 for shift in reference.shifts(ranked, _DEVIATIONS)):
        warn(f"The model is less sure of the labelled images than of the others. {_WHY}")
