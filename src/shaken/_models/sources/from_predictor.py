"""Predictors that aren't modules: ONNX sessions, scikit-learn models and plain functions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from shaken._data.arrays import to_numpy
from shaken._data.classes import Classes
from shaken._errors import ShakenError
from shaken._models.preprocess import Preprocess
from shaken._models.sources.loaded import Loaded


class Predictor(nn.Module):
    """Gives a function the form of a module without weights."""

    def __init__(self, function: Callable[[Any], Any], takes_numpy: bool | None) -> None:
        super().__init__()
        self.function = function
        self.takes_numpy = takes_numpy

    def __deepcopy__(self, memo: object) -> "Predictor":
        return Predictor(self.function, self.takes_numpy)  # nothing in it is ever shaken

    def forward(self, pixels: torch.Tensor) -> Any:
        pixels = pixels.contiguous()
        if self.takes_numpy is None:
            try:
                answer = self.function(pixels)
                self.takes_numpy = False
                return answer
            except Exception:  # a function doesn't say which it takes
                self.takes_numpy = True
        return self.function(to_numpy(pixels) if self.takes_numpy else pixels)


def load_predictor(predictor: Any) -> Loaded:
    if hasattr(predictor, "get_inputs") and hasattr(predictor, "run"):
        return _onnx(predictor)
    if hasattr(predictor, "classes_"):
        return _scikit_learn(predictor)
    function = getattr(predictor, "predict", predictor)
    if not callable(function):
        raise ShakenError(
            f"A {type(predictor).__name__} is not a model. Pass a torch.nn.Module, a MODEL "
            "string, an ONNX session, a fitted scikit-learn classifier or a function."
        )
    return Loaded(Predictor(function, None))


def _onnx(session: Any) -> Loaded:
    feed = session.get_inputs()[0]
    fixed = [size if isinstance(size, int) else None for size in feed.shape]

    def run(pixels: np.ndarray) -> Any:
        if len(fixed) == 2:
            pixels = pixels.reshape(len(pixels), -1)
        if fixed[0] is None:
            return session.run(None, {feed.name: pixels})[0]
        # An export with a fixed batch size needs its last batch filled up.
        filled = np.resize(pixels, (-(-len(pixels) // fixed[0]), fixed[0], *pixels.shape[1:]))
        answers = [session.run(None, {feed.name: batch})[0] for batch in filled]
        return np.concatenate(answers)[: len(pixels)]

    preprocess = Preprocess(channels=fixed[1] if len(fixed) == 4 else None)
    if len(fixed) == 4 and fixed[2] and fixed[3]:
        preprocess = replace(preprocess, size=(fixed[2], fixed[3]))
    return Loaded(Predictor(run, True), preprocess)


def _scikit_learn(estimator: Any) -> Loaded:
    def run(pixels: np.ndarray) -> Any:
        rows = pixels.reshape(len(pixels), -1)
        if hasattr(estimator, "predict_proba"):
            return estimator.predict_proba(rows)
        return (estimator.predict(rows)[:, None] == estimator.classes_).astype(np.float32)

    classes = Classes.named([str(name) for name in estimator.classes_])
    return Loaded(Predictor(run, True), classes=classes, outputs="probabilities")
