"""How this folder was made, with commit 7abb1d1's `src` and `tests/` on the path. Never again."""

import errno
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from pinned import AUDIT, GATES, interface, network, shapes

import shaken


def interrupted(job, writes):
    """Run `job` on a disk that is full after so many writes."""
    failures = [None] * writes + [OSError(errno.ENOSPC, "No space left on device")]
    with mock.patch("os.fsync", side_effect=failures), suppress(shaken.ShakenError):
        job()


os.chdir(Path(__file__).parent)
torch.manual_seed(0)
shaken.train(network(), shapes(1200, 0), out="model", epochs=6, learning_rate=0.01)
model = shaken.Classifier(network(), weights="model")
known, new = shapes(800, 1), shapes(300, 2)

expected = {"interface": interface(), "gates": {}}
for name, options in GATES.items():
    gate = shaken.calibrate(model, known, max_error=0.1, **options).save(f"gate-{name}")
    decisions = shaken.triage(gate, new)
    expected["gates"][name] = {
        "summary": decisions.to_dict(),
        "label": decisions.label,
        "p_correct": decisions.p_correct.round(6).tolist(),
        "accepted": decisions.accepted.astype(int).tolist(),
        "passes": decisions.passes.tolist(),
    }
audit = shaken.audit(model, new, **AUDIT).save("audit")
other = shaken.audit(model, new, like=audit, seed=1)
expected["audit"], expected["compare"] = audit.to_dict(), shaken.compare(audit, other).to_dict()
expected["unlabelled"] = shaken.audit(model, new[0], noise="pixels:0.1", draws=3).to_dict()
mosaics = shaken.mosaic(known, out="mosaics", count=150, layout="scatter")
scores = shaken.predict(model, mosaics, views=12)
cuts = shaken.threshold(scores, mosaics)
expected["mosaic"], expected["predict"] = mosaics.to_dict(), scores.to_dict()
expected["threshold"] = cuts.to_dict()
expected["guarantee"] = shaken.threshold(scores, mosaics, min_recall=0.6).to_dict()["tuned"]
expected["label"] = shaken.label(
    scores, rule="tuned", thresholds=cuts, truth=mosaics, adapt=True
).to_dict()
shutil.rmtree("mosaics")

early = shaken.load("gate-early-stopping", model=model)
interrupted(lambda: shaken.audit(model, new, out="unfinished/audit", **AUDIT), 2)
interrupted(lambda: shaken.triage(early, new, out="unfinished/decisions.csv"), 2)
interrupted(lambda: shaken.predict(model, new, out="unfinished/scores.csv", views=3), 2)
interrupted(
    lambda: shaken.calibrate(model, known, out="unfinished/gate", max_error=0.1, **GATES["views"]),
    7,
)
interrupted(lambda: shaken.train("linear", new, out="unfinished/model", epochs=4), 3)

for path in [*Path().rglob("report.html"), *Path().rglob(".lock")]:
    path.unlink()
for path in Path().rglob("shaken.json"):  # on one line, to keep the samples short
    path.write_text(json.dumps(json.loads(path.read_text())) + "\n")
Path("expected.json").write_text(json.dumps(expected) + "\n")
