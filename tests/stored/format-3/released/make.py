"""How this folder was made by the release of format 3, with `tests/` on the path. Never again."""

import http.client
import io
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch

from PIL import Image
from pinned import CLASSES, columns, network, shapes

import shaken

os.chdir(Path(__file__).parent)
WEIGHTS = "../../format-1/pinned/model"
model, expected = shaken.Classifier(network(), weights=WEIGHTS), {}


class Interrupted(Exception):
    pass


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def annotate(data, truth, out, most=1000, **options):
    asked = []

    def answers(names):
        if len(asked) >= most:
            raise Interrupted
        asked.extend(names)
        return [str(truth[int(Path(name).stem)]) for name in names]

    try:
        pool = shaken.annotate(data, out=out, model=model, answers=answers, **options)
        expected[out] = {"summary": pool.to_dict(), "table": columns(pool)}
    except Interrupted:
        expected[out] = {"asked": asked}


images, labels = shapes(400, 7)
annotate(images, labels, "pool-finished", max_error=0.15)
annotate(images, labels, "pool-unfinished", expected["pool-finished"]["summary"]["by_person"] - 15,
         max_error=0.15)  # fmt: skip
Path("photos").mkdir()
for at, image in enumerate(images[:8]):
    Path(f"photos/{at}.png").write_bytes(png(image))
annotate("photos", labels, "pool-sorted", max_error=0.15, folders="sorted")

shaken.calibrate(model, shapes(120, 1), max_error=0.2, group=list(range(60)) * 2, out="gate-groups")

# The model takes rings for dots and dots for rings, so that `learn` has to train it.
swapped = shaken.Classifier(network(), weights=WEIGHTS)
head = swapped.module[-1]
rows = [swapped.classes.index({"ring": "dot", "dot": "ring"}.get(c, c)) for c in swapped.classes]
head.weight.data, head.bias.data = head.weight.data[rows], head.bias.data[rows]
weak = shaken.calibrate(swapped, shapes(60, 1), max_error=0.2, passes=1, out="gate-weak")
images, labels = shapes(130, 3)
decisions = shaken.triage(weak, images, out="decisions.csv", spot_check=1)
learnt = shaken.learn(weak, decisions, labels=dict(enumerate(labels)), out="gate-learnt")
expected["gate-learnt"] = {
    "summary": {key: learnt.to_dict()[key] for key in ("learnt", "coverage", "certifying_images")},
    "decisions": columns(learnt(shapes(30, 2)[0])),
}

shaken.calibrate(model, shapes(300, 1), max_error=0.05, passes=1, out="gate-served")
command = [sys.executable, "-m", "shaken", "serve", "gate-served", "--log", "log", "--port", "0"]
options = ["--model", "pinned:network", "--weights", WEIGHTS, "--spot-check", "0.5"]
with subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True) as service:
    port = next(filter(None, (re.search(r"http://.*?:(\d+)/", s) for s in service.stderr)))[1]

    def ask(path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", int(port))) as connection:
            connection.request("GET" if body is None else "POST", path, body)
            return json.loads(connection.getresponse().read())

    sent = zip(*shapes(100, 4), strict=True)
    truth = {ask("/decide", png(image))["picture"]: label for image, label in sent}
    shown = ask("/queue?reviewer=one")["images"][:-5]
    verdicts = [
        {"image": each["image"], "picture": each["picture"], "label": truth[each["picture"]]}
        for each in shown
    ]
    ask("/verdicts", json.dumps(verdicts))
    expected["queue"] = {key: ask("/queue?reviewer=one")[key] for key in ("done", "left")}
    service.terminate()
found = shaken.monitor("gate-served", "log").to_dict()
expected["log"] = {key: found[key] for key in ("status", "spot_checks", "errors", "unanswered")}

# Stopped just before its end, with enough images to fit a score.
asked = {"max_error": 0.05, "passes": 1}
expected["gate-unfinished"] = shaken.calibrate(model, shapes(1300, 1), **asked).to_dict()["aurc"]
with suppress(Interrupted), patch("shaken._gate.calibrate.stored_gate", side_effect=Interrupted):
    shaken.calibrate(model, shapes(1300, 1), out="gate-unfinished", **asked)

assert set(labels) == set(CLASSES)
Path("expected.json").write_text(json.dumps(expected))
for finished in ("gate-weak", "gate-groups", "gate-served"):
    shutil.rmtree(f"{finished}/blocks")
for shown in (*Path().glob("gate*/*report.html*"), *Path().glob("gate*/pictures.parquet")):
    shown.unlink()
