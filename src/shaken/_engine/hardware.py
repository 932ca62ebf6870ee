"""What this machine can do."""

import torch
from torch import nn

from shaken._errors import cause, explained, warn
from shaken._models.copying import private_copy
from shaken._models.devices import best_device, module_on_device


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
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"
