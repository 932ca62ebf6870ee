"""The training examples -> a model that is as it was, has a new head, or is tuned as a whole."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Rows
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._engine.options import RunOptions
from shaken._errors import listed, warn
from shaken._gate.fitting.search import Search
from shaken._gate.gate import LiveGate
from shaken._gate.learn.learning_set import HEAD, NETWORK, SCORE, LearningSet, Refitted
from shaken._gate.passes.calibration import calibrated
from shaken._gate.sample import GateRequest
from shaken._gate.stored import StoredGate
from shaken._labels.groups import Grouping, held_out_groups
from shaken._models.classifier import Classifier, loaded_of
from shaken._models.loaded import Loaded
from shaken._models.probe import Probed
from shaken._progress import say
from shaken._store.files import writing
from shaken._store.manifest import read_manifest
from shaken._store.model import ModelManifest
from shaken._store.tables import NONE
from shaken._train.learners import Examples, ModelSelection, TunedNetwork, can_be_tuned

_FEWEST_OF_A_NEW_CLASS, _FEWEST_TO_CHOOSE_ON = 10, 30
_TRIAL_IMAGES, _MOST_FOR_THE_TRIAL, _FITTING_SHARE = 60, 0.1, 0.3
_REHEARSED = 0.5  # accepted images for each reviewed one
_OUTDATED = 0.25  # for each one of today's source


def refitted_gate(
    old: LiveGate,
    data_set: LearningSet,
    grouping: Grouping,
    request: GateRequest,
    folder: Path,
    random: np.random.Generator,
) -> tuple[LiveGate, Refitted]:
    """Train the model if that helps, into `folder`, and calibrate it."""
    stored, runner, search = old.stored, old.model_runner, request.search
    assert runner.loaded is not None
    if shaken := [each for each in runner.reducer.settings if each.noise.name not in FIXED_VIEWS]:
        search = replace(
            search, noise=shaken[0].noise, sigma=shaken[0].sigma, layers=stored.identity.layers
        )
    model = as_calibrated(runner.loaded, runner.engine.probed)
    fitting = _kept_for_the_score(data_set, search, random)
    run = replace(request.run, dtype="auto")
    refitted = refit(model, stored, data_set, data_set.trains & ~fitting, folder, run, random)
    if refitted.what == SCORE:
        fitting = data_set.trains & data_set.is_unseen
        if (weights := stored.record.model.weights) is not None:
            with writing(folder):  # so that the old gate may be deleted
                shutil.copytree(weights.path, folder)
    if folder.exists():
        model = _stored_model(folder, runner.loaded)
    model.name = stored.facts.model
    classes = loaded_of(model).class_map or model.classes or ()
    if request.taxonomy is not None:
        request = replace(request, taxonomy=request.taxonomy.with_classes(refitted.added_classes))
    sample = data_set.sample(fitting, grouping, classes, request)
    return calibrated(model, sample, replace(request, search=search)), refitted


def _kept_for_the_score(
    data_set: LearningSet, search: Search, random: np.random.Generator
) -> Array:
    """A mask of reviews that the model doesn't train on, since it would be too sure of them."""
    groups, unseen = data_set.table.group, data_set.trains & data_set.is_unseen
    unseen &= ~data_set.table.in_sample
    share = (
        _FITTING_SHARE
        if search.needs_a_fit
        else min(_TRIAL_IMAGES / max(unseen.sum(), 1), _MOST_FOR_THE_TRIAL)
    )
    kept = np.zeros(len(groups), bool)
    kept[unseen] = held_out_groups(groups[unseen], data_set.table.label[unseen], share, random)
    return kept


def _stored_model(folder: Path, loaded: Loaded) -> Classifier:
    """What is certified is the very model that will be opened later."""
    if read_manifest(folder, ModelManifest).architecture is not None:
        return Classifier(folder)
    if loaded.origin is not None:
        return Classifier(loaded.origin.model, weights=folder)
    return Classifier(replace(loaded, class_map=None), weights=folder)


def as_calibrated(loaded: Loaded, probed: Probed) -> Classifier:
    """With all that the gate knows of its model, so that no option needs to be given again."""
    reading, own = probed.reading, probed.reading.own or probed.reading
    members = {
        name: [own.names.ids[output] for output in outputs]
        for name, outputs in zip(reading.names.ids, reading.groups, strict=False)
    }
    settled = replace(
        loaded,
        module=probed.module,
        preprocess=probed.preprocess,
        function=loaded.function if probed.preprocess.transform else None,
        states_normalisation=loaded.states_normalisation or probed.preprocess.input_is_normalised,
        classes=own.names,
        outputs=reading.kind,
        class_map=members or None,
        scores_from=reading.part,
    )
    return Classifier(settled)


def refit(
    model: Classifier,
    gate: StoredGate,
    data_set: LearningSet,
    allowed: Array,
    folder: Path,
    run: RunOptions,
    random: np.random.Generator,
) -> Refitted:
    """Trains on the `allowed` reviews. Unless it leaves all to the score, it saves to `folder`."""
    counts = Counter(data_set.table.label[allowed].tolist())
    novel = [name for name in counts if name not in (*gate.names, NONE)]
    added = [name for name in novel if counts[name] >= _FEWEST_OF_A_NEW_CLASS]
    names = (*gate.classes, *added)
    reviewed = allowed & np.isin(data_set.table.label, names)
    # After a change, earlier images only keep the model from forgetting them.
    earlier = random.permutation(np.flatnonzero(reviewed & data_set.known.outdated))
    reviewed[earlier[round(_OUTDATED * np.sum(reviewed & ~data_set.known.outdated)) :]] = False
    what = SCORE
    if np.sum(
        reviewed & ~data_set.is_in_the_model & ~data_set.known.outdated
    ) >= _FEWEST_TO_CHOOSE_ON and can_be_tuned(loaded_of(model), data_set.images):
        what = _train(model, names, data_set, reviewed, folder, run, random)
    added = [] if what == SCORE else added
    if left_out := [name for name in novel if name not in added]:
        warn(
            f"The gate gets no class for {listed(left_out, 5)}, so such images count as {NONE!r}. "
            f"A new class needs {_FEWEST_OF_A_NEW_CLASS} reviews, and a model that can be trained."
        )
    return Refitted(what, added)


def _train(
    model: Classifier,
    names: tuple[str, ...],
    data_set: LearningSet,
    reviewed: Array,
    folder: Path,
    run: RunOptions,
    random: np.random.Generator,
) -> str:
    rows = np.union1d(
        np.flatnonzero(reviewed), _rehearsed(data_set, names, int(reviewed.sum()), random)
    )
    labels = np.where(data_set.table.label != "", data_set.table.label, data_set.answers)[rows]
    codes = np.array([names.index(label) for label in labels.tolist()])
    examples = Examples(data_set.images, rows, codes, names)
    say(f"Learning from {reviewed.sum():,} reviews. This can take minutes.", run.progress)
    selection = ModelSelection(
        model, data_set.images, run, int(random.integers(2**31)), is_saved=True
    )
    # Where the model knows nearly every group, only the pictures themselves are new to it.
    is_fair = data_set.is_unseen
    if np.sum(is_fair & reviewed) < reviewed.sum() / 4:
        is_fair = ~data_set.is_in_the_model & ~data_set.known.outdated
    learner, _ = selection.fit(examples, is_fair[rows], data_set.table.group[rows])
    if learner.trained() is None:
        return SCORE
    if isinstance(learner, TunedNetwork):
        learner.fit(examples)  # now with the images that it was chosen on
    learner.save(folder, rows, data_set.sketches)
    return NETWORK if isinstance(learner, TunedNetwork) else HEAD


def _rehearsed(
    data_set: LearningSet, names: Sequence[str], reviews: int, random: np.random.Generator
) -> Rows:
    """Reviews are of hard images. Accepted ones, under the gate's answers, keep the easy cases."""
    accepted = data_set.may_train & (data_set.table.label == "") & np.isin(data_set.answers, names)
    return random.permutation(np.flatnonzero(accepted))[: round(_REHEARSED * reviews)]
