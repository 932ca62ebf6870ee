"""How this folder was made, with `tests/` on the path. Never again.

Its audit and gates have sampler 1. Those in `pinned/` have sampler 2.
"""

import json
import os
import shutil
from pathlib import Path

from pinned import network, shapes

import shaken

os.chdir(Path(__file__).parent)
model = shaken.Classifier(network(), weights="../format-1/pinned/model").module
named = {"classes": ["bar", "cross", "dot", "ring"]}
known, new = shapes(1300, 1), shapes(60, 2)

shaken.train("linear", new, out="model", epochs=2)
audit = shaken.audit(model, new, out="audit", noise=["motion:3", "dropout:0.3"], draws=3, **named)
expected = {"pi": [result["pi"] for result in audit.results], "gates": {}}
for name, count in (("fitted", 1300), ("few", 300)):
    data = known[0][:count], known[1][:count]
    gate = shaken.calibrate(model, data, max_error=0.1, answer="best", sets=0.95, **named)
    gate.save(f"gate-{name}")
    expected["gates"][name] = gate(new[0]).to_arrow().to_pydict()
shaken.triage(gate, new[0], out="decisions.csv", spot_check=1)

mosaics = shaken.mosaic(known, out="mosaics", count=20, layout="scatter")
mapped = {"class_map": {"bar": "bar", "dot": "dot", "ring": "ring"}, "size": 12, **named}
shaken.predict(model, mosaics, out="scores.csv", views="auto", boxes="boxes.json", **mapped)
cuts = shaken.threshold("scores.csv", mosaics, out="thresholds")
expected["f1"] = shaken.label("scores.csv", rule="tuned", thresholds=cuts, truth=mosaics).to_dict()[
    "f1"
]
Path("expected.json").write_text(json.dumps(expected))
shutil.rmtree("audit/blocks")
for report in Path().glob("*/*report.html*"):
    report.unlink()
