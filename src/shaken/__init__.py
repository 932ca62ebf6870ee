"""Know when to trust an image classifier: shake it and count the votes."""

from importlib import import_module
from typing import TYPE_CHECKING

from shaken._errors import ShakenError, ShakenWarning

if TYPE_CHECKING:
    from shaken._engine.allocator import tune_allocator
    from shaken._jobs.auditing.audit import audit
    from shaken._jobs.auditing.compare import Comparison, compare
    from shaken._jobs.auditing.result import Audit
    from shaken._jobs.demo import Demo, demo
    from shaken._jobs.gating.calibrate import calibrate
    from shaken._jobs.gating.decisions import Decision, Decisions
    from shaken._jobs.gating.gate import Gate
    from shaken._jobs.gating.monitor import Monitoring, monitor
    from shaken._jobs.gating.recalibrate import recalibrate
    from shaken._jobs.gating.triage import triage
    from shaken._jobs.labelling.label import LabelSets, label
    from shaken._jobs.labelling.mosaic import Mosaics, mosaic
    from shaken._jobs.labelling.predict import predict
    from shaken._jobs.labelling.scores import Scores
    from shaken._jobs.labelling.threshold import Thresholds, threshold
    from shaken._jobs.stored import load, report
    from shaken._jobs.suspects import Suspects, suspects
    from shaken._jobs.training.train import train
    from shaken._jobs.training.trained import Trained
    from shaken._models.classifier import Classifier
    from shaken._models.preprocess import Window
    from shaken._noise.kinds import PixelNoise, ViewNoise, WeightNoise
    from shaken._stats.knee import knee
    from shaken._store.gate import Drift

__all__ = [
    "Audit", "Classifier", "Comparison", "Decision", "Decisions", "Demo", "Drift", "Gate",
    "LabelSets", "Monitoring", "Mosaics", "PixelNoise", "Scores", "ShakenError", "ShakenWarning",
    "Suspects", "Thresholds", "Trained", "ViewNoise", "WeightNoise", "Window", "audit", "calibrate",
    "compare", "demo", "knee", "label", "load", "monitor", "mosaic", "predict", "recalibrate",
    "report", "suspects", "threshold", "train", "triage", "tune_allocator",
]  # fmt: skip

# Imported on first use, so that jobs which only read tables never load torch.
_HOMES = {
    "_engine.allocator": ["tune_allocator"],
    "_jobs.auditing.audit": ["audit"],
    "_jobs.auditing.compare": ["Comparison", "compare"],
    "_jobs.auditing.result": ["Audit"],
    "_jobs.demo": ["Demo", "demo"],
    "_jobs.gating.calibrate": ["calibrate"],
    "_jobs.gating.decisions": ["Decision", "Decisions"],
    "_jobs.gating.gate": ["Gate"],
    "_jobs.gating.monitor": ["Monitoring", "monitor"],
    "_jobs.gating.recalibrate": ["recalibrate"],
    "_jobs.gating.triage": ["triage"],
    "_jobs.labelling.label": ["LabelSets", "label"],
    "_jobs.labelling.mosaic": ["Mosaics", "mosaic"],
    "_jobs.labelling.predict": ["predict"],
    "_jobs.labelling.scores": ["Scores"],
    "_jobs.labelling.threshold": ["Thresholds", "threshold"],
    "_jobs.stored": ["load", "report"],
    "_jobs.suspects": ["Suspects", "suspects"],
    "_jobs.training.train": ["train"],
    "_jobs.training.trained": ["Trained"],
    "_models.classifier": ["Classifier"],
    "_models.preprocess": ["Window"],
    "_noise.kinds": ["PixelNoise", "ViewNoise", "WeightNoise"],
    "_stats.knee": ["knee"],
    "_store.gate": ["Drift"],
}

if not TYPE_CHECKING:  # so that a type checker still catches a misspelt name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"shaken.{home}"), name)
        raise AttributeError(f"module 'shaken' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
