"""Working with a user's module: a private copy, seeds, and a GPU that rounds as a CPU does."""

import copy
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Layers take no generator for their first weights or their dropout, so borrow the global one.

    It is put back as it was.
    """
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed % 2**63)
        if gpus:
            torch.cuda.manual_seed_all(seed % 2**63)
        yield


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"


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
        self._undo = ExitStack()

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
                _turn_tf32_off(self._undo)
            self._passes += change
            if not self._passes:
                self._undo.close()


def _turn_tf32_off(undo: ExitStack) -> None:
    """torch has older and newer switches, and reading an older one raises while they disagree.

    `cudnn.flags` reads them. So the older ones go first, unless the user has left them behind.
    """
    backends: Any = torch.backends
    with suppress(RuntimeError):
        if backends.cudnn.allow_tf32:
            backends.cudnn.allow_tf32 = False
            undo.callback(setattr, backends.cudnn, "allow_tf32", True)
    with suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            torch.set_float32_matmul_precision("highest")
            undo.callback(torch.set_float32_matmul_precision, precision)
    if hasattr(backends.cudnn, "conv"):  # since torch 2.9
        is_inherited = backends.cudnn.fp32_precision == "tf32"
        for part in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
            if part.fp32_precision == "tf32":
                part.fp32_precision = "ieee"
                undo.callback(setattr, part, "fp32_precision", "none" if is_inherited else "tf32")


whole_fp32 = _WholeFp32()
