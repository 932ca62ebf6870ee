"""The images that a calibration may use, with their labels and groups."""

from dataclasses import dataclass

from shaken._data.images import Images, Rows, name_unreadable
from shaken._engine.engine import Engine
from shaken._errors import warn
from shaken._gate.passes.reducers import Observe
from shaken._run.diagnosis import warn_of_a_misfit
from shaken._run.inputs import Inputs
from shaken._run.runner import Runner
from shaken._stats import Array
from shaken._stats.votes import INVALID


@dataclass(frozen=True)
class LabelledImages:
    """Those that the model has an answer for. `Parts` count among these."""

    images: Images
    labels: Array
    classes: int
    hashes: Array
    groups: Array | None
    confidence: Array  # max softmax, as log-odds
    unreadable: dict[str, str]  # the others, with the reasons

    @property
    def units(self) -> Array:
        """Equal for copies and related shots."""
        return self.hashes if self.groups is None else self.groups


def read_labelled(
    runner: Runner, exact: Engine, inputs: Inputs, groups: Rows | None
) -> LabelledImages:
    """One clean pass over all images."""
    read = runner.run("Reading", inputs.images, Observe(), name="reading")
    read = read.without_invalid(read.found.answers == INVALID)
    usable = inputs.take(read.rows)
    warn_of_a_misfit(exact, usable, read.found.answers)
    if inputs.was_trained_on(read.hashes):
        warn(
            "The model was trained on these very images, so the guarantee will not hold for "
            "new ones. Calibrate on others."
        )
    assert usable.targets is not None
    return LabelledImages(
        usable.images,
        usable.targets,
        len(inputs.classes),
        read.hashes,
        None if groups is None else groups[read.rows],
        read.found.clean["log_odds"],
        name_unreadable(inputs.images, read.unreadable),
    )
