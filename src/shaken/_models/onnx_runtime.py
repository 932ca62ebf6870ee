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


def why_no_onnx() -> str | None:
    if all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        return None
    return f"it {needs_extra('onnx')}"
