"""Checkpoints -> a module's weights. Nothing in a checkpoint is ever run."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from shaken._errors import ShakenError, explained, listed
from shaken._store.files import UNFINISHED_SUFFIX

State = dict[str, torch.Tensor]

_NESTED_UNDER = ("state_dict", "model_state_dict", "model", "net")


def read_state(path: Path) -> State:
    if not path.is_file():
        raise ShakenError(f"{path} does not exist. Check the path of --weights.")
    problem = f"{path} is cut short, or holds more than tensors"
    mend = "Copy it again, or save model.state_dict() alone."
    state: Any
    with explained(problem, mend):
        if path.name.lower().removesuffix(UNFINISHED_SUFFIX).endswith(".safetensors"):
            return safetensors.torch.load(path.read_bytes())
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # not quoted: torch's text advises switching the safeguard off
        raise ShakenError(f"{problem}. {mend}") from error
    while isinstance(state, Mapping) and (
        key := next((k for k in _NESTED_UNDER if isinstance(state.get(k), Mapping)), None)
    ):
        state = state[key]
    if not isinstance(state, Mapping):
        raise ShakenError(f"{path} holds no state dict. Save model.state_dict().")
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def state_bytes(state: State) -> bytes:
    # Cloned, since safetensors refuses tied tensors.
    plain = {name: value.detach().cpu().contiguous().clone() for name, value in state.items()}
    return safetensors.torch.save(plain)


def load_weights(module: nn.Module, weights: Path | Mapping[str, torch.Tensor]) -> bool:
    """Load every tensor of `module`, sizing its head to fit. Returns whether the head changed."""
    where = str(weights) if isinstance(weights, Path) else "The state dict"
    state = read_state(weights) if isinstance(weights, Path) else dict(weights)
    state = _without_prefix(state, module, where)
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
            f"{where} doesn't fit this model: {listed(misfits, 4)} have other shapes. "
            "Name the architecture that it was trained with."
        )
    for name in resized:
        resize_head(owners[name], min(counts))
    module.load_state_dict(state, strict=False)
    return bool(resized)


def _without_prefix(state: State, module: nn.Module, where: str) -> State:
    """Strip what Lightning, DataParallel or torch.compile put before the names."""
    state = {name.replace("_orig_mod.", ""): value for name, value in state.items()}
    own = module.state_dict(keep_vars=True)
    first = next(iter(own), "")
    prefixes = [name.removesuffix(first) for name in state if f".{name}".endswith(f".{first}")]
    if len(prefixes) > 1 and "" not in prefixes:
        whole = [p for p in prefixes if all(p + name in state for name in own)]
        if len(whole) > 1:
            raise ShakenError(
                f"{where} holds several models, under {listed(whole)}. Save the one you mean."
            )
        prefixes = whole or prefixes
    prefix = min(prefixes, key=len, default="")
    state = {name.removeprefix(prefix): v for name, v in state.items() if name.startswith(prefix)}
    given = {id(own[name]) for name in own if name in state}  # a tied tensor is stored once
    missing = [
        name for name in own if id(own[name]) not in given and "num_batches_tracked" not in name
    ]
    # A deeper model of the same family has every name that this one has, and more.
    parts = {name.partition(".")[0] for name in own}
    extra = [name for name in state if name not in own and name.partition(".")[0] in parts]
    extra = [name for name in extra if name.endswith(("weight", "bias"))]
    if missing or extra:
        fault = f"lacks {listed(missing, 4)}" if missing else f"also has {listed(extra, 4)}"
        raise ShakenError(
            f"{where} doesn't fit this model: it {fault}. "
            "Name the architecture that it was trained with."
        )
    return state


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
