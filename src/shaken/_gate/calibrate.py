"""Fit a score on some labelled images, and certify a cut on the others."""

from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
from msgspec.structs import asdict

from shaken._data.classes import require_joinable
from shaken._data.images import Images
from shaken._engine.choices import choose_precision
from shaken._engine.engine import Engine
from shaken._engine.inputs import open_inputs
from shaken._engine.noise.keys import GATE_SAMPLER
from shaken._engine.noise.settings import Noises
from shaken._engine.options import DataOptions, RunOptions
from shaken._engine.output import output_folder, sampler_for
from shaken._engine.quantised import INT8
from shaken._engine.runner import Runner, running, start_engine
from shaken._errors import Numbers
from shaken._gate.certificate import CalibrationSet, Certificate, Misses, Promise, parse_misses
from shaken._gate.fitting.fit import fit_policy, select_unfitted, with_screen
from shaken._gate.fitting.search import Search
from shaken._gate.fitting.split import Parts, split_as_given
from shaken._gate.fitting.split import split as split_images
from shaken._gate.gate import Gate
from shaken._gate.passes.engine_runtime import screened_layers
from shaken._gate.passes.model_runner import ModelRunner
from shaken._gate.passes.observe import (
    ForeignImages,
    asked_noises,
    choose_sources,
    follow,
    noise_behaviour,
    noises_to_try,
    observe,
    open_foreign,
    read_foreign,
    score_foreign,
)
from shaken._gate.passes.quantising import in_8_bits, quantisation, require_quantisable
from shaken._gate.passes.reducers import FollowPolicy, Sources
from shaken._gate.passes.sample import (
    LabelledImages,
    Sample,
    choose_sample,
    open_data,
    read_labelled,
)
from shaken._gate.recording import Calibrated, stored_gate
from shaken._gate.records import BegunGate, GateIdentity, GateSearch
from shaken._models.classifier import Classifier, ModelOptions
from shaken._store.files import Location
from shaken._store.identity import RunIdentity


def calibrate(
    model: object,
    data: object,
    *,
    max_error: float,
    out: Location | None = None,
    max_miss: Misses | None = None,
    confidence: float = 0.95,
    answer: str = "model",
    sets: float | None = None,
    foreign: object = None,
    score: str | None = None,
    passes: float | None = None,
    mirror: bool = True,
    group: object = None,
    fit_share: float | None = None,
    noise: Noises | None = None,
    sigma: Numbers | None = None,
    draws: int = 10,
    layers: str | None = None,
    labels: Location | None = None,
    label_column: str | None = None,
    split: str | None = None,
    glob: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: str = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Gate:
    """A gate whose accepted answers, with this `confidence`, are wrong at most `max_error` often.

    Where the data can't support that, the gate is not `certified` and reviews everything.

    Args:
        max_miss: For a true class, the largest share of its images that may be accepted as
            another class: {"defect": 0.05} or "defect=0.05".
        answer: "model" keeps the model's own class. "best" lets the views and the image's
            neighbours change it, which accepts more.
        sets: Also give each image candidate classes, which hold its true one this often.
        foreign: Images that must be refused. Half of them fit the screen, and the others bound
            the share that gets through.
        score: Use this score, such as "max-softmax", "entropy" or "fusion:views:0.2".
        passes: The most passes an image may cost on average. By default 3, but a forced
            "entropy", "probability" or "margin" gets all its draws.
        mirror: If false, no view is mirrored, as suits signs and text.
        group: What makes images related: "folder", "regex:PATTERN", a column of the label table,
            a table with a `group` column, or one value an image. With "auto" copies and bursts
            are found, and "none" turns that off. By default it is as for `train`, or else "auto".
        fit_share: The share of images that fit the score. By default nearly all of the first
            1,200 certify, and then the share grows to 0.4, or up to 4,000 images.
        dtype: "auto" means fp32 here, since a gate may run on other machines. "int8" quantises
            the model for ONNX Runtime on a CPU, and certifies the gate on that graph.
    """
    promise, misses = Promise.checked(max_error, confidence), parse_misses(max_miss)
    search = Search(score, passes, answer, sets, fit_share, draws, noise, sigma, layers, mirror)
    asked_noises(search, None)  # a bad name is refused before anything slow
    run = RunOptions(
        batch_size, device, "fp32" if dtype == "auto" else dtype, ray, strict, progress
    )
    sampler = sampler_for(out, BegunGate, GATE_SAMPLER)
    data_options = DataOptions(
        labels, split, limit, seed, label_column, glob, needs_labels=True, keeps_unlabelled=True
    )
    images = open_data(data, data_options)
    classifier = Classifier(model, **model_options)
    sample = choose_sample(data, images, data_options, group, classifier._as_loaded, progress)
    request = GateRequest(promise, misses, search, foreign, seed, sampler, run)
    return calibrated(classifier, sample, data, request, out)


@dataclass(frozen=True)
class GateRequest:
    promise: Promise
    misses: dict[str, float]  # by name, besides those of the promise
    search: Search
    foreign: object
    seed: int
    sampler: int
    run: RunOptions


def calibrated(
    classifier: Classifier,
    sample: Sample,
    data: object,
    request: GateRequest,
    out: Location | None,
) -> Gate:
    """Observe, fit and certify."""
    images, seed, run = sample.images, request.seed, request.run
    search = replace(request.search, quantises=run.dtype == INT8)
    inputs = open_inputs(classifier, images, {}, request.sampler, run.progress, allows_gaps=True)
    promise = request.promise.with_misses(request.misses, inputs.classes)
    if search.sets is not None:
        require_joinable(inputs.classes.ids)
    exact = start_engine(inputs.probed, seed, run)
    if search.quantises:
        require_quantisable(inputs.probed, asked_noises(search, inputs.probed), search)
    engine, _ = choose_precision(exact, images, [], "fp32" if search.quantises else run.dtype)
    foreign_images = None if request.foreign is None else open_foreign(request.foreign, seed)
    identity = _identity(
        inputs.identity(seed, sample.groups), engine, promise, search, foreign_images
    )

    with (
        output_folder(out, BegunGate, identity) as folder,
        running(engine, run, folder.blocks, one_size=True) as runner,
    ):
        begun = GateSearch(ladders={}) if folder.earlier is None else folder.earlier.record
        folder.begin(BegunGate(identity=identity, record=begun))
        labelled = read_labelled(runner, exact, inputs, sample)
        search = search.for_sample(len(np.unique(labelled.units)))
        if not sample.is_divided:
            parts = split_images(
                labelled.hashes, labelled.units, search, seed, begun.fits_gradually
            )
        else:
            parts = split_as_given(labelled.table, labelled.hashes, search, seed)
        is_fitting = np.isin(np.arange(len(labelled.table)), parts.fitting)
        labelled = replace(labelled, table=labelled.table.after_training_on(is_fitting))
        if search.quantises:
            runner = in_8_bits(runner, labelled.images.take(parts.fitting))
        examples = None
        if foreign_images is not None:
            examples = read_foreign(runner, foreign_images, labelled.hashes)
        noises: Sources = {}
        if asked := asked_noises(search, inputs.probed):
            fitting = labelled.images.take(parts.fitting)
            noises, ladders = noises_to_try(
                exact, fitting, search, asked, begun.ladders, run.progress
            )
            begun = GateSearch(ladders=ladders, fits_gradually=begun.fits_gradually)
            folder.begin(BegunGate(identity=identity, record=begun))
        found = _fit_and_certify(runner, labelled, parts, search, promise, noises, examples)
        if search.quantises:
            once = ~parts.repeated
            rows, answers = parts.certifying[once], found.predictions.model_answers[once]
            cost = quantisation(exact, runner.engine, labelled, rows, answers)
            found = replace(found, quantisation=cost)
        identity = folder.with_pixels(identity, labelled.hashes)
        stored = stored_gate(runner, inputs, data, search, identity, begun, found)
        model_runner = ModelRunner(
            runner.engine, found.reducer, stored.manifest.record, inputs.loaded
        )
        gate = Gate(stored, model_runner)
        gate._labelled = images if stored.manifest.record.data is None else None
        return gate._written_to(folder.path)


def _fit_and_certify(
    runner: Runner,
    labelled: LabelledImages,
    parts: Parts,
    search: Search,
    promise: Promise,
    noises: Sources,
    foreign: ForeignImages | None,
) -> Calibrated:
    sources, views_suit = choose_sources(runner, labelled, parts, search, noises)
    # With a fit, all that shapes the policy sees the fitting images only.
    observed, fits = observe(runner, labelled, parts, search, sources), parts.fits_a_score
    if fits:
        selection = fit_policy(observed, parts.folds, search, views_suit)
    else:
        selection = select_unfitted(observed, search, views_suit, len(parts.fitting))
    layers = screened_layers(runner.engine.probed)
    examples = None if foreign is None else foreign.descriptors
    selection = with_screen(selection, layers, examples, few=not fits)

    # The very policy that will run on new images is what gets certified.
    policy, source, held_out = selection.policy, selection.chosen.source, selection.held_out
    reducer = FollowPolicy(policy, [] if source is None else sources[source][: policy.draws])
    if fits:
        fitting, certifying = held_out, follow(runner, labelled, parts.certifying, reducer)
    else:
        chose_views = np.arange(len(held_out)) < len(parts.fitting)
        fitting, certifying = held_out[chose_views], held_out[~chose_views]
    targets = labelled.targets[parts.certifying]
    predictions = policy(certifying.evidence)
    sample = CalibrationSet.of(
        predictions, targets, parts.repeated, labelled.table.trained[parts.certifying]
    )
    certificate = Certificate.tested(promise, sample)
    foreign_scores = None if foreign is None else score_foreign(runner, foreign, reducer)
    return Calibrated(
        labelled,
        parts,
        selection,
        reducer,
        fitting,
        certifying,
        predictions,
        certificate,
        foreign_scores,
    )


def _identity(
    run: RunIdentity, engine: Engine, promise: Promise, search: Search, foreign: Images | None
) -> GateIdentity:
    asked = asked_noises(search, engine.probed)
    return GateIdentity(
        **asdict(run),
        max_error=promise.max_error,
        confidence=promise.confidence,
        max_miss=sorted(promise.max_miss.items()),
        score=search.score,
        passes=None if search.passes is None else float(search.passes),
        fit_share=search.fit_share,
        draws=int(search.draws),
        layers=search.layers,
        noises=[(noise.name, sigmas) for noise, sigmas in asked.items()],
        noise_behaviour=noise_behaviour(engine, asked, search.layers),
        precision=INT8 if search.quantises else engine.blueprint.dtype,
        answer=search.answer,
        sets=search.sets,
        mirror=search.mirror,
        foreign=None if foreign is None else foreign.fingerprint(),
    )
