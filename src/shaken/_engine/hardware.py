"""What this machine can do, and how much is done at once."""

import torch
from torch import nn

from shaken._errors import cause, explained, warn
from shaken._models.modules import best_device, module_on_device, private_copy
from shaken._models.probe import Probed
from shaken._models.structure import count_weights

_CACHE_BYTES = 2**25  # for one batch's largest activation on a CPU
_GPU_BYTES = 2**29
_BLOCK_PIXELS = 2**25
_BLOCK_LOGITS = 2**19
_BLOCK_MULTIPLICATIONS = 2**40  # keeps one pass over a block well under half a minute
_MOST_IMAGES = 2048


def _power_of_two(most: float, least: int = 1) -> int:
    return max(1 << max(int(most), 1).bit_length() - 1, least)


def block_size(probed: Probed) -> int:
    """Like all sizes here it follows from the model alone, and never from timing."""
    most = min(
        _BLOCK_PIXELS / probed.example[0].numel(),
        _BLOCK_LOGITS / probed.reading.count,
        1.1 * _BLOCK_MULTIPLICATIONS / max(probed.multiplications, 1),
        _MOST_IMAGES if probed.is_tiny else 256,
    )
    return _power_of_two(most, 4)


def batch_size(probed: Probed, device: torch.device, dtype: torch.dtype) -> int:
    # A model that can't be traced is taken to widen its input as a ResNet does.
    widest = max((call.outputs_per_image for call in probed.calls), default=0)
    values = max(widest, probed.example[0].numel() * (1 if probed.calls else 6))
    room = _CACHE_BYTES if device.type == "cpu" else _GPU_BYTES
    return min(_power_of_two(room / values / dtype.itemsize), block_size(probed))


def draws_at_once(probed: Probed, images: int) -> int:
    """For a tiny model: as many as keep the stacked weights and activations in the cache."""
    # What only reshapes the input is the same in every draw, and is not stacked.
    layers = [call for call in probed.calls if next(call.module.parameters(), None) is not None]
    widest = max(call.outputs_per_image for call in layers)
    weights = count_weights(probed.module)
    return max(_CACHE_BYTES // (4 * (widest * images + weights)), 1)


def choose_device(name: str | torch.device | None) -> torch.device:
    if name in (None, "auto"):
        name = best_device()
    with explained(f"The device {name!r} can't be used", "Pass --device cpu, cuda or mps."):
        device = torch.zeros(1, device=name).device
        torch.zeros(1, device=device).item()
    return device


def device_that_runs(module: nn.Module, inputs: torch.Tensor, wanted: torch.device) -> torch.device:
    """Some models run only on a CPU: quantised ones, and those whose code makes tensors there."""
    if wanted.type == "cpu":
        return wanted
    try:
        with torch.inference_mode():
            module_on_device(private_copy(module), wanted).eval()(inputs.to(wanted))
    except Exception as error:  # a model's own code may reject a device in any way
        warn(f"The model fails on {wanted.type} ({cause(error)}), so it runs on the CPU.")
        return torch.device("cpu")
    return wanted


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type != "cpu":
        return False
    cpu = torch.cpu
    return bool(cpu._is_avx512_bf16_supported() or cpu._is_amx_tile_supported())  # noqa: SLF001


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"
