"""`--foreign`: examples of what a gate must refuse. Half fit its screen, and the others test it."""

from dataclasses import dataclass

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Images, Rows, name_unreadable
from shaken._errors import ShakenError
from shaken._gate.passes.engine_runtime import screened_layers
from shaken._gate.passes.reducers import FollowPolicy, Observe
from shaken._gate.policy.screen import FEWEST_EXAMPLES
from shaken._run.options import DataOptions
from shaken._run.runner import Runner

_MOST_EXAMPLES = 4000


@dataclass(frozen=True)
class ForeignImages:
    images: Images
    descriptors: Array  # of the half that fits the screen
    tested: Rows  # the other half


def open_foreign(foreign: object, seed: int) -> Images:
    return DataOptions(labels="none", limit=_MOST_EXAMPLES, seed=seed, glob="*").open(foreign)


def read_foreign(runner: Runner, images: Images, labelled_hashes: Array) -> ForeignImages:
    observe = Observe(layers=screened_layers(runner.engine.probed))
    read = runner.run("Reading foreign images", images, observe, name="foreign")
    name_unreadable(images, read.unreadable)
    hashes, firsts = np.unique(read.hashes, return_index=True)
    # One that is among the labelled images too would be both fitted on and tested.
    firsts = firsts[~np.isin(hashes, labelled_hashes)]
    if len(firsts) < 2 * FEWEST_EXAMPLES:
        raise ShakenError(
            f"--foreign has {len(firsts)} distinct, readable images that are not among the "
            f"labelled ones. Give at least {2 * FEWEST_EXAMPLES}."
        )
    descriptors = np.hstack(read.found.descriptors)[firsts[::2]]
    return ForeignImages(images, descriptors, np.sort(read.rows[firsts[1::2]]))


def score_foreign(runner: Runner, foreign: ForeignImages, reducer: FollowPolicy) -> Array:
    """The scores of those that no fit has seen, under the whole policy."""
    name = f"foreign-{reducer.policy.key}"
    read = runner.run("Trying foreign images", foreign.images, reducer, foreign.tested, name)
    return reducer.policy(read.found).scores
