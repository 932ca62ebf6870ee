"""A model or a noise is the same only if it does the same."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Wrapped
from PIL import ImageOps
from sklearn.svm import SVC

import shaken
from shaken import ShakenError
from shaken._engine.noise import draw

FREE = {"max_error": 0.1, "score": "max-softmax", "progress": False}
QUICK = {"noise": "pixels:0.2", "draws": 2, "progress": False}
EDITS = {
    "temperature": {"after": lambda logits: logits / 1.1},
    "one class's offset": {"after": lambda logits: logits + torch.eye(10)[7]},
    "two classes swapped": {"after": lambda logits: logits[:, [1, 0, *range(2, 10)]]},
    "input mirrored": {"before": lambda pixels: pixels.flip(3)},
}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch, undrawn):
    monkeypatch.chdir(tmp_path)


class Pixel(shaken.PixelNoise):
    def __init__(self, strength):
        self.strength = lambda: strength  # a repr doesn't show it

    def shake(self, pixels, normal, sigma):
        return (pixels + sigma * self.strength() * normal).clamp(0, 1)


class Weight(shaken.WeightNoise):
    __init__ = Pixel.__init__

    def shake(self, weight, normal, sigma):
        return weight + sigma * self.strength() * normal


class View(shaken.ViewNoise):
    __init__ = Pixel.__init__

    def shake(self, clean, uniform, sigma):
        return clean._replace(left=clean.left + sigma * self.strength() * uniform[0])


@pytest.mark.parametrize("edit", EDITS)
def test_no_job_takes_the_same_weights_with_other_code(net, digits, few, edit):
    same, edited = Wrapped(net), Wrapped(net, **EDITS[edit])
    shaken.calibrate(same, digits, out="gate", **FREE)
    shaken.audit(same, few, out="run", **QUICK)
    truth = np.eye(10)[few[1]]
    cuts = shaken.threshold(shaken.predict(same, few), truth)
    other_data = digits[0][100:120]
    shaken.label(shaken.predict(same, other_data), rule="tuned", thresholds=cuts)
    with pytest.raises(ShakenError, match="answers otherwise"):
        shaken.load("gate", model=edited)
    for job in (
        lambda: shaken.audit(edited, few, out="run", **QUICK),
        lambda: shaken.audit(edited, few, **QUICK).save("run"),
        lambda: shaken.calibrate(edited, digits, out="gate", **FREE),
        lambda: shaken.label(shaken.predict(edited, other_data), rule="tuned", thresholds=cuts),
    ):
        with pytest.raises(ShakenError, match=r"in the model's behaviour"):
            job()


def test_another_machines_rounding_is_the_same_model(net, digits):
    gate = shaken.calibrate(Wrapped(net), digits, out="gate", **FREE)
    rounded = Wrapped(net, lambda logits: logits * (1 + 3e-4 * torch.sin(1e3 * logits)))
    assert shaken.load("gate", model=rounded)(digits[0][:50]).label == gate(digits[0][:50]).label


def test_a_gate_knows_its_preprocess_function_and_its_fitted_svc(net, digits):
    shaken.calibrate(net, digits, out="gate", preprocess=lambda image: image, **FREE)
    assert shaken.load("gate", model=net, preprocess=lambda image: image.copy()).certified
    with pytest.raises(ShakenError, match="answers otherwise"):
        shaken.load("gate", model=net, preprocess=ImageOps.mirror)
    rows = digits[0][:500].reshape(500, -1) / 255
    swapped = np.array([0, 1, 2, 3, 4, 6, 5, 7, 8, 9])[digits[1][:500]]
    good, bad = (SVC(gamma=0.5).fit(rows, labels) for labels in (digits[1][:500], swapped))
    shaken.calibrate(good, (digits[0][500:], digits[1][500:]), out="svc", **FREE)
    assert shaken.load("svc", model=copy.deepcopy(good)).certified
    with pytest.raises(ShakenError, match="answers otherwise"):
        shaken.load("svc", model=bad)


@pytest.mark.parametrize("kind", [Pixel, Weight, View])
def test_noises_that_differ_share_no_work_and_no_gate(net, digits, few, kind):
    def audit(strength, **options):
        return shaken.audit(net, few, noise=kind(strength), sigma=0.2, draws=2, **options)

    first = audit(1, out="run")
    assert np.array_equal(audit(1, out="run").votes, first.votes)
    with pytest.raises(ShakenError, match=f"another {kind.__name__}"):
        audit(0.5, out="run")
    audit(1, out="begun")
    Path("begun/shaken.json").unlink()
    for name in ("images.parquet", "pictures.parquet", "report.html"):
        Path("begun", name).unlink()
    Path("begun/blocks").rename("blocks")
    Path("begun/.report.html.shaken").unlink()
    audit(0.5).save("begun")
    Path("blocks").rename("begun/blocks")  # the other noise's work, under the same key
    assert np.array_equal(audit(0.5, out="begun").votes, audit(0.5).votes)
    assert not np.array_equal(audit(0.5).votes, first.votes)

    asked = FREE | {"score": "probability", "sigma": 0.05, "draws": 2, "out": "gate"}
    shaken.calibrate(net, digits, noise=kind(1), **asked)
    assert shaken.load("gate", model=net, noise=kind(1)).certified
    with pytest.raises(ShakenError, match="another"):
        shaken.load("gate", model=net, noise=kind(0.5))
    with pytest.raises(ShakenError, match="the noise's behaviour"):
        shaken.calibrate(net, digits, noise=kind(0.5), **asked)


def test_a_gate_notices_other_random_values(net, digits, monkeypatch):
    shaken.calibrate(net, digits, out="gate", **FREE | {"score": "probability:views:0.2"})
    assert json.loads(Path("gate/shaken.json").read_text())["identity"]["sampler"] == 3
    monkeypatch.setattr(draw, "view_uniform", lambda seed, number: (0.5,) * 8)
    with pytest.raises(ShakenError, match="another views"):
        shaken.load("gate", model=net)


def test_like_repeats_an_own_noise_and_the_precision(net, few):
    first = shaken.audit(net, few, noise=Pixel(2), sigma=0.2, draws=2, dtype="bf16")
    again = shaken.audit(net, few, like=first)
    assert again.to_dict()["dtype"] == "bf16" and np.array_equal(again.votes, first.votes)


def test_an_image_of_an_untested_size_goes_to_review(net, digits):
    any_size = Wrapped(net, before=torch.nn.AdaptiveAvgPool2d(8))
    gate = shaken.calibrate(any_size, digits, **FREE)
    image = digits[0][gate(digits[0][:20]).accepted.argmax()]
    with pytest.warns(shaken.ShakenWarning, match="its size is 16 × 16, and the gate is for 8 × 8"):
        found = gate([image, image.repeat(2, 0).repeat(2, 1)])
    assert found.accepted.tolist() == [True, False]


def test_train_notices_other_classes_and_other_code(net, few):
    data, names = (few[0], np.array(["a", "b"])[few[1] % 2]), ["a", "b"]
    shaken.train(Wrapped(net), data, out="model", epochs=1, classes=names)
    for model, classes, message in [
        (Wrapped(net), ["b", "a"], "classes"),
        (Wrapped(net), ["A", "B"], "classes"),
        (Wrapped(net, before=lambda pixels: 1 - pixels), names, "behaviour"),
    ]:
        with pytest.raises(ShakenError, match=message):
            shaken.train(model, data, out="model", epochs=1, classes=classes)
