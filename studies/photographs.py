"""Naming and locating objects in COCO's photographs, beside a detector that was trained on them."""

import json
import time

import numpy as np
import pandas as pd
import torch
import yaml
from common import VIT, bootstrap, start
from PIL import Image
from sklearn.metrics import average_precision_score

import shaken

study = start(__file__, __doc__)
COCO = study.data / "coco-128"
NAMES = yaml.safe_load((COCO / "data.yaml").read_text())["names"]
CLASSES = pd.read_csv(COCO / "imagenet-map.csv").dropna()["class"].tolist()
PICTURES = sorted((COCO / "images").iterdir())[: study.pick(24, None, None)]
MODELS = {"resnet-50": "timm:resnet50.a1_in1k", "vit": VIT}
VIEWS, REPEATS = (1, study.pick(4, 32, 32), "auto"), study.pick(2, 300, 300)


def true_boxes():
    """By picture and class, as left, top, right and bottom in pixels."""
    boxes = {}
    for path in PICTURES:
        file, size = COCO / "labels" / f"{path.stem}.txt", Image.open(path).size
        for number, *place in np.loadtxt(file, ndmin=2) if file.exists() else ():
            centre, sides = np.reshape(place, (2, 2)) * size
            if NAMES[int(number)] in CLASSES:
                own = boxes.setdefault((path.name, NAMES[int(number)]), [])
                own.append([*(centre - sides / 2), *(centre + sides / 2)])
    return boxes


TRUE = true_boxes()
PRESENT = np.array([[(path.name, name) in TRUE for name in CLASSES] for path in PICTURES])


def mean_precision(scores, rows):
    common = (PRESENT.sum(0) > 1) & PRESENT[rows].any(0)
    return average_precision_score(PRESENT[rows][:, common], scores[rows][:, common])


def held_out_f1(scores):
    """Each quarter of the pictures is labelled with the thresholds that the others gave."""
    named, fold = np.zeros_like(PRESENT), np.arange(len(scores)) % 4
    for at in range(4):
        thresholds = shaken.threshold(scores[fold != at], PRESENT[fold != at], classes=CLASSES)
        sets = shaken.label(
            scores[fold == at], rule="tuned", thresholds=thresholds, classes=CLASSES
        )
        named[fold == at] = [np.isin(CLASSES, own) for own in sets.labels]
    hits, sizes = (named & PRESENT).sum(1), named.sum(1) + PRESENT.sum(1)
    return bootstrap(lambda rows: 2 * hits[rows].sum() / sizes[rows].sum(), len(hits))


def centred(results):
    """How often a present class's best box has its centre on an object of that class."""
    best = {
        (each["image"], each["category"]): each["bbox"]
        for each in sorted(results, key=lambda each: each["score"])
    }
    hits, row_of = np.zeros(len(PICTURES)), {path.name: row for row, path in enumerate(PICTURES)}
    for key in TRUE.keys() & best.keys():
        (x, y, width, height), boxes = best[key], np.array(TRUE[key])
        centre = x + width / 2, y + height / 2
        hits[row_of[key[0]]] += ((boxes[:, :2] <= centre) & (centre <= boxes[:, 2:])).all(1).any()
    boxed = np.array([sum((path.name, name) in best for name in np.array(CLASSES)[own])
                      for path, own in zip(PICTURES, PRESENT, strict=True)])  # fmt: skip
    return [
        bootstrap(lambda rows, whole=whole: hits[rows].sum() / whole[rows].sum(), len(hits), 2)
        for whole in (boxed, PRESENT.sum(1))
    ]


def classifier(name):
    return shaken.Classifier(study.pretrained(MODELS[name]), class_map=COCO / "imagenet-map.csv")


def rate(name):
    found, rows = {}, []
    for views in VIEWS:
        out, boxes = (study.work(f"coco-{name}-{views}{end}") for end in (".csv", "-boxes.json"))
        if not out.exists():
            out.parent.mkdir(exist_ok=True)
            locate = None if views == 1 else boxes
            pictures = COCO / "images"
            shaken.predict(classifier(name), pictures, views=views, out=out, boxes=locate)
        table = pd.read_csv(out, index_col="image")
        found[views] = table.loc[[path.name for path in PICTURES], CLASSES].to_numpy()

        def gain(over, ours=found[views]):
            return bootstrap(
                lambda some: mean_precision(ours, some) - mean_precision(found[over], some),
                len(PICTURES),
                repeats=REPEATS,
            )

        gains = [gain(over) if over in found and over != views else None for over in VIEWS[:2]]
        places = [None, None] if views == 1 else centred(json.loads(boxes.read_text()))
        rows.append([views, *quality(found[views]), *gains, *places])
    header = ["views", "mAP", "F1", "mAP over one look", f"over {VIEWS[1]} views"]
    study.table(f"{name}: {len(PICTURES)} photographs", [*header, *PLACES], rows)


PLACES = ["centred, of those boxed", "of all present"]


def quality(scores):
    return mean_precision(scores, np.arange(len(scores))), held_out_f1(scores)


def timing():
    """Seconds for more pictures less those for a few, so that opening the model doesn't count."""
    rows, few, more = [], *study.pick((1, 3), (4, 20), (16, 128))
    for name in MODELS:
        model, seconds = classifier(name), []
        shaken.predict(model, PICTURES[:few], progress=False)
        for views in VIEWS:
            counts, took = (few, len(PICTURES) if views == 1 else more), []
            for count in counts:
                started = time.perf_counter()
                shaken.predict(model, PICTURES[:count], views=views, dtype="fp32", progress=False)
                took.append(time.perf_counter() - started)
            seconds.append((took[1] - took[0]) / (counts[1] - few))
        rows.append([name, *seconds, seconds[2] / seconds[0], seconds[2] / seconds[1]])
    header = ["model", *map(str, VIEWS), "auto over one look", f"over {VIEWS[1]} views"]
    study.table("Seconds a picture", header, rows)


@torch.inference_mode()
def detect():
    from transformers import pipeline

    detector, results = pipeline("object-detection", "facebook/detr-resnet-50"), []
    for path in PICTURES:
        for each in detector(Image.open(path).convert("RGB"), threshold=0.0):
            left, top, right, bottom = each["box"].values()
            box = [left, top, right - left, bottom - top]
            results.append(
                {"image": path.name, "category": each["label"], "bbox": box, "score": each["score"]}
            )
    return results


def detector():
    path = study.work("coco-detr.json")
    if not path.exists():
        path.write_text(json.dumps(detect()))
    results = json.loads(path.read_text())
    best = pd.DataFrame(results).pivot_table("score", "image", "category", "max")
    scores = best.reindex([path.name for path in PICTURES], columns=CLASSES).fillna(0).to_numpy()
    study.table("DETR", ["mAP", "F1", *PLACES], [[*quality(scores), *centred(results)]])


def middle():
    results = [
        {"image": image, "category": name, "score": 1, "bbox": [0, 0, *size]}
        for image, name in TRUE
        for size in [Image.open(COCO / "images" / image).size]
    ]
    study.table("The middle of the picture", PLACES, [centred(results)])


for name in MODELS:
    if study.wants(name):
        rate(name)
if study.wants("time"):
    timing()
if study.wants("middle"):
    middle()
if study.wants("detr") and study.size != "tiny":
    detector()
