"""`timm:NAME`."""

import json
import math
from pathlib import Path
from typing import Any

from shaken._data.classes import Classes
from shaken._errors import explained
from shaken._models.imagenet import imagenet_classes
from shaken._models.preprocess import Preprocess
from shaken._models.sources.loaded import OFFLINE_MEND, Loaded
from shaken._store.model import TimmArchitecture

_LOCAL = "local-dir:"


def load_timm(name: str, pretrained: bool) -> Loaded:
    import timm
    import timm.data

    with explained(f"Could not load timm:{name}", OFFLINE_MEND):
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
    return Loaded(module, preprocess, classes, "logits", _architecture(name, module), function)


def _architecture(name: str, module: Any) -> TimmArchitecture | None:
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
