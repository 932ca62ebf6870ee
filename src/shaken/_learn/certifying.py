"""The new model and the fair sample -> a gate with the old one's promise."""

from dataclasses import replace
from functools import partial

import numpy as np

from shaken._data.images import Labels
from shaken._errors import ShakenError
from shaken._gate.calibrate import GateRequest, calibrated
from shaken._gate.fitting.search import Search
from shaken._gate.fitting.split import MOST_FITTING_IMAGES, Parts, split_as_given
from shaken._gate.gate import Gate
from shaken._gate.passes.labelled_images import LabelledImages
from shaken._gate.passes.sample import Sample
from shaken._learn.material import Material
from shaken._models.classifier import Classifier
from shaken._noise.fixed_views import FIXED_VIEWS
from shaken._stats import Array
from shaken._store.tables import NONE

_SCOUTS, _MOST_SCOUTING, _FITTING_SHARE = 60, 0.1, 0.3
_FEWEST_TO_FIT, _FEWEST_SCENES = 200, 10


def search_like(old: Gate) -> Search:
    """A learnt gate's answers are no longer the given model's, so it gives the best it can."""
    asked = old._contents.manifest.identity
    search = Search(
        asked.score, asked.passes, "best", asked.sets, draws=asked.draws, mirror=asked.mirror
    )
    shaken = [each for each in old._runner.reducer.settings if each.noise.name not in FIXED_VIEWS]
    if not shaken:
        return search
    return replace(search, noise=shaken[0].noise, sigma=shaken[0].sigma, layers=asked.layers)


def kept_for_the_score(material: Material, search: Search, random: np.random.Generator) -> Array:
    """A mask of reviews that the model doesn't train on, since it would be too sure of them."""
    unseen = material.trains & ~np.isin(material.scenes, material.scenes[material.is_in_the_model])
    unseen &= ~material.is_outdated
    wanted = min(_SCOUTS, _MOST_SCOUTING * unseen.sum())
    wanted = _FITTING_SHARE * unseen.sum() if search.needs_a_fit else wanted
    scenes, sizes = np.unique(material.scenes[unseen], return_counts=True)
    order = random.permutation(len(scenes))
    chosen = order[np.cumsum(sizes[order]) - sizes[order] < wanted]
    return np.asarray(unseen & np.isin(material.scenes, scenes[chosen]))


def certified_gate(
    model: Classifier, material: Material, fitting: Array, request: GateRequest
) -> Gate:
    """`fitting` marks the reviews that may shape the score."""
    fitting_rows = np.flatnonzero(fitting)[-MOST_FITTING_IMAGES:]
    rows = np.union1d(fitting_rows, np.flatnonzero(material.certifies))
    labels, scenes = material.labels[rows], material.scenes[rows]
    known = np.isin(labels, [*(model._as_loaded.class_map or model.classes or ()), ""])
    labelled = replace(Labels.of(np.where(known, labels, NONE)), numbers=None)
    images = replace(material.images.take(rows), labels=labelled)
    groups = scenes if len(np.unique(scenes)) < len(scenes) else None
    divide = partial(_divided, {material.images.ids[row] for row in fitting_rows})
    return calibrated(model, Sample(images, groups, 0, None), None, request, None, divide)


def _divided(fitting: set[str], labelled: LabelledImages, search: Search, seed: int) -> Parts:
    is_fitting = np.array([name in fitting for name in labelled.images.ids])
    scenes = len(np.unique(labelled.units[is_fitting]))
    fits = scenes >= _FEWEST_TO_FIT if search.needs_a_fit is None else search.needs_a_fit
    if fits and scenes < _FEWEST_SCENES:
        raise ShakenError("There are too few new reviews to fit this gate's score. Review more.")
    return split_as_given(labelled.hashes, labelled.units, is_fitting, fits, seed)
