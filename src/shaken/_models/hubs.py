"""Published models: `timm:NAME`, `torchvision:NAME[.WEIGHTS]` and `hf:REPO_OR_FOLDER`."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from shaken._data.classes import Classes
from shaken._errors import ShakenError, explained, listed, needs_extra
from shaken._models.imagenet import imagenet_classes, recognise
from shaken._models.loaded import Loaded
from shaken._models.outputs import SIGMOID_LOGITS
from shaken._models.preprocess import Preprocess, normalise, to_pixels
from shaken._store.files import Json
from shaken._store.model import HfArchitecture, TimmArchitecture, TorchvisionArchitecture

_LOCAL = "local-dir:"
# Their published weights switch on a step inside the model that an empty one lacks.
_RESCALE_INPUT = ("googlenet", "inception_v3")
_OFFLINE_HINT = "Check the name and the network, or pass --weights with a local file."


def load_timm(name: str, pretrained: bool) -> Loaded:
    import timm
    import timm.data

    with explained(f"Could not load timm:{name}", _OFFLINE_HINT):
        # DINOv2 states 518 pixels, and was trained to work at other sizes too.
        any_size: dict[str, Any] = {"dynamic_img_size": True} if "_dinov2" in name else {}
        module = timm.create_model(name, pretrained=pretrained, **any_size)
    config = timm.data.resolve_model_data_config(module)
    channels, height, width = config["input_size"]
    preprocess = Preprocess(
        size=(height, width),
        resize="squash" if config["crop_mode"] == "squash" else "crop",
        before_crop=(
            math.floor(height / config["crop_pct"]),
            math.floor(width / config["crop_pct"]),
        ),
        interpolation=config["interpolation"],
        channels=channels,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )
    # Padding to a square, which a few models use, is beyond what Preprocess describes.
    function = timm.data.create_transform(**config) if config["crop_mode"] == "border" else None
    names = module.pretrained_cfg.get("label_names")
    subset = timm.data.infer_imagenet_subset(module)
    classes = Classes.named(names) if names else imagenet_classes(subset) if subset else None
    return Loaded(module, preprocess, classes, "logits", _timm_architecture(name, module), function)


def _timm_architecture(name: str, module: Any) -> TimmArchitecture | None:
    """A folder's path is never stored. Its model goes by timm's name, if that builds the same."""
    import timm.models

    if not name.startswith(_LOCAL):
        return TimmArchitecture(name)
    config = json.loads(Path(name.removeprefix(_LOCAL), "config.json").read_bytes())
    usual = timm.models.get_pretrained_cfg(config["architecture"])
    same_input = usual is not None and (
        not usual.fixed_input_size
        or tuple(usual.input_size) == tuple(module.pretrained_cfg["input_size"])
    )
    is_plain = same_input and not config.get("model_args")
    return TimmArchitecture(config["architecture"]) if is_plain else None


def load_torchvision(name: str, pretrained: bool) -> Loaded:
    from torchvision import models

    family, _, tag = name.partition(".")
    with (
        explained(f"Could not load torchvision:{name}", _OFFLINE_HINT),
        redirect_stdout(sys.stderr),
    ):
        weights = models.get_model_weights(family)[tag.upper() or "DEFAULT"]
        extras: dict[str, object] = {}
        if family in _RESCALE_INPUT and not pretrained:
            extras = {
                "transform_input": True,
                "init_weights": False,
                "aux_logits": family != "googlenet",
            }
        if not pretrained:  # what the weights would have set
            extras["num_classes"] = len(weights.meta["categories"])
            if family.startswith("vit_"):
                extras["image_size"] = weights.meta["min_size"][0]
        module = models.get_model(family, weights=weights if pretrained else None, **extras)
        steps = weights.transforms()
        preprocess = Preprocess(
            size=(steps.crop_size[0], steps.crop_size[-1]),
            resize="crop",
            before_crop=(steps.resize_size[0], steps.resize_size[-1]),
            interpolation=steps.interpolation.value,
            channels=3,
            mean=tuple(steps.mean),
            std=tuple(steps.std),
        )
    classes = recognise(weights.meta["categories"])
    return Loaded(module, preprocess, classes, "logits", TorchvisionArchitecture(name))


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ShakenError(f"A Hugging Face model {needs_extra('hf')}") from None
    return transformers


@contextmanager
def _without_loading_bar(logging: Any) -> Iterator[None]:
    """transformers 5 draws a bar for every load, also where our progress is switched off."""
    set_hook = getattr(logging, "set_tqdm_hook", lambda hook: None)
    earlier = set_hook(lambda bar, args, keywords: bar(*args, **keywords | {"disable": True}))
    try:
        yield
    finally:
        set_hook(earlier)


def load_hf(name: str, pretrained: bool, new_head: bool = False) -> Loaded:
    transformers = _transformers()
    with (
        explained(f"Could not load hf:{name}", _OFFLINE_HINT),
        _without_loading_bar(transformers.logging),
    ):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        builder = transformers.AutoModelForImageClassification
        # The automatic class would leave out a distilled model's two heads.
        own = next(iter(config.architectures or ()), "")
        if pretrained and own.endswith("WithTeacher") and not new_head:
            builder = getattr(transformers, own)
        if pretrained:
            module, report = builder.from_pretrained(
                name, output_loading_info=True, trust_remote_code=False
            )
            if report["missing_keys"] and not new_head:
                raise ShakenError(
                    f"hf:{name} has no weights for {listed(sorted(report['missing_keys']))}, so "
                    "its answers would be random. Give it a head with: shaken train --head-only"
                )
        else:
            module = builder.from_config(config).float()  # or fp32 weights would be rounded
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        raise ShakenError(
            f"hf:{name} has no preprocessor_config.json. Save the image processor beside the model."
        ) from error
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    unnamed = all(name.startswith("LABEL_") for name in names)
    preprocess = _describe(processor)
    described = preprocess.size is not None and _agrees(preprocess, processor)
    return Loaded(
        module,
        preprocess if described else _with_its_colours(preprocess, processor),
        None if unnamed or len(names) == 1 else recognise(names),
        outputs_of(module) or "logits",
        HfArchitecture(_without_paths(config.to_dict())),
        None if described else processor,
    )


def outputs_of(module: nn.Module) -> str | None:
    """What a Hugging Face classifier returns. None for any other model."""
    if not type(module).__module__.startswith("transformers.") or not hasattr(module, "config"):
        return None
    problem = getattr(module.config, "problem_type", None)
    return SIGMOID_LOGITS if problem == "multi_label_classification" else "logits"


def _without_paths(config: Json) -> Json:
    """It names the folder that it came from, and so may each of its parts."""
    parts = {key: _without_paths(part) for key, part in config.items() if isinstance(part, dict)}
    return config | parts | {key: "" for key in config if key == "_name_or_path"}


def build_hf(architecture: HfArchitecture) -> Loaded:
    transformers = _transformers()
    config = transformers.AutoConfig.for_model(**architecture.config)
    return Loaded(transformers.AutoModelForImageClassification.from_config(config).float())


def _describe(processor: Any) -> Preprocess:
    """The processor's settings in our terms, which lets views be cut before resizing."""
    settings = processor.to_dict()
    size = settings.get("size") or {}
    edge = size.get("shortest_edge")
    scaled: Any = (edge, edge) if edge else (size.get("height"), size.get("width"))
    crop = settings.get("crop_size") if settings.get("do_center_crop") else None
    final: Any = (crop["height"], crop["width"]) if crop else scaled
    if edge and settings.get("crop_pct") and edge < 384:  # ConvNeXt's rule, also ResNet's
        scaled = (int(edge / settings["crop_pct"]),) * 2
    if None in scaled or scaled[0] < final[0]:
        return Preprocess(channels=3)
    normalises = settings.get("do_normalize")
    return Preprocess(
        size=final,
        resize="crop" if edge and (crop or scaled != final) else "squash",
        before_crop=scaled,
        interpolation=Image.Resampling(settings.get("resample", 2)).name.lower(),
        channels=3,
        mean=tuple(np.ravel(settings["image_mean"]).tolist()) if normalises else None,
        std=tuple(np.ravel(settings["image_std"]).tolist()) if normalises else None,
    )


def _with_its_colours(preprocess: Preprocess, processor: Callable[..., Any]) -> Preprocess:
    """Its other steps, measured on flat pictures, for where --size replaces its resizing."""

    def centre(colour: str) -> np.ndarray:
        made = processor(Image.new("RGB", (64, 64), colour), return_tensors="pt")["pixel_values"]
        return np.asarray(made[0, :, made.shape[2] // 2, made.shape[3] // 2].double())

    black, red, white = map(centre, ("black", "red", "white"))
    mean, std = -black / (white - black), 1 / (white - black)
    preprocess = replace(preprocess, bgr=bool(np.argmax((red - black) * std) == 2))
    stated = [np.resize(each, 3) for each in (preprocess.mean or 0, preprocess.std or 1)]
    if np.allclose([mean, std], stated, atol=1e-4):
        return preprocess
    return replace(preprocess, mean=tuple(mean.round(6).tolist()), std=tuple(std.round(6).tolist()))


def _agrees(preprocess: Preprocess, processor: Callable[..., Any]) -> bool:
    picture = (
        np.random.default_rng(0).integers(0, 256, (30, 41, 3), np.uint8).repeat(9, 0).repeat(9, 1)
    )
    theirs = processor(Image.fromarray(picture), return_tensors="pt")["pixel_values"]
    ours = normalise(to_pixels([preprocess.fit(picture)]), preprocess)
    return ours.shape == theirs.shape and bool((ours - theirs).abs().mean() < 0.005)
