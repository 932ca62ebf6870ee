"""A gate's model: what is stored about it, and the engine that runs it."""

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from shaken._data.classes import Classes
from shaken._data.randomness import private_randomness
from shaken._engine.engine import Blueprint, Engine
from shaken._errors import ShakenError
from shaken._jobs.gating.observing import Decide
from shaken._jobs.start import check_run_options, start_engine
from shaken._models.classifier import Classifier, ModelOptions, runs_code
from shaken._models.outputs import Reading
from shaken._models.preprocess import Preprocess, normalise
from shaken._models.probe import Probed, runnable_copy, settle_preprocess
from shaken._noise.settings import Noises, Setting, find_noise
from shaken._stats.procedure import Procedure
from shaken._store.files import Json


@dataclass(frozen=True)
class Live:
    engine: Engine
    decide: Decide
    # An engine has one working copy of the weights, and one pass uses all cores anyway.
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a service's worker processes, each of which needs a lock and weights of its own."""
        return _rebuilt, (self.engine.blueprint, self.engine.device, self.decide)

    def moved(self, device: str | None, batch_size: int | None, ray: str | None) -> "Live":
        check_run_options(batch_size, None)
        plan = self.engine.blueprint
        return Live(
            start_engine(plan.probed, plan.seed, device, batch_size, ray, plan.dtype), self.decide
        )


def _rebuilt(blueprint: Blueprint, device: torch.device, decide: Decide) -> Live:
    return Live(Engine(blueprint, device), decide)


def describe_model(classifier: Classifier, probed: Probed, classes: Classes) -> Json:
    return {
        "origin": classifier._origin,
        "classes": classes.ids,
        "aliases": classes.aliases,
        "named": probed.reading.classes is not None,
        "input_shape": list(probed.example.shape[1:]),
        "writes_into_input": probed.writes_into_input,
    }


def stored_classes(described: Json) -> Classes:
    return Classes(tuple(described["classes"]), tuple(map(tuple, described["aliases"])))


def bring_to_life(
    identity: Json,
    record: Json,
    model: Any,
    options: ModelOptions,
    noise: Noises | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    ray: str | None = None,
) -> Live:
    check_run_options(batch_size, None)
    described = record["model"]
    classifier = _classifier(described["origin"], model, options)
    preprocess = _preprocess(identity["preprocessing"], classifier, options)
    classes = stored_classes(described)
    if options.get("classes") is not None and tuple(classifier.classes or ()) != classes.ids:
        raise ShakenError("The gate was calibrated with other classes. Leave out --classes.")
    with private_randomness(0):
        example = torch.rand(2, *described["input_shape"], dtype=torch.float32, device="cpu")
        module, dtype = runnable_copy(classifier.module, normalise(example, preprocess))
    reading = Reading(identity["outputs"], len(classes), classes)
    probed = Probed(
        classifier.name, module, dtype, preprocess, reading, example, described["writes_into_input"]
    )
    if not probed.has_fingerprint(identity["weights"]):
        raise ShakenError(
            "The gate was calibrated for other weights, and its guarantee doesn't carry over. "
            "Pass that model, or calibrate again."
        )
    setting = None
    if stored := record["setting"]:
        own = find_noise(stored["noise"], noise)
        setting = Setting(own, stored["sigma"], stored["layers"], tuple(stored["parameters"]))
        if setting.key != stored["key"]:
            raise ShakenError(f"The gate was calibrated with another {own.name}. Pass that one.")
    engine = start_engine(probed, identity["seed"], device, batch_size, ray, identity["precision"])
    return Live(engine, Decide(Procedure.from_json(record["procedure"]), setting))


def _classifier(origin: Json | None, model: Any, options: ModelOptions) -> Classifier:
    if model is None:
        if origin is None:
            raise ShakenError(
                "The gate was made from your own code, which opening it never runs. "
                "Name that model again, with --model."
            )
        if runs_code(origin["model"]):
            raise ShakenError(f"The gate's model is no longer at {origin['model']}. Pass --model.")
        model = origin["model"] if ":" in origin["model"] else Path(origin["model"])
        options = options | {"weights": options.get("weights") or origin.get("weights")}
    return Classifier(model, **options)


def _preprocess(stored: Json, classifier: Classifier, options: ModelOptions) -> Preprocess:
    """The gate's own, but for a function, which has to be passed again."""
    preprocess = Preprocess.from_json(stored)
    given = classifier._loaded.preprocess
    if stored["transform"] != (classifier._loaded.function is not None):
        mend = "Pass its preprocess function again" if stored["transform"] else "Drop preprocess"
        raise ShakenError(f"The gate was calibrated with other preprocessing. {mend}.")
    stated = [name for name in ("size", "mean", "std", "resize") if options.get(name) is not None]
    if stored["transform"]:
        shape = (*(preprocess.size or (32, 32)), preprocess.channels or 3)
        given = settle_preprocess(classifier, [torch.zeros(shape, dtype=torch.uint8).numpy()])
        stated = ["size"] + ["mean", "std"] * (given.mean is not None)
    elif classifier._states_normalisation:
        stated += ["mean", "std"]
    for name in stated:
        if getattr(given, name) != getattr(preprocess, name):
            raise ShakenError(
                f"The gate was calibrated with the {name} {getattr(preprocess, name)}, not "
                f"{getattr(given, name)}. Use that, or calibrate again."
            )
    return replace(preprocess, transform=given.transform)
