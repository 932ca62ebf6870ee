"""The new model and the fair sample -> a gate with the old one's promise."""

from dataclasses import replace

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Labels
from shaken._gate.calibrate import GateRequest, calibrated
from shaken._gate.fitting.search import Search
from shaken._gate.fitting.split import MOST_FITTING_IMAGES
from shaken._gate.gate import Gate
from shaken._gate.passes.sample import Sample
from shaken._labels.groups import Grouping, held_out_groups
from shaken._learn.material import Material
from shaken._models.classifier import Classifier
from shaken._noise.fixed_views import FIXED_VIEWS
from shaken._store.tables import NONE
from shaken.stats.estimate import group_numbers

_SCOUTS, _MOST_SCOUTING, _FITTING_SHARE = 60, 0.1, 0.3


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
    groups, unseen = material.table.group, material.trains & material.is_unseen
    unseen &= ~material.table.in_sample
    share = (
        _FITTING_SHARE
        if search.needs_a_fit
        else min(_SCOUTS / max(unseen.sum(), 1), _MOST_SCOUTING)
    )
    kept = np.zeros(len(groups), bool)
    kept[unseen] = held_out_groups(groups[unseen], material.table.label[unseen], share, random)
    return kept


def certified_gate(
    model: Classifier, material: Material, fitting: Array, grouping: Grouping, request: GateRequest
) -> Gate:
    """`fitting` marks the reviews that may shape the score."""
    in_sample = material.table.in_sample
    rows = np.union1d(
        np.flatnonzero(fitting & ~in_sample)[-MOST_FITTING_IMAGES:], np.flatnonzero(in_sample)
    )
    table = material.table[rows]
    known = np.isin(table.label, [*(model._as_loaded.class_map or model.classes or ()), ""])
    table = replace(table, label=np.where(known, table.label, NONE))
    images = replace(
        material.images.take(rows), labels=replace(Labels.of(table.label), numbers=None)
    )
    sample = Sample(images, table, grouping, group_numbers(table.group, len(rows)), is_divided=True)
    return calibrated(model, sample, None, request, None)
