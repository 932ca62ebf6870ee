"""Each corruption against an independent implementation, and audits under them."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from pinned import shapes
from scipy import ndimage, stats
from sklearn.datasets import load_sample_image

import shaken
from shaken._engine.noise.corruptions import CORRUPTIONS
from shaken._engine.noise.settings import NOISES

PHOTO = Image.fromarray(load_sample_image("flower.jpg")).resize((96, 64))
NEW = shapes(400, 2)


def corrupted(name, image, sigma, angle=1.0):
    pixels = torch.tensor(np.atleast_3d(image) / 255).float().permute(2, 0, 1)[None]
    found = NOISES[name].apply(pixels, sigma, torch.tensor([angle]))
    return 255 * found[0].permute(1, 2, 0).numpy()


def compressed(image, sigma):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=round(100 * (1 - sigma)))
    return Image.open(file)


def shrunk(image, sigma):
    small = [round(side / (1 + sigma)) for side in image.size]
    return image.resize(small, Image.Resampling.BILINEAR).resize(
        image.size, Image.Resampling.BILINEAR
    )


def floats(image):
    return np.atleast_3d(image).astype(float)


def streaked(image, length, angle=1.0):
    steps = (np.arange(200) + 0.5) / 200 * length - length / 2
    moves = np.outer(steps, [np.sin(angle), np.cos(angle), 0])
    return np.mean(
        [ndimage.shift(floats(image), by, order=1, mode="mirror") for by in moves[2::5]], 0
    )


OTHERS = {
    "blur": lambda im, s: ndimage.gaussian_filter(floats(im), (s, s, 0), mode="mirror"),
    "motion": streaked,
    "jpeg": compressed,
    "dark": lambda im, s: ImageEnhance.Brightness(im).enhance(2**-s),
    "bright": lambda im, s: ImageEnhance.Brightness(im).enhance(2**s),
    "contrast": lambda im, s: ImageEnhance.Contrast(im).enhance(1 - s),
    "low-resolution": shrunk,
    "rotate": lambda im, s: ndimage.rotate(floats(im), s, reshape=False, order=1, mode="reflect"),
}


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("corruption", CORRUPTIONS, ids=lambda corruption: corruption.name)
def test_a_corruption_does_what_pillow_or_scipy_do(corruption, mode):
    image = PHOTO.convert(mode)
    for sigma in corruption.strengths[::2]:
        found = corrupted(corruption.name, image, sigma)
        assert np.abs(found - floats(OTHERS[corruption.name](image, sigma))).max() < 2
        assert np.abs(found - floats(image)).max() > 10


def test_the_camera_costs_one_pass_for_a_corruption_without_randomness(shapes_model):
    seen = []

    def model(pixels):
        seen.append(len(pixels))
        return shapes_model.module.eval()(pixels)

    def passes(count):
        seen.clear()
        found = shaken.audit(model, NEW[0][:count], noise="camera", progress=False)
        return found, sum(seen)

    (found, many), (_, few) = passes(200), passes(100)
    assert many - few == 100 * (1 + 21 + 3 * 10)
    assert {r["noise"] for r in found.results if r["entropy"] is not None} == {"motion"}
    assert len(found.results) == 24 and found.to_pandas().entropy.isna().sum() == 21 * 200


def test_accuracy_under_corruption_is_that_on_images_corrupted_beforehand(shapes_model, tmp_path):
    asked = {"noise": ["dark:0,1,2", "blur:1"], "draws": 1, "out": tmp_path / "run"}
    found = shaken.audit(shapes_model, NEW, **asked)
    pictures = NEW[0] / 255
    blurred = ndimage.gaussian_filter(pictures, (0, 1, 1, 0), mode="mirror")
    right = []
    for images in (pictures, pictures / 2, pictures / 4, blurred):
        scores = shaken.predict(shapes_model, images.astype(np.float32))
        right.append(np.array(found.classes)[scores.values.argmax(1)] == NEW[1])
    assert [r["accuracy"] for r in found.results] == pytest.approx(np.mean(right, 1), abs=0.003)
    summary, overall = found.to_dict(), (np.mean(right[1:3], 0) + right[3]) / 2
    assert summary["harms"]["mean_accuracy"] == pytest.approx(overall.mean(), abs=0.003)
    assert summary["harms"]["interval"] == pytest.approx(
        stats.ttest_1samp(overall, 0).confidence_interval(), abs=0.004
    )
    assert summary["clean_accuracy_interval"] == pytest.approx(
        stats.binomtest(right[0].sum(), 400).proportion_ci(method="wilson")
    )
    losses = {name: (right[0] - overall)[NEW[1] == name].mean() for name in found.classes}
    assert summary["harms"]["classes"][0]["class"] == max(losses, key=losses.get)
    assert summary["harms"]["worst"] == (
        "dark" if np.mean(right[1:3]) < right[3].mean() else "blur"
    )
    assert shaken.load(tmp_path / "run").to_dict() == summary
    assert "stops less exposure" in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.parametrize("corruption", CORRUPTIONS, ids=lambda corruption: corruption.name)
def test_a_corruption_has_a_grid_of_sigma_and_ignores_the_batch(shapes_model, corruption):
    found = shaken.audit(shapes_model, NEW, noise=corruption.name, limit=100, draws=2)
    flips = [result["flips"] for result in found.results]
    assert flips[0] < flips[-1] and found.results[-1]["sigma"] <= corruption.limit
    alone = shaken.audit(shapes_model, NEW, like=found, batch_size=7)
    assert np.mean(alone.votes == found.votes) > 0.995
