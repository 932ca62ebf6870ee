"""The one place that imports ONNX Runtime."""

import os
from types import ModuleType


def import_onnx_runtime() -> ModuleType:
    """Its official builds report their use to Microsoft, unless this is set before they load."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    module: ModuleType = onnxruntime
    return module
