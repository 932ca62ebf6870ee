"""Coarser classes, one decision a group, and a limit on misses, beside the gate without each.

The images that no model was trained on stand for all traffic. Each repeat draws its labels from
them, so that a gate's true error is known.
"""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import timm
import torch
from common import RESNET18, start
from PIL import Image
from replay import save_passes
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import shaken
from shaken._data.classes import Classes
from shaken._data.open import DataOptions
from shaken._data.taxonomy import Taxonomy, read_taxonomy
from shaken._gate.certificate import CalibrationSet, Promise
from shaken._gate.fitting.search import Search

study = start(__file__, __doc__)
REPEATS = study.pick(1, 20, 100)


def with_ranks(gate, rows, taxonomy):
    found, labels = gate.predict(rows), gate.passes.labels[rows]
    seen = {"answers": found.answers, "shares": found.shares(taxonomy), "taxonomy": taxonomy}
    return CalibrationSet(found.scores, found.answers != labels, labels, **seen)


def plankton(limit=0.1):
    model, images = study.plankton()
    images = images.take(np.flatnonzero(np.isin(images.each_label(), model.classes)))
    passes = save_passes(model, images, study.work("plankton-passes.npz"))
    tree = read_taxonomy(study.data / "plankton/taxonomy.csv").of(Classes(tuple(model.classes)))
    everything, rows = np.arange(len(passes.labels)), []
    for answer in ("model", "best"):
        found = {"no": [], "yes": []}
        for seed in range(REPEATS):
            known, new = np.split(
                np.random.default_rng(seed).permutation(everything), [study.pick(50, 1500, 1500)]
            )
            gate = passes.fit(known, Search(answer=answer), seed)
            for name, taxonomy in (("no", Taxonomy()), ("yes", tree)):
                rule = with_ranks(gate, gate.certifying, taxonomy).rule(Promise(limit, 0.95))
                answers, _, accepted = rule(*with_ranks(gate, new, taxonomy).seen)
                wrong, coarse = (
                    ~taxonomy.holds(answers, passes.labels[new]),
                    taxonomy.is_coarse(answers),
                )
                errors = [
                    wrong[own].sum() / max(own.sum(), 1) for own in (accepted & ~coarse, coarse)
                ]
                found[name].append(
                    [accepted.mean(), np.mean(accepted & ~coarse), *errors, max(errors) > limit]
                )
        rows += [[answer, name, *np.mean(each, 0)] for name, each in found.items()]
    header = ["--answer", "taxonomy", "answered", "with a class", "error, fine", "error, coarse"]
    study.table("Plankton at 10%, with 1,500 labels", [*header, "over the limit"], rows)


def table_of(scores, classes, labels, groups):
    table = pd.DataFrame(np.asarray(scores), columns=classes).assign(label=labels, part=groups)
    return table.assign(image=table.index.astype(str))


def drawn(table, count, random, frames=None):
    """So many groups with replacement, each under a name of its own."""
    members = list(table.groupby("part").indices.values())
    chosen = [
        random.permutation(members[at])[:frames] for at in random.integers(len(members), size=count)
    ]
    parts = np.arange(count).repeat(list(map(len, chosen)))
    found = table.iloc[np.concatenate(chosen)].reset_index(drop=True)
    return found.assign(part=parts, image=found.index.astype(str))


def decide(known, new, **options):
    decisions = shaken.triage(
        shaken.calibrate(known, group="part", **options), new, on_drift="warn"
    )
    rows = ~new["part"].duplicated() if options.get("per_group") else np.ones(len(new), bool)
    return decisions.accepted[rows], np.array(decisions.label)[rows], new["label"].to_numpy()[rows]


def signs():
    model, images, labels = study.signs()
    scores = shaken.predict(model, images)
    table, rows = table_of(scores, scores.classes, labels, np.arange(len(labels)) // 30), []
    new = drawn(table, study.pick(20, 6000, 6000), np.random.default_rng(0), frames=6)
    for limit in (0.05, 0.1, 0.15):
        row = [f"{limit:.0%}"]
        for per_group in (False, True):
            found = []
            for seed in range(5 * REPEATS if per_group else REPEATS):
                known = drawn(table, 300, np.random.default_rng(1 + seed), frames=6)
                accepted, answers, truth = decide(known, new, max_error=limit, per_group=per_group)
                found.append(
                    [
                        accepted.mean(),
                        np.sum(accepted & (answers != truth)) > limit * accepted.sum(),
                    ]
                )
            row += list(np.mean(found, 0))
        rows.append(row)
    header = ["limit", "frame by frame", "over the limit", "--per-group", "over the limit"]
    study.table("Signs: the share accepted, with 300 labelled tracks of six frames", header, rows)


def tile_scores(fold):
    """Of a tuned ResNet-18, and of a logistic regression on its frozen features."""
    images = DataOptions().open(study.data / "tiles")
    tiles = np.asarray(pq.read_table(next((study.data / "tiles").glob("*.parquet")))["tile"])
    numbers, labels = np.unique(tiles, return_inverse=True)[1], np.array(images.each_label())
    halves = np.random.default_rng(0).permutation(numbers.max() + 1) % 2
    trained, others = (
        np.flatnonzero((halves[numbers] == fold) == own)[: study.pick(60, None, None)]
        for own in (True, False)
    )
    options = {"size": study.pick(32, 128, 224), "resize": "squash"}
    model = study.finished(f"tiles-{fold}") or shaken.train(
        study.pretrained(RESNET18),
        images.take(trained),
        out=study.work(f"tiles-{fold}"),
        epochs=study.pick(1, None, None),
        **options,
    )
    scores = shaken.predict(model, images.take(others))
    backbone = timm.create_model(
        study.pick("test_resnet", *2 * ["resnet18.a1_in1k"]),
        pretrained=study.size != "tiny",
        num_classes=0,
    )
    features = frozen_features(backbone, images, options["size"])
    regression = make_pipeline(
        StandardScaler(),
        GridSearchCV(
            LogisticRegression(max_iter=2000), {"C": np.logspace(-4, 4, 10)}, scoring="neg_log_loss"
        ),
    )
    chances = regression.fit(features[trained], labels[trained] != "good").predict_proba(
        features[others]
    )
    two_classes = np.where(labels[others] == "good", "good", "defect")
    return (
        table_of(scores, scores.classes, labels[others], tiles[others]),
        table_of(chances, ["good", "defect"], two_classes, tiles[others]),
    )


def frozen_features(backbone, images, size):
    transform = timm.data.create_transform(size, crop_pct=1, crop_mode="squash")
    pictures = [
        Image.fromarray(np.squeeze(images[row])).convert("RGB") for row in range(len(images))
    ]
    with torch.inference_mode():
        batches = torch.stack(list(map(transform, pictures))).split(64)
        return torch.cat([backbone.eval()(batch) for batch in batches]).numpy()


def tiles():
    folds, rows = [tile_scores(fold) for fold in (0, 1)], []
    taxonomy = study.data / "tiles/taxonomy.csv"
    gates = {
        "tuned, --per-group": (0, {"taxonomy": taxonomy, "per_group": True}),
        "tuned, by exposure": (0, {"taxonomy": taxonomy}),
        "regression, per tile": (1, {"per_group": True}),
    }
    for limit in (0.1, 0.15, 0.2):
        for name, (which, options) in gates.items():
            found = []
            for seed in range(REPEATS):
                new = folds[seed % 2][which]
                known = drawn(new, new["part"].nunique(), np.random.default_rng(seed))
                accepted, answers, truth = decide(known, new, max_miss={"defect": limit}, **options)
                passes, good = accepted & (answers == "good"), truth == "good"
                missed, rejected = passes[~good].mean(), np.mean((accepted & ~passes)[good])
                found.append(
                    [accepted.mean(), passes[good].mean(), rejected, missed, missed > limit]
                )
            rows.append([f"{limit:.0%}", name, *np.mean(found, 0)])
    header = [
        "limit",
        "gate",
        "decided",
        "good ones passed",
        "good ones rejected",
        "defects missed",
    ]
    study.table("Tiles: half of them train, and as many certify", [*header, "over the limit"], rows)


for part in (plankton, signs, tiles):
    if study.wants(part.__name__):
        part()
