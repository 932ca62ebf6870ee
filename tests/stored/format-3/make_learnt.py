"""How `gate-learnt` was made, on a processor without VNNI, with `tests/` on the path."""

import json
import os
from pathlib import Path

from pinned import network, shapes

import shaken

os.chdir(Path(__file__).parent)
model = shaken.Classifier(network(), weights="../format-1/pinned/model")
first = shaken.calibrate(model, shapes(60, 1), max_error=0.3, dtype="int8", passes=1)
images, labels = shapes(20, 3)
decisions = shaken.triage(first, images, spot_check=1)
gate = shaken.learn(first, decisions, labels=dict(enumerate(labels)), out="gate-learnt")
Path("expected-learnt.json").write_text(json.dumps(gate(shapes(60, 2)[0]).p_correct.tolist()))
for shown in (*Path().glob("*/*report.html*"), *Path().glob("*/pictures.parquet")):
    shown.unlink()
