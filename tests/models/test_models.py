import copy
import io
import sys
import warnings

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import ROOT, SmallNet, Wrapped, as_pixels
from PIL import Image
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from torch import nn
from torchvision import transforms

import shaken

DIGITS = [str(digit) for digit in range(10)]


def scores(model, data, **options):
    return shaken.predict(model, data, progress=False, **options).values


@torch.no_grad()
def plain(model, images):
    return model(as_pixels(images)).softmax(1).numpy()


@pytest.fixture(scope="module")
def photos(public_data):
    paths = sorted((public_data / "imagenet-500").glob("*/*"))[::170]
    return paths, [Image.open(path).convert("RGB") for path in paths]


def assert_same_logits(probabilities, logits, tolerance=2e-3):
    assert np.log(probabilities) == pytest.approx(logits.log_softmax(1).numpy(), abs=tolerance)


@torch.no_grad()
def test_timm_logits_equal_its_own_pipeline(photos):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(image) for image in photos[1]]))
    assert_same_logits(scores("timm:resnet18.a1_in1k", photos[0], resize="crop"), expected)


@torch.no_grad()
def test_hugging_face_logits_equal_its_own_pipeline(photos, capsys):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    name = "google/vit-base-patch16-224"
    inputs = AutoImageProcessor.from_pretrained(name)(photos[1], return_tensors="pt")
    expected = AutoModelForImageClassification.from_pretrained(name)(**inputs).logits
    capsys.readouterr()
    # Its resizing differs from Pillow's by one grey level in a few pixels.
    assert_same_logits(scores(f"hf:{name}", photos[0]), expected, 0.03)
    assert "Loading weights" not in capsys.readouterr().err


@torch.no_grad()
def test_a_fine_tuned_torchvision_checkpoint_needs_no_code(tmp_path):
    model = torchvision.models.squeezenet1_1(num_classes=3).eval()
    save_file(model.state_dict(), tmp_path / "tuned.safetensors")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 410, 3), np.uint8))
    expected = model(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()(image)[None])
    options = {"weights": tmp_path / "tuned.safetensors", "classes": "a,b,c", "resize": "crop"}
    assert_same_logits(scores("torchvision:squeezenet1_1", [image], **options), expected)


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "model._orig_mod."])
def test_checkpoints_load_whatever_wrapped_them(net, few, tmp_path, prefix):
    state = {prefix + name: value for name, value in net.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "last.ckpt")
    factory = f"{ROOT / 'tests/helpers.py'}:SmallNet"
    found = scores(factory, few, weights=tmp_path / "last.ckpt")
    assert found == pytest.approx(plain(net, few[0]), abs=1e-4)


def test_bad_checkpoints_are_refused(net, tmp_path):
    path = tmp_path / "weights.pt"
    torch.save(net.state_dict(), path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(shaken.ShakenError, match="cut short"):
        shaken.Classifier(SmallNet(), weights=path)
    with pytest.raises(shaken.ShakenError, match="lacks"):
        shaken.Classifier(SmallNet(), weights=net.stem.state_dict())


@pytest.mark.parametrize(
    "after",
    [
        lambda z: (z, z.sum()),
        lambda z: {"features": z[:, :3], "logits": z},
        lambda z: z.log_softmax(1),
        lambda z: z.softmax(1),
    ],
    ids=["tuple", "dict", "log-probabilities", "probabilities"],
)
def test_every_form_of_output_gives_the_same_scores(net, few, after):
    assert scores(Wrapped(net, after), few) == pytest.approx(plain(net, few[0]), abs=1e-4)


def test_sigmoids_are_asked_about_and_one_logit_means_two_classes(net, few):
    logits = net(as_pixels(few[0])).detach()
    with pytest.raises(shaken.ShakenError, match=r"outputs[`=]"):
        scores(Wrapped(net, torch.sigmoid), few)
    found = scores(Wrapped(net, torch.sigmoid), few, outputs="sigmoids")
    assert found == pytest.approx(logits.sigmoid().numpy(), abs=1e-4)
    found = scores(Wrapped(net, lambda z: z[:, 3]), few)
    assert found[:, 1] == pytest.approx(logits[:, 3].sigmoid().numpy(), abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.half(),
        lambda m: m.double(),
        lambda m: nn.utils.parametrizations.weight_norm(m.narrow) and m,
        lambda m: torch.jit.trace(m, torch.zeros(2, 1, 8, 8)),
    ],
    ids=["half", "double", "parametrised", "traced"],
)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_other_precisions_and_rewritten_modules_are_shaken(net, few, change):
    found = shaken.audit(change(copy.deepcopy(net)), few, noise="weights:1", layers="head")
    assert found.clean_accuracy == (plain(net, few[0]).argmax(1) == few[1]).mean()
    assert found.results[0]["flips"] > 0.1


def test_a_preprocess_function_gets_its_noise_before_its_normalisation(net, few):
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.2, 0.8)])
    own, stated = (
        shaken.audit(net, few, noise="pixels:0", **options).to_pandas().certainty.to_numpy()
        for options in ({"preprocess": steps}, {"mean": 0.2, "std": 0.8})
    )
    assert own == pytest.approx(stated, abs=1e-4)
    seen = []
    model = Wrapped(net, before=lambda pixels: seen.append(pixels.aminmax()) or pixels)
    shaken.audit(model, few, noise="pixels:5", preprocess=steps)
    assert (min(s.min for s in seen), max(s.max for s in seen)) == pytest.approx(
        (-0.25, 1), abs=1e-4
    )


def test_predictors_that_are_no_modules(net, few, digits):
    import onnxruntime

    exported = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (torch.zeros(7, 1, 8, 8),), exported, dynamo=False)
    asked = {"noise": ["pixels:0.3", "views:0.3"], "draws": 3}
    expected = shaken.audit(net, few, **asked).votes
    session = onnxruntime.InferenceSession(exported.getvalue())
    assert np.array_equal(shaken.audit(session, few, **asked).votes, expected)
    only_class = shaken.Classifier(lambda pixels: net(pixels).argmax(1), classes=DIGITS)
    assert np.array_equal(shaken.audit(only_class, few, **asked).votes, expected)
    rows = digits[0].reshape(-1, 64) / 255
    fitted = LogisticRegression(max_iter=300).fit(rows, digits[1])
    assert scores(fitted, few) == pytest.approx(fitted.predict_proba(rows[:60]), abs=1e-4)
    with pytest.raises(shaken.ShakenError, match="no weights"):
        shaken.audit(fitted, few, noise="weights:0.1")


def test_noise_that_changes_no_output_is_refused(net, few):
    class Frozen(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.Linear(3, 3)
            self.register_buffer("matrix", torch.randn(64, 10))

        def forward(self, pixels):
            return pixels.flatten(1) @ self.matrix

    with pytest.raises(shaken.ShakenError, match="changes no output"):
        shaken.audit(Frozen(), few, noise="weights:1")
    share = shaken.audit(net, few, noise="weights:0.1", layers="head").results[0]["weights_shaken"]
    assert share == 250 / sum(weight.numel() for weight in net.parameters())


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda z: nn.functional.dropout(z, 0.5), "at random"),
        (lambda z: z - z.mean(0), "rest of its batch"),
        (lambda z: z * torch.nan, "NaN"),
        (lambda z: z.view(-1, 77), "fails on images of shape"),
    ],
)
def test_models_that_cannot_be_trusted_are_caught(net, few, after, message):
    with pytest.raises(shaken.ShakenError, match=message):
        shaken.audit(Wrapped(net, after), few)


def test_a_model_that_writes_into_its_input_spoils_no_draw(net, few):
    asked = {"noise": ["weights:0.05", "pixels:0.2"], "draws": 3}
    with pytest.warns(shaken.ShakenWarning, match="writes into its input"):
        found = shaken.audit(Wrapped(net, before=lambda x: x.mul_(0.5)), few, **asked)
    careful = shaken.audit(Wrapped(net, before=lambda x: x * 0.5), few, **asked)
    assert np.array_equal(found.votes, careful.votes)


def test_imagenet_names_are_unique_and_case_matters_first():
    from shaken._models.imagenet import imagenet_classes

    classes = imagenet_classes()
    assert len(set(classes.ids)) == 1000
    names = ["Cardigan", "cardigan", "n02012849", "n03126707", "GOLDFISH"]
    assert classes.require(names, "") == [264, 474, 134, 517, 1]
    with pytest.raises(shaken.ShakenError, match="could be any of"):
        classes.require(["crane"], "")


def test_a_model_that_cannot_be_had_gets_one_message(cli, digits_file, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route\nand a long story")

    def message(model):
        return cli("audit", model, digits_file, "--out", "run", status=2)

    monkeypatch.setattr(timm, "create_model", offline)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "(no route). Check the name and the network" in message("timm:resnet18")
    assert "extra 'hf'" in message("hf:any/model")
    assert "There is no model" in message("resnet18")
    assert "does not exist" in message("mine.py:build")
