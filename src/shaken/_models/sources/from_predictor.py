"""Predictors that aren't modules: ONNX sessions, scikit-learn models and plain functions."""

from typing import Any

import numpy as np

from shaken._data.classes import Classes
from shaken._errors import ShakenError
from shaken._models.sources.from_onnx import load_session
from shaken._models.sources.loaded import Loaded
from shaken._models.sources.predictor import Predictor


def load_predictor(predictor: Any) -> Loaded:
    if hasattr(predictor, "get_inputs") and hasattr(predictor, "run"):
        return load_session(predictor)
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
    return Loaded(Predictor(run, True), classes=classes, outputs="probabilities")
