"""All three jobs on scikit-learn's digits, offline."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shaken._errors import ShakenWarning
from shaken._jobs.auditing.audit import audit
from shaken._jobs.gating.calibrate import calibrate
from shaken._jobs.labelling.label import label
from shaken._jobs.labelling.mosaic import mosaic
from shaken._jobs.labelling.predict import predict
from shaken._jobs.labelling.threshold import threshold
from shaken._jobs.result import REPORT, Result
from shaken._jobs.stored import report
from shaken._jobs.training.train import train
from shaken._progress import say
from shaken._store.files import Json, Location, replacing
from shaken._store.manifest import claim, write_manifest

_TRAINING_IMAGES = 500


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
    from sklearn.datasets import load_digits

    folder, digits = Path(out), load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order] / 16).astype(np.float32), digits.target[order]
    with (
        claim(folder, "demo", {}),
        warnings.catch_warnings(action="ignore", category=ShakenWarning),
    ):
        write_manifest(folder, "demo", {}, {}, finished=False)
        data = folder / "digits.npz"
        with replacing(data) as scratch, scratch.open("wb") as file:
            np.savez(file, images=images[_TRAINING_IMAGES:], labels=labels[_TRAINING_IMAGES:])

        say("Training a small transformer on 500 digits.", progress)
        training = images[:_TRAINING_IMAGES], labels[:_TRAINING_IMAGES]
        model = train(
            "cct-2", training, out=folder / "cct-2", epochs=12, batch_size=64, progress=False
        )
        say("Auditing it on 1,297 others.", progress)
        audited = audit(model, data, out=folder / "audit", dtype="fp32", progress=False)
        say("Calibrating a gate.", progress)
        gate = calibrate(
            model,
            data,
            out=folder / "gate",
            max_error=0.02,
            noise=["weights-relative", "views"],
            progress=False,
        )
        say("Naming the digits in mosaics.", progress)
        known, new = (
            mosaic(
                data,
                out=folder / f"mosaics-{part}",
                count=100,
                part=f"{part}/2",
                seed=part,
                progress=False,
            )
            for part in (1, 2)
        )
        scores = [
            predict(model, each, out=f"{each.folder}.csv", views=64, dtype="fp32", progress=False)
            for each in (known, new)
        ]
        cuts = threshold(scores[0], known, out=folder / "thresholds")
        sets = label(scores[1], rule="tuned", thresholds=cuts, truth=new, out=folder / "labels.csv")
        page = report(audited, gate, cuts, out=folder / REPORT)
        write_manifest(folder, "demo", {}, {}, finished=True)
    return Demo(page, {"audit": audited, "gate": gate, "thresholds": cuts, "label": sets})
