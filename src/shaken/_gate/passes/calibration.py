"""A calibration of a model: observe its passes, fit a policy, and certify that."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from shaken._data.classes import require_joinable
from shaken._data.images import Images
from shaken._data.open import DataOptions
from shaken._data.taxonomy import TaxonomyTable
from shaken._engine.choices import choose_precision
from shaken._engine.engine import Engine
from shaken._engine.job import Inputs, open_inputs, output_folder, sampler_for
from shaken._engine.noise.keys import GATE_SAMPLER
from shaken._engine.noise.settings import Setting
from shaken._engine.runner import Runner, running, start_engine
from shaken._engine.runtimes import INT8
from shaken._gate.figures import certified
from shaken._gate.fitting.fit import Selection, select, with_ood_detector
from shaken._gate.fitting.search import Parts, Search
from shaken._gate.gate import LiveGate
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
    read_labelled,
    score_foreign,
)
from shaken._gate.passes.quantising import (
    in_8_bits,
    require_quantisable,
    with_graph,
    would_pay,
)
from shaken._gate.passes.reducers import FollowPolicy, Sources, ood_layers
from shaken._gate.policy.evidence import LabelledEvidence
from shaken._gate.recording import example_rows, identity_of, recorded
from shaken._gate.records import BegunGate, GateModel, GateSearch, GateSetting
from shaken._gate.report import publish, shown_rows
from shaken._gate.sample import GateRequest, LabelledImages, Sample, choose_sample, open_data
from shaken._gate.stored import FOREIGN_SCORES, StoredGate
from shaken._models.classifier import Classifier, Model, ModelOptions, loaded_of
from shaken._report.queue import EXAMPLE_SIDE
from shaken._store.files import Arrays, Location


def calibrate_model(
    model: Model,
    options: ModelOptions,
    data: object,
    data_options: DataOptions,
    group: object,
    request: GateRequest,
    out: Location | None,
) -> LiveGate:
    asked_noises(request.search, None)  # a bad name is refused before anything slow
    sampler = sampler_for(out, BegunGate, GATE_SAMPLER)
    images, classifier = open_data(data, data_options), Classifier(model, **options)
    sample = choose_sample(data, images, data_options, group, loaded_of(classifier), request)
    return calibrated(classifier, sample, request, out, sampler)


def calibrated(
    classifier: Classifier,
    sample: Sample,
    request: GateRequest,
    out: Location | None = None,
    sampler: int = GATE_SAMPLER,
) -> LiveGate:
    images, seed, run = sample.images, request.seed, request.run
    fine_labelled = request.fine_labelled(images)
    inputs = open_inputs(classifier, fine_labelled, {}, sampler, run.progress, allows_gaps=True)
    model = _model_of(inputs, request.taxonomy)
    promise = request.promise.with_misses(request.misses, model.nodes)
    has_one_threshold = not (promise.max_miss or request.taxonomy or request.search.per_group)
    max_error = promise.max_error if has_one_threshold else None
    search = replace(request.search, quantises=run.dtype == INT8, max_error=max_error)
    asked = asked_noises(search, inputs.probed)
    if search.sets is not None:
        require_joinable(inputs.classes.ids)
    exact = start_engine(inputs.probed, seed, run)
    if search.quantises:
        require_quantisable(inputs.probed, asked, search)
    engine, _ = choose_precision(exact, images, [], "fp32" if search.quantises else run.dtype)
    foreign_images = None if request.foreign is None else open_foreign(request.foreign, seed)
    identity = structs.replace(
        identity_of(inputs.identity(seed, sample.groups), promise, search, model),
        noises=[(noise.name, sigmas) for noise, sigmas in asked.items()],
        noise_behaviour=noise_behaviour(engine, asked, search.layers),
        precision=INT8 if search.quantises else engine.blueprint.dtype,
        foreign=None if foreign_images is None else foreign_images.fingerprint(),
    )

    with (
        output_folder(out, BegunGate, identity) as folder,
        running(engine, run, folder.blocks, one_size=True) as runner,
    ):
        begun = GateSearch() if folder.earlier is None else folder.earlier.record
        folder.begin(BegunGate(identity=identity, record=begun))
        labelled, clean = read_labelled(runner, inputs, sample, search)
        labelled = labelled.with_coarse_labels(model.nodes)
        search = search.for_sample(len(np.unique(labelled.group_numbers)))
        labelled, parts = labelled.divided(search, seed, begun.fits_gradually)
        fitting = labelled.images.take(parts.fitting)
        if search.quantises:
            runner = in_8_bits(runner, fitting)
        foreign = None
        if foreign_images is not None:
            foreign = read_foreign(runner, foreign_images, labelled.hashes)
        noises: Sources = {}
        if asked:
            noises, grids = noises_to_try(
                exact, fitting, search, asked, begun.sigma_grids, run.progress
            )
            begun = structs.replace(begun, sigma_grids=grids)
            folder.begin(BegunGate(identity=identity, record=begun))
        selection, reducer, certifying = _fitted(
            runner, labelled, parts, search, noises, foreign, clean
        )

        identity = folder.with_pixels(identity, labelled.hashes)
        settings = [_described(runner.engine, setting) for setting in reducer.settings]
        gate = recorded(labelled, parts, selection, certifying, identity, promise, model, settings)
        gate = gate.with_record(**structs.asdict(begun), exceeds_8_bits=labelled.exceed_8_bits)
        gate = gate.with_facts(
            views=[setting.noise for setting in settings] if search.chooses_views else [],
            fast_paths=runner.engine.fast_paths(reducer.settings),
            int8_would_pay=would_pay(runner.engine) and not search.names_noises,
        )
        if foreign is not None:
            gate.arrays[FOREIGN_SCORES] = score_foreign(runner, foreign, reducer)
        if search.quantises:
            once = ~parts.repeated
            rows, answers = parts.certifying[once], certifying.evidence.answers[once]
            gate = with_graph(gate, exact, runner.engine, labelled, rows, answers)
        gate = _with_pictures(certified(gate, promise), runner, labelled.images)
        publish(gate, folder.path)
    model_runner = ModelRunner(runner.engine, reducer, gate.record, inputs.loaded)
    return LiveGate.of(gate, model_runner, labelled=None if gate.record.data else images)


def _fitted(
    runner: Runner,
    labelled: LabelledImages,
    parts: Parts,
    search: Search,
    noises: Sources,
    foreign: ForeignImages | None,
    clean: Arrays,
) -> tuple[Selection, FollowPolicy, LabelledEvidence]:
    """The policy, what runs it, and its evidence on the certifying images."""
    sources, views_suit = choose_sources(runner, labelled, parts, search, noises)
    observed = observe(runner, labelled, parts, search, sources, clean)
    selection = select(observed, parts, search, views_suit)
    layers, examples = ood_layers(runner.engine.probed), foreign.descriptors if foreign else None
    selection = with_ood_detector(selection, layers, examples, few=not parts.fits_a_score)
    # The very policy that will run on new images is what gets certified.
    policy, source, held_out = selection.policy, selection.chosen.source, selection.held_out
    reducer = FollowPolicy(policy, [] if source is None else sources[source][: policy.draws])
    if parts.fits_a_score:
        return selection, reducer, follow(runner, labelled, parts.certifying, reducer)
    return selection, reducer, held_out[np.arange(len(parts.fitting), len(held_out))]


def _with_pictures(gate: StoredGate, runner: Runner, images: Images) -> StoredGate:
    images = replace(images, ids=gate.table["image"].to_pylist())
    pictures = runner.thumbnails(images, example_rows(gate), EXAMPLE_SIDE)
    shown = np.concatenate(shown_rows(gate)).tolist()
    return replace(gate, pictures=pictures | runner.thumbnails(images, shown))


def _described(engine: Engine, setting: Setting) -> GateSetting:
    return GateSetting(
        noise=setting.noise.name,
        sigma=setting.sigma,
        key=setting.key,
        response=engine.response(setting),
        **setting.reach._asdict(),
    )


def _model_of(inputs: Inputs, taxonomy: TaxonomyTable | None) -> GateModel:
    probed = inputs.probed
    return GateModel(
        inputs.loaded.origin,
        inputs.classes.ids,
        inputs.classes.aliases,
        probed.reading.classes is not None,
        tuple(probed.example.shape[1:]),
        probed.writes_into_input,
        () if probed.reading.own is None else probed.reading.own.names.ids,
        probed.reading.part,
        taxonomy=taxonomy,
    )
