"""Which parameters `--layers` names."""

from fnmatch import fnmatchcase

import torch

from shaken._models.probe import Probed
from shaken._models.structure import find_blocks, find_head


def parameters_by_part(probed: Probed, layers: str) -> dict[str, list[str]]:
    module = probed.module
    if layers == "each":
        return find_blocks(module)
    own = dict(module.named_parameters())
    if layers == "all":
        return {layers: list(own)}
    chosen = set()
    if layers.startswith("glob:"):
        pattern = layers.removeprefix("glob:")
        # A tied parameter goes by several names, and any of them selects it.
        for name, weight in module.named_parameters(remove_duplicate=False):
            if fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*"):
                chosen.add(id(weight))
    elif (head := find_head(module, probed.calls)) is not None:
        chosen = set(map(id, dict(module.named_modules())[head].parameters()))
    if layers == "backbone":
        chosen = set(map(id, own.values())) - chosen
    return {layers: [name for name, weight in own.items() if id(weight) in chosen]}


def share_shaken(probed: Probed, parameters: tuple[str, ...]) -> float:
    """Of all the model's weights, also those packed or kept as buffers, which noise can't reach."""
    own = dict(probed.module.named_parameters())
    known = set(map(id, own.values()))
    total = sum(weight.numel() for weight in own.values())
    for value in probed.module.state_dict(keep_vars=True).values():
        for tensor in value if isinstance(value, tuple) else (value,):
            if isinstance(tensor, torch.Tensor) and tensor.ndim > 1 and id(tensor) not in known:
                total += tensor.numel()
    return sum(own[name].numel() for name in parameters) / max(total, 1)
