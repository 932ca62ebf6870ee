"""A stand-in for a CUDA device. Its tensors hold real values in CPU memory, and obey CUDA's rules.

It finds code that mixes devices. It says nothing of speed, memory or a GPU's rounding.
"""

import threading
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from shaken._engine import onnx_graphs

CUDA = torch.device("cuda:0")
_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type"}
_INDEXED_FROM_THE_CPU = {"index", "index_put_"}


def _memory(tensor):
    """It bears the mark, so that all views of a tensor lie on one device."""
    functorch = torch._C._functorch
    with torch._C.DisableTorchFunction():
        if functorch.is_batchedtensor(tensor):
            return _memory(functorch.get_unwrapped(tensor))
        return None if tensor.is_meta or tensor.is_mkldnn else tensor.untyped_storage()


def is_on_gpu(tensor):
    return getattr(_memory(tensor), "on_gpu", False)


def _placed(result, on_gpu):
    for tensor in _tensors(result):
        if (memory := _memory(tensor)) is not None:
            memory.on_gpu = on_gpu
    return result


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _device_named(value):
    if isinstance(value, torch.Tensor):
        return "cuda" if is_on_gpu(value) else None if value.is_meta else "cpu"
    kind = str(value).partition(":")[0] if isinstance(value, str | torch.device) else None
    return kind if kind in ("cuda", "cpu") else None


def _moved(tensor, device):
    to_gpu = device == "cuda"
    return tensor if is_on_gpu(tensor) == to_gpu else _placed(tensor.clone(), to_gpu)


class _Placement(TorchFunctionMode):
    """Answers where a tensor lies, and moves it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            is_ours = asked in _PROPERTIES and is_on_gpu(args[0])
            return _PROPERTIES[asked] if is_ours else function(*args)
        if name in ("numpy", "__array__") and is_on_gpu(args[0]) and not kwargs.get("force"):
            raise TypeError("A CUDA tensor can't become a NumPy array.")
        if name in ("cpu", "cuda"):
            return _moved(args[0], name)
        if name == "pin_memory":
            return args[0]
        if name == "_parse_to":
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        if device := _device_named(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if name == "to" and len(args) > 1 and _device_named(args[1]):
            tensor, place, *others = args
            device = _device_named(place)
            args = tensor, place.dtype if isinstance(place, torch.Tensor) else "cpu", *others
        result = function(*args, **kwargs)
        return _moved(result, device) if device and isinstance(result, torch.Tensor) else result


class _Rules(TorchDispatchMode):
    """An operation's tensors share a device, but for scalars, and its results lie there too."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, given = operation.overloadpacket.__name__, _tensors((args, kwargs))
        if name in _MAY_MIX or not any(map(is_on_gpu, given)):
            return operation(*args, **kwargs or {})
        if operation.namespace in ("quantized", "mkldnn"):
            raise NotImplementedError(f"{operation} has no CUDA kernel.")
        left_behind = [each for each in given if not is_on_gpu(each) and each.ndim and each.numel()]
        if left_behind and not (name in _INDEXED_FROM_THE_CPU and is_on_gpu(given[0])):
            raise RuntimeError(f"{operation} got tensors on cuda:0 and on the CPU.")
        return _placed(operation(*args, **kwargs or {}), True)


@contextmanager
def simulated_cuda(monkeypatch):
    """torch then reports one GPU. Modes belong to a thread, so each new one gets its own."""
    run = threading.Thread.run

    def run_under_the_rules(thread):
        with _Placement(), _Rules():
            run(thread)

    def outside_the_rules(trace, module, examples=(), *args, **kwargs):
        """Tracing doesn't see through modes."""
        assert not any(map(is_on_gpu, [*module.parameters(), *examples]))
        with _disable_current_modes(), ExitStack() as modes, monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)  # it would save the GPU's seed
            while torch.overrides._get_current_function_mode():
                modes.enter_context(torch.overrides._pop_mode_temporarily())
            return trace(module, examples, *args, **kwargs)

    monkeypatch.setattr(onnx_graphs, "trace", partial(outside_the_rules, onnx_graphs.trace))
    monkeypatch.setattr(torch.onnx, "export", partial(outside_the_rules, torch.onnx.export))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(threading.Thread, "run", run_under_the_rules)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (2**31, 2**31))
    with _Placement(), _Rules():
        yield
