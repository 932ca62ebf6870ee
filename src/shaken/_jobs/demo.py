"""All three jobs on scikit-learn's digits, offline."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import Struct

from shaken._errors import ShakenWarning
from shaken._jobs.auditing.audit import audit
from shaken._jobs.gating.calibrate import calibrate
from shaken._jobs.labelling.label import LabelSets, label
from shaken._jobs.labelling.mosaic import mosaic
from shaken._jobs.labelling.predict import predict
from shaken._jobs.labelling.scores import Scores
from shaken._jobs.labelling.threshold import Thresholds, threshold
from shaken._jobs.result import Result
from shaken._jobs.stored import report
from shaken._jobs.training.train import train
from shaken._progress import say
from shaken._store.contents import REPORT
from shaken._store.files import Json, Location, replacing
from shaken._store.manifest import Manifest, claim, write_manifest

_TRAINING_IMAGES = 500


class _NoOptions(Struct, frozen=True):
    pass


class _DemoManifest(Manifest[_NoOptions], frozen=True, kw_only=True, tag="demo"):
    pass


@dataclass(repr=False)
class Demo:
    """The result of `shaken.demo`."""

    report: Path
    results: dict[str, Result]

    def to_dict(self) -> Json:
        return {name: result.to_dict() for name, result in self.results.items()} | {
            "report": str(self.report)
        }

    def __repr__(self) -> str:
        return "\n\n".join([*map(repr, self.results.values()), f"Open {self.report} in a browser."])


def demo(*, out: Location = "shaken-demo", progress: bool = True) -> Demo:
    """Train a small model, audit it, gate it and label mosaics, all into the folder `out`."""
    folder = Path(out)
    with (
        claim(folder, _DemoManifest, _NoOptions()),
        warnings.catch_warnings(action="ignore", category=ShakenWarning),
    ):
        write_manifest(folder, _DemoManifest(identity=_NoOptions()))
        data = folder / "digits.npz"
        training = _digits(data)
        say("Training a small transformer on 500 digits.", progress)
        model = train(
            "cct-2", training, out=folder / "cct-2", epochs=12, batch_size=64, progress=False
        )
        say("Auditing it on 1,297 others.", progress)
        audited = audit(model, data, out=folder / "audit", dtype="fp32", progress=False)
        say("Calibrating a gate.", progress)
        gate = calibrate(
            model, data, out=folder / "gate", max_error=0.02, answer="best", progress=False
        )
        say("Naming the digits in mosaics.", progress)
        cuts, sets = _label_mosaics(model, data, folder)
        page = report(audited, gate, cuts, out=folder / REPORT)
        write_manifest(folder, _DemoManifest(identity=_NoOptions(), finished=True))
    return Demo(page, {"audit": audited, "gate": gate, "thresholds": cuts, "label": sets})


def _digits(others: Path) -> tuple[np.ndarray, np.ndarray]:
    """Those to train on. The others go into a file."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order] / 16).astype(np.float32), digits.target[order]
    with replacing(others) as scratch, scratch.open("wb") as file:
        np.savez(file, images=images[_TRAINING_IMAGES:], labels=labels[_TRAINING_IMAGES:])
    return images[:_TRAINING_IMAGES], labels[:_TRAINING_IMAGES]


def _label_mosaics(model: object, data: Path, folder: Path) -> tuple[Thresholds, LabelSets]:
    def scored(part: int) -> tuple[Scores, Path]:
        where = folder / f"mosaics-{part}"
        mosaic(data, out=where, count=100, part=f"{part}/2", seed=part, progress=False)
        table = f"{where}.csv"
        return predict(model, where, out=table, views=64, dtype="fp32", progress=False), where

    cuts = threshold(*scored(1), out=folder / "thresholds")
    scores, truth = scored(2)
    return cuts, label(
        scores, rule="tuned", thresholds=cuts, truth=truth, out=folder / "labels.csv"
    )
