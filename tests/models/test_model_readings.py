"""Where a model can be read in two ways, what its files state decides, or it is refused."""

import argparse
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from helpers import COLOURS, Wrapped, clean_audit, colour_reader, swatches, write_folders
from safetensors.torch import save_file
from torch import nn

import shaken
from shaken import ShakenError

pytestmark = pytest.mark.usefixtures("cli", "undrawn")

IMAGES, LABELS = swatches()
NAMES = [COLOURS[label] for label in LABELS]
NAMED = IMAGES, np.array(NAMES)
PIXELS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255
GOOD, BAD = colour_reader().state_dict(), colour_reader(-6).state_dict()
FREE = {"max_error": 0.2, "score": "max-softmax", "progress": False}


def accuracy(model, data=NAMED, **options):
    return clean_audit(model, data, **options)["clean_accuracy"]


def scores(model, **options):
    return shaken.predict(model, IMAGES, progress=False, **options).values


def answers(model, **options):
    found = shaken.predict(model, IMAGES, progress=False, **options)
    return [found.classes[at] for at in found.values.argmax(1)]


def calibrate(model, **options):
    images, labels = swatches(60)
    shaken.calibrate(model, (images, np.array(COLOURS)[labels]), out="gate", **FREE, **options)


@pytest.mark.parametrize(
    ("answer", "part"),
    [
        (lambda logits: (-logits, logits), 1),
        (lambda logits: (logits, logits.roll(1, 1)), 0),
        (lambda logits: (logits / 2, logits), 1),
        (lambda logits: {"output": -logits, "predictions": logits}, "predictions"),
    ],
)
def test_two_outputs_of_one_width_need_the_option_and_a_gate_keeps_it(answer, part):
    model = Wrapped(colour_reader(), answer)
    with pytest.raises(ShakenError, match=r"any of '.*', '.*'.*scores_from[`=]"):
        accuracy(model)
    with pytest.raises(ShakenError, match="and no '2'"):
        scores(model, scores_from=2)
    assert scores(model, scores_from=part) == pytest.approx(scores(colour_reader()))
    calibrate(model, classes=COLOURS, scores_from=part)
    assert shaken.load("gate", model=model)(IMAGES).label == NAMES


class TwoTasks(nn.Module):
    """Its 8 scores feed the layer that gives its 3, as features would."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Linear(192, 8), nn.Linear(8, 3)

    def forward(self, pixels):
        fine = self.fine(pixels.flatten(1))
        return fine, self.coarse(fine)


def test_outputs_of_two_widths_are_told_apart_by_class_names_and_not_by_layers_or_labels():
    model = TwoTasks()
    for job in (lambda: scores(model), lambda: accuracy(model, (IMAGES, LABELS), classes=None)):
        with pytest.raises(ShakenError, match=r"'0' has 8, '1' has 3.*scores_from[`=]"):
            job()
    for classes, logits in zip((list("abcdefgh"), COLOURS), model(PIXELS), strict=True):
        expected = logits.softmax(1).detach().numpy()
        assert scores(model, classes=classes) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "answer",
    [
        lambda logits: {"embedding": -logits, "Logits": logits},
        lambda logits: (logits.argmax(1), logits, logits.softmax(1), logits.sum()),
    ],
)
def test_the_name_logits_decides_and_equal_scores_need_no_decision(answer):
    assert scores(Wrapped(colour_reader(), answer)) == pytest.approx(scores(colour_reader()))


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    ("saved", "key"),
    [
        ({"model": GOOD, "model_ema": BAD}, "model"),
        ({"state_dict": BAD, "model_ema": prefixed("module.", GOOD)}, "model_ema"),
        ({"state_dict": GOOD | prefixed("ema.", BAD)}, "state_dict"),
        (BAD | prefixed("ema.", GOOD), "ema"),
        (GOOD | prefixed("ema.", BAD), ""),
        ({"student": BAD, "teacher": GOOD}, "teacher"),
        ({"model": BAD, "ema": {"shadow_params": [*GOOD.values()]}}, "ema.shadow_params"),
    ],
)
def test_several_sets_of_weights_need_the_option_and_a_gate_finds_its_own(saved, key):
    torch.save(saved, "last.pt")
    options = {"weights": "last.pt", "classes": COLOURS}
    for job in (
        lambda: scores(colour_reader(0), **options),
        lambda: accuracy(colour_reader(0), **options),
        lambda: shaken.Classifier(colour_reader(0), **options),
        lambda: shaken.train(colour_reader(0), NAMED, out="tuned", **options),
    ):
        with pytest.raises(ShakenError, match=r"weights='last.pt:\w*'"):
            job()
    assert answers(colour_reader(0), weights=f"last.pt:{key}", classes=COLOURS) == NAMES
    calibrate(colour_reader(0), weights=f"last.pt:{key}", classes=COLOURS)
    assert shaken.load("gate", model=colour_reader(0), weights="last.pt")(IMAGES).label == NAMES


@pytest.mark.parametrize("by_name", [False, True])
def test_averaged_parameters_get_the_buffers_of_the_plain_weights(by_name):
    def build():
        return nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(192, 3))

    torch.manual_seed(0)
    plain, averaged = build(), build()
    for model in (plain, averaged):
        model[0].running_mean.fill_(0.4)
    listed = [each.detach() for each in averaged.parameters()]
    shadows = dict(averaged.named_parameters()) if by_name else listed
    torch.save({"model": plain.state_dict(), "ema": {"shadow_params": shadows}}, "last.pt")
    with pytest.raises(ShakenError, match=r"'model', 'ema\.shadow_params'"):
        scores(build(), weights="last.pt")
    assert scores(build(), weights="last.pt:ema") == pytest.approx(scores(averaged))
    torch.save({"model": plain.state_dict(), "ema": {"shadow_params": listed[2:]}}, "last.pt")
    with pytest.raises(ShakenError, match="also holds averaged weights"):
        scores(build(), weights="last.pt")
    assert scores(build(), weights="last.pt:model") == pytest.approx(scores(plain))


def test_two_good_sets_of_weights_are_refused_unless_equal():
    torch.save({"model": GOOD, "ema": colour_reader(5).state_dict()}, "last.pt")
    with pytest.raises(ShakenError, match="several models: 'model', 'ema'"):
        accuracy(colour_reader(0), weights="last.pt")
    torch.save({"model": GOOD, "ema": GOOD}, "same.pt")
    assert answers(colour_reader(0), weights="same.pt", classes=COLOURS) == NAMES


def test_a_gate_opens_whatever_its_checkpoint_leaves_in_doubt():
    """Earlier releases let the labels choose, and stored the file's path without a key."""
    shaken.train("linear", NAMED, out="model", epochs=30, learning_rate=0.03, progress=False)
    good = shaken.Classifier("model").module.state_dict()
    torch.save(good, "last.pt")
    calibrate("model", weights="last.pt")
    expected = shaken.load("gate")(IMAGES)
    doubts = {"classes": COLOURS, "class_names": sorted(COLOURS), "imgsz": 4, "img_size": 6}
    bad = {name: -value for name, value in good.items()}
    torch.save({"model": bad, "ema": good, **doubts}, "last.pt")
    assert list(shaken.load("gate")(IMAGES)) == list(expected) and expected.label == NAMES
    torch.save({"model": bad, "ema": {name: 2 * value for name, value in good.items()}}, "last.pt")
    with pytest.raises(ShakenError, match="other weights"):
        shaken.load("gate")


def export(metadata, side=8):
    make, floats = onnx.helper, onnx.TensorProto.FLOAT
    graph = make.make_graph(
        [make.make_node("ReduceMean", ["x"], ["colour"], axes=[2, 3], keepdims=0)],
        "colour",
        [make.make_tensor_value_info("x", floats, ["n", 3, side, side])],
        [make.make_tensor_value_info("colour", floats, ["n", 3])],
    )
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 13)], ir_version=8)
    make.set_model_props(model, metadata)
    onnx.save(model, "net.onnx")
    return shaken.Classifier("net.onnx", outputs="logits")


@pytest.mark.parametrize(
    "metadata",
    [
        {"names": str(dict(enumerate(COLOURS))), "author": "A. Person, B. Person, C. Person"},
        {"Classes": json.dumps(COLOURS), "labels": "one,two"},
        {"labels": "red, green, blue"},
        {"class_names": "red\ngreen\nblue\n"},
    ],
)
def test_an_onnx_file_names_its_classes(metadata):
    assert answers(export(metadata)) == NAMES


def from_checkpoint(names):
    torch.save({"model": GOOD, "classes": names}, "last.pt")
    return shaken.Classifier(colour_reader(0), weights="last.pt")


def from_safetensors(names):
    save_file(GOOD, "net.safetensors", {"classes": json.dumps(names)})
    return shaken.Classifier(colour_reader(0), weights="net.safetensors")


@pytest.mark.parametrize(
    "naming", [from_checkpoint, from_safetensors, lambda names: export({"names": str(names)})]
)
def test_a_models_own_names_in_another_order_are_refused(naming):
    other = sorted(COLOURS)
    for given in (other, [name.upper() for name in other], ["green", "red", "navy"]):
        with pytest.raises(ShakenError, match=r"another order than `classes`"):
            scores(naming(COLOURS), classes=given)
    assert answers(naming(COLOURS), classes="r,g,b") == [name[0] for name in NAMES]
    with pytest.raises(ShakenError, match="its output 0 is 'blue', and not 'red'"):
        accuracy(naming(other), classes=COLOURS)
    assert answers(naming(other), class_map={"red": 0, "green": 1, "blue": 2}) == NAMES
    calibrate(naming(COLOURS))
    assert shaken.load("gate", model=naming(other))(IMAGES).label == NAMES


def test_a_checkpoint_with_two_orders_of_its_classes():
    by_folder = {name: at for at, name in enumerate(sorted(COLOURS))}
    torch.save({"model": GOOD, "classes": sorted(COLOURS), "class_to_idx": by_folder}, "one.pt")
    assert shaken.Classifier(colour_reader(), weights="one.pt").classes == sorted(COLOURS)
    torch.save({"model": GOOD, "classes": COLOURS, "class_to_idx": by_folder}, "two.pt")
    with pytest.raises(ShakenError, match=r"several orders.*classes[`=]"):
        accuracy(colour_reader(), weights="two.pt", classes=None)
    assert answers(colour_reader(), weights="two.pt", classes=COLOURS) == NAMES
    tuned = shaken.train(colour_reader(), NAMED, weights="two.pt", out="tuned", epochs=1)
    assert tuned.classes == sorted(COLOURS)


MEAN, STD = [0.5, 0.25, 0.125], [0.25, 0.5, 0.75]
STATED = {"mean": MEAN, "std": STD, "size": 5}


@pytest.mark.parametrize(
    "stated",
    [
        STATED,
        {"args": {"mean": MEAN, "std": STD, "train_crop_size": 4, "val_crop_size": 5}},
        {"args": argparse.Namespace(mean=tuple(MEAN), std=tuple(STD), img_size=5, size=9000)},
        {"hyper_parameters": {"input_size": [3, 5, 5], "norm_mean": MEAN, "norm_std": STD}},
        {"MEAN": np.array(MEAN), "STD": np.float32(STD), "image_size": 6, "crop_size": 5},
        {"mean": torch.tensor(MEAN), "std": list(np.array(STD)), "imgsz": (5, 5)},
        {"cfg": {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD], "size": 5}},
    ],
)
def test_a_checkpoints_own_preprocessing_is_used_unless_options_say_otherwise(stated):
    torch.save({"model": GOOD, **stated}, "last.pt")
    expected = scores(colour_reader(), **STATED)
    assert scores(colour_reader(0), weights="last.pt") == pytest.approx(expected, abs=1e-6)
    plain = scores(colour_reader(0), weights="last.pt", mean=0, std=1, size=8)
    assert plain == pytest.approx(scores(colour_reader()), abs=1e-6)


def test_an_onnx_file_states_its_preprocessing():
    expected = scores(export({}, "side"), **STATED)
    stated = {"mean": str(MEAN), "std": ",".join(map(str, STD)), "imgsz": "[5, 5]"}
    assert scores(export(stated, "side")) == pytest.approx(expected)


def test_other_means_and_sizes_are_no_preprocessing():
    flat = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    others = {"accuracy": {"mean": 0.9, "std": 0.1}, "mean": 0.93, "std": 0.01, "size": 500}
    others["config"] = {"gaussian_noise": {"mean": 0.0, "std": 0.1}}
    torch.save({"model": flat.state_dict(), "input_size": 192, **others}, "last.pt")
    expected = scores(flat, outputs="logits")
    assert scores(flat, weights="last.pt", outputs="logits") == pytest.approx(expected)


def test_a_model_that_normalises_by_itself_isnt_normalised_twice():
    mean, std = torch.tensor([0.1, 0.1, 0.9]).view(3, 1, 1), torch.full((3, 1, 1), 0.3)
    reader = colour_reader()
    reader[2].bias.data = 6 * (mean / std).flatten()
    model = Wrapped(reader, before=lambda pixels: (pixels - mean) / std)
    torch.save({"model": model.state_dict(), "mean": mean, "std": std}, "last.pt")
    assert scores(model, weights="last.pt", mean=0, std=1) == pytest.approx(scores(model))
    model.register_buffer("centre", mean, persistent=False)
    assert scores(model, weights="last.pt") == pytest.approx(scores(model))


def test_a_checkpoint_with_two_means_or_two_sizes_needs_the_option():
    torch.save({"model": GOOD, "args": {"mean": STD, "std": STD}, **STATED}, "last.pt")
    with pytest.raises(ShakenError, match=r"'mean', 'args.mean'.*mean[`=]"):
        accuracy(colour_reader(), weights="last.pt")
    torch.save({"model": GOOD, "train": {"img_size": 4}, "test": {"img_size": 6}}, "last.pt")
    with pytest.raises(ShakenError, match=r"size[`=]"):
        scores(colour_reader(), weights="last.pt")
    assert answers(colour_reader(), weights="last.pt", size=6, classes=COLOURS) == NAMES


@pytest.mark.parametrize(
    ("problem", "options"), [("multi_label_classification", {}), (None, {"outputs": "sigmoids"})]
)
def test_a_hugging_face_model_returns_logits_also_between_0_and_1(problem, options):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, num_hidden_layers=1, num_labels=3, problem_type=problem, **sizes
    )
    model = transformers.ViTForImageClassification(config).eval().requires_grad_(False)
    model.classifier.bias.copy_(torch.tensor([0.2, 0.5, 0.8]))
    model.save_pretrained("tagger")
    transformers.ViTImageProcessor(size=8, do_normalize=False).save_pretrained("tagger")
    logits = model(PIXELS).logits
    assert 0 < logits.min() < logits.max() < 1
    for form in (model, "hf:tagger"):
        assert scores(form, **options) == pytest.approx(logits.sigmoid().numpy(), abs=1e-5)


def in_float64(offset):
    model = colour_reader().double()
    model[2].bias.data += offset
    return model


@pytest.mark.parametrize(
    "model",
    [
        in_float64(1e10),
        Wrapped(in_float64(1e10), lambda logits: logits - 1e10),
        lambda pixels: in_float64(1e10)(pixels.double()),
    ],
)
def test_float64_is_not_rounded_away(model):
    assert scores(model) == pytest.approx(scores(colour_reader()), abs=1e-4)
    calibrate(model, classes=COLOURS)
    assert shaken.load("gate", model=model)(IMAGES).label == NAMES


def test_a_gate_that_ran_a_float64_model_in_fp32_still_does():
    calibrate(colour_reader(), classes=COLOURS)
    assert shaken.load("gate", model=in_float64(0))(IMAGES).label == NAMES


def test_outputs_too_small_for_fp32_are_refused():
    with pytest.raises(ShakenError, match="less than fp32 can hold"):
        scores(Wrapped(in_float64(0), lambda logits: 1e-60 * logits))


@pytest.mark.parametrize(
    "stated",
    [
        {"classes": np.array(COLOURS)},
        {"classes": np.array(COLOURS, object)},
        {"label_map": {name: at for at, name in enumerate(COLOURS)}},
        {"idx2label": dict(enumerate(COLOURS))},
    ],
)
def test_other_ways_in_which_a_checkpoint_names_its_classes(stated):
    torch.save({"model": GOOD, **stated}, "last.pt")
    assert answers(colour_reader(0), weights="last.pt") == NAMES


def test_sets_of_weights_in_a_list():
    torch.save({"model": BAD, "averaged": [BAD, GOOD], "classes": COLOURS}, "last.pt")
    with pytest.raises(ShakenError, match="several models"):
        scores(colour_reader(0), weights="last.pt")
    assert answers(colour_reader(0), weights="last.pt:averaged.1") == NAMES


def test_classes_a_level_below_the_top_folders_are_pointed_out():
    for part in ("north", "south"):
        write_folders(Path("data", part), IMAGES, LABELS, COLOURS)
    with pytest.raises(ShakenError, match="a level down"):
        accuracy(colour_reader(), "data", classes=COLOURS)
