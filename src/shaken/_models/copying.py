"""A private copy of a user's module, without its wrappers."""

import copy
from typing import Any

import torch
from torch import nn

from shaken._errors import explained


def private_copy(module: nn.Module) -> nn.Module:
    module = _unwrapped(module)
    # weight_norm and pruning keep computed tensors as attributes, which deepcopy refuses.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    hint = "shaken works on a copy: remove what copy.deepcopy can't take from the model."
    with explained("The model can't be copied", hint), torch.no_grad():
        copied = copy.deepcopy(module, memo)
    for parent in list(copied.modules()):
        for name, child in list(parent.named_children()):
            if _unwrapped(child) is not child:
                setattr(parent, name, _unwrapped(child))
    return copied


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = getattr(module, "_orig_mod", None)
    return module if compiled is None else _unwrapped(compiled)
