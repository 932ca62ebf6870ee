"""A gate on real traffic: foreign images, drift, spot checks, and a month with all of them."""

import time
from dataclasses import replace

import numpy as np
import timm
import torch
from common import RESNET18, start
from PIL import Image, ImageFilter
from pytorch_ood.detector import KNN, Mahalanobis

import shaken
from shaken._engine.engine import Cell
from shaken._engine.task import Reducer
from shaken._gate.drift import Reference
from shaken._gate.passes.model_runner import ModelRunner
from shaken._noise.gaussian import Pixels
from shaken._noise.settings import Setting
from shaken._review.standing import standing
from shaken._run.runner import Runner

study = start(__file__, __doc__)
KNOWN, FRESH, FOREIGN = study.pick((150, 40, 20), (2500, 1500, 500), (5000, 5000, 2000))


def noisy(image):
    noise = np.random.default_rng(list(image.tobytes()[:64])).normal(0, 0.05, np.shape(image))
    return Image.fromarray((image + 255 * noise).round().clip(0, 255).astype(np.uint8))


def blurred(radius):
    return lambda image: image.filter(ImageFilter.GaussianBlur(radius))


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


def drift(title, model):
    """Each stream has a calibration of its own, drawn from the images that no fit has seen."""
    images, labels = study.pictures("cifar10", study.pick(300, None, None))
    gate = shaken.calibrate(model, (images[:KNOWN], labels[:KNOWN]), max_error=0.1, passes=1)
    certifying, others = gate.to_dict()["certifying_images"], images[KNOWN:]
    harms = {
        "pixel noise of 0.05": noisy,
        "blur of 1 px": blurred(1),
        "brightness × 0.4": lambda image: image.point(lambda value: round(0.4 * value)),
        "blur of 0.5 px": blurred(0.5),
    }

    def watched(some):
        seen, _ = gate._runner.predict(gate._runner.open(some))
        return np.column_stack([seen.signs, seen.log_odds]), seen.answers

    def stream(random, *parts):
        def drawn(population, count):
            rows = random.integers(len(population[1]), size=count)
            return dict(enumerate(population[0][rows].T)), population[1][rows]

        reference = Reference(*drawn(ordinary, certifying), 10)
        first, *later = (reference.rank(*drawn(*part)) for part in parts)
        return reference, first.then(*later) if later else first

    def first_alarm(reference, ranked, start):
        for end in range(start + 1, len(ranked) + 1):
            if any(reference.shifts(ranked[max(end - size, 0) : end]) for size in (50, 500)):
                return end - start
        return np.inf

    ordinary, repeats, rows = watched(others), study.pick(2, 200, 1000), []
    random = np.random.default_rng(0)
    for name, harm in harms.items():
        spoilt = list(map(harm, others[:FOREIGN]))
        parts = (ordinary, 500), (watched(spoilt), 500)
        delays = np.array([first_alarm(*stream(random, *parts), 500) for _ in range(repeats)])
        words = [change["what"] for change in gate(spoilt[:50]).to_dict()["changes"][:2]]
        rows.append([name, np.mean(delays <= 50), f"{np.median(delays):g}", ", ".join(words)])
    length = study.pick(100, 10_000, 10_000)
    false = sum(
        first_alarm(*stream(random, (ordinary, length)), 0) < np.inf for _ in range(repeats)
    )
    study.table(
        f"{title}: drift after 500 ordinary images; {false} false alarms in {repeats} streams of "
        f"{length:,}",
        ["change", "seen within 50", "median delay", "in its words"],
        rows,
    )


def spot_checks():
    random, repeats, rows = np.random.default_rng(0), study.pick(5, 1000, 1000), []
    for title, rates in {
        "10,000 at the limit of 5%": [0.05] * 10_000,
        "200 at 15%": [0.15] * 200,
        "1,000 at 4%, then 200 at 15%": [0.04] * 1000 + [0.15] * 200,
        "10,000 at 4%, then 200 at 15%": [0.04] * 10_000 + [0.15] * 200,
        "1,000 at 2.5%": [0.025] * 1000,
    }.items():
        streams = random.random((repeats, len(rates))) < rates
        found = np.array([standing(wrong, 0.05, 0.95).status for wrong in streams])
        rows.append([title, *(np.mean(found == each) for each in ("holds", "unknown", "broken"))])
    study.table(f"Spot checks, {repeats} times", ["checks", "holds", "unknown", "broken"], rows)


def month():
    """The camera loses its focus on day 16. True labels stand in for the reviewers."""
    images, labels = study.pictures("cifar10", study.pick(600, None, None))
    known, size = study.pick((300, 10), (2500, 250), (2500, 250))
    asked, rows = {"max_error": study.pick(0.9, 0.05, 0.05), "answer": "best"}, []
    gate = shaken.calibrate(study.cct(), (images[:known], labels[:known]), **asked)
    images = images[: known + 15 * size] + list(map(blurred(1), images[known + 15 * size :]))
    batches, reviews, sample_from, calibrated = [], [], None, True
    for day in range(1, 31):
        today = slice(known + (day - 1) * size, known + day * size)
        # Once the images have drifted, every one is labelled, which makes a fair sample.
        share = 0.1 if calibrated else 1
        found = shaken.triage(gate, (images[today], labels[today]), spot_check=share)
        batches.append(found)
        reviews.append(dict(enumerate(labels[today])))
        status, summary = shaken.monitor(gate, batches, labels=reviews).status, found.to_dict()
        words = ", ".join(change["what"] for change in summary["changes"][:1])
        rows.append([day, summary["coverage"], summary["error"], words, status])
        if summary["drift"] and calibrated:
            sample_from, calibrated = today.stop, False
        elif not calibrated and today.stop - sample_from >= 6 * size:
            sample = slice(sample_from, today.stop)
            gate = shaken.calibrate(study.cct(), (images[sample], labels[sample]), **asked)
            batches, reviews, calibrated = [], [], True
    study.table("A month", ["day", "accepted", "true error", "drift", "monitor"], rows)


PARTS = {
    "screen-cct-2": lambda: on_cifar("cct-2", study.cct()),
    "screen-fine-tuned": lambda: on_cifar("fine-tuned ResNet-18", study.fine_tuned()),
    "screen-near": near_and_examples,
    "screen-digits": on_digits,
    "screen-imagenet": on_imagenet,
    "time": time_of_the_screen,
    "drift-cct-2": lambda: drift("cct-2", study.cct()),
    "drift-fine-tuned": lambda: drift("fine-tuned ResNet-18", study.fine_tuned()),
    "checks": spot_checks,
    "month": month,
}
for name, part in PARTS.items():
    if study.wants(name):
        part()
