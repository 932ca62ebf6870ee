"""The OOD detector against foreign images with the size, colour and background of a gate's own."""

import io

import numpy as np
import pyarrow.parquet as pq
import torch
from common import start
from PIL import Image
from pytorch_ood.detector import KNN, Mahalanobis

import shaken
from shaken._engine.engine import Cell
from shaken._engine.runner import Runner
from shaken._engine.task import Reducer
from shaken._gate.gate import live_gate

study = start(__file__, __doc__)
TRAINING, KNOWN, FRESH, FOREIGN = study.pick(
    (64, 150, 40, 20), (4000, 1500, 1000, 300), (4000, 3000, 3000, 2000)
)
SOURCES = {"digits": "mnist", "objects": "cifar10", "signs": "signs", "cells": "blood"}
KINDS = (*SOURCES, "objects on black", "signs on black", "cells on black")


def grey(kind, count):
    """Images of 28 pixels a side, and their labels."""
    name, _, ground = kind.partition(" on ")
    if name in ("digits", "objects"):
        images, labels = study.pictures(SOURCES[name], count)
    else:
        files = sorted((study.data / SOURCES[name]).glob("*.parquet"))
        table = pq.read_table(files[0]).slice(0, count).to_pydict()  # the signs' test set is first
        images = [Image.open(io.BytesIO(cell["bytes"])) for cell in table["image"]]
        labels = np.array(table["label"])
    pixels = np.stack([image.convert("L").resize((28, 28)) for image in images])
    if ground:  # ellipses, about as large as a digit
        rows, columns = np.mgrid[-13.5:14, -13.5:14]
        high, wide = np.random.default_rng(0).uniform(6, 14, (2, len(pixels), 1, 1))
        pixels *= (rows / high) ** 2 + (columns / wide) ** 2 < 1
    return pixels, labels


class Features(Reducer):
    """What the head receives."""

    settings = ()

    def __call__(self, engine, block, saved):
        saved["features"] = engine.inspect(block, Cell(), ["features"])["features"].cpu().numpy()
        yield 1.0

    def read(self, saved):
        return torch.from_numpy(saved["features"])


def features(gate, images):
    return (
        Runner(live_gate(gate).runner.engine)
        .run("", live_gate(gate).runner.open(images), Features())
        .found
    )


def detectors(own, architecture, limit):
    """Each rival is fitted on the gate's fitting images, and turns away as many ordinary ones."""
    images, labels = grey(own, TRAINING + KNOWN + FRESH)
    training, known, fresh = np.split(np.arange(len(labels)), [TRAINING, TRAINING + KNOWN])
    model = shaken.train(
        architecture,
        (images[training], labels[training]),
        out=study.work(f"foreign-{own.replace(' ', '-')}-{architecture}"),
        epochs=study.pick(1, 20 if architecture == "linear" else 2, 20),
        mirror=False,
    )
    asked = {"max_error": limit, "score": "max-softmax", "fit_share": 0.4}
    gate = shaken.calibrate(model, (images[known], labels[known]), **asked)
    gate.on_drift = "warn"  # or the drift test would stop each whole batch of foreign images
    fitting = known[gate.to_pandas().part == "fitting"]
    classes = torch.from_numpy(np.unique(labels[fitting], return_inverse=True)[1])
    rivals = [Mahalanobis(None), KNN(None, k=1 + len(fitting) // 200)]
    rivals = [rival.fit_features(features(gate, images[fitting]), classes) for rival in rivals]

    def rated(some):
        decided, found = gate(some), features(gate, some)
        sure = decided.p_correct >= (gate.to_dict()["least_p_correct"] or 2)
        return decided, sure, [rival.predict_features(found).numpy() for rival in rivals]

    results = {"its own": rated(images[fresh])}
    results |= {kind: rated(grey(kind, FOREIGN)[0]) for kind in KINDS if kind != own}
    decided, _, scores = results["its own"]
    cuts = np.quantile(scores, 1 - decided.reason.count("foreign") / len(fresh), 1)
    rows = []
    for kind, (decided, sure, scores) in results.items():
        through = [sure & (each <= cut) for each, cut in zip(scores, cuts, strict=True)]
        rows.append([kind, *map(np.mean, (sure, decided.accepted, *through))])
    study.table(
        f"{architecture} on {own}, at a limit of {limit:.0%}: the share accepted",
        ["images", "no detector", "shaken", "Mahalanobis", "KNN"],
        rows,
    )


GATES = {
    "cells-on-black": ("cells on black", "cct-2", 0.25),
    "objects": ("objects", "cct-2", 0.4),
    "digits": ("digits", "cct-2", 0.02),
    "digits-linear": ("digits", "linear", 0.05),
}
for part, gate in GATES.items():
    if study.wants(part):
        detectors(*gate)
