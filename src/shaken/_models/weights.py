"""A checkpoint's tensors -> a module's weights."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import nn

from shaken._errors import ShakenError, listed
from shaken._models.checkpoints import Checkpoint, State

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
# Counters, tables that a model computes by itself, and a head that only training uses.
_NEEDLESS = ("num_batches_tracked", "relative_position_index", "AuxLogits.")
_AVERAGED = re.compile(r"(^|[._])(ema|shadow_params)([._]|$)", re.IGNORECASE)


def _renamed(name: str) -> str:
    for old, new in _OLD_TO_NEW.items():
        name = re.sub(old, new, name)
    return name


def _transformers_in(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, part) for name, part in module.named_modules() if hasattr(part, "config_class")]


def speller(module: nn.Module) -> Callable[[str], str]:
    """Gives one spelling for a layer of ViT, Swin or their kin, which transformers 5 renamed."""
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


def state_bytes(state: State) -> bytes:
    # Cloned, since safetensors refuses tied tensors.
    plain = {name: value.detach().cpu().contiguous().clone() for name, value in state.items()}
    return safetensors.torch.save(plain)


def load_weights(module: nn.Module, checkpoint: Checkpoint, prefix: str) -> bool:
    """Load every tensor of `module`, sizing its head to fit. Returns whether the head changed."""
    state = _own_part(checkpoint, module, prefix)
    own, owners = module.state_dict(keep_vars=True), dict(module.named_modules())
    misfits = [name for name in own if name in state and state[name].shape != own[name].shape]
    resized = {name.rpartition(".")[0] for name in misfits}
    counts = {len(state[name]) for name in misfits if state[name].ndim}
    if len(counts) > 1 or any(
        state[name].shape[1:] != own[name].shape[1:]
        or not isinstance(owners[name.rpartition(".")[0]], nn.Linear | nn.Conv2d)
        for name in misfits
    ):
        raise ShakenError(
            f"{checkpoint.name} doesn't fit this model: {listed(misfits, 4)} have other shapes. "
            "Name the architecture that it was trained with."
        )
    for name in resized:
        resize_head(owners[name], min(counts))
    module.load_state_dict(state, strict=False)
    return bool(resized)


def _as_spelt(checkpoint: Checkpoint, module: nn.Module) -> tuple[State, State, list[str]]:
    """The checkpoint's tensors and the module's under one spelling, and the names it needs."""
    spelt = speller(module)
    state = {spelt(k.replace("_orig_mod.", "")): v for k, v in checkpoint.tensors.items()}
    own = {spelt(name): value for name, value in module.state_dict(keep_vars=True).items()}
    return state, own, [name for name in own if not any(part in name for part in _NEEDLESS)]


def weight_sets(checkpoint: Checkpoint, module: nn.Module) -> list[str]:
    """What a script, Lightning or DataParallel put before the names of each set that differs."""
    state, own, needed = _as_spelt(checkpoint, module)
    first = next(iter(needed), "")
    prefixes = [name.removesuffix(first) for name in state if f".{name}".endswith(f".{first}")]
    whole = [prefix for prefix in prefixes if all(prefix + name in state for name in needed)]
    if named := [prefix for prefix in whole if prefix.removesuffix(".") == checkpoint.key]:
        return named

    def is_a_part(prefix: str) -> bool:
        """A layer of the model may have the very names that the model has."""
        inner = [prefix.removeprefix(p) for p in whole if p != prefix and prefix.startswith(p)]
        return any(each + first in own or not _AVERAGED.search(each) for each in inner)

    distinct: dict[str, str] = {}
    outermost = [prefix for prefix in whole if not is_a_part(prefix)]
    for prefix in outermost if len(outermost) > 1 else ():
        distinct.setdefault(fingerprint({name: state[prefix + name] for name in needed}), prefix)
    return list(distinct.values()) or outermost or [min(prefixes, key=len, default="")]


def with_shadows(checkpoint: Checkpoint, module: nn.Module) -> Checkpoint:
    """With each list of averaged parameters as a whole set of weights, by the model's order."""
    tensors, own = dict(checkpoint.tensors), module.state_dict(keep_vars=True)
    for path, shadows in checkpoint.shadows.items():
        if any(f"{path}.{name}" in tensors for name, _ in module.named_buffers()):
            continue  # it is a whole set already
        prefix = weight_sets(checkpoint, module)[0]
        plain = _own_part(checkpoint, module, prefix)
        by_id = dict(zip(map(id, module.parameters()), shadows, strict=False))
        averaged = {name: by_id.get(id(own[name]), value) for name, value in plain.items()}
        if len(shadows) != len(list(module.parameters())) or any(
            getattr(averaged[name], "shape", None) != value.shape for name, value in plain.items()
        ):
            raise ShakenError(
                f"{checkpoint.name} also holds averaged weights under {path!r}, which don't match "
                "this model's parameters one to one. Name the plain ones with --weights FILE:KEY, "
                "or copy the averaged ones into the model and save its state_dict()."
            )
        tensors |= {f"{path}.{name}": value for name, value in averaged.items()}
    return replace(checkpoint, tensors=tensors)


def _own_part(checkpoint: Checkpoint, module: nn.Module, prefix: str) -> State:
    spelt, true_names = speller(module), list(module.state_dict())
    state, own, needed = _as_spelt(checkpoint, module)
    state = {name.removeprefix(prefix): v for name, v in state.items() if name.startswith(prefix)}
    given = {id(own[name]) for name in own if name in state}  # a tied tensor is stored once
    missing = [name for name in needed if id(own[name]) not in given]
    # A deeper model of the same family has every name that this one has, and more.
    parts = {name.partition(".")[0] for name in own}
    extra = [name for name in state if name not in own and name.partition(".")[0] in parts]
    extra = [name for name in extra if name.endswith(("weight", "bias"))]
    if missing or extra:
        fault = f"lacks {listed(missing, 4)}" if missing else f"also has {listed(extra, 4)}"
        raise ShakenError(
            f"{checkpoint.name} doesn't fit this model: it {fault}. "
            "Name the architecture that it was trained with."
        )
    return {name: state[spelt(name)] for name in true_names if spelt(name) in state}


def resize_head(head: Any, outputs: int) -> None:
    """Give a linear or convolutional layer fresh weights for another number of classes."""
    head.weight = nn.Parameter(head.weight.new_empty(outputs, *head.weight.shape[1:]))
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias.new_empty(outputs))
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", outputs)
    head.reset_parameters()


def fingerprint(state: State) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(state.items()):
        for tensor in value if isinstance(value, tuple) else (value,):
            if isinstance(tensor, torch.Tensor):
                plain = tensor.dequantize() if tensor.is_quantized else tensor.detach()
                digest.update(f"{name}{tuple(plain.shape)}".encode())
                digest.update(plain.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
