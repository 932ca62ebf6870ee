"""Make a better gate from the reviews of a gate's decisions."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
from msgspec import structs

from shaken._arrays import Array
from shaken._data.images import Labels
from shaken._data.open import Data
from shaken._data.verdicts import Reviewed
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._engine.noise.settings import Noises
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, require_count
from shaken._gate.certificate import accepted_at
from shaken._gate.figures import figures_of, mean_of
from shaken._gate.fitting.search import MOST_FITTING_IMAGES, Search
from shaken._gate.gate import Gate, LiveGate, live_gate
from shaken._gate.learn.learning_set import LearningSet, learning_set
from shaken._gate.learn.memory import EXAMPLES, PictureFinder, recall, remember
from shaken._gate.learn.new_pictures import new_pictures, require_usable
from shaken._gate.learn.refit import SCORE, Refitted, as_calibrated, refit
from shaken._gate.monitor.batches import BatchSource
from shaken._gate.monitor.reading import ReviewedDecisions, read_reviewed
from shaken._gate.passes.calibration import calibrated
from shaken._gate.records import DRIFT, ERRORS, Learnt
from shaken._gate.report import gate_page
from shaken._gate.sample import GateRequest, Sample
from shaken._gate.stored import StoredGate, read_gate
from shaken._labels.groups import Grouping, held_out_groups
from shaken._models.classifier import Classifier, Model, ModelOptions
from shaken._models.sources.loaded import Loaded
from shaken._options import documented
from shaken._report.result import write_folder
from shaken._store.files import Location, locked, writing
from shaken._store.manifest import read_manifest
from shaken._store.model import ModelManifest, Whereabouts
from shaken._store.tables import NONE
from shaken.stats.estimate import group_numbers
from shaken.stats.sequential import share_of_test

MODEL = "model"

_FEWEST_CERTIFYING = 20
_LEAST_GAIN = 0.005
_TRIAL_IMAGES, _MOST_FOR_THE_TRIAL, _FITTING_SHARE = 60, 0.1, 0.3


@documented
def learn(
    gate: Gate | Location,
    *decisions: BatchSource | Sequence[BatchSource],
    out: Location,
    labels: Reviewed | Sequence[Reviewed] | None = None,
    label_column: str | None = None,
    data: Data | None = None,
    model: "Model | None" = None,
    noise: Noises | None = None,
    foreign: Data | None = None,
    group: str | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Gate:
    """A new gate with the same promise. Reviews train it, and random ones certify it.

    Neither the old gate nor its model is changed.

    Args:
        gate: A gate, or the folder of one.
        decisions: Its batches or a service's log, as for `monitor`.
        out: A new folder. It gets the gate, any model that was trained, and the labelled pictures.
        labels: What the reviewers said, as for `monitor`.
        data: Where the pictures lie, if they have moved or were no files: any data, or a list of
            paths. That goes for the calibration's pictures too.
        model: The gate's model, if it came from your own code or has moved.
        noise: The gate's noise, if it is one of your own.
        foreign: As for `calibrate`. A gate that had such images needs them again.
        group: What makes images related, as for `calibrate`. By default it is as for the gate.
    """
    require_count("--seed", seed, least=0)
    run, old = RunOptions(device=device, progress=progress), live_gate(gate)
    stored = old.stored
    if stored.identity.foreign is not None and foreign is None:
        raise ShakenError("The gate was shown images to refuse. Pass them again, with --foreign.")
    with _new_folder(Path(out)) as folder:
        reviewed = read_reviewed(stored, decisions, labels, label_column, to_learn=True)
        require_usable(reviewed, stored.classes)
        tables = list(labels) if isinstance(labels, list | tuple) else [labels]
        grouping = Grouping.of(group, tables, stored.facts.group)
        if old.opened is not None and old.opened.loaded is None:  # it came from another process
            old = replace(old, opened=None)
        old = old.with_model(model, noise, model_options, run)
        loaded = old.runner.loaded
        assert loaded is not None
        version = 1 if stored.facts.learnt is None else stored.facts.learnt.version + 1
        random = np.random.default_rng([seed, version])
        data_set = _learning_set(old, loaded, reviewed, data, grouping, version, random, progress)

        search, given = _search_like(old), as_calibrated(loaded, old.runner.engine.probed)
        fitting = _kept_for_the_score(data_set, search, random)
        allowed = data_set.trains & ~fitting
        refitted = refit(given, stored.classes, data_set, allowed, folder / MODEL, run, random)
        if refitted.what == SCORE:
            fitting = data_set.trains & data_set.is_unseen
            if (weights := stored.record.model.weights) is not None:
                with writing(folder):  # so that the old gate may be deleted
                    shutil.copytree(weights.path, folder / MODEL)
        if (folder / MODEL).exists():
            given = _stored_model(folder / MODEL, loaded)
        given.name = stored.facts.model

        # They are counted afresh once no image of the sample has tested an earlier version.
        is_reused = np.any(data_set.table.in_sample & ~data_set.is_new)
        tests = stored.facts.learnt.tests + 1 if stored.facts.learnt and is_reused else 1
        promise = replace(stored.promise, share=share_of_test(tests))
        run = replace(run, dtype=stored.identity.precision)
        request = GateRequest(promise, {}, search, foreign, stored.identity.seed, run)
        new = calibrated(given, _sample(given, data_set, fitting, grouping), request)
        learnt = _learnt(old, new.stored, data_set, refitted, version, tests)
        remember(folder / EXAMPLES, data_set.to_remember(random))
        successor = _as_successor(new.stored, stored, learnt, folder)
        write_folder(folder, successor, gate_page(successor, figures_of(successor)))
    stored = read_gate(Path(out))
    return Gate(LiveGate.of(stored, new.runner.with_record(stored.record), old.on_drift))


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A folder beside `out`, which takes its place once all is written."""
    out = out.absolute()
    scratch = out.with_name(f".{out.name}.learning")
    with locked(out, out.with_name(f".{out.name}.lock")):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ShakenError(f"{out.name} already holds something. Name a new or empty folder.")
        shutil.rmtree(scratch, ignore_errors=True)  # of a run that was killed
        try:
            with writing(out):
                scratch.mkdir()
            yield scratch
            with writing(out):
                if out.exists():
                    out.rmdir()
                scratch.rename(out)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _learning_set(
    old: LiveGate,
    loaded: Loaded,
    reviewed: ReviewedDecisions,
    data: object,
    grouping: Grouping,
    version: int,
    random: np.random.Generator,
    progress: bool,
) -> LearningSet:
    finder = PictureFinder(data)
    remembered = recall(old, finder, old.runner.engine.probed.preprocess)
    before, given = remembered.table, reviewed.table[reviewed.table.label != ""]
    new = new_pictures(reviewed, before.picture, finder, version, random)
    latest = dict(zip(given.picture, given.label, strict=True))
    labels = np.array(list(map(latest.get, before.picture, before.label)), object)
    if not len(new.batches) and np.array_equal(labels, before.label):
        raise ShakenError("The reviews hold nothing that this gate doesn't know. Give newer ones.")
    corrected = replace(remembered, table=replace(before, label=labels))
    data_set = learning_set(
        old.stored, loaded.trained_on, corrected, new, grouping, random, progress
    )
    if (
        count := np.sum(data_set.table.in_sample & (data_set.table.label != ""))
    ) < _FEWEST_CERTIFYING:
        since = "" if data_set.restarted is None else " since the images changed"
        raise ShakenError(
            f"Only {count} random images were reviewed{since}, which can't certify a gate. Run "
            "triage with --report or a higher --spot-check, have its queue reviewed, and give "
            "those decisions too. In a service's log, work through the queue first."
        )
    return data_set


def _stored_model(folder: Path, loaded: Loaded) -> Classifier:
    """What is certified is the very model that will be opened later."""
    if read_manifest(folder, ModelManifest).architecture is not None:
        return Classifier(folder)
    if loaded.origin is not None:
        return Classifier(loaded.origin.model, weights=folder)
    return Classifier(replace(loaded, class_map=None), weights=folder)


def _learnt(
    old: LiveGate,
    new: StoredGate,
    data_set: LearningSet,
    refitted: Refitted,
    version: int,
    tests: int,
) -> Learnt:
    """With what the old gate does on the new one's certifying images."""
    tested = new.rows("certifying")
    row_of = {name: row for row, name in enumerate(data_set.images.ids)}
    rows = np.array([row_of[name] for name in tested["image"].to_pylist()])
    order = np.argsort(rows)
    predictions, _ = old.runner.predict(data_set.images.take(rows[order]))
    answers = np.array([*old.stored.classes, ""])[predictions.answers.clip(-1)]
    wrong = answers != np.array(tested["label"].to_pylist())[order]
    accepted = accepted_at(predictions.scores, old.stored.threshold)
    gains = np.asarray(tested["accepted"])[order].astype(float) - accepted
    is_clear = gains.mean() > max(_LEAST_GAIN, 2 * gains.std() / np.sqrt(len(gains)))
    has_lapsed = data_set.restarted in (DRIFT, ERRORS) or old.stored.threshold is None
    is_better = new.threshold is not None and (is_clear or bool(refitted.added_classes))
    return Learnt(
        version=version,
        tests=tests,
        refitted=refitted.what,
        new_labels=int(np.sum(data_set.is_new & (data_set.table.label != ""))),
        trained_on=int(data_set.trains.sum()),
        certified_on=len(rows),
        restarted=data_set.restarted,
        added_classes=refitted.added_classes,
        old_coverage=float(accepted.mean()),
        old_error=mean_of(wrong[accepted]),
        old_accuracy=float(1 - wrong.mean()),
        keep_old=not (is_better or has_lapsed),
    )


def _as_successor(new: StoredGate, old: StoredGate, learnt: Learnt, folder: Path) -> StoredGate:
    weights = Whereabouts(str(folder / MODEL)) if (folder / MODEL).exists() else None
    return new.with_facts(learnt=learnt, data="the random sample").with_record(
        model=structs.replace(new.record.model, weights=weights),
        data=Whereabouts(str(folder / EXAMPLES)),
        ancestors=[*old.record.ancestors, old.id],
    )


def _search_like(old: LiveGate) -> Search:
    """A learnt gate's answers are no longer the given model's, so it gives the best it can."""
    asked = old.stored.identity
    search = Search(
        asked.score, asked.passes, "best", asked.sets, draws=asked.draws, mirror=asked.mirror
    )
    shaken = [each for each in old.runner.reducer.settings if each.noise.name not in FIXED_VIEWS]
    if not shaken:
        return search
    return replace(search, noise=shaken[0].noise, sigma=shaken[0].sigma, layers=asked.layers)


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


def _sample(model: Classifier, data_set: LearningSet, fitting: Array, grouping: Grouping) -> Sample:
    """`fitting` marks the reviews that may shape the score."""
    in_sample = data_set.table.in_sample
    rows = np.union1d(
        np.flatnonzero(fitting & ~in_sample)[-MOST_FITTING_IMAGES:], np.flatnonzero(in_sample)
    )
    table = data_set.table[rows]
    known = np.isin(table.label, [*(model._as_loaded.class_map or model.classes or ()), ""])
    table = replace(table, label=np.where(known, table.label, NONE))
    images = replace(
        data_set.images.take(rows), labels=replace(Labels.of(table.label), numbers=None)
    )
    groups = group_numbers(table.group, len(rows))
    return Sample(None, images, table, grouping, groups, is_divided=True)
