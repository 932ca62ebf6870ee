"""The one form that every kind of model takes."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypedDict

from torch import nn

from shaken._data.classes import ClassMap, Names, parse_class_names, read_class_map
from shaken._errors import Numbers, ShakenError, parse_numbers, require_choice
from shaken._labels.overlap import TrainingImages
from shaken._models.checkpoints import read_checkpoint
from shaken._models.copying import private_copy
from shaken._models.imagenet import recognise
from shaken._models.outputs import OUTPUTS, SIGMOID_LOGITS
from shaken._models.preprocess import INTERPOLATIONS, LONGEST_SIDE, Preprocess, Size
from shaken._models.questions import (
    answered,
    settled,
    with_given_classes,
    with_stated,
    with_weight_sets,
)
from shaken._models.randomness import seeded_torch
from shaken._models.sources.from_factory import call_factory
from shaken._models.sources.from_folder import load_folder, training_images_of, with_folder
from shaken._models.sources.from_hf import load_hf, outputs_of
from shaken._models.sources.from_predictor import load_onnx, load_predictor
from shaken._models.sources.from_timm import load_timm
from shaken._models.sources.from_torchvision import load_torchvision
from shaken._models.sources.loaded import Loaded
from shaken._models.structure import find_head
from shaken._models.weights import load_weights, weight_sets, with_shadows
from shaken._store.files import Location
from shaken._store.manifest import MANIFEST, checked_file, read_manifest
from shaken._store.model import WEIGHTS, ModelManifest, Origin, with_path

Weights = Location | Mapping[str, Any]

_HUBS = ("timm:", "hf:", "torchvision:")


class OnnxSession(Protocol):
    def get_inputs(self) -> Any: ...


class Estimator(Protocol):
    """A fitted scikit-learn classifier."""

    def predict(self, rows: Any, /) -> Any: ...


# A MODEL string or folder, a torch module or another function of a batch, or one of these.
Model: TypeAlias = "Location | Callable[..., Any] | Classifier | OnnxSession | Estimator"


class ModelOptions(TypedDict, total=False):
    """The keywords of `Classifier`, which every job that takes a model takes too."""

    weights: Weights | None
    classes: Names | None
    preprocess: Callable[[Any], Any] | None
    size: int | str | Sequence[int] | None
    mean: Numbers | None
    std: Numbers | None
    resize: str | None
    outputs: str | None
    class_map: ClassMap | None
    interpolation: str | None
    scores_from: str | int | None


class Classifier:
    """A model with its preprocessing and class names.

    Args:
        model: A MODEL string, a `torch.nn.Module`, an ONNX session, a fitted scikit-learn
            classifier, a function from a batch of images to scores or classes, or a Classifier.
        weights: Safetensors, a checkpoint or a state dict, or a folder that `train` wrote.
            "FILE:KEY" picks one of a checkpoint's sets of weights.
        classes: The name of each output: a list, "a,b,c", a file with one name a line, or a
            dictionary between names and positions.
        preprocess: Your own transform from one image to one tensor.
        size: The input's side, or its height and width.
        mean: With `std`, the normalisation of pixels in [0, 1].
        resize: "crop" keeps an image's proportions, "squash" keeps all of it.
        outputs: "logits", "probabilities" or "sigmoids", where the values don't tell.
        class_map: Your own classes, each made of some of the model's: a table `class,outputs`, or
            a mapping.
        interpolation: How images are resized, such as "bilinear" or "bicubic".
        scores_from: The name or position of the scores, where the model returns several arrays.
    """

    def __init__(
        self,
        model: Any,
        *,
        weights: Weights | None = None,
        classes: Names | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        size: int | str | Sequence[int] | None = None,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        resize: str | None = None,
        outputs: str | None = None,
        class_map: ClassMap | None = None,
        interpolation: str | None = None,
        scores_from: str | int | None = None,
    ) -> None:
        require_choice("--resize", resize, ("crop", "squash"))
        interpolation = interpolation and interpolation.lower()
        require_choice("--interpolation", interpolation, INTERPOLATIONS)
        require_choice("--outputs", outputs, OUTPUTS)
        if (mean is None) != (std is None):
            raise ShakenError("--mean and --std go together. Give both.")
        resizes = size is not None or resize is not None or interpolation is not None
        if preprocess is not None and resizes:
            raise ShakenError(
                "A preprocess function does its own resizing. Drop size, resize and interpolation."
            )
        sides = None if size is None else _size(size)
        names = None if classes is None else recognise(parse_class_names(classes))
        normalisation = None if mean is None or std is None else _normalisation(mean, std)
        members = None if class_map is None else read_class_map(class_map)
        loaded = _load(model, weights)
        if names is not None:
            loaded = with_given_classes(loaded, names)
        if sides is not None or preprocess is not None:
            loaded = answered(loaded, "size")
        if normalisation is not None or preprocess is not None:
            loaded = answered(loaded, "mean")
        if outputs == "sigmoids" and loaded.outputs in ("logits", SIGMOID_LOGITS):
            outputs = SIGMOID_LOGITS  # it returns logits, also where they could pass for sigmoids
        steps = _resized(loaded.preprocess, sides, resize)
        steps = replace(steps, interpolation=interpolation or steps.interpolation)
        if normalisation is not None:
            steps = replace(steps, mean=normalisation[0], std=normalisation[1])
        self.name: str = model.name if isinstance(model, Classifier) else _name(model)
        self._loaded: Loaded = replace(
            loaded,
            preprocess=steps,
            outputs=outputs or loaded.outputs,
            function=preprocess or (None if resizes else loaded.function),
            origin=_origin(model, loaded, weights) if preprocess is None else None,
            states_normalisation=mean is not None or loaded.states_normalisation,
            states_resize=resize is not None or loaded.states_resize,
            class_map=members or loaded.class_map,
            scores_from=loaded.scores_from if scores_from is None else str(scores_from),
        )

    @property
    def _as_loaded(self) -> Loaded:
        """For shaken's own jobs."""
        return replace(self._loaded, name=self.name)

    @property
    def module(self) -> nn.Module:
        return settled(self._loaded, only="weights").module

    @property
    def classes(self) -> list[str] | None:
        classes = settled(self._loaded, only="classes").classes
        return None if classes is None else list(classes.ids)

    def __repr__(self) -> str:
        return f"Classifier({self.name!r})"


def load_backbone(model: object, options: ModelOptions) -> Loaded:
    """As `Classifier`, for a model whose head is about to be replaced and so may be missing."""
    if options.get("class_map") is not None:
        raise ShakenError("Training takes its classes from the data. Leave out --class-map.")
    if isinstance(model, str) and model.startswith("hf:") and options.get("weights") is None:
        model = load_hf(model.removeprefix("hf:"), True, new_head=True)
    return settled(answered(Classifier(model, **options)._as_loaded, "classes"))


def _load(model: object, weights: Weights | None) -> Loaded:
    is_spec = isinstance(model, str | os.PathLike)
    if not is_spec and weights is None:
        return _from_object(model)
    with seeded_torch(0):
        built = _from_spec(str(model), weights) if is_spec else None
        loaded = built or _from_object(call_factory(model) if isinstance(model, str) else model)
        return loaded if weights is None else _with_weights(loaded, weights, borrowed=built is None)


def _name(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        return type(model).__name__
    return with_path(str(model), lambda path: Path(path).absolute().name)


def _origin(model: object, loaded: Loaded, weights: Weights | None) -> Origin | None:
    if isinstance(weights, Mapping):
        return None
    path = None if weights is None else str(Path(weights).absolute())
    if isinstance(model, Classifier | Loaded):
        return loaded.origin and Origin(loaded.origin.model, path or loaded.origin.weights)
    if not isinstance(model, str | os.PathLike) or runs_code(spec := str(model)):
        return None
    if spec.startswith("hf:") and Path(spec[3:]).is_dir():
        spec = f"hf:{Path(spec[3:]).absolute()}"
    return Origin(with_path(spec, lambda place: str(Path(place).absolute())), path)


def runs_code(spec: str) -> bool:
    return not spec.startswith(_HUBS) and not Path(spec).is_dir() and not _is_onnx(spec)


def _is_onnx(spec: str) -> bool:
    return spec.lower().endswith(".onnx")


def _from_spec(spec: str, weights: object) -> Loaded | None:
    """None for a factory, which may return any kind of model."""
    scheme, _, name = spec.partition(":")
    hubs: dict[str, Callable[[str, bool], Loaded]] = {
        "timm": load_timm,
        "hf": load_hf,
        "torchvision": load_torchvision,
    }
    if name and scheme in hubs:
        return hubs[scheme](name, weights is None)
    if _is_onnx(spec):
        if weights is not None:
            raise ShakenError("An ONNX file holds its own weights. Leave out --weights.")
        return load_onnx(Path(spec))
    if Path(spec).is_dir():
        if (Path(spec) / "config.json").exists():
            raise ShakenError(f"{spec} looks like a Hugging Face model. Name it hf:{spec}.")
        return load_folder(Path(spec))
    if name:
        return None
    if Path(spec).is_file():
        raise ShakenError(
            f"{spec} is a file, and no whole model. Name the architecture (timm:NAME, "
            f"file.py:factory, ...), and pass a checkpoint as --weights."
        )
    raise ShakenError(
        f"There is no model {spec!r}. Name a folder that train wrote, timm:NAME, hf:REPO, "
        "torchvision:NAME, file.onnx or file.py:factory."
    )


def _from_object(model: object) -> Loaded:
    if isinstance(model, Classifier):
        return model._as_loaded
    if isinstance(model, Loaded):
        return model
    if isinstance(model, nn.Module):
        return Loaded(model, outputs=outputs_of(model))
    return load_predictor(model)


def _with_weights(loaded: Loaded, weights: Weights, borrowed: bool) -> Loaded:
    if borrowed:
        loaded = replace(loaded, module=private_copy(loaded.module))
    loaded = replace(loaded, questions={})  # they were about the weights that it had
    source = weights if isinstance(weights, Mapping) else Path(weights)
    if isinstance(source, Path) and source.is_dir():
        return with_folder(loaded, source)
    trained_on = TrainingImages()
    if isinstance(source, Path) and source.name == WEIGHTS and source.with_name(MANIFEST).exists():
        checked_file(source.parent, read_manifest(source.parent, ModelManifest), WEIGHTS)
        trained_on = training_images_of(source.parent)
    checkpoint = with_shadows(read_checkpoint(source), loaded.module)
    first, *others = weight_sets(checkpoint, loaded.module)
    modules = {first: loaded.module} | {prefix: private_copy(loaded.module) for prefix in others}
    resized = [load_weights(module, checkpoint, prefix) for prefix, module in modules.items()]
    loaded = replace(loaded, classes=None if resized[0] else loaded.classes)
    loaded = with_weight_sets(loaded, checkpoint.name, modules)
    head = find_head(loaded.module, [])
    counts = [] if head is None else [len(next(loaded.module.get_submodule(head).parameters()))]
    loaded = with_stated(loaded, checkpoint.name, checkpoint.stated, counts)
    return replace(loaded, trained_on=trained_on)


def _resized(steps: Preprocess, size: Size | None, resize: str | None) -> Preprocess:
    if size is not None:
        steps = steps.resized(size)
    if resize is not None:
        margin = steps.before_crop if resize == "crop" else None
        steps = replace(steps, resize=resize, before_crop=margin)
    return steps


def _size(given: Numbers) -> Size:
    sides = parse_numbers(
        "--size", given.lower().replace("x", ",") if isinstance(given, str) else given
    )
    if len(sides) > 2 or any(side % 1 or not 1 <= side <= LONGEST_SIDE for side in sides):
        raise ShakenError(
            f"--size takes a side or HEIGHTxWIDTH, from 1 to {LONGEST_SIDE}, not {given!r}."
        )
    return int(sides[0]), int(sides[-1])


def _normalisation(mean: Numbers, std: Numbers) -> tuple[tuple[float, ...], tuple[float, ...]]:
    means, stds = parse_numbers("--mean", mean), parse_numbers("--std", std)
    if min(stds) <= 0:
        raise ShakenError(f"--std must be above 0, not {std!r}.")
    if max(means) > 1:
        raise ShakenError("--mean and --std apply to pixels in [0, 1]. Divide them by 255.")
    return means, stds
