"""The new model and the fair sample -> a gate with the old one's promise, and what it gains."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from shaken._arrays import Array
from shaken._data.images import Images, Labels
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._gate.calibrate import GateRequest, calibrated
from shaken._gate.certificate import accepted_at
from shaken._gate.decisions import mean_of
from shaken._gate.fitting.search import Search
from shaken._gate.fitting.split import MOST_FITTING_IMAGES
from shaken._gate.gate import Gate
from shaken._gate.learn.material import Material
from shaken._gate.passes.sample import Sample
from shaken._labels.groups import Grouping, held_out_groups
from shaken._models.classifier import Classifier
from shaken._store.tables import NONE
from shaken.stats.estimate import group_numbers

_LEAST_GAIN = 0.005
_SCOUTS, _MOST_SCOUTING, _FITTING_SHARE = 60, 0.1, 0.3


class Gain(NamedTuple):
    images: int
    old_coverage: float
    old_error: float | None
    old_accuracy: float
    is_clear: bool


def gain_over(old: Gate, new: Gate, images: Images) -> Gain:
    tested = new.to_arrow().filter(pc.field("part") == "certifying")
    row_of = {name: row for row, name in enumerate(images.ids)}
    rows = np.array([row_of[name] for name in tested["image"].to_pylist()])
    order = np.argsort(rows)
    predictions, _ = old._runner.predict(images.take(rows[order]))
    answers = np.array([*old.classes, ""])[predictions.answers.clip(-1)]
    wrong = answers != np.array(tested["label"].to_pylist())[order]
    accepted = accepted_at(predictions.scores, old._record.cut)
    gains = np.asarray(tested["accepted"])[order].astype(float) - accepted
    is_clear = gains.mean() > max(_LEAST_GAIN, 2 * gains.std() / np.sqrt(len(gains)))
    coverage, accuracy = float(accepted.mean()), float(1 - wrong.mean())
    return Gain(len(rows), coverage, mean_of(wrong[accepted]), accuracy, bool(is_clear))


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
