"""What a gate loses in int8, and whether its exported file decides as it does."""

import numpy as np
from common import start

import shaken
from shaken._engine.blocks import read_block
from shaken._engine.onnx_graphs import open_session
from shaken._gate.gate import live_gate

study = start(__file__, __doc__)


def same_in_the_file(name, gate, images, decisions):
    if not gate.certified:
        return None
    file, runner = study.work(f"{name}.onnx"), live_gate(gate).runner
    shaken.export(gate, out=file)
    session, same = open_session(file), []
    for rows in np.array_split(np.arange(len(images)), len(images) // 32):
        preprocess = runner.engine.probed.preprocess
        block = read_block(
            runner.open(images[rows]), range(len(rows)), preprocess, views=False, strict=True
        )
        label, _, accepted = session.run(None, {"image": np.stack(block.fitted)})
        same_label = np.array(gate.classes)[label] == np.array(decisions.label)[rows]
        same += list(same_label & (accepted == decisions.accepted[rows]))
    return float(np.mean(same))


def compare(name, model, images, labels, limit):
    known, rows = len(labels) // 2, []
    for dtype in ("fp32", "int8"):
        gate = study.finished(f"{name}-{dtype}") or shaken.calibrate(
            model,
            (images[:known], labels[:known]),
            out=study.work(f"{name}-{dtype}"),
            max_error=study.pick(0.95, limit, limit),
            dtype=dtype,
        )
        decisions = shaken.triage(gate, (images[known:], labels[known:]), on_drift="warn")
        found, cost = decisions.to_dict(), gate.to_dict()["quantisation"] or {}
        same = same_in_the_file(f"{name}-{dtype}", gate, images[known:], decisions)
        figures = (found[key] for key in ("accuracy", "coverage", "error"))
        rows.append([dtype, *figures, cost.get("changed_answers"), same])
    header = ["dtype", "accuracy", "coverage", "error", "answers changed", "the same in the file"]
    study.table(f"{name} at {limit:.0%}", header, rows)


if study.wants("blood"):
    model, images, labels = study.blood()
    count = study.pick(128, 4000, None)
    compare("blood", model, images[:count], labels[:count], 0.03)
if study.wants("cifar10") and study.size != "tiny":
    pictures, labels = study.pictures("cifar10", study.pick(0, 6000, None))
    compare("cifar10", study.cct(), np.stack(pictures), labels, 0.05)
