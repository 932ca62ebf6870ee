"""Which of the choices that the entropy paper leaves open move ViT's PI under pixel noise."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from common import figure_of, start
from torchvision import transforms

import shaken

study = start(__file__, __doc__)
SIGMAS = study.pick((0.5,), (0.5,), (0.1, 0.5, 1))
SIDE = study.pick(32, 224, 224)
MEAN = STD = 0.5  # ViT's own normalisation
CROP = transforms.Compose(
    [
        transforms.Grayscale(3),
        transforms.Resize(SIDE * 8 // 7),
        transforms.CenterCrop(SIDE),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
)
ALL_IMAGES = study.pick(32, 10_000, None)  # as many as Table 4's head has
# Each gets a head of its own, from fewer images unless it says so. The first changes nothing else.
HEADS = {
    "training": {
        "few-images": {},
        "more-images": {"limit": study.pick(32, 3000, 30_000)},
        "long-on-few": {"limit": 2000, "epochs": 100},
        "long-on-all": {"limit": ALL_IMAGES, "epochs": 60},
        "lower-rate": {"limit": ALL_IMAGES, "learning_rate": 1e-4},
    },
    "resizing": {"crop": {"preprocess": CROP}},
    "normalising": {"unnormalised": {"mean": 0, "std": 1}},
}


class OneChannel(shaken.PixelNoise):
    def shake(self, pixels, normal, sigma):
        return (pixels + sigma * normal[:, :1]).clamp(0, 1)


class Unclamped(shaken.PixelNoise):
    def shake(self, pixels, normal, sigma):
        return pixels + sigma * normal


class AfterNormalising(shaken.PixelNoise):
    def shake(self, pixels, normal, sigma):
        return pixels + STD * sigma * normal


class AfterNormalisingClamped(shaken.PixelNoise):
    """It is the normalised values that are clamped to [0, 1]."""

    def shake(self, pixels, normal, sigma):
        return ((pixels - MEAN) / STD + sigma * normal).clamp(0, 1) * STD + MEAN


class Enlarging(torch.nn.Module):
    """Resizes inside the model, so that noise enters ahead of the resizing."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, pixels):
        return self.network(F.interpolate(pixels, SIDE, mode="bilinear"))


@cache
def vit():
    return study.with_new_head("vit")


def vit_at_28_pixels():
    in_three_channels = {"mean": [MEAN] * 3, "std": [STD] * 3}
    network = Enlarging(vit().module)
    return shaken.Classifier(network, size=28, classes=vit().classes, **in_three_channels)


def rows_of(name, make_model, noises, **options):
    options |= {"noise": noises, "sigma": SIGMAS, "limit": study.pick(16, 128, 2000)}
    options["draws"] = 2  # PI's interval hardly depends on the draws of pixels
    audit = study.audit_on_mnist(f"pixels-{name}", make_model, **options)
    losses = {}
    for result in audit.results:
        losses.setdefault(result["noise"], []).append(figure_of(result, "pi"))
    return [[name, noise, audit.clean_accuracy, *cells] for noise, cells in losses.items()]


def table(title, rows):
    header = ["model", "noise", "clean", *(f"PI at σ = {sigma:g}" for sigma in SIGMAS)]
    study.table(title, header, rows)


def with_other_heads(part):
    rows = []
    for name, changes in list(HEADS[part].items())[: study.pick(1, None, None)]:
        options = {"backbone": "vit", "limit": study.pick(32, 1000, 10_000)} | changes
        rows += rows_of(name, partial(study.with_new_head, name=f"vit-{name}", **options), "pixels")
    table(f"ViT with other {part}", rows)


def with_noise_elsewhere():
    elsewhere = [OneChannel(), Unclamped(), AfterNormalising(), AfterNormalisingClamped()]
    rows = rows_of("table-4", vit, ["pixels", *elsewhere])
    rows += rows_of("at-28-pixels", vit_at_28_pixels, ["pixels", OneChannel()])
    table("Table 4's ViT, with the noise in other places", rows)


for part in HEADS:
    if study.wants(part):
        with_other_heads(part)
if study.wants("places"):
    with_noise_elsewhere()
