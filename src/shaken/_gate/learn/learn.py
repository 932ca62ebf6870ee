"""Make a better gate from the reviews of a gate's decisions."""

import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Unpack

import numpy as np
from msgspec.structs import replace

from shaken._data.verdicts import Reviewed
from shaken._engine.noise.keys import GATE_SAMPLER
from shaken._engine.noise.settings import Noises
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, require_count
from shaken._gate.calibrate import GateRequest
from shaken._gate.decisions import gate_id
from shaken._gate.gate import Gate
from shaken._gate.learn.certifying import certified_gate, gain_over, kept_for_the_score, search_like
from shaken._gate.learn.material import Material, material_of
from shaken._gate.learn.memory import EXAMPLES, PictureFinder, recall, remember
from shaken._gate.learn.offered import new_pictures, require_usable
from shaken._gate.learn.refit import SCORE, Refitted, as_calibrated, refit
from shaken._gate.monitor.batches import BatchSource
from shaken._gate.monitor.reading import ReviewedDecisions, read_reviewed
from shaken._gate.page.findings import DRIFT, ERRORS
from shaken._gate.passes.open_model import load_model, run_model
from shaken._gate.records import Learnt
from shaken._gate.stored import read_gate
from shaken._labels.groups import Grouping
from shaken._models.classifier import Classifier, ModelOptions
from shaken._models.sources.loaded import Loaded
from shaken._store.files import Location, locked, writing
from shaken._store.manifest import read_manifest
from shaken._store.model import ModelManifest, Whereabouts
from shaken.stats.sequential import share_of_test

MODEL = "model"

_FEWEST_CERTIFYING = 20


def learn(
    gate: Gate | Location,
    *decisions: BatchSource | Sequence[BatchSource],
    out: Location,
    labels: Reviewed | Sequence[Reviewed] | None = None,
    label_column: str | None = None,
    data: object = None,
    model: object = None,
    noise: Noises | None = None,
    foreign: object = None,
    group: str | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Gate:
    """A new gate with the same promise. Reviews train it, and random ones certify it.

    `decisions` and `labels` are as for `monitor`. Neither the old gate nor its model is changed.

    Args:
        out: A new folder. It gets the gate, any model that was trained, and the labelled pictures.
        data: Where the pictures lie, if they have moved or were no files: any DATA, or a list of
            paths. That goes for the calibration's pictures too.
        model: The gate's model, if it came from your own code or has moved.
        foreign: As for `calibrate`. A gate that had such images needs them again.
        group: What makes images related, as for `calibrate`. By default it is as for the gate.
    """
    require_count("--seed", seed, least=0)
    run = RunOptions(device=device, progress=progress)
    old = gate if isinstance(gate, Gate) else Gate(read_gate(Path(gate)))
    if old._summary.foreign is not None and foreign is None:
        raise ShakenError("The gate was shown images to refuse. Pass them again, with --foreign.")
    with _new_folder(Path(out)) as folder:
        reviewed = read_reviewed(old._record, decisions, labels, label_column, to_learn=True)
        require_usable(reviewed, old.classes)
        tables = list(labels) if isinstance(labels, list | tuple) else [labels]
        grouping = Grouping.of(group, tables, old._summary.group)
        old, loaded = _with_its_model(old, model, noise, model_options, run)
        version = 1 if old._summary.learnt is None else old._summary.learnt.version + 1
        random = np.random.default_rng([seed, version])
        material = _material(old, loaded, reviewed, data, grouping, version, random, progress)

        search, given = search_like(old), as_calibrated(loaded, old._runner.engine.probed)
        fitting = kept_for_the_score(material, search, random)
        allowed = material.trains & ~fitting
        refitted = refit(given, old.classes, material, allowed, folder / MODEL, run, random)
        if refitted.what == SCORE:
            fitting = material.trains & material.is_unseen
            _copy_learnt_model(old, folder / MODEL)
        if (folder / MODEL).exists():
            given = _stored_model(folder / MODEL, loaded)
        given.name = old._summary.model

        tests, asked = _tests(old, material), old._contents.manifest.identity
        promise = dataclasses.replace(old._certificate.promise, share=share_of_test(tests))
        run = dataclasses.replace(run, dtype=asked.precision)
        request = GateRequest(promise, {}, search, foreign, asked.seed, GATE_SAMPLER, run)
        new = certified_gate(given, material, fitting, grouping, request)
        learnt = _learnt(old, new, material, refitted, version, tests)
        remember(folder / EXAMPLES, material.to_remember(random))
        _as_successor(new, old, learnt, folder)._written_to(folder)
    stored = read_gate(Path(out))
    return Gate(stored, new._runner.with_record(stored.manifest.record), old.on_drift)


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


def _with_its_model(
    gate: Gate, model: object, noise: Noises | None, options: ModelOptions, run: RunOptions
) -> tuple[Gate, Loaded]:
    if model is None and not options and gate._opened is not None and gate._opened.loaded:
        return gate, gate._opened.loaded
    loaded = load_model(gate._contents.manifest, model, options)
    runner = run_model(gate._contents, loaded, noise, options, run)
    return Gate(gate._contents, runner, gate.on_drift, earlier=gate), loaded


def _material(
    old: Gate,
    loaded: Loaded,
    reviewed: ReviewedDecisions,
    data: object,
    grouping: Grouping,
    version: int,
    random: np.random.Generator,
    progress: bool,
) -> Material:
    finder = PictureFinder(data)
    remembered = recall(old, finder, old._runner.engine.probed.preprocess)
    before, given = remembered.table, reviewed.table[reviewed.table.label != ""]
    new = new_pictures(reviewed, before.picture, finder, version, random)
    latest = dict(zip(given.picture, given.label, strict=True))
    labels = np.array(list(map(latest.get, before.picture, before.label)), object)
    if not len(new.batches) and np.array_equal(labels, before.label):
        raise ShakenError("The reviews hold nothing that this gate doesn't know. Give newer ones.")
    corrected = dataclasses.replace(remembered, table=dataclasses.replace(before, label=labels))
    material = material_of(old, loaded.trained_on, corrected, new, grouping, random, progress)
    if (
        count := np.sum(material.table.in_sample & (material.table.label != ""))
    ) < _FEWEST_CERTIFYING:
        since = "" if material.restarted is None else " since the images changed"
        raise ShakenError(
            f"Only {count} random images were reviewed{since}, which can't certify a gate. Run "
            "triage with --report or a higher --spot-check, have its queue reviewed, and give "
            "those decisions too. In a service's log, work through the queue first."
        )
    return material


def _copy_learnt_model(old: Gate, folder: Path) -> None:
    """So that the old gate may be deleted."""
    if (weights := old._record.model.weights) is not None:
        with writing(folder):
            shutil.copytree(weights.path, folder)


def _stored_model(folder: Path, loaded: Loaded) -> Classifier:
    """What is certified is the very model that will be opened later."""
    if read_manifest(folder, ModelManifest).architecture is not None:
        return Classifier(folder)
    if loaded.origin is not None:
        return Classifier(loaded.origin.model, weights=folder)
    return Classifier(dataclasses.replace(loaded, class_map=None), weights=folder)


def _tests(old: Gate, material: Material) -> int:
    """Counted afresh once no image of the sample has tested an earlier version."""
    earlier, is_reused = old._summary.learnt, np.any(material.table.in_sample & ~material.is_new)
    return earlier.tests + 1 if earlier is not None and is_reused else 1


def _learnt(
    old: Gate, new: Gate, material: Material, refitted: Refitted, version: int, tests: int
) -> Learnt:
    gain = gain_over(old, new, material.images)
    has_lapsed = material.restarted in (DRIFT, ERRORS) or not old.certified
    is_better = new.certified and (gain.is_clear or bool(refitted.added_classes))
    return Learnt(
        version=version,
        tests=tests,
        refitted=refitted.what,
        new_labels=int(np.sum(material.is_new & (material.table.label != ""))),
        trained_on=int(material.trains.sum()),
        certified_on=gain.images,
        restarted=material.restarted,
        added_classes=refitted.added_classes,
        old_coverage=gain.old_coverage,
        old_error=gain.old_error,
        old_accuracy=gain.old_accuracy,
        keep_old=not (is_better or has_lapsed),
    )


def _as_successor(new: Gate, old: Gate, learnt: Learnt, folder: Path) -> Gate:
    weights = Whereabouts(str(folder / MODEL)) if (folder / MODEL).exists() else None
    record = replace(
        new._record,
        summary=replace(new._summary, learnt=learnt, data="the random sample"),
        model=replace(new._record.model, weights=weights),
        data=Whereabouts(str(folder / EXAMPLES)),
        ancestors=[*old._record.ancestors, gate_id(old._record)],
    )
    manifest = replace(new._contents.manifest, record=record)
    return Gate(dataclasses.replace(new._contents, manifest=manifest))
