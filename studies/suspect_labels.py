"""How well planted label errors are found, beside one plain pass and cleanlab's rankings."""

import numpy as np
from cleanlab.rank import get_label_quality_scores
from common import bootstrap, start
from sklearn.metrics import average_precision_score

import shaken

study = start(__file__, __doc__)
images, true = study.pictures("cifar10", study.pick(100, 4000, None))
LOOKALIKES = np.array([8, 9, 4, 5, 7, 3, 2, 4, 0, 1])  # plane and ship, cat and dog, and so on


def compare(title, model):
    random, rows = np.random.default_rng(0), []
    chances = shaken.predict(model, images, dtype="fp32").values.astype(float)
    wrong = random.random(len(true)) < 0.05
    anything = (true + random.integers(1, 10, len(true))) % 10
    for kind, others in (("any class", anything), ("a lookalike", LOOKALIKES[true])):
        labels = np.where(wrong, others, true)
        found = shaken.suspects(model, (images, labels), dtype="fp32").to_pandas()
        ours = found.suspicion.to_numpy()[np.argsort(found.image.astype(int))]
        shortlists = [-chances[np.arange(len(labels)), labels]] + [
            -get_label_quality_scores(labels, chances, method=method)
            for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
        ]
        areas = [average_precision_score(wrong, scores) for scores in (*shortlists, ours)]
        best = shortlists[np.argmax(areas[:-1])]

        def gain(some, ours=ours, best=best):
            pair = (average_precision_score(wrong[some], each[some]) for each in (ours, best))
            return np.subtract(*pair)

        rows.append([kind, *areas, bootstrap(gain, len(true), repeats=study.pick(3, 300, 300))])
    header = ["errors", "one pass", "self-confidence", "margin", "weighted entropy", "shaken"]
    study.table(f"{title}: average precision", [*header, "over the best of them"], rows)


for name, model in (("cct-2", study.cct), ("fine-tuned", study.fine_tuned)):
    if study.wants(name):
        compare(name, model())
