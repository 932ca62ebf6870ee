"""A gate on real traffic: foreign images, drift and spot checks."""

import io
import time
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import timm
import torch
from common import RESNET18, cell, start
from PIL import Image
from pytorch_ood.detector import KNN, Mahalanobis
from scipy import ndimage

import shaken
from shaken._engine.engine import Cell
from shaken._engine.task import Reducer
from shaken._gate.drift import sign_names
from shaken._gate.drift_detector import Traffic
from shaken._gate.passes.model_runner import ModelRunner
from shaken._gate.policy.predictions import Predictions
from shaken._noise.gaussian import Pixels
from shaken._noise.settings import Setting
from shaken._review.standing import standing
from shaken._run.runner import Runner

study = start(__file__, __doc__)
KNOWN, FRESH, FOREIGN = study.pick((150, 40, 20), (2500, 1500, 500), (5000, 5000, 2000))


def resized(source, side, mode="RGB"):
    images = study.pictures(source, FOREIGN)[0]
    return [image.convert(mode).resize((side, side), Image.Resampling.BICUBIC) for image in images]


class Features(Reducer):
    """What the head receives, and how far a little pixel noise turns it."""

    settings = (Setting(Pixels(), 0.03),)

    def __call__(self, engine, block, saved):
        clean, shaken = (
            engine.inspect(block, cell, ["features"])["features"].cpu()
            for cell in (Cell(), Cell(self.settings[0]))
        )
        saved["features"] = clean.numpy()
        saved["turn"] = (1.0001 - torch.cosine_similarity(clean, shaken)).log().numpy()
        yield 1.0

    def read(self, saved):
        return torch.from_numpy(saved["features"]), saved["turn"]


def features(gate, images):
    return Runner(gate._runner.engine).run("", gate._runner.open(images), Features()).found


def screens(title, model, images, labels, foreign, limit=0.05):
    """Each rival is fitted on the gate's fitting images, and turns away as many ordinary ones."""
    known = min(KNOWN, len(images) * 2 // 3)
    data, fresh = (images[:known], labels[:known]), images[known : known + FRESH]
    gate = shaken.calibrate(model, data, max_error=limit, score="max-softmax", fit_share=0.4)
    fitting = np.flatnonzero(gate.to_pandas().part == "fitting")
    fitted, turns = features(gate, [images[row] for row in fitting])
    classes = torch.from_numpy(np.unique(labels[fitting], return_inverse=True)[1])
    if len(classes.unique()) > len(classes) / 4:  # too few of each for a mean of its own
        classes *= 0
    rivals = [Mahalanobis(None), KNN(None, k=1 + len(fitting) // 200)]
    rivals = [rival.fit_features(fitted, classes) for rival in rivals]

    def rated(some):
        found, turn = features(gate, some)
        scores = [rival.predict_features(found).numpy() for rival in rivals]
        decided = gate(some)
        sure = decided.p_correct >= (gate.to_dict()["least_p_correct"] or 2)
        return decided, sure, [*scores, abs(turn - np.median(turns))]

    own = rated(fresh)
    share = max(own[0].reason.count("foreign") / len(fresh), 0.01)
    limits = [np.quantile(scores, 1 - share) for scores in own[2]]
    rows = []
    for name, some in {"its own": None, **foreign}.items():
        decided, sure, scores = own if some is None else rated(some)
        through = [sure & (each <= limit) for each, limit in zip(scores, limits, strict=True)]
        rows.append([name, len(sure), *map(np.mean, (sure, decided.accepted, *through))])
    study.table(
        f"{title}: the share accepted",
        ["images", "count", "max softmax", "shaken", "Mahalanobis", "KNN", "response to shaking"],
        rows,
    )


def without_classes(source, held_out):
    """The other classes' images, numbered anew, and the held-out ones."""
    images, labels = study.pictures(source, study.pick(400, None, None))
    kept = np.flatnonzero(~np.isin(labels, held_out))
    others = [images[row] for row in np.flatnonzero(np.isin(labels, held_out))[:FOREIGN]]
    return [images[row] for row in kept], np.unique(labels[kept], return_inverse=True)[1], others


def on_cifar(title, model):
    foreign = {"digits": resized("mnist", 32), "ImageNet pictures": resized("imagenet-500", 32)}
    screens(title, model, *study.pictures("cifar10", KNOWN + FRESH), foreign)


def near_and_examples():
    """A new head on eight of CIFAR-10's classes, which has never seen a horse or a truck."""
    images, labels, others = without_classes("cifar10", [7, 9])
    first = len(images) * 2 // 5
    training = images[:first], labels[:first]
    asked = {"size": 64, "resize": "squash", "head_only": True, "out": study.work("eight-classes")}
    model = shaken.train(study.pretrained(RESNET18), training, **asked)
    foreign = {"horses and trucks": others, "digits": resized("mnist", 32)}
    screens("ResNet-18's head, 8 classes", model, images[first:], labels[first:], foreign, 0.1)
    known = images[first:][:KNOWN], labels[first:][:KNOWN]
    gate = shaken.calibrate(model, known, max_error=0.1, score="max-softmax", foreign=others)
    tried = gate.to_dict()["foreign"]
    study.table(
        "The same with horses and trucks as --foreign",
        ["coverage", "unseen examples accepted", "bound"],
        [[gate.coverage, tried["accepted"] / tried["images"], tried["bound"]]],
    )


def on_digits():
    images, labels, others = without_classes("mnist", [8, 9])
    first = len(images) * 2 // 5
    torch.manual_seed(0)
    network = timm.models.ConvNeXt(1, depths=(1, 1, 2, 1), dims=(12, 24, 48, 96), patch_size=2)
    asked = {"size": 32, "epochs": study.pick(1, 8, 8), "out": study.work("eight-digits")}
    model = shaken.train(network, (images[:first], labels[:first]), **asked)
    foreign = {"CIFAR-10 in grey": resized("cifar10", 28, "L"), "eights and nines": others}
    screens("ConvNeXt, 8 digits", model, images[first:], labels[first:], foreign, 0.02)


def on_imagenet():
    foreign = {"digits": resized("mnist", 28)[:200], "CIFAR-10": resized("cifar10", 32)[:200]}
    data = study.pictures("imagenet-500", study.pick(150, None, None))
    screens("ResNet-18, ImageNet", study.pretrained(RESNET18), *data, foreign, 0.15)


def time_of_the_screen():
    rows = []
    for title, model, source, count in (
        ("cct-2", study.cct(), "cifar10", study.pick(60, 2000, 2000)),
        ("ResNet-18", study.pretrained(RESNET18), "imagenet-500", study.pick(60, 128, 128)),
    ):
        images, labels = study.pictures(source, count)
        ours = shaken.calibrate(model, (images, labels), max_error=0.2, score="max-softmax")
        stored, runner = ours._contents, ours._runner
        names = [name for name in stored.table.column_names if not name.startswith("sign/")]
        reducer = replace(runner.reducer, policy=replace(ours._policy, screen=None))
        plain = shaken.Gate(
            replace(stored, table=stored.table.select(names)),
            ModelRunner(runner.engine, reducer, runner.record),
        )
        seconds = np.zeros((study.pick(1, 7, 7), 2))
        for trial in seconds:
            for at, gate in enumerate((plain, ours)):
                started = time.perf_counter()
                gate(images)
                trial[at] = time.perf_counter() - started
        rows.append([title, *np.median(seconds, 0), np.median(seconds[:, 1] / seconds[:, 0])])
    study.table("A one-pass gate's time", ["model", "no screen, s", "screen, s", "ratio"], rows)


def slipped(images, share):
    """By this share of the side, down and to the right."""
    by = round(share * images.shape[1])
    return ndimage.shift(images, (0, by, by, 0)[: images.ndim], order=0, mode="nearest")


HARMS = {
    "slips by 4%": lambda images: slipped(images, 0.04),
    "slips by 10%": lambda images: slipped(images, 0.1),
    "blurs by 1 px": lambda images: ndimage.gaussian_filter(images, (0, 1, 1, 0)[: images.ndim]),
}


def drift(title, gate, images, labels, burst=1):
    """`images` are in file order. Their passes are made once, and replayed as many streams."""
    random, count = np.random.default_rng(0), len(images)

    def predicted(some):
        return gate._runner.predict(gate._runner.open(some))[0]

    def accepted(seen, at_once):
        """In calls of so many images, or with None as if there were no test."""
        sure = seen.scores >= (np.inf if gate._record.cut is None else gate._record.cut)
        gate.reset_drift()
        for start in range(0, len(seen), at_once) if at_once else ():
            rows = slice(start, start + at_once)
            call = seen[rows]
            signs = dict(zip(sign_names(call.signs.shape[1]), call.signs.T, strict=True))
            columns = call.log_odds, call.answers, call.foreign, sure[rows]
            traffic = Traffic([""] * len(call), call.hashes, signs, *columns)
            sure[rows] &= ~gate._detector.follow(traffic, lambda names: []).drifted
        return sure

    def error(seen, truth):
        wrong = (seen.answers != truth)[accepted(seen, None)]
        return wrong.mean() if len(wrong) else None

    ordinary = predicted(images)
    orders = {
        "shuffled": random.permutation(count),
        "in file order": np.arange(count),
        "sorted by class, as in folders": np.argsort(labels, kind="stable"),
    }
    study.table(
        f"{title}: the share of {count:,} ordinary images that is accepted; "
        f"their error is {cell(error(ordinary, labels))}",
        ["order", "no test", "triage", "one by one"],
        [
            [name, *(accepted(ordinary[rows], each).mean() for each in (None, count, 1))]
            for name, rows in orders.items()
        ],
    )

    before, changed, rows = study.pick(30, 150, 150), study.pick(30, 600, 600), []
    for name, harm in HARMS.items():
        spoilt = predicted(harm(images[-changed:]))
        for order in ("random", "by class"):
            counts = []
            for _ in range(study.pick(1, 10, 50)):
                after = random.permutation(np.arange(changed).reshape(-1, burst)).ravel()
                if order == "by class":
                    classes = np.unique(labels[-changed:][after], return_inverse=True)[1]
                    after = after[np.argsort(random.permutation(changed)[classes], kind="stable")]
                start = burst * random.integers((count - changed - before) // burst + 1)
                stream = Predictions.unread(before + changed, ordinary.signs.shape[1])
                stream[:before], stream[before:] = ordinary[start : start + before], spoilt[after]
                counts.append([accepted(stream, n)[before:].sum() for n in (None, len(stream), 1)])
            cells = [f"{np.median(each):g} ({each.max()})" for each in np.transpose(counts)]
            rows.append([name, order, error(spoilt, labels[-changed:]), counts[0][0], *cells[1:]])
    study.table(
        f"{title}: how many of {changed} images are accepted after a change; median (most)",
        ["the camera", "order", "error", "no test", "triage", "one by one"],
        rows,
    )


def in_file_order(pattern, count):
    file = next(study.data.glob(pattern))
    table = pq.read_table(file).slice(0, count).to_pydict()
    images = [np.asarray(Image.open(io.BytesIO(each["bytes"]))) for each in table["image"]]
    return np.stack(images), np.array(table["label"])


def drift_of_digits():
    """Calibrated on the file's first images. Its second half is by other writers, in runs."""
    images, labels = study.pictures("mnist", None)
    rows = np.argsort(np.random.default_rng(0).permutation(len(labels)))  # undoes its shuffle
    rows, known = rows[: study.pick(260, None, None)], study.pick(200, 2000, 2000)
    images, labels = np.stack(images)[rows], labels[rows]
    gate = shaken.calibrate(study.linear(), (images[:known], labels[:known]), max_error=0.05)
    drift("MNIST, linear", gate, images[known:], labels[known:])


def drift_of_blood():
    trained, known, count = study.pick((100, 200, 260), (2000, 3000, 5000), (2000, 3000, None))
    images, labels = in_file_order("blood/*.parquet", count)
    model = shaken.train(
        study.pretrained(RESNET18),
        (images[:trained], labels[:trained]),
        out=study.work("drift-blood"),
        size=64,
        epochs=study.pick(1, 4, 4),
    )
    sample = images[trained:known], labels[trained:known]
    gate = shaken.calibrate(model, sample, max_error=0.05, passes=1)
    drift("Blood, ResNet-18", gate, images[known:], labels[known:])


def drift_of_signs():
    """Half the tracks train, a quarter calibrates, and a quarter is the traffic."""
    images, labels = in_file_order("signs/train*", study.pick(1500, None, None))
    place = np.random.default_rng(0).permutation(len(labels) // 30).repeat(30)
    trained = place < (place.max() + 1) // 2
    classes, numbers = np.unique(labels[trained], return_inverse=True)
    model = shaken.train(
        study.pick("linear", "cct-2", "cct-2"),
        (images[trained], numbers),
        out=study.work("drift-signs"),
        epochs=study.pick(1, 8, 8),
        mirror=False,
    )
    usable = np.isin(labels, classes) & ~trained
    known, new, labels = (
        usable & (place % 2 == 0),
        usable & (place % 2 == 1),
        classes.searchsorted(labels),
    )
    sample = images[known], labels[known]
    gate = shaken.calibrate(model, sample, max_error=0.15, passes=1)
    drift("Signs, cct-2", gate, images[new], labels[new], burst=30)


def spot_checks():
    random, repeats, rows = np.random.default_rng(0), study.pick(5, 1000, 1000), []
    for title, rates in {
        "10,000 at the limit of 5%": [0.05] * 10_000,
        "30 at 50%": [0.5] * 30,
        "100 at 20%": [0.2] * 100,
        "200 at 15%": [0.15] * 200,
        "1,000 at 4%, then 200 at 15%": [0.04] * 1000 + [0.15] * 200,
        "10,000 at 4%, then 200 at 15%": [0.04] * 10_000 + [0.15] * 200,
        "1,000 at 2.5%": [0.025] * 1000,
    }.items():
        streams = random.random((repeats, len(rates))) < rates
        found = np.array([standing(wrong, 0.05, 0.95).status for wrong in streams])
        rows.append([title, *(np.mean(found == each) for each in ("holds", "unknown", "broken"))])
    study.table(f"Spot checks, {repeats} times", ["checks", "holds", "unknown", "broken"], rows)


PARTS = {
    "screen-cct-2": lambda: on_cifar("cct-2", study.cct()),
    "screen-fine-tuned": lambda: on_cifar("fine-tuned ResNet-18", study.fine_tuned()),
    "screen-near": near_and_examples,
    "screen-digits": on_digits,
    "screen-imagenet": on_imagenet,
    "time": time_of_the_screen,
    "drift-digits": drift_of_digits,
    "drift-blood": drift_of_blood,
    "drift-signs": drift_of_signs,
    "checks": spot_checks,
}
for name, part in PARTS.items():
    if study.wants(name):
        part()
