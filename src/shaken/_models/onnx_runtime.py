"""The one place that imports ONNX Runtime."""

import importlib.util
import os
from types import ModuleType

from shaken._errors import needs_extra


def import_onnx_runtime() -> ModuleType:
    """Its official builds report their use to Microsoft, unless this is set before they load."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    module: ModuleType = onnxruntime
    return module


def why_no_onnx(to_trace: bool = False) -> str | None:
    """A graph that is already made runs without onnxscript."""
    needed = ["onnx", "onnxruntime", *(["onnxscript"] if to_trace else [])]
    if all(map(importlib.util.find_spec, needed)):
        return None
    return f"it {needs_extra('onnx')}"
