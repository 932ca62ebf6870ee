"""How this folder was made, with commit 523fb5f's `src` and `tests/` on the path. Never again."""

import errno
import json
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
from PIL import Image
from pinned import UNFINISHED, columns, foreign, images_seen, network, shapes

import shaken


def interrupt(job, saved):
    """Run `job` on a disk that is full once a file like `saved` exists."""

    def sync(_):
        if any(Path().glob(saved)):
            raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch("os.fsync", sync), suppress(shaken.ShakenError):
        job()


def write_jpegs(folder, data):
    """Twelve times the model's input, so that they are decoded at a quarter of their size."""
    for row, (image, label) in enumerate(zip(*data, strict=True)):
        Path(folder, label).mkdir(parents=True, exist_ok=True)
        large = Image.fromarray(image).resize((144, 144), Image.Resampling.NEAREST)
        large.save(Path(folder, label, f"{row}.jpg"), quality=30, optimize=True)


os.chdir(Path(__file__).parent)
model = shaken.Classifier(network(), weights="../../format-1/pinned/model")
named = {"classes": model.classes}
expected = {"unfinished": {}}

gate = shaken.calibrate(
    model.module, shapes(300, 1), max_error=0.1, foreign=foreign(60, 1), **named
).save("gate-foreign")
expected["gate-foreign"] = gate.to_dict()
expected["foreign"] = columns(gate(np.concatenate([shapes(20, 2)[0], foreign(10, 2)])))

write_jpegs("jpegs", shapes(12, 2))
with TemporaryDirectory() as scratch:
    write_jpegs(f"{scratch}/known", shapes(150, 1))
    gate = shaken.calibrate(model.module, f"{scratch}/known", max_error=0.15, size=12, **named)
    expected["jpegs"] = columns(gate.save("gate-jpeg")("jpegs"))

Path("batches").mkdir()
gate = shaken.load("gate-foreign", model=model)
(monday, monday_labels), (tuesday, tuesday_labels) = shapes(60, 3), shapes(40, 4)
shaken.triage(gate, monday, out="batches/monday.csv", explain=True, spot_check=0.5)
queued = [row for row, each in enumerate(gate(monday, spot_check=0.5)) if each.spot_check]
lines = [f"{row},{monday_labels[row]}\n" for row in queued[1:]]
Path("batches/monday-reviewed.csv").write_text("".join(["image,label\n", *lines]))
with TemporaryDirectory() as scratch:
    queue = Path(scratch, "queue.json")
    shaken.triage(gate, tuesday - 10, out="batches/tuesday.csv", spot_check=1, tasks=queue)
    tasks = json.loads(queue.read_text())
for task in tasks:  # answered with the true labels, in the form of Label Studio's JSON export
    choice = {"choices": [tuesday_labels[int(task["data"]["image"])]]}
    task["annotations"] = [
        {"result": [task.pop("predictions")[0]["result"][0] | {"value": choice}]}
    ]
    del task["data"]["picture"]
Path("batches/tuesday-reviewed.json").write_text(json.dumps(tasks) + "\n")
expected["monitor"] = shaken.monitor(
    "gate-foreign",
    "batches/monday.csv",
    "batches/tuesday.csv",
    labels=["batches/monday-reviewed.csv", "batches/tuesday-reviewed.json"],
).to_dict()

Path("unfinished").mkdir()
seen = images_seen(model)
for name, saved in {
    "gate-trying": "/blocks/trying/*.safetensors",
    "gate-shaking": "/blocks/shaking/*.safetensors",
    "gate-certifying": "/blocks/certifying*/*.safetensors",
    "audit": "/blocks/*.safetensors",
    "decisions.csv": ".work/blocks/*.safetensors",
    "scores.csv": ".work/blocks/*.safetensors",
    "suspects.csv": ".work/blocks/fitting/*.safetensors",
}.items():
    job = partial(UNFINISHED[name], model)
    interrupt(partial(job, f"unfinished/{name}"), f"unfinished/{name}{saved}")
    with TemporaryDirectory() as scratch:
        shutil.copytree("unfinished", scratch, dirs_exist_ok=True)
        seen.clear()
        whole, all_passes = job(None), sum(seen)
        seen.clear()
        assert columns(job(f"{scratch}/{name}")) == columns(whole)
    expected["unfinished"][name] = {"spared": all_passes - sum(seen), "table": columns(whole)}

# Each phase only adds blocks, so the last one's folder stands for all three.
for name in ("gate-trying", "gate-shaking"):
    folder = Path("unfinished", name)
    blocks = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.safetensors"))
    for file in (*blocks, "shaken.json"):
        assert (folder / file).read_bytes() == Path("unfinished/gate-certifying", file).read_bytes()
    expected["unfinished"][name]["blocks"] = blocks
    shutil.rmtree(folder)

gate = UNFINISHED["gate-certifying"](model, None).save("gate-fitted")
expected["fitted"] = columns(gate(shapes(30, 2)[0]))

train = partial(shaken.train, "linear", shapes(60, 2), epochs=3)
interrupt(partial(train, out="unfinished/model"), "unfinished/model/checkpoint.safetensors")
with TemporaryDirectory() as scratch:
    expected["losses"] = train(out=scratch).to_dict()["losses"]

for path in [*Path().rglob("*report.html*"), *Path().rglob("*.lock")]:
    path.unlink()
for path in Path().rglob("shaken.json"):  # on one line, to keep the samples short
    path.write_text(json.dumps(json.loads(path.read_text())) + "\n")
Path("expected.json").write_text(json.dumps(expected) + "\n")
