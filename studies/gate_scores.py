"""Which noise's score finds a model's errors, also with spoilt and foreign images mixed in."""

import numpy as np
from common import RESNET18, VIT, bootstrap, start
from PIL import Image, ImageFilter

import shaken

study = start(__file__, __doc__)
FREE = ["max-softmax", "max-logit-pnorm"]


def mixed(model, name, count):
    """A tenth each is blurred, noisy, or from another data set, where every answer is wrong."""
    images, labels = study.pictures(name, count)
    tenth, random = len(images) // 10, np.random.default_rng(0)
    foreign, _ = study.pictures("cifar10" if name == "mnist" else "mnist", tenth)
    for at in range(tenth):
        blurred, noisy, like = images[at], np.asarray(images[tenth + at]), images[2 * tenth + at]
        images[at] = blurred.filter(ImageFilter.GaussianBlur(min(blurred.size) / 30))
        noisy = (noisy + random.normal(0, 30, noisy.shape)).clip(0, 255)
        images[tenth + at] = Image.fromarray(noisy.astype(np.uint8))
        images[2 * tenth + at] = foreign[at].convert(like.mode).resize(like.size)
    strangers = slice(2 * tenth, 3 * tenth)
    labels[strangers] = shaken.predict(model, images[strangers]).values.argmin(1)
    return images, labels


def risks(scores, wrong):
    """The error among the top 1, 2, ... images. Tied images share their errors."""
    _, group, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    shared = np.repeat(np.bincount(group, wrong) / sizes, sizes)
    return np.cumsum(shared) / np.arange(1, len(scores) + 1)


def candidate_row(scores, baseline, wrong, limit):
    def area(values, rows):
        return risks(values[rows], wrong[rows]).mean()

    def coverage(rows):
        within = np.flatnonzero(risks(scores[rows], wrong[rows]) <= limit)
        return (within.max(initial=-1) + 1) / len(rows)

    return [
        bootstrap(lambda rows: area(scores, rows), len(wrong), 4),
        bootstrap(
            lambda rows: 100 * (area(scores, rows) / area(baseline, rows) - 1), len(wrong), 0
        ),
        bootstrap(coverage, len(wrong), 2),
    ]


def rate(name, model, data, limit, **options):
    # A forced score keeps every noise among the candidates.
    folder = study.work(f"gate-{name}")
    gate = shaken.calibrate(model, data, out=folder, max_error=limit, score="fusion", **options)
    summary, table = gate.to_dict(), gate.to_pandas().query("part == 'fitting'")
    wrong = (table.label != table.prediction).to_numpy()
    ranked = [c["score"] for c in sorted(summary["candidates"], key=lambda c: c["aurc"])]
    baseline = min(FREE, key=ranked.index)
    study.table(
        f"{name}: {len(table)} images, cross-fitted, accuracy {1 - wrong.mean():.3f}",
        ["score", "AURC", f"% against {baseline}", f"coverage at {limit:.0%} error"],
        [
            [
                score,
                *candidate_row(table[score].to_numpy(), table[baseline].to_numpy(), wrong, limit),
            ]
            for score in ranked
        ],
    )
    study.figure(name, gate.figures()["risk-coverage"])


every_noise = {"noise": ["weights-relative", "pixels", "views", "views-mirrored"]}
few_noises = study.pick({"noise": "views:0.02", "draws": 2}, every_noise, every_noise)
for name, train, source, limit in [
    ("linear", study.linear, "mnist", 0.02),
    ("cct", study.cct, "cifar10", 0.05),
]:
    if study.wants(name):
        model, data = train(), study.pictures(source, study.pick(100, 4000, None))
        rate(name, model, data, limit, **few_noises)
    if study.wants(f"{name}-mixed"):
        model = train()
        spoilt = mixed(model, source, study.pick(100, 4000, None))
        rate(f"{name}-mixed", model, spoilt, limit, **few_noises)

for name, spec, count, thrifty in [
    (
        "resnet-18",
        RESNET18,
        500,
        {"noise": ["weights-relative:0.05", "views-mirrored:0.3"], "draws": 8},
    ),
    ("vit", VIT, 250, {"noise": "views-mirrored:0.3", "draws": 3}),
]:
    options = study.pick(few_noises, thrifty, every_noise) | {"fit_share": 0.99}
    if study.wants(name):
        data = study.pictures("imagenet-500", study.pick(30, count, 500))
        rate(name, study.pretrained(spec), data, 0.1, **options)
    if study.wants(f"{name}-mixed"):
        model = shaken.Classifier(study.pretrained(spec))
        spoilt = mixed(model, "imagenet-500", study.pick(30, 250, 500))
        rate(f"{name}-mixed", model, spoilt, 0.1, **options)
