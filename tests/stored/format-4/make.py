"""How this folder was made, with `tests/` on the path. Never again."""

import json
import os
import shutil
from pathlib import Path

from pinned import columns, in_parts, network, shapes

import shaken

os.chdir(Path(__file__).parent)
model = shaken.Classifier(network(), weights="../format-1/pinned/model")
GROUP = r"regex:(part-\d+)_"

in_parts("known", range(60))
shaken.train("linear", "known", out="model", epochs=2, hold_out=0.5, group=GROUP)
shaken.predict("model", "known", out="scores.csv")
gate = shaken.calibrate(model, "known", max_error=0.3, passes=1, group=GROUP)
reviews = in_parts("new", range(50, 100))
decisions = shaken.triage(gate, "new", labels="none", spot_check=1)
learnt = shaken.learn(gate, decisions, labels=reviews, out="gate-learnt")

images, labels = shapes(200, 2)
skipped = [None if at < 60 else label for at, label in enumerate(labels)]
shaken.audit(model, (images, skipped), out="audit", noise="blur:1", fail_if="clean_accuracy<0.8")

expected = {"learnt": learnt.to_dict()["learnt"], "decisions": columns(learnt(images[:30]))}
Path("expected.json").write_text(json.dumps(expected))
for folder in ("known", "new", *Path().glob("*/blocks")):
    shutil.rmtree(folder)
for shown in (*Path().glob("*/*report.html*"), *Path().glob("*/pictures.parquet")):
    shown.unlink()
