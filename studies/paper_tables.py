"""Tables 2 to 4 and Figures 12 to 15 of the entropy paper, ours beside theirs."""

from functools import partial

from common import spread, start

import shaken

SIGMAS = (0.1, 0.5, 1, 10)
COLUMNS = ("PI", "PSI(0.1)", "PSI(0.5)", "PSI(1)", "PSI(2)")
# A row for each σ.
PAPER = {
    "linear": {
        "weights": [
            (0.021, 0.965, 1.226, 1.551, 2.203),
            (0.31, 0.679, 1.025, 1.458, 2.324),
            (0.588, 0.423, 0.712, 1.072, 1.793),
            (0.783, 0.125, 0.157, 0.197, 0.277),
        ],
        "pixels": [
            (0.024, 0.939, 1.122, 1.351, 1.808),
            (0.614, 0.345, 0.513, 0.722, 1.142),
            (0.741, 0.2, 0.295, 0.412, 0.648),
            (0.819, 0.099, 0.108, 0.119, 0.14),
        ],
    },
    "convnext": {
        "weights": [
            (0.838, 0.100, 0.100, 0.101, 0.102),
            (0.839, 0.100, 0.102, 0.104, 0.109),
            (0.835, 0.100, 0.100, 0.100, 0.099),
            (0.839, 0.099, 0.103, 0.106, 0.114),
        ],
        "pixels": [
            (0.276, 0.705, 0.870, 1.077, 1.492),
            (0.668, 0.303, 0.437, 0.605, 0.940),
            (0.836, 0.103, 0.106, 0.109, 0.115),
            (0.841, 0.100, 0.104, 0.110, 0.123),
        ],
    },
    "vit": {
        "weights": [
            (0.858, 0.097, 0.091, 0.085, 0.071),
            (0.848, 0.097, 0.085, 0.070, 0.049),
            (0.848, 0.099, 0.098, 0.096, 0.094),
            (0.850, 0.100, 0.101, 0.104, 0.108),
        ],
        "pixels": [
            (0.354, 0.625, 0.754, 0.915, 1.236),
            (0.471, 0.522, 0.711, 0.948, 1.421),
            (0.784, 0.177, 0.231, 0.299, 0.435),
            (0.852, 0.096, 0.096, 0.096, 0.096),
        ],
    },
}

study = start(__file__, __doc__)
LIGHT, HEAVY = ["pixels:0.1,0.5"], ["pixels:1,10", "weights:0.1,0.5,1,10"]


def repeat(name, make_model, noises, limit, **options):
    work = f"table-{name}-{len(noises)}-{limit or 'all'}"
    audit = study.audit_on_mnist(work, make_model, noise=noises, limit=limit, **options)
    summary = audit.to_dict()
    clean = spread(audit.clean_accuracy, summary["clean_accuracy_interval"])
    study.table(
        f"{name}: ours / the paper's, which is bold outside our interval ({summary['images']} "
        f"images, {summary['draws']} draws, {summary['dtype']}, clean accuracy {clean})",
        ["noise", "σ", *COLUMNS, "entropy", "collapses onto", "invalid votes"],
        [row(result, PAPER[name]) for result in audit.results],
    )
    for kind, noise, sigma, figure in eac_figures(audit):
        if sigma in ("0.1", "10"):
            study.figure(f"{name}-{kind}-{noise}-{sigma}", figure)


def row(result, paper):
    ours = result["pi"], *result["psi"].values()
    intervals = result["intervals"]["pi"], *result["intervals"]["psi"].values()
    theirs = paper[result["noise"]][SIGMAS.index(result["sigma"])]
    return [
        result["noise"],
        f"{result['sigma']:g}",
        *map(beside, ours, intervals, theirs),
        result["entropy"],
        ", ".join(result["fallback_classes"]),
        result["invalid_votes"],
    ]


def beside(ours, interval, theirs):
    inside = interval is None or interval[0] <= theirs <= interval[1]
    return f"{spread(ours, interval)} / " + (f"{theirs:.3f}" if inside else f"**{theirs:.3f}**")


def eac_figures(audit):
    for title, figure in audit.figures().items():
        if title.startswith("EAC"):
            _, kind, noise, *_, sigma = title.replace(",", "").split()
            yield kind, noise, sigma, figure


if study.wants("linear"):
    linear, limit = study.linear(), study.pick(100, None, None)
    noises = study.pick(LIGHT, LIGHT + HEAVY, LIGHT + HEAVY)
    repeat("linear", lambda: linear, noises, limit, dtype="fp32")
    still = shaken.audit(linear, study.data / "mnist", noise="pixels:0", limit=limit)
    for kind, _, _, figure in eac_figures(still):
        study.figure(f"linear-{kind}-clean", figure)
for name, backbone in {"convnext": "convnext-base", "vit": "vit"}.items():
    if study.wants(name):
        make_model = partial(study.with_new_head, backbone)
        repeat(name, make_model, LIGHT, study.pick(20, 300, None))
        if study.size != "tiny":  # six more settings, on fewer images to save hours
            repeat(name, make_model, HEAVY, study.pick(None, 128, None))
