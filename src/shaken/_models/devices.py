"""Working on a GPU without making it wait, and without rounding otherwise than a CPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def on_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain `to` would wait for all that the GPU has yet to do."""
    if device.type == "cuda" and values.is_cpu:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def module_on_device(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """`to` alone leaves behind the tensors that a module keeps as plain attributes."""
    for part in module.modules():
        own = vars(part)
        own |= {k: v.to(device) for k, v in own.items() if isinstance(v, torch.Tensor)}
    return module.to(device)


class _WholeFp32:
    """CUDA convolves fp32 in TF32, with three digits, which can move a gate's decisions.

    torch's switches hold for the whole process, so they are set only while a pass is under way.
    """

    def __init__(self) -> None:
        self._lock, self._passes = threading.Lock(), 0
        self._before: list[tuple[object, str, object]] = []

    @contextmanager
    def __call__(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda":
            yield
            return
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            if not self._passes:
                self._before = [(on, name, getattr(on, name)) for on, name, _ in _switches()]
            self._passes += change
            for on, name, value in _switches() if self._passes else self._before:
                setattr(on, name, value)


def _switches() -> list[tuple[object, str, object]]:
    backends: Any = torch.backends
    if hasattr(backends.cudnn, "conv"):  # since torch 2.9
        return [
            (on, "fp32_precision", "ieee") for on in (backends.cudnn.conv, backends.cuda.matmul)
        ]
    return [(on, "allow_tf32", False) for on in (backends.cudnn, backends.cuda.matmul)]


whole_fp32 = _WholeFp32()
