"""The questions in section 5.1 of the entropy paper, and whether PSI's best σ finds errors best."""

from functools import partial

from common import RESNET18, VIT, figure_of, spread, start

import shaken

study = start(__file__, __doc__)
TINY = {"limit": 16, "draws": 2}
LIGHT = study.pick(TINY, {"limit": 500}, {})
HEAVY = study.pick(TINY, {"limit": 100, "draws": 3}, {})


def audit(name, model, data, **options):
    return shaken.audit(model, study.data / data, out=study.work(f"open-{name}"), **options)


def size_of(found):
    return "{images} × {draws}".format_map(found.to_dict())


def lower_sigma():
    noises = study.pick(
        ["weights:0.01"],
        ["weights", "weights-relative", "pixels"],
        ["weights", "weights-relative", "pixels"],
    )
    # Finding a ladder for so large a model costs as much as this small audit does.
    by_hand = {
        "noise": ["weights:0.003,0.01,0.03", "weights-relative:0.1,0.3,0.6"],
        "limit": 32,
        "draws": 2,
    }
    runs = {
        "linear": audit("linear", study.linear(), "mnist", noise=noises, **LIGHT),
        "cct-2": audit("cct", study.cct(), "cifar10", noise=noises, **LIGHT),
        "resnet-18": audit(
            "resnet", study.pretrained(RESNET18), "imagenet-500", noise=noises, **HEAVY
        ),
        "vit": audit(
            "vit",
            study.pretrained(VIT),
            "imagenet-500",
            **study.pick(by_hand, by_hand, {"noise": noises}),
        ),
    }
    curves, best = [], []
    for name, found in runs.items():
        for noise in dict.fromkeys(result["noise"] for result in found.results):
            own = [result for result in found.results if result["noise"] == noise]
            points = "; ".join(
                f"{r['sigma']:g}: {spread(r['accuracy'], r['intervals']['accuracy'], 2)}"
                for r in own
            )
            curves.append([name, size_of(found), found.clean_accuracy, noise, points])
            winners = [
                max(own, key=key)
                for key in (lambda r: r["psi"]["1"], lambda r: r["entropy_auroc"] or 0)
            ]
            cells = [f"{r['sigma']:g} ({r['entropy_auroc'] or 0.5:.3f})" for r in winners]
            best.append([name, noise, *cells, found.to_dict()["max_softmax_auroc"]])
    study.table(
        "Where models break", ["model", "images × draws", "clean", "noise", "σ: accuracy"], curves
    )
    study.table(
        "σ (and the AUROC of its entropy for the clean model's errors)",
        ["model", "noise", "best by PSI(1)", "best by AUROC", "max softmax"],
        best,
    )
    study.figure("resnet-18", runs["resnet-18"].figures()["against sigma"])


def more_draws():
    rows = []
    for name, model, data, noise, images in [
        ("linear", study.linear(), "mnist", "weights:0.1,1", 1000),
        ("cct-2", study.cct(), "cifar10", "weights-relative:0.3", 100),
    ]:
        for draws in study.pick((2, 4), (10, 30, 100, 1000), (10, 30, 100, 300, 1000)):
            options = {"noise": noise, "draws": draws, "limit": study.pick(16, images, None)}
            found = shaken.audit(model, study.data / data, **options)
            rows += [
                [
                    f"{name}, {r['noise']} {r['sigma']:g}",
                    draws,
                    *(figure_of(r, key) for key in ("pi", "psi", "entropy")),
                ]
                for r in found.results
            ]
    study.table("More draws", ["model", "draws", "PI", "PSI(1)", "entropy"], sorted(rows))


def layers():
    rows = []
    for name, model, data, sigma, size in [
        ("cct-2", study.cct(), "cifar10", 0.3, LIGHT),
        ("resnet-18", study.pretrained(RESNET18), "imagenet-500", 0.2, HEAVY),
    ]:
        for part in ("head", "backbone", "each"):
            found = audit(f"{name}-{part}", model, data, layers=part, sigma=sigma, **size)
            rows += [
                [
                    name,
                    sigma,
                    r["layers"],
                    r["weights_shaken"],
                    figure_of(r, "flips"),
                    figure_of(r, "pi"),
                ]
                for r in found.results
            ]
        study.figure(f"{name}-blocks", found.figures()["fragility"])
    study.table("Parts shaken alone", ["model", "σ", "part", "of the weights", "flips", "PI"], rows)


def side_by_side(title, audits):
    rows, first = [], next(iter(audits.values()))
    for name, found in audits.items():
        for result, gain in zip(
            found.results, shaken.compare(first, found).to_dict()["results"], strict=True
        ):
            figures = [figure_of(of, key) for of in (result, gain) for key in ("pi", "psi")]
            rows.append(
                [f"{result['noise']} {result['sigma']:g}", name, found.clean_accuracy, *figures]
            )
    header = ["noise", "model", "clean", "PI", "PSI(1)", "PI minus the first's", "PSI(1) likewise"]
    study.table(f"{title} ({size_of(first)})", header, sorted(rows, key=lambda row: row[0]))


def checkpoints():
    folder, noises = study.cct().folder, ["weights-relative:0.1,0.4", "pixels:0.03,0.1"]
    names = [f"epoch-{n}" for n in study.pick((1, 3), (1, 3, 10), (1, 3, 10))]
    audits = {name: audit(name, folder / name, "cifar10", noise=noises, **LIGHT) for name in names}
    side_by_side("Checkpoints of cct-2", audits)


def sizes():
    """The first two had the same pretraining, and the first and the last have the same size."""
    audits = {
        name: study.audit_on_mnist(
            f"open-{name}",
            partial(study.with_new_head, name, f"sizes-{name}", limit=study.pick(32, 2000, None)),
            noise=["weights-relative:0.05", "pixels:0.03,0.1"],
            limit=study.pick(16, 128, 2000),
            draws=study.pick(2, 5, 10),
        )
        for name in ("convnext-tiny", "convnext-base", "convnext-tiny-1k")
    }
    side_by_side("ConvNeXt-Tiny and ConvNeXt-Base", audits)


for part in (lower_sigma, more_draws, layers, checkpoints, sizes):
    if study.wants(part.__name__):
        part()
