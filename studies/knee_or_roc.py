"""The second paper repeated, then with pooled views, skewed classes and 1,000 classes."""

import time

import numpy as np
from common import RESNET18, bootstrap, start
from scipy.stats import spearmanr

import shaken

study = start(__file__, __doc__)
COUNT, VIEWS = study.pick(12, 500, 2000), study.pick(16, 64, 64)


def made(source, layout, part, count=COUNT, skew=0.0):
    out = study.work(f"mosaics-{source}-{layout}-{part}-{skew:g}-{count}")
    return shaken.mosaic(
        study.data / source,
        out=out,
        count=count,
        layout=layout,
        part=f"{part}/2",
        seed=part,
        skew=skew,
    )


def scored(model, mosaics, views):
    path = mosaics.folder.with_name(f"{mosaics.folder.name}-{views}.csv")
    if not path.exists():
        shaken.predict(model, mosaics, views=views, out=path)
    return path


def f1(scores, mosaics, **rule):
    found = shaken.label(scores, **rule)
    # This table spells the true classes as the scores do.
    truth = shaken.threshold(scores, mosaics).to_pandas().set_index("image").labels[found.images]
    pairs = list(zip(map(set, truth), map(set, found.labels), strict=True))
    hits = np.array([len(known & named) for known, named in pairs])
    sizes = np.array([len(known) + len(named) for known, named in pairs])
    return bootstrap(lambda rows: 2 * hits[rows].sum() / sizes[rows].sum(), len(hits))


def the_paper(name, model, mosaics):
    thresholds = shaken.threshold(scored(model, mosaics, 1), mosaics)
    found = thresholds.to_dict()
    rows = [
        ["Method 1: AUC", found["roc"]["auc"], None],
        ["empirical AUC", found["empirical_roc"]["auc"], None],
        ["Method 1: the paper's T", found["roc"]["paper_threshold"], 0.693],
        ["Method 1: the score threshold", found["roc"]["score_threshold"], None],
        ["top score ≥ 0.35", found["knee"]["trusted"], 0.588],
        ["of those, the knee names 1 to 3 classes", found["knee"]["naming_1_to_3"], 0.925],
    ]
    for title, best in (
        ("best curve", found["best"]),
        ("best with 30 a side", found["best_of_large"]),
    ):
        text = best and "Method {method}, AUC {auc:.3f}, T {paper_threshold:.3f}".format_map(best)
        if best and best["method"] == 2:
            text += ", split at {split}, {true_positives} and {false_positives} values".format_map(
                best
            )
        rows.append([title, text, "Method 1"])
    study.table(f"{name}: {found['images']} grids, one look", ["", "ours", "the paper"], rows)
    for title, figure in thresholds.figures().items():
        study.figure(f"{name}-{title.replace(' ', '-')}", figure)


def rules(name, model, source, layouts, count):
    rows = []
    for layout, views in ((layout, views) for layout in layouts for views in (1, VIEWS, "auto")):
        known, new = (made(source, layout, part, count) for part in (1, 2))
        thresholds = shaken.threshold(scored(model, known, views), known)
        scores = scored(model, new, views)
        has_threshold = not thresholds.to_dict()["roc"]["no_cut"]
        figures = [
            f1(scores, new, rule=rule, thresholds=thresholds)
            if has_threshold or rule in ("knee", "tuned")
            else None
            for rule in ("knee", "roc", "hybrid", "tuned")
        ]
        trivial = shaken.label(scores, rule="knee", truth=new).to_dict()["baselines"]
        rows.append([layout, views, *figures, trivial["all_classes"]["f1"], trivial["top_1"]["f1"]])
    study.table(
        f"{name}: micro-F1 on {count} pictures, thresholds from {count} of other source images",
        ["layout", "views", "knee", "roc", "hybrid", "tuned", "all classes", "top 1"],
        rows,
    )


def object_size(model):
    mosaics = made("cifar10", "scatter", 2)
    objects = mosaics.to_pandas().groupby("image").side.agg(["max", "count"])
    objects["top"] = shaken.predict(model, mosaics).values.max(1)
    rows = []
    for title, part in (("all", objects), ("one object", objects[objects["count"] == 1])):
        values = part[["max", "top"]].to_numpy()
        rho = bootstrap(lambda rows, v=values: spearmanr(v[rows])[0], len(values), 2)
        rows.append([title, len(values), rho])
    study.table(
        "Top score against the largest object's side", ["pictures", "count", "Spearman"], rows
    )


def timing(model):
    rows = []
    for layout in ("grid", "scatter"):
        mosaics, seconds = made("cifar10", layout, 2), []
        for views in (VIEWS, "auto"):
            started = time.perf_counter()
            shaken.predict(model, mosaics, views=views, limit=study.pick(2, 200, 1000))
            seconds.append(time.perf_counter() - started)
        rows.append([layout, *seconds, seconds[1] / seconds[0]])
    study.table("Seconds", ["layout", f"{VIEWS} views", "auto", "ratio"], rows)


def skewed(model):
    known, rows = made("cifar10", "scatter", 1), []
    thresholds = shaken.threshold(scored(model, known, VIEWS), known)
    for skew in (0, 1, 2):
        new = made("cifar10", "scatter", 2, skew=skew)
        scores, tuned = scored(model, new, VIEWS), {"rule": "tuned", "thresholds": thresholds}
        ways = [{"rule": "knee"}, tuned, tuned | {"adapt": True}]
        rows.append([skew, *(f1(scores, new, **way) for way in ways)])
    study.table(
        "Micro-F1 on skewed scatter mosaics", ["skew", "knee", "fixed threshold", "--adapt"], rows
    )


if study.wants("cct"):
    cct = study.cct()
    the_paper("cct-2", cct, made("cifar10", "grid", 2))
    object_size(cct)
    rules("cct-2", cct, "cifar10", ("grid", "scatter"), COUNT)
    skewed(cct)
if study.wants("time"):
    timing(study.cct())
if study.wants("resnet-18"):
    resnet = shaken.Classifier(study.pretrained(RESNET18))
    the_paper("resnet-18", resnet, made("imagenet-500", "grid", 2))
    rules("resnet-18", resnet, "imagenet-500", ("grid",), study.pick(6, 40, 500))
