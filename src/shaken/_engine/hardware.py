"""What this machine can do."""

import torch

from shaken._errors import explained


def choose_device(name: str | torch.device | None) -> torch.device:
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    with explained(f"The device {name!r} can't be used", "Pass --device cpu, cuda or mps."):
        device = torch.zeros(1, device=name).device
        torch.zeros(1, device=device).item()
    return device


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type != "cpu":
        return False
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"
