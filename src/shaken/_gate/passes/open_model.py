"""A stored gate and its model -> what runs its policy. Any other model is refused."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from msgspec import UNSET
from torch import nn

from shaken._data.classes import Classes, merged_outputs
from shaken._engine.noise.draw import Reach
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._engine.noise.keys import NEWEST_SAMPLER
from shaken._engine.noise.settings import Noises, Setting, find_noise
from shaken._engine.options import RunOptions
from shaken._engine.runner import start_engine
from shaken._errors import ShakenError, explained, listed, warn
from shaken._gate.passes.model_runner import ModelRunner
from shaken._gate.passes.quantising import require_same_answers
from shaken._gate.passes.reducers import FollowPolicy, in_turn
from shaken._gate.records import GateIdentity, GateManifest, GateSetting
from shaken._gate.stored import GRAPH, NO_MODEL, StoredGate
from shaken._models.classifier import ModelOptions, load_weight_sets, runs_code
from shaken._models.loaded import Loaded
from shaken._models.outputs import Reading
from shaken._models.predictors import why_no_onnx
from shaken._models.preprocess import Preprocess, normalise
from shaken._models.probe import Probed, runnable_copy, settle_preprocess
from shaken._models.structure import Call
from shaken._models.trials import behaviour_of
from shaken._models.weights import fingerprint, other_spellings, speller
from shaken._store.identity import Preprocessing, same_weights


class _WithoutNetwork(Probed):
    """All that an 8-bit graph needs to know of its model."""

    @cached_property
    def calls(self) -> list[Call]:
        return []


def open_model(
    stored: StoredGate,
    model: object,
    noise: Noises | None,
    options: ModelOptions,
    run: RunOptions,
    to_train: bool = False,
) -> ModelRunner:
    """An 8-bit graph runs by itself. A model that is passed all the same is checked."""
    if stored.reads_tables:
        raise ShakenError(NO_MODEL)
    identity, is_passed = stored.identity, model is not None or noise is not None or options
    if GRAPH in stored.arrays and not (to_train or is_passed or identity.preprocessing.transform):
        probed = _WithoutNetwork(
            stored.facts.model,
            nn.Module(),
            torch.float32,
            Preprocess.from_record(identity.preprocessing),
            _reading(stored.manifest),
            _example(stored.manifest),
            writes_into_input=False,
        )
        return _run_graph(stored, _with_sampler(probed, identity), None, None, run)
    return run_model(stored, load_model(stored.manifest, model, options), noise, options, run)


def run_model(
    stored: StoredGate, loaded: Loaded, noise: Noises | None, options: ModelOptions, run: RunOptions
) -> ModelRunner:
    identity, record = stored.manifest.identity, stored.manifest.record
    probed = _as_calibrated(stored.manifest, loaded, options)
    if probed is None:
        raise ShakenError(
            "The gate was calibrated for other weights, and its guarantee doesn't carry over. "
            "Pass that model, or calibrate again."
        )
    shaken = [name for setting in record.settings for name in setting.parameters]
    today = _today(shaken, probed, probed.module.state_dict())
    probed = replace(probed, stored_names=dict(zip(today, shaken, strict=True)))
    _require_same_model(identity, probed)
    probed = _with_sampler(probed, identity)
    if GRAPH in stored.arrays:
        return _run_graph(stored, probed, loaded, noise, run)
    settings = [_setting(each, noise, probed) for each in record.settings]
    policy, layers = stored.policy, record.facts.ood_layers or []
    renamed = dict(zip(layers, _today(layers, probed, probed.taps), strict=True))
    reducer = FollowPolicy(policy, in_turn(settings, policy.draws), renamed)
    if hidden := reducer.taps and reducer.taps - probed.taps.keys():
        raise ShakenError(
            f"The gate looks at {listed(sorted(hidden))}, which this form of the model doesn't "
            "show. Pass it as it was calibrated, or calibrate again."
        )
    engine = start_engine(probed, identity.seed, run, identity.precision)
    return ModelRunner(engine, reducer, record, loaded)


def _run_graph(
    stored: StoredGate, probed: Probed, loaded: Loaded | None, noise: Noises | None, run: RunOptions
) -> ModelRunner:
    """The graph knows its layers by their stored names."""
    if reason := why_no_onnx():
        raise ShakenError(f"The gate runs in int8, so {reason}")
    identity, record, policy = stored.identity, stored.record, stored.policy
    settings = [_setting(each, noise, probed) for each in record.settings]
    graph = stored.arrays[GRAPH].tobytes()
    engine = start_engine(probed, identity.seed, run, identity.precision, graph)
    assert record.graph_response is not None
    require_same_answers(engine, record.graph_response)
    reducer = FollowPolicy(policy, in_turn(settings, policy.draws))
    return ModelRunner(engine, reducer, record, loaded)


def _with_sampler(probed: Probed, identity: GateIdentity) -> Probed:
    if identity.sampler > NEWEST_SAMPLER:
        raise ShakenError("The gate's draws come from a newer sampler. Upgrade shaken.")
    return probed.with_sampler(identity.sampler)


def _today(names: Sequence[str], probed: Probed, current: Iterable[str]) -> tuple[str, ...]:
    """Stored names of parameters or taps, as the model's library spells them now."""
    spelt = speller(probed.module)
    own = {spelt(name): name for name in current}
    return tuple(own.get(spelt(name), name) for name in names)


def load_model(manifest: GateManifest, model: object, options: ModelOptions) -> Loaded:
    origin, learnt = manifest.record.model.origin, manifest.record.model.weights
    if model is not None and learnt is not None and Path(learnt.path).is_dir():
        options = options | {"weights": learnt.path}  # the user's code gives only the architecture
    if model is None:
        if origin is None:
            raise ShakenError(
                "The gate was made from your own code, which opening it never runs. "
                "Name that model again, with --model."
            )
        if runs_code(origin.model):
            raise ShakenError(f"The gate's model is no longer at {origin.model}. Pass --model.")
        model = origin.model if ":" in origin.model else Path(origin.model)
        options = options | {"weights": options.get("weights") or origin.weights}
    first, *others = load_weight_sets(model, options)
    # Of a checkpoint's sets of weights, the gate knows its own by their fingerprint.
    return next((each for each in others if _as_calibrated(manifest, each, options)), first)


def _as_calibrated(manifest: GateManifest, loaded: Loaded, options: ModelOptions) -> Probed | None:
    """In its own precision or in fp32, whichever has the gate's weights."""
    stored = manifest.identity.weights
    for keeps_float64 in (True, False):
        probed = _probed(manifest, loaded, options, keeps_float64)
        renamed = map(fingerprint, other_spellings(probed.module))
        if same_weights(probed.weights_fingerprint, stored) or stored in renamed:
            return probed
        if probed.dtype != torch.float64:
            break
    return None


def _probed(
    manifest: GateManifest, loaded: Loaded, options: ModelOptions, keeps_float64: bool
) -> Probed:
    preprocess = _preprocess(manifest.identity.preprocessing, loaded, options)
    reading, example = _reading(manifest), _example(manifest)
    own = (reading.own or reading).names
    given = loaded.classes or own
    if options.get("classes") is not None and given.ids != own.ids:
        raise ShakenError("The gate was calibrated with other classes. Leave out --classes.")
    module, dtype = runnable_copy(loaded.module, normalise(example, preprocess), keeps_float64)
    if loaded.class_map and merged_outputs(loaded.class_map, given) != reading.groups:
        raise ShakenError("The gate knows its own classes. Leave out --class-map.")
    writes_into_input = manifest.record.model.writes_into_input
    return Probed(loaded.name, module, dtype, preprocess, reading, example, writes_into_input)


def _reading(manifest: GateManifest) -> Reading:
    identity, described = manifest.identity, manifest.record.model
    classes = Classes(described.classes, described.aliases)
    own = Classes(described.outputs) if identity.class_map else classes
    reading = Reading(identity.outputs, len(own), own, described.part)
    return reading.mapped(classes, identity.class_map) if identity.class_map else reading


def _example(manifest: GateManifest) -> torch.Tensor:
    shape = (2, *manifest.record.model.input_shape)
    return torch.from_numpy(np.random.default_rng(0).random(shape, np.float32))


def _require_same_model(identity: GateIdentity, probed: Probed) -> None:
    stored = identity.behaviour
    if stored is UNSET:
        warn(
            "This gate holds no record of how its model answered, so only the weights and the "
            "stated preprocessing can be checked. Calibrate again for the full check."
        )
        return
    problem = "The model fails on the pictures that the gate knows it by"
    with explained(problem, "Pass the model and the preprocessing that were calibrated."):
        now = behaviour_of(probed, stored.repeatable)
    if not stored.matches(now):
        raise ShakenError(
            "The model has the gate's weights, but answers otherwise than in calibration, so the "
            "guarantee doesn't carry over. Its code, a setting, a buffer or its preprocessing has "
            "changed. Pass it as it was, or calibrate again."
        )


def _preprocess(stored: Preprocessing, loaded: Loaded, options: ModelOptions) -> Preprocess:
    """The gate's own, but for a function, which has to be passed again."""
    preprocess, given = Preprocess.from_record(stored), loaded.preprocess
    # A hub's own function gave way to --size, if the gate has none.
    function = None if not stored.transform and loaded.origin is not None else loaded.function
    if stored.transform != (function is not None):
        hint = "Pass its preprocess function again" if stored.transform else "Drop preprocess"
        raise ShakenError(f"The gate was calibrated with other preprocessing. {hint}.")
    choices = ("size", "mean", "std", "resize", "interpolation")
    stated = [name for name in choices if options.get(name) is not None]
    if stored.transform:
        shape = (*(preprocess.size or (32, 32)), preprocess.channels or 3)
        given = settle_preprocess(loaded, [np.zeros(shape, np.uint8)])
        stated = ["size"] if given.mean is None else ["size", "mean", "std"]
    elif loaded.states_normalisation:
        stated += ["mean", "std"]
    for name in stated:
        if getattr(given, name) != getattr(preprocess, name):
            raise ShakenError(
                f"The gate was calibrated with the {name} {getattr(preprocess, name)}, not "
                f"{getattr(given, name)}. Use that, or calibrate again."
            )
    return replace(preprocess, transform=given.transform)


def _setting(stored: GateSetting, own: Noises | None, probed: Probed) -> Setting:
    noise = find_noise(stored.noise, own, FIXED_VIEWS)
    parameters = _today(stored.parameters, probed, probed.stored_names)
    reach = Reach(stored.layers, parameters, stored.inputs_of)
    setting = Setting(noise, stored.sigma, reach)
    same = setting.key == stored.key
    if stored.response is not None and stored.response.rows:
        same = stored.response.matches(setting.response(probed))
    if not same:
        raise ShakenError(f"The gate was calibrated with another {noise.name}. Pass that one.")
    return setting
