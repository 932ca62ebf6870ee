"""Models as people have them: several outputs, checkpoints, exports and other preprocessing."""

import argparse
import collections
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from helpers import COLOURS, ROOT, Wrapped, clean_audit, colour_reader, swatches
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

import shaken
from shaken._models.classifier import loaded_of
from shaken._models.hubs import load_torchvision
from shaken._models.weights import speller

IMAGES, LABELS = DATA = swatches()
pytestmark = pytest.mark.usefixtures("cli", "undrawn")


def accuracy(model, data=DATA, **options):
    return clean_audit(model, data, **options)["clean_accuracy"]


def said(pattern):
    return pytest.warns(shaken.ShakenWarning, match=pattern)


def features(logits):
    return logits.flip(1).repeat(1, 2).relu()


Named = collections.namedtuple("Named", "embedding logits")


@pytest.mark.parametrize(
    "answer",
    [
        lambda logits: (features(logits), logits),
        lambda logits: (logits.sum(), logits.argmax(1), logits[..., None, None], logits.softmax(1)),
        lambda logits: {"pooled": features(logits), "heads": {"colour": logits}, "loss": None},
        lambda logits: Named(-logits, logits),
    ],
)
def test_the_scores_are_found_among_other_outputs_by_the_class_count_or_their_name(answer):
    assert accuracy(Wrapped(colour_reader(), answer)) == 1


def tiny_hf(kind="ViT", **more):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    sizes["num_hidden_layers"] = 1
    if kind == "Swin":
        sizes = {"embed_dim": 8, "depths": [2], "num_heads": [1], "window_size": 2}
    config = getattr(transformers, f"{kind}Config")(image_size=8, patch_size=2, **sizes, **more)
    torch.manual_seed(0)
    return getattr(transformers, f"{kind}ForImageClassification")(config).eval()


def test_a_backbone_is_no_classifier():
    resnet = timm.create_model("test_resnet", num_classes=0)
    for backbone in (resnet, nn.Sequential(resnet), tiny_hf().vit):
        with pytest.raises(shaken.ShakenError, match="without a head"):
            shaken.predict(backbone, IMAGES)
    names = list(map(str, range(resnet.num_features)))
    assert shaken.predict(resnet, IMAGES, classes=names, outputs="logits").classes == names
    with_head = nn.Sequential(resnet, nn.Linear(resnet.num_features, 3))
    assert shaken.predict(with_head, IMAGES).values.shape == (12, 3)


@pytest.mark.parametrize("before", [0, 1])
def test_wordnet_ids_find_imagenets_outputs_also_behind_a_background(before):
    wide = Wrapped(colour_reader(), lambda x: nn.functional.pad(x, (before, 997), value=-9))
    ids = timm.data.ImageNetInfo().label_names()
    names = ["other"] * before + timm.data.ImageNetInfo().label_descriptions()
    for classes in (None, names):
        assert accuracy(wide, (IMAGES, np.array(ids)[LABELS]), classes=classes) == 1


def test_both_heads_of_a_distilled_model_are_trained():
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 1}
    model = timm.models.deit.VisionTransformerDistilled(**sizes)
    trained = shaken.train(model, DATA, out="m", head_only=True, epochs=40, learning_rate=0.03)
    loss = -np.log(shaken.predict(trained, IMAGES).values[range(12), LABELS]).mean()
    assert loss == pytest.approx(trained.to_dict()["losses"][-1], rel=0.1)
    assert trained.module.head.weight.std() > 0.1 < trained.module.head_dist.weight.std()


class Settings(dict):
    pass


class RunsCode:
    def __reduce__(self):
        return eval, ("open('ran', 'w')",)


GOOD = colour_reader().state_dict()


@pytest.mark.parametrize(
    "saved",
    [
        {"model": GOOD, "args": argparse.Namespace(out=Path("x")), "best": np.float64(0.9)},
        {"weights": GOOD, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}},
        {"state_dict": {f"net.{k}": v for k, v in GOOD.items()}, "hparams": Settings(rate=0.1)},
        {"run": {"network": GOOD}, "history": collections.defaultdict(list, loss=[np.ones(2)])},
        {"model": GOOD, "hook": RunsCode()},
    ],
)
def test_a_training_checkpoint_loads_and_none_of_its_code_runs(saved):
    allowed = set(torch.serialization.get_safe_globals())
    torch.save(saved, "last.ckpt")
    assert accuracy(colour_reader(0), weights="last.ckpt") == 1
    assert not Path("ran").exists() and set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize(
    "names", [tuple(COLOURS), dict(enumerate(COLOURS)), {"blue": 2, "red": 0, "green": 1}]
)
def test_class_names_come_in_many_forms_and_from_checkpoints(names):
    Path("names.json").write_text(json.dumps(names))
    torch.save({"model": GOOD, "meta": {"CLASSES": names}}, "last.pt")
    for options in ({"classes": names}, {"classes": "names.json"}, {"weights": "last.pt"}):
        assert shaken.Classifier(colour_reader(), **options).classes == COLOURS


@pytest.mark.filterwarnings("ignore")
def test_a_whole_pickled_model_gets_its_own_message():
    torch.save({"model": colour_reader()}, "pickled.pt")
    torch.jit.script(colour_reader()).save("script.pt")
    for path in ("pickled.pt", "script.pt"):
        with pytest.raises(shaken.ShakenError, match="whole pickled model"):
            shaken.Classifier(colour_reader(), weights=path)


@pytest.mark.parametrize("kind", ["ViT", "Swin", "Dinov2"])
def test_both_of_transformers_spellings_load(kind):
    model, other = tiny_hf(kind), tiny_hf(kind)
    old = revert_weight_conversion(model, model.state_dict())
    assert old.keys() != model.state_dict().keys()
    assert set(map(speller(model), old)) == set(map(speller(model), model.state_dict()))
    for weight in other.parameters():
        weight.data.zero_()
    loaded = shaken.Classifier(other, weights=old).module
    assert all(map(torch.equal, loaded.parameters(), model.parameters()))


def test_a_gate_from_transformers_4_decides_as_it_did():
    """It shakes the weights of a tiny ViT, and was made by format 1 under transformers 4.48."""
    stored = ROOT / "tests/stored/format-1/transformers-4"
    gate = shaken.load(stored / "gate", model=stored / "model")
    expected = json.loads((stored / "expected.json").read_text())
    assert gate(swatches(30)[0]).p_correct == pytest.approx(expected, abs=1e-3)


def test_fp32_weights_are_not_rounded_by_a_half_precision_config():
    model = tiny_hf()
    tiny_hf().to(torch.bfloat16).save_pretrained("half")
    transformers.ViTImageProcessor(size=8).save_pretrained("half")
    loaded = shaken.Classifier("hf:half", weights=model.state_dict()).module
    assert all(map(torch.equal, loaded.parameters(), model.parameters()))


def test_torchvisions_weights_bring_their_constructor_arguments(monkeypatch):
    from torchvision import models

    with torch.device("meta"):
        swag = load_torchvision("vit_b_16.IMAGENET1K_SWAG_E2E_V1", False)
        googlenet = load_torchvision("googlenet", False).module
    assert swag.module.image_size == swag.preprocess.size[0] == 384
    assert isinstance(googlenet, models.GoogLeNet) and googlenet.transform_input


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("example", "before"),
    [
        (torch.zeros(5, 3, 8, 8), None),
        (torch.zeros(1, 8, 8, 3), lambda x: x.permute(0, 3, 1, 2)),
        (torch.zeros(2, 8, 8, 3, dtype=torch.uint8), lambda x: x.permute(0, 3, 1, 2) / 255),
        (torch.zeros(1, 3, 8, 8, dtype=torch.float16), lambda x: x.float()),
    ],
)
def test_an_onnx_file_is_a_model_in_any_layout_and_type(cli, example, before):
    model = Wrapped(colour_reader(), lambda logits: (features(logits), logits), before)
    torch.onnx.export(model, (example,), "net.onnx", dynamo=False)
    found = shaken.predict("net.onnx", IMAGES, classes=COLOURS).values
    assert found == pytest.approx(shaken.predict(colour_reader(), IMAGES).values, abs=1e-3)
    shaken.calibrate("net.onnx", swatches(60), classes="0,1,2", max_error=0.2, passes=1, out="gate")
    assert shaken.load("gate")(IMAGES).label == list(map(str, LABELS))


def test_the_preprocessing_is_shown_and_its_interpolation_can_be_chosen(capsys):
    options = {"size": 5, "mean": 0.5, "std": 0.25, "interpolation": "nearest"}
    line = "squashed to 5 × 5 (nearest); RGB from 0 to 1; mean 0.5 and std 0.25."
    gate = shaken.calibrate(colour_reader(), swatches(60), max_error=0.2, passes=1, **options)
    assert line in capsys.readouterr().err.splitlines()[0]
    scores = shaken.predict(colour_reader(), IMAGES, **options)
    audit = shaken.audit(colour_reader(), DATA, noise="dark:1", **options)
    cuts = shaken.threshold(scores, np.eye(3)[LABELS])
    assert all(line in each.to_html() for each in (gate, gate(IMAGES), scores, audit, cuts))
    small = [np.asarray(Image.fromarray(each).resize((5, 5), 0)) for each in IMAGES]
    plain = shaken.predict(colour_reader(), np.stack(small), mean=0.5, std=0.25)
    assert scores.values == pytest.approx(plain.values, abs=1e-6)


@pytest.mark.parametrize(
    "processor",
    [
        transformers.MobileViTImageProcessor(size={"shortest_edge": 8}, crop_size=8),
        transformers.EfficientNetImageProcessor(size=8, rescale_offset=True, include_top=True),
    ],
)
def test_a_processors_other_steps_outlast_a_size(processor):
    model = tiny_hf(initializer_range=0.5)
    model.save_pretrained("model")
    processor.save_pretrained("model")
    pictures = list(map(Image.fromarray, IMAGES))
    expected = model(**processor(pictures, return_tensors="pt")).logits.softmax(1).detach().numpy()
    assert shaken.predict("hf:model", pictures, size=8).values == pytest.approx(expected, abs=1e-3)


def test_a_crop_share_above_one_pads_as_timm_does():
    model, steps = timm.create_model("test_resnet").eval(), {"input_size": [3, 32, 32]}
    steps |= {"crop_pct": 1.3, "mean": [0.4] * 3, "std": [0.02] * 3, "interpolation": "bicubic"}
    Path("net").mkdir()
    save_file(model.state_dict(), "net/model.safetensors")
    about = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": steps}
    Path("net/config.json").write_text(json.dumps(about))
    ours = loaded_of("timm:local-dir:net").preprocess
    theirs = timm.data.create_transform(**steps, normalize=False)
    for size in ((40, 40), (45, 41), (30, 90)):
        picture = Image.fromarray(IMAGES[0]).resize(size)
        assert np.array_equal(ours.fit(np.asarray(picture)), theirs(picture).permute(1, 2, 0))


def test_pixels_on_another_scale_are_noticed():
    with said("divide by 255 twice"):
        shaken.predict(colour_reader(), IMAGES, preprocess=lambda pixels: pixels / 255)
    with said("nearly black"):
        shaken.predict(colour_reader(), IMAGES / 255 / 255)
    biased = Wrapped(colour_reader(), lambda x: x + torch.tensor([1, 0, 0]), lambda x: x / 255)
    with said("33.3%, is at chance.*preprocessing"):
        assert accuracy(biased) == pytest.approx(1 / 3)
    assert accuracy(biased, mean=0, std=0.00392157) == 1


def test_only_accuracy_near_chance_gets_a_hint_and_no_other_order_is_advised(recwarn):
    swapped = Wrapped(colour_reader(), lambda logits: logits[:, [1, 0, 2]])
    images, labels = swatches(30)
    with said(r"0\.0%, is at chance or below") as caught:
        accuracy(swapped, (images[labels < 2], labels[labels < 2]))
    assert not any("green" in str(each.message) for each in caught)
    recwarn.clear()
    labels[:9] = (labels[:9] + 1) % 3
    assert accuracy(colour_reader(), (images, labels)) == pytest.approx(0.7)
    assert not any("chance" in str(each.message) for each in recwarn)


@pytest.mark.parametrize("odd", [0, 100, 256])
def test_an_odd_sized_image_is_named(odd):
    images = [np.zeros((9, 9, 3) if at == odd else (8, 8, 3), np.uint8) for at in range(257)]
    model = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten(), nn.Linear(64, 3))
    with pytest.raises(shaken.ShakenError, match=rf"image '{odd}'.*size[`=]"):
        shaken.predict(model, images, outputs="logits")
