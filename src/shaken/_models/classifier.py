"""The one form that every kind of model takes."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, get_args

from torch import nn

from shaken._data.classes import Classes, ClassMap, Names, parse_class_names, read_class_map
from shaken._errors import Numbers, ShakenError, listed, parse_numbers, require_choice, settle
from shaken._labels.overlap import TrainingImages
from shaken._models.checkpoints import read_checkpoint
from shaken._models.hubs import load_hf, load_timm, load_torchvision, outputs_of
from shaken._models.imagenet import recognise
from shaken._models.loaded import Loaded
from shaken._models.local import call_factory, load_folder, training_images_of, with_folder
from shaken._models.metadata import Normalisation, Stated, first_moved, stated_in
from shaken._models.modules import private_copy, seeded_torch
from shaken._models.outputs import SIGMOID_LOGITS
from shaken._models.predictors import load_onnx, load_predictor
from shaken._models.preprocess import LONGEST_SIDE, Preprocess, Size
from shaken._models.structure import find_head
from shaken._models.weights import load_weights, weight_sets, with_shadows
from shaken._store.files import Location
from shaken._store.manifest import MANIFEST, checked_file, read_manifest
from shaken._store.model import WEIGHTS, ModelManifest, Origin, with_path

Weights = Location | Mapping[str, Any]
Resize = Literal["crop", "squash"]
Interpolation = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
OutputKind = Literal["logits", "probabilities", "sigmoids"]

_HUBS: dict[str, Callable[[str, bool], Loaded]] = {
    "timm": load_timm,
    "hf": load_hf,
    "torchvision": load_torchvision,
}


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
    resize: Resize | None
    outputs: OutputKind | None
    class_map: ClassMap | None
    interpolation: Interpolation | None
    scores_from: str | int | None


class Classifier:
    """A model with its preprocessing and class names.

    What you pass overrides what the model's files state. Where they state two things, such as two
    sets of weights, the error names the keyword that decides.

    Args:
        model: A MODEL string, a `torch.nn.Module`, an ONNX session, a fitted scikit-learn
            classifier, a function from a batch of images to scores or classes, or a Classifier.
        weights: Safetensors, a checkpoint or a state dict, or a folder that `train` wrote.
            "FILE:KEY" picks one of a checkpoint's sets of weights.
        classes: The name of each output: a list, "a,b,c", a file with one name a line, or a
            dictionary between names and positions.
        preprocess: Your own transform from one image to one tensor.
        size: The input's side, or its height and width.
        mean: Subtracted from pixels in [0, 1]: one value, or one for each channel.
        std: What the pixels are then divided by. It goes together with `mean`.
        resize: "crop" keeps an image's proportions, "squash" keeps all of it.
        outputs: "logits", "probabilities" or "sigmoids", where the values don't tell.
        class_map: Your own classes, each made of some of the model's: a table `class,outputs`, or
            a mapping.
        interpolation: How images are resized, such as "bilinear" or "bicubic".
        scores_from: The name or position of the scores, where the model returns several arrays.
    """

    def __init__(
        self,
        model: "Model | Loaded",
        *,
        weights: Weights | None = None,
        classes: Names | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        size: int | str | Sequence[int] | None = None,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        resize: Resize | None = None,
        outputs: OutputKind | None = None,
        class_map: ClassMap | None = None,
        interpolation: Interpolation | None = None,
        scores_from: str | int | None = None,
    ) -> None:
        require_choice("--resize", resize, get_args(Resize))
        kernel = interpolation and interpolation.lower()
        require_choice("--interpolation", kernel, get_args(Interpolation))
        require_choice("--outputs", outputs, get_args(OutputKind))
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

        loaded = _load_one(model, weights)
        kind: str | None = outputs or loaded.outputs
        if outputs == "sigmoids" and loaded.outputs in ("logits", SIGMOID_LOGITS):
            kind = SIGMOID_LOGITS  # it returns logits, also where they could pass for sigmoids
        if preprocess is None:
            sides = sides or _stated_size(loaded)
            normalisation = normalisation or _stated_normalisation(loaded.stated)
        steps = _resized(loaded.preprocess, sides, resize)
        steps = replace(steps, interpolation=kernel or steps.interpolation)
        if normalisation is not None:
            steps = replace(steps, mean=normalisation[0], std=normalisation[1])
        self.name: str = loaded.name
        self._loaded: Loaded = replace(
            loaded,
            preprocess=steps,
            classes=_classes(loaded, names),
            outputs=kind,
            function=preprocess or (None if resizes or sides else loaded.function),
            origin=loaded.origin if preprocess is None else None,
            states_normalisation=mean is not None or loaded.states_normalisation,
            states_resize=resize is not None or loaded.states_resize,
            class_map=members or loaded.class_map,
            scores_from=loaded.scores_from if scores_from is None else str(scores_from),
            stated=Stated(),
        )

    @property
    def module(self) -> nn.Module:
        """The torch module. Jobs work on a copy of it."""
        return self._loaded.module

    @property
    def classes(self) -> list[str] | None:
        """The name of each output, if they are known."""
        return None if self._loaded.classes is None else list(self._loaded.classes.ids)

    def __repr__(self) -> str:
        return f"Classifier({self.name!r})"


def loaded_of(model: Any, options: ModelOptions | None = None) -> Loaded:
    """What jobs work on, for a `Model` or a `Loaded` with these options."""
    if options or not isinstance(model, Classifier):
        model = Classifier(model, **options or {})
    loaded: Loaded = model._loaded  # noqa: SLF001
    return replace(loaded, name=model.name)


def load_backbone(model: object, options: ModelOptions) -> Loaded:
    """For a model whose head is about to be replaced, and so may be missing."""
    if options.get("class_map") is not None:
        raise ShakenError("Training takes its classes from the data. Leave out --class-map.")
    if options.get("scores_from") is not None:
        raise ShakenError("Training can't choose by --scores-from. Return only those scores.")
    if isinstance(model, str) and model.startswith("hf:") and options.get("weights") is None:
        model = load_hf(model.removeprefix("hf:"), True, new_head=True)
    loaded = _without_disputed_classes(_load_one(model, options.get("weights")))
    return loaded_of(loaded, options | {"weights": None})


def load_weight_sets(model: object, options: ModelOptions) -> list[Loaded]:
    """With each set of weights in its checkpoint, for a gate, which knows its own.

    It also knows its classes and its preprocessing, so no doubt about those stops it.
    """
    found = []
    for loaded in map(_without_disputed_classes, _load(model, options.get("weights")).values()):
        stated = replace(loaded.stated, normalisations={}, sizes={})
        found.append(loaded_of(replace(loaded, stated=stated), options | {"weights": None}))
    return found


def _without_disputed_classes(loaded: Loaded) -> Loaded:
    if len(loaded.stated.classes) < 2:
        return loaded
    return replace(loaded, classes=None, stated=replace(loaded.stated, classes={}))


def _classes(loaded: Loaded, given: Classes | None) -> Classes | None:
    """Other names replace the model's own, but the same names in another order contradict them."""
    own: Mapping[str, Classes | None] = loaded.stated.classes or {"": loaded.classes}
    if given is None:
        problem = f"{loaded.stated.file} lists its classes in several orders."
        return settle(problem, own, "Pass --classes.")
    for order in own.values():
        if order is None or (at := first_moved(order, given)) is None:
            return given
        example = f"its output {at} is {order.ids[at]!r}, and not {given.ids[at]!r}"
    raise ShakenError(
        f"The model names its classes in another order than --classes: {example}. Leave out "
        "--classes. If the model's own names are wrong, put them right with --class-map."
    )


def _stated_size(loaded: Loaded) -> Size | None:
    """None unless it differs from the architecture's, whose own resizing otherwise stays."""
    stated = loaded.stated
    if set(stated.sizes.values()) <= {loaded.preprocess.size}:
        return None
    return settle(f"{stated.file} states several input sizes.", stated.sizes, "Pass --size.")


def _stated_normalisation(stated: Stated) -> Normalisation | None:
    if not stated.normalisations:
        return None
    problem = f"{stated.file} states several normalisations."
    return settle(problem, stated.normalisations, "Pass --mean and --std.")


def _load_one(model: object, weights: Weights | None) -> Loaded:
    sets = _load(model, weights)
    (key, first), *others = sets.items()
    if others:
        file = first.stated.file
        how = "" if isinstance(weights, Mapping) else f", as in --weights '{file}:{key}'"
        raise ShakenError(f"{file} holds several models: {listed(sets)}. Pass one of them{how}.")
    return first


def _load(model: object, weights: Weights | None) -> dict[str, Loaded]:
    """One for each set of weights, by its key in the checkpoint."""
    is_spec = isinstance(model, str | os.PathLike)
    with seeded_torch(0) if is_spec or weights is not None else nullcontext():
        built = _from_spec(str(model), weights) if is_spec else None
        loaded = built or _from_object(call_factory(model) if isinstance(model, str) else model)
        loaded = replace(loaded, name=_name(model), origin=_origin(model, loaded, weights))
        if weights is None:
            return {"": loaded}
        if built is None:  # the module is the user's own
            loaded = replace(loaded, module=private_copy(loaded.module))
        return _with_weights(loaded, weights)


def _name(model: object) -> str:
    if isinstance(model, str | os.PathLike):
        return with_path(str(model), lambda path: Path(path).absolute().name)
    return model.name if isinstance(model, Classifier | Loaded) else type(model).__name__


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
    is_published = spec.startswith(tuple(f"{hub}:" for hub in _HUBS))
    return not is_published and not Path(spec).is_dir() and not _is_onnx(spec)


def _is_onnx(spec: str) -> bool:
    return spec.lower().endswith(".onnx")


def _from_spec(spec: str, weights: object) -> Loaded | None:
    """None for a factory, which may return any kind of model."""
    scheme, _, name = spec.partition(":")
    if name and scheme in _HUBS:
        return _HUBS[scheme](name, weights is None)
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
        return loaded_of(model)
    if isinstance(model, Loaded):
        return model
    if isinstance(model, nn.Module):
        return Loaded(model, outputs=outputs_of(model))
    return load_predictor(model)


def _with_weights(loaded: Loaded, weights: Weights) -> dict[str, Loaded]:
    source = weights if isinstance(weights, Mapping) else Path(weights)
    if isinstance(source, Path) and source.is_dir():
        return {"": with_folder(loaded, source)}
    trained_on = TrainingImages()
    if isinstance(source, Path) and source.name == WEIGHTS and source.with_name(MANIFEST).exists():
        checked_file(source.parent, read_manifest(source.parent, ModelManifest), WEIGHTS)
        trained_on = training_images_of(source.parent)
    checkpoint = with_shadows(read_checkpoint(source), loaded.module)
    prefixes, sets = weight_sets(checkpoint, loaded.module), {}
    for prefix in prefixes:
        module = private_copy(loaded.module) if len(prefixes) > 1 else loaded.module
        has_new_head = load_weights(module, checkpoint, prefix)
        head = find_head(module, [])
        widths = [] if head is None else [len(next(module.get_submodule(head).parameters()))]
        sets[prefix.removesuffix(".")] = replace(
            loaded,
            module=module,
            classes=None if has_new_head else loaded.classes,
            trained_on=trained_on,
            stated=stated_in(checkpoint.name, checkpoint.settings, module, widths),
        )
    return sets


def _resized(steps: Preprocess, size: Size | None, resize: Resize | None) -> Preprocess:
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


def _normalisation(mean: Numbers, std: Numbers) -> Normalisation:
    means, stds = parse_numbers("--mean", mean), parse_numbers("--std", std)
    if min(stds) <= 0:
        raise ShakenError(f"--std must be above 0, not {std!r}.")
    if max(means) > 1:
        raise ShakenError("--mean and --std apply to pixels in [0, 1]. Divide them by 255.")
    return means, stds
