"""Whether the labelled images are a review queue, and so no fair sample of the traffic."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from shaken._data.images import Images
from shaken._errors import ShakenError, warn
from shaken._gate.drift import SCORE, Reference
from shaken._gate.passes.reducers import Observe
from shaken._run.options import DataOptions
from shaken._run.runner import Runner
from shaken._stats import Array

_SAMPLE = 300
_DEVIATIONS = 3.5  # for a single test

_WHY = (
    "A review queue holds the hard cases and hardly any that a gate accepts, so a certificate "
    "from it says little about your traffic. Label a random sample instead: "
    "shaken triage GATE DATA --limit 500 --spot-check 1 --report FILE.html."
)


def warn_of_a_queue(
    runner: Runner, data: object, options: DataOptions, given: int, log_odds: Array
) -> None:
    """By the model's confidence where the data has more than the `given` images, else by name."""
    table = options.labels
    if table not in (None, "none", "folders") and isinstance(data, str | os.PathLike):
        with suppress(ShakenError):  # the split may be the table's own
            whole = DataOptions("none", options.split).open(data)
            if len(whole) > given:
                _compare(runner, whole.sample(_SAMPLE, 0), log_odds)
                return
    for source in (table, data):
        if isinstance(source, str | os.PathLike) and "reviewed" in Path(source).name.casefold():
            warn(f"{Path(source).name} may hold reviewed images only. {_WHY}")
            return


def _compare(runner: Runner, whole: Images, labelled: Array) -> None:
    read = runner.run("Sampling all images", whole, Observe(), name="unlabelled")
    if not len(read):
        return
    usual = read.found.clean["log_odds"]
    reference = Reference({SCORE: usual}, np.zeros(len(usual), int), 1)
    ranked = reference.rank({SCORE: labelled}, np.zeros(len(labelled), int))
    if any(shift.by < 0 for shift in reference.shifts(ranked, _DEVIATIONS)):
        warn(f"The model is less sure of the labelled images than of the others. {_WHY}")
