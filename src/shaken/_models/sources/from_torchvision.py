"""`torchvision:NAME`, or `torchvision:NAME.WEIGHTS` for other weights than the default."""

import sys
from contextlib import redirect_stdout

from shaken._errors import explained
from shaken._models.imagenet import recognise
from shaken._models.preprocess import Preprocess
from shaken._models.sources.loaded import OFFLINE_MEND, Loaded
from shaken._store.model import TorchvisionArchitecture

# Their published weights switch on a step inside the model that an empty one lacks.
_RESCALE_INPUT = ("googlenet", "inception_v3")


def load_torchvision(name: str, pretrained: bool) -> Loaded:
    from torchvision import models

    family, _, tag = name.partition(".")
    with explained(f"Could not load torchvision:{name}", OFFLINE_MEND), redirect_stdout(sys.stderr):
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
