"""A calibration's screen, and the examples of what it must refuse."""

from dataclasses import replace

import numpy as np

from shaken._data.images import Images
from shaken._errors import ShakenError, warn
from shaken._gate.certify import past_the_screen
from shaken._gate.fit import Fit
from shaken._gate.reducers import Decide, Observe
from shaken._gate.runtime import screened_layers
from shaken._gate.screen import FEWEST_EXAMPLES, FEWEST_IMAGES, Sample, fit_screen
from shaken._run.options import DataOptions
from shaken._run.workspace import Workspace
from shaken._stats import Array
from shaken._stats.votes import NO_CLASS

_MOST_EXAMPLES = 4000


def open_examples(foreign: object, seed: int) -> Images:
    return DataOptions(labels="none", limit=_MOST_EXAMPLES, seed=seed).open(foreign)


class Examples:
    """Half of them fit the screen, and the others show how many get through."""

    def __init__(self, work: Workspace, images: Images, labelled_hashes: Array) -> None:
        self._work, observe = work.on(images), Observe(layers=screened_layers(work.probed))
        state = self._work.run("Reading foreign images", observe, name="foreign")
        self._work.name_unreadable()
        hashes, firsts = np.unique(state.get("hashes", []), return_index=True)
        # One that is among the labelled images too would be both fitted on and tested.
        firsts = firsts[~np.isin(hashes, labelled_hashes)]
        if len(firsts) < 2 * FEWEST_EXAMPLES:
            raise ShakenError(
                f"--foreign has {len(firsts)} distinct, readable images that are not among the "
                f"labelled ones. Give at least {2 * FEWEST_EXAMPLES}."
            )
        self.traits = np.hstack(observe.traits(state))[firsts[::2]]
        self._tested = np.sort(state["rows"][firsts[1::2]])

    def log_odds(self, decide: Decide) -> Array:
        """Of those that no fit has seen, under the whole procedure."""
        name = f"foreign-{decide.key}"
        state = self._work.run("Trying foreign images", decide, self._tested, name)
        outcome = decide.procedure(decide.evidence(state))
        return past_the_screen(outcome.log_odds, decide.screened(state).foreign)


def with_screen(
    fit: Fit, layers: tuple[str, ...], units: Array, given: Examples | None, few: bool
) -> Fit:
    """With `few` labels these very images certify, so their labels must teach it nothing."""
    ordinary, units = fit.observed.labels != NO_CLASS, np.unique(units, return_inverse=True)[1]
    if len(np.unique(units[ordinary])) < FEWEST_IMAGES:
        warn(f"With fewer than {FEWEST_IMAGES} images to fit it, the gate gets no screen.")
        return fit
    traits, examples = np.hstack(fit.observed.traits), ~ordinary & (not few)
    if given is not None:
        count = len(given.traits)
        traits, units = np.vstack([traits, given.traits]), np.append(units, -1 - np.arange(count))
        ordinary = np.append(ordinary, [False] * count)
        examples = np.append(examples, [True] * count)
    widths = [values.shape[1] for values in fit.observed.traits]
    screen, screened = fit_screen(layers, Sample(traits, widths, units, ordinary, examples), few)
    return replace(fit, screen=screen, screened=screened[: len(fit.observed.labels)])
