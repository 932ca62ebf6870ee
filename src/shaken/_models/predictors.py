"""Models that aren't modules: ONNX files and sessions, scikit-learn's, and plain functions."""

import importlib.util
import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from shaken._data.classes import Classes
from shaken._data.decode import to_numpy
from shaken._errors import ShakenError, explained, listed, needs_extra
from shaken._models.loaded import Loaded
from shaken._models.metadata import parsed, stated_in
from shaken._models.modules import best_device
from shaken._models.preprocess import Preprocess

_NUMPY = "numpy"
_TYPES = {"tensor(float16)": np.float16, "tensor(double)": np.float64, "tensor(uint8)": np.uint8}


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


class Predictor(nn.Module):
    """Gives a function the form of a module without weights."""

    def __init__(self, function: Callable[[Any], Any], takes: str | None) -> None:
        super().__init__()
        self.function = function
        self.takes = takes  # `_NUMPY`, or the device of its tensors

    def __deepcopy__(self, memo: object) -> "Predictor":
        return Predictor(self.function, self.takes)  # nothing in it is ever shaken

    def forward(self, pixels: torch.Tensor) -> Any:
        if self.takes is not None:
            return self._answer(pixels, self.takes)
        # A function doesn't say what it takes.
        for form in dict.fromkeys([best_device(), "cpu"]):
            with suppress(Exception):
                answer, self.takes = self._answer(pixels, form), form
                return answer
        self.takes = _NUMPY
        return self._answer(pixels, _NUMPY)

    def _answer(self, pixels: torch.Tensor, form: str) -> Any:
        pixels = pixels.contiguous()
        return self.function(to_numpy(pixels.cpu()) if form == _NUMPY else pixels.to(form))


def load_predictor(predictor: Any) -> Loaded:
    if hasattr(predictor, "get_inputs") and hasattr(predictor, "run"):
        return _load_session(predictor)
    if hasattr(predictor, "classes_"):
        return _scikit_learn(predictor)
    function = getattr(predictor, "predict", predictor)
    if not callable(function):
        raise ShakenError(
            f"A {type(predictor).__name__} is not a model. Pass a torch.nn.Module, a MODEL "
            "string, an ONNX session, a fitted scikit-learn classifier or a function."
        )
    return Loaded(Predictor(function, None))


def _scikit_learn(estimator: Any) -> Loaded:
    def run(pixels: np.ndarray) -> Any:
        rows = pixels.reshape(len(pixels), -1)
        if hasattr(estimator, "predict_proba"):
            return estimator.predict_proba(rows)
        return (estimator.predict(rows)[:, None] == estimator.classes_).astype(np.float32)

    classes = Classes.named([str(name) for name in estimator.classes_])
    return Loaded(Predictor(run, _NUMPY), classes=classes, outputs="probabilities")


def load_onnx(path: Path) -> Loaded:
    return _load_session(_open(path), path.absolute())


def _open(path: Path) -> Any:
    try:
        onnxruntime = import_onnx_runtime()
    except ImportError:
        raise ShakenError(f"An ONNX file {needs_extra('onnx')}") from None
    with explained(f"Could not open {path}", "Check the path, or export it again."):
        return onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])


def _load_session(session: Any, path: Path | None = None) -> Loaded:
    run = _OnnxCall(session, path)
    *_, channels, height, width = None, None, *run.shape
    if run.channels_last:
        height, width, channels = channels, height, width
    module, steps = Predictor(run, _NUMPY), Preprocess()
    if len(run.shape) >= 3:
        size = (height, width) if height and width else None
        steps = Preprocess(size=size, channels=channels if len(run.shape) == 4 else 1)
    file = "the ONNX model's metadata" if path is None else f"the metadata of {path.name}"
    metadata = parsed(session.get_modelmeta().custom_metadata_map)
    stated = stated_in(file, metadata, module, list(map(_count_of, session.get_outputs())))
    if steps.size is not None or len(run.shape) < 3:  # the graph takes no other size
        stated = replace(stated, sizes={})
    return Loaded(module, steps, stated=stated)


def _count_of(output: Any) -> int | None:
    """How many classes an output stands for, if it shows that. A bare class doesn't."""
    sides = output.shape[1:]
    is_known = "int" not in output.type and all(isinstance(side, int) for side in sides)
    return math.prod(sides) if is_known and output.shape else None


class _OnnxCall:
    """Feeds pixels in the layout and type that the model takes. Returns its arrays by name."""

    def __init__(self, session: Any, path: Path | None) -> None:
        if len(feeds := session.get_inputs()) != 1:
            raise ShakenError(
                f"The ONNX model takes {listed(feed.name for feed in feeds)}. Export it with the "
                "images as its only input."
            )
        self._session, self._path, self._feed = session, path, feeds[0]
        self.shape = [size if isinstance(size, int) else None for size in feeds[0].shape]
        self.channels_last = (
            len(self.shape) == 4 and self.shape[3] in (1, 3) and self.shape[1] not in (1, 3)
        )

    def __reduce__(self) -> tuple[object, ...]:
        """A session can't be sent to another process, which opens the file instead."""
        if self._path is None:
            raise ShakenError("An ONNX session can't be sent to Ray. Pass the file's path.")
        return _reopened, (self._path,)

    def __call__(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        inputs, batch = self._inputs(pixels), self.shape[0] or len(pixels)
        # An export with a fixed batch size needs its last batch filled up.
        filled = np.resize(inputs, (-(-len(inputs) // batch), batch, *inputs.shape[1:]))
        answers = [self._session.run(None, {self._feed.name: each}) for each in filled]
        return {
            output.name: np.concatenate(parts)[: len(pixels)]
            for output, *parts in zip(self._session.get_outputs(), *answers, strict=True)
            if getattr(parts[0], "ndim", 0)
        }

    def _inputs(self, pixels: np.ndarray) -> np.ndarray:
        if self.channels_last:
            pixels = pixels.transpose(0, 2, 3, 1)
        elif len(self.shape) < 4:
            pixels = pixels[:, 0] if len(self.shape) == 3 else pixels.reshape(len(pixels), -1)
        kind = _TYPES.get(self._feed.type, np.float32)
        if kind is np.uint8:
            pixels = (255 * pixels).round().clip(0, 255)
        return np.ascontiguousarray(pixels, kind)


def _reopened(path: Path) -> _OnnxCall:
    return _OnnxCall(_open(path), path)
