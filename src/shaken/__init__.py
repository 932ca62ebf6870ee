"""Know when to trust an image classifier, with a guarantee on its errors."""

from importlib import import_module
from typing import TYPE_CHECKING

from shaken._errors import ShakenError, ShakenWarning

if TYPE_CHECKING:
    from shaken import stats
    from shaken._annotate.annotate import annotate
    from shaken._annotate.result import Annotation
    from shaken._audit.audit import audit
    from shaken._audit.result import Audit, Comparison, compare
    from shaken._audit.suspects import Suspects, suspects
    from shaken._demo import Demo, demo
    from shaken._engine.allocator import tune_allocator
    from shaken._engine.noise.kinds import PixelNoise, ViewNoise, WeightNoise
    from shaken._gate.calibrate import calibrate
    from shaken._gate.decisions import Decision, Decisions
    from shaken._gate.drift import Drift
    from shaken._gate.export.export import ExportedGate, export
    from shaken._gate.gate import Gate, recalibrate
    from shaken._gate.learn.learn import learn
    from shaken._gate.monitor.monitor import Monitoring, monitor
    from shaken._gate.triage import triage
    from shaken._load import load, report
    from shaken._models.classifier import Classifier
    from shaken._models.preprocess import Window
    from shaken._multilabel.label import LabelSets, label
    from shaken._multilabel.mosaic import Mosaics, mosaic
    from shaken._multilabel.predict import predict
    from shaken._multilabel.scores import Scores
    from shaken._multilabel.threshold import Thresholds, threshold
    from shaken._review.service.serve import serve
    from shaken._train.train import Trained, train
    from shaken.stats import certify, knee

__all__ = [
    "Annotation", "Audit", "Classifier", "Comparison", "Decision", "Decisions", "Demo", "Drift",
    "ExportedGate", "Gate", "LabelSets", "Monitoring", "Mosaics", "PixelNoise", "Scores",
    "ShakenError", "ShakenWarning", "Suspects", "Thresholds", "Trained", "ViewNoise", "WeightNoise",
    "Window", "annotate", "audit", "calibrate", "certify", "compare", "demo", "export", "knee",
    "label", "learn", "load", "monitor", "mosaic", "predict", "recalibrate", "report", "serve",
    "stats", "suspects", "threshold", "train", "triage", "tune_allocator",
]  # fmt: skip

# Imported on first use, so that jobs which only read tables never load torch.
_HOMES = {
    "_annotate.annotate": ["annotate"],
    "_annotate.result": ["Annotation"],
    "_engine.allocator": ["tune_allocator"],
    "_audit.audit": ["audit"],
    "_audit.result": ["Audit", "Comparison", "compare"],
    "_demo": ["Demo", "demo"],
    "_gate.export.export": ["ExportedGate", "export"],
    "_gate.calibrate": ["calibrate"],
    "_gate.decisions": ["Decision", "Decisions"],
    "_gate.gate": ["Gate", "recalibrate"],
    "_gate.monitor.monitor": ["Monitoring", "monitor"],
    "_gate.triage": ["triage"],
    "_multilabel.label": ["LabelSets", "label"],
    "_multilabel.mosaic": ["Mosaics", "mosaic"],
    "_multilabel.predict": ["predict"],
    "_multilabel.scores": ["Scores"],
    "_multilabel.threshold": ["Thresholds", "threshold"],
    "_gate.learn.learn": ["learn"],
    "_review.service.serve": ["serve"],
    "_load": ["load", "report"],
    "_audit.suspects": ["Suspects", "suspects"],
    "_train.train": ["Trained", "train"],
    "_models.classifier": ["Classifier"],
    "_models.preprocess": ["Window"],
    "_engine.noise.kinds": ["PixelNoise", "ViewNoise", "WeightNoise"],
    "stats": ["certify", "knee"],
    "_gate.drift": ["Drift"],
}

if not TYPE_CHECKING:  # so that a type checker still catches a misspelt name

    def __getattr__(name: str) -> object:
        if name == "stats":
            return import_module("shaken.stats")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"shaken.{home}"), name)
        raise AttributeError(f"module 'shaken' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
