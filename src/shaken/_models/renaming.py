"""transformers 5 renamed the layers of ViT, Swin and their kin. Both spellings mean the same."""

import re
from collections.abc import Callable, Iterator

import torch
from torch import nn

_OLD_TO_NEW = {
    r"attention\.(?:attention|self)\.([qkv])(?:uery|ey|alue)\b": r"attention.\1_proj",
    r"attention\.(?:attention|self)\.(?:relative_position_bias\.)?(relative_position_)": (
        r"attention.relative_position_bias.\1"
    ),
    r"attention\.output\.dense\b": "attention.o_proj",
    r"intermediate\.dense\b": "mlp.fc1",
    r"output\.dense\b": "mlp.fc2",
}
_LAYERS = r"encoder\.layer\.", "layers."  # which DINOv2 has kept


def _renamed(name: str) -> str:
    for old, new in _OLD_TO_NEW.items():
        name = re.sub(old, new, name)
    return name


def _transformers_in(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, part) for name, part in module.named_modules() if hasattr(part, "config_class")]


def speller(module: nn.Module) -> Callable[[str], str]:
    """Gives one spelling for a name of this module's, from either version."""
    if not _transformers_in(module):
        return str
    return lambda name: re.sub(*_LAYERS, _renamed(name))


def other_spellings(module: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Its state dict as another version of transformers may have had it."""
    found = _transformers_in(module)
    if not found:
        return
    state = {k: v for k, v in module.state_dict().items() if "relative_position_index" not in k}
    for spelt in (speller(module), _renamed):
        yield {spelt(name): value for name, value in state.items()}
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # version 4, whose own spelling is the old one
        return
    path, model = found[0]
    prefix = f"{path}." if path else ""
    old = revert_weight_conversion(model, model.state_dict())
    buffers = dict(model.named_buffers())
    for name, indices in buffers.items():
        if name.endswith("attention.relative_position_bias.relative_position_index"):
            side = round(indices.numel() ** 0.5)  # version 4 stored Swin's, as squares
            old[name.replace(".relative_position_bias.", ".self.")] = indices.view(side, side)
    outside = {name: value for name, value in state.items() if not name.startswith(prefix)}
    yield outside | {prefix + name: value for name, value in old.items()}
