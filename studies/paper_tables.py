"""Tables 2 to 4 and Figures 12 to 15 of the entropy paper, ours beside theirs."""

from common import VIT, figure_of, start

import shaken

SIGMAS = (0.1, 0.5, 1, 10)
# For each σ: PI, then PSI at λ = 0.1, 0.5, 1 and 2.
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
mnist = study.data / "mnist"


def repeat(name, model, paper, images, plan):
    """`plan` gives, for each number of draws, the noises to run with it."""
    rows = {}
    for draws, noises in plan.items():
        out = study.work(f"table-{name}-{draws}")
        audit = shaken.audit(model, mnist, out=out, noise=noises, draws=draws, limit=images)
        rows |= {(r["noise"], r["sigma"]): row(r, draws, paper) for r in audit.results}
        for kind, noise, sigma, figure in eac_figures(audit):
            if sigma in ("0.1", "10"):
                study.figure(f"{name}-{kind}-{noise}-{sigma}", figure)
    summary = audit.to_dict()
    study.table(
        f"{name}: ours / the paper's {paper} ({summary['images']} images, {summary['dtype']}, "
        f"clean accuracy {audit.clean_accuracy:.3f})",
        ["noise", "σ", "draws", "PI", "PSI(0.1)", "PSI(0.5)", "PSI(1)", "PSI(2)", "collapses onto"],
        [rows[key] for key in sorted(rows)],
    )


def eac_figures(audit):
    for title, figure in audit.figures().items():
        if title.startswith("EAC"):
            _, kind, noise, *_, sigma = title.replace(",", "").split()
            yield kind, noise, sigma, figure


def row(result, draws, paper):
    pi, *psis = PAPER[paper][result["noise"]][SIGMAS.index(result["sigma"])]
    pairs = [
        f"{ours:.2f} / {psi:.2f}" for ours, psi in zip(result["psi"].values(), psis, strict=True)
    ]
    pairs[2] = f"{figure_of(result, 'psi')} / {psis[2]:.3f}"
    setting = [result["noise"], f"{result['sigma']:g}", draws]
    fallback = ", ".join(result["fallback_classes"])
    return [*setting, f"{figure_of(result, 'pi')} / {pi:.3f}", *pairs, fallback]


def with_new_head(name, backbone):
    return shaken.train(
        study.pretrained(backbone),
        mnist,
        out=study.work(name),
        head_only=True,
        # A head on 2,000 images gets a thirtieth of the paper's steps, so it gets more epochs.
        epochs=study.pick(2, 100, 10),
        split="train",
        limit=study.pick(64, 2000, None),
    )


WHOLE = {10: ["weights:0.1,0.5,1,10", "pixels:0.1,0.5,1,10"]}
# Where the paper finds chance, a small run spends three draws on a large model.
THRIFTY = {10: ["pixels:0.1,0.5"], 3: ["weights:0.1,0.5,1,10", "pixels:1,10"]}
TINY = {2: ["pixels:0.5"]}
light = study.pick(20, 1000, None), study.pick(TINY, WHOLE, WHOLE)
heavy = study.pick(20, 200, None), study.pick(TINY, THRIFTY, WHOLE)

if study.wants("linear"):
    linear, limit = study.linear(), study.pick(100, None, None)
    repeat("linear", linear, "linear", limit, light[1])
    still = shaken.audit(linear, mnist, noise="pixels:0", limit=limit)
    for kind, _, _, figure in eac_figures(still):
        study.figure(f"linear-{kind}-clean", figure)
if study.wants("convnext"):
    try:
        convnext = None if study.size == "tiny" else shaken.Classifier("timm:convnext_base.fb_in1k")
    except shaken.ShakenError as error:
        print(f"Two other models stand in for ConvNeXt-Base. {error}\n")
        convnext = None
    if convnext:
        repeat("convnext", with_new_head("convnext", convnext), "convnext", *heavy)
    else:
        repeat("small-convnext", study.convnext(24), "convnext", *light)
        repeat("resnet-50", with_new_head("resnet-50", "timm:resnet50.a1_in1k"), "convnext", *heavy)
if study.wants("vit"):
    repeat("vit", with_new_head("vit", VIT), "vit", *heavy)
