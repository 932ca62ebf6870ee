"""How this folder was made, with `tests/` on the path. Never again."""

import json
import os
import shutil
from pathlib import Path

from pinned import columns, network, shapes

import shaken

os.chdir(Path(__file__).parent)
model = shaken.Classifier(network(), weights="../format-1/pinned/model")
images, labels = shapes(400, 1)
new = shapes(60, 2)

shaken.train("linear", (images, labels), out="model", epochs=2, hold_out=0.5)
shaken.calibrate("model", (images, labels), max_error=0.5, passes=1).save("gate-held-out")
skipped = [None if at < 4 else label for at, label in enumerate(labels)]
gate = shaken.calibrate(model, (images, skipped), max_error=0.1, answer="best")
gate.save("gate")
decisions = shaken.triage(gate, new[0], out="decisions.csv", spot_check=1)
audit = shaken.audit(model, new, out="audit", noise="blur:1")
expected = {
    "decisions": columns(decisions),
    "coverage": gate.coverage,
    "pi": audit.results[0]["pi"],
}
Path("expected.json").write_text(json.dumps(expected))
shutil.rmtree("audit/blocks")
for shown in (*Path().glob("*/*report.html*"), *Path().glob("*/pictures.parquet")):
    shown.unlink()
