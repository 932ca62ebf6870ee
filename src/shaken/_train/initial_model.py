"""The model that training begins with."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import nn

from shaken._data.images import Images, Picture
from shaken._errors import ShakenError, explained
from shaken._models.architectures import build
from shaken._models.classifier import Classifier, ModelOptions
from shaken._models.copying import private_copy
from shaken._models.outputs import scores_of
from shaken._models.preprocess import normalise, to_pixels
from shaken._models.probe import readable_sample, sampled_pictures, settle_preprocess
from shaken._models.sources.loaded import Loaded
from shaken._models.structure import find_head, trace
from shaken._models.weights import resize_head
from shaken._store.model import OwnArchitecture

_LARGEST_NATIVE_SIDE = 64
_DEFAULT_SIDE = 32
_SAMPLE = 256


def fresh_model(
    arch: str, images: Images, outputs: int, options: ModelOptions
) -> tuple[Loaded, nn.Module]:
    if options.get("weights") is not None or options.get("preprocess") is not None:
        raise ShakenError(
            f"{arch} starts afresh. To go on from a trained folder, name that folder."
        )
    pictures = list(readable_sample(images, _SAMPLE).values())
    steps = settle_preprocess(Classifier(nn.Identity(), **options)._as_loaded, pictures)
    if steps.size is None:
        height, width = pictures[0].shape[:2]
        native = (
            len({p.shape[:2] for p in pictures}) == 1 and max(height, width) <= _LARGEST_NATIVE_SIDE
        )
        steps = replace(steps, size=(height, width) if native else (_DEFAULT_SIDE, _DEFAULT_SIDE))
    sample = sampled_pictures(images, _SAMPLE)
    pixels = to_pixels([steps.fit(steps.standardise(picture)) for _, picture in sample])
    if steps.mean is None and arch != "linear":
        mean, std = pixels.mean((0, 2, 3)).tolist(), pixels.std((0, 2, 3)).clamp_min(0.01).tolist()
        steps = replace(
            steps, mean=tuple(round(m, 3) for m in mean), std=tuple(round(s, 3) for s in std)
        )
    module = build(arch, pixels.shape[1:], outputs)
    architecture = OwnArchitecture(arch, tuple(pixels.shape[1:]), outputs)
    return Loaded(module, steps, None, "logits", architecture), module.get_submodule("head")


def with_new_head(
    backbone: Loaded, pictures: list[Picture], outputs: int, kept: Mapping[int, int]
) -> tuple[Loaded, nn.Module]:
    """`kept` gives, for some of the new outputs, the old ones that they start from."""
    steps = settle_preprocess(backbone, pictures)
    module = private_copy(backbone.module).to("cpu", torch.float32).eval().requires_grad_()
    example = normalise(to_pixels([steps.fit(steps.standardise(pictures[0]))]), steps).contiguous()
    if hasattr(module, "reset_classifier") and not kept:  # a timm backbone may come without a head
        module.reset_classifier(outputs)  # type: ignore[operator]
    with explained("The model fails on these images", "Check --size."):
        name = find_head(module, trace(module, example))
    head = None if name is None else module.get_submodule(name)
    if not isinstance(head, nn.Linear | nn.Conv2d):
        raise ShakenError("The model doesn't end in a linear layer, so it has no head to replace.")
    twin = _twin_of(head, module, example)
    for each in (head,) if twin is None else (twin, head):
        before = [weight.detach() for weight in each.parameters()]
        resize_head(each, outputs)
        for old, new in zip(before, each.parameters(), strict=True):
            new.data[list(kept)] = old[list(kept.values())]
    with torch.no_grad():
        answer = scores_of(module(example))
    if answer.shape[1] != outputs or (answer.min() >= 0 and abs(answer.sum() - 1) < 1e-5):
        raise ShakenError("The model doesn't return its last layer's logits. Make it return them.")
    function = backbone.function
    architecture = None if function else backbone.architecture
    loaded = Loaded(
        module, steps, None, "logits", architecture, function, trained_on=backbone.trained_on
    )
    return loaded, head if twin is None else TwoHeads([twin, head])


class TwoHeads(nn.ModuleList):
    """A distilled model's, whose answers it averages. Their features come side by side."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        halves = features.chunk(2, 1)
        return torch.stack([head(half) for head, half in zip(self, halves, strict=True)]).mean(0)


@torch.no_grad()
def _twin_of(head: nn.Module, module: nn.Module, example: torch.Tensor) -> nn.Module | None:
    """The layer before the head, if the model answers with the mean of the two."""
    linear = [call.module for call in trace(module, example) if isinstance(call.module, nn.Linear)]
    if (
        len(linear) < 2
        or linear[-1] is not head
        or linear[-2].weight.shape != linear[-1].weight.shape
    ):
        return None
    seen: list[torch.Tensor] = []
    with ExitStack() as hooks:
        for layer in linear[-2:]:
            hooks.enter_context(layer.register_forward_hook(lambda *call: seen.append(call[2])))
        answer = scores_of(module(example))
    same_shapes = len(seen) == 2 and seen[0].shape == seen[1].shape == answer.shape
    return (
        linear[-2]
        if same_shapes and torch.allclose(answer, (seen[0] + seen[1]) / 2, atol=1e-6)
        else None
    )
