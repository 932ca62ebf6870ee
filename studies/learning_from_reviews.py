"""A gate that learns from its reviews, beside the fixed gate and a fixed softmax threshold."""

import time

import numpy as np
from common import RESNET18, start
from PIL import ImageFilter

import shaken

study = start(__file__, __doc__)


def gate_at(name, make):
    return study.finished(name) or make(study.work(name))


def follow(name, model, known, batches, learns_after, spot_check=None, **asked):
    """True labels stand in for the reviewers, who see only what the gate asks about."""

    def calibrated(out, **more):
        return shaken.calibrate(model, known, out=out, **asked | more)

    fixed = gate_at(f"{name}-0", calibrated)
    plain = gate_at(
        f"{name}-softmax", lambda out: calibrated(out, score="max-softmax", answer="model")
    )
    gate, decided, reviews, rows = shaken.recalibrate(fixed), [], [], []
    for number, (images, labels) in enumerate(batches, 1):
        queue = study.work(f"{name}-queue.html") if spot_check is None else None
        found = shaken.triage(gate, (images, labels), spot_check=spot_check, report=queue)
        decided.append(found)
        reviews.append({at: labels[at] for at, why in enumerate(found["asked"]) if why})
        # A softmax threshold knows nothing of drift, and has no detector.
        softmax = shaken.triage(plain, (images, labels), on_drift="warn")
        passes = softmax.p_correct >= (plain.to_dict()["least_p_correct"] or np.inf)
        wrong = np.array(softmax.label) != np.array(plain.classes)[targets(plain, labels)]
        runs = found.to_dict(), shaken.triage(fixed, (images, labels)).to_dict()
        row = [number, *(run[key] for run in runs for key in ("coverage", "error"))]
        row += [passes.mean(), wrong[passes].mean() if passes.any() else None, len(reviews[-1]), ""]
        if learns_after(number):
            started = time.process_time()
            new = gate_at(
                f"{name}-{number}",
                lambda out, gate=gate: shaken.learn(
                    gate, decided, labels=reviews, out=out, data=known
                ),
            )
            learnt = new.to_dict()["learnt"]
            row[-1] = "keeps the old" if learnt["keep_old"] else learnt["refitted"]
            print(row, learnt, f"{time.process_time() - started:.0f} core-s", flush=True)
            if not learnt["keep_old"]:
                gate = new
                decided.clear()
                reviews.clear()
        rows.append(row)
    header = ["batch", "learning", "its error", "fixed", "its error", "softmax", "its error"]
    study.table(name, [*header, "reviews", "then refits"], rows)


def targets(gate, labels):
    return labels if labels.dtype.kind == "i" else [gate.classes.index(each) for each in labels]


def blood():
    trained, known, size, weeks = study.pick((60, 100, 100, 2), *[(400, 1000, 1400, 4)] * 2)
    images, labels = study.in_file_order("blood/*.parquet", trained + known + weeks * size)
    model = study.finished("blood-400") or shaken.train(
        study.pretrained(RESNET18),
        (images[:trained], labels[:trained]),
        out=study.work("blood-400"),
        size=study.pick(32, 64, 64),
        epochs=study.pick(1, None, None),
    )
    if study.size == "tiny":
        labels = np.where(np.isin(labels, model.classes), labels, model.classes[0])
    ends = trained + known + size * np.arange(weeks)
    parts = list(
        zip(np.split(images, [trained, *ends]), np.split(labels, [trained, *ends]), strict=True)
    )
    limit = study.pick(0.9, 0.03, 0.03)
    follow("blood", model, parts[1], parts[2:], lambda week: week < weeks, max_error=limit)


def month():
    """The camera loses its focus on day 16. The team learns on every seventh day."""
    known, size, days = study.pick((100, 10, 8), (2500, 250, 30), (2500, 250, 30))
    pictures, labels = study.pictures("cifar10", known + days * size)
    changed = known + 15 * size
    pictures[changed:] = [each.filter(ImageFilter.GaussianBlur(1)) for each in pictures[changed:]]
    images = np.stack(list(map(np.asarray, pictures)))
    ends = known + size * np.arange(days)
    first, *batches = zip(np.split(images, ends), np.split(labels, ends), strict=True)
    asked = {"max_error": study.pick(0.9, 0.05, 0.05), "answer": "best", "spot_check": 0.1}
    follow("month", study.cct(), first, batches, lambda day: day % 7 == 0, **asked)


for part in (blood, month):
    if study.wants(part.__name__):
        part()
