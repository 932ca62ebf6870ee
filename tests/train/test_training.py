import json
import warnings

import numpy as np
import pytest
import timm
import torch
from helpers import SmallNet, Wrapped, write_folders
from safetensors.torch import load_file

import shaken
from shaken._models.architectures import build
from shaken._models.preprocess import Preprocess
from shaken._train.inputs import HeadFeatures
from shaken._train.recipes import Trainer, orthogonalised, symmetries_of


def weights_of(folder):
    return load_file(folder / "weights.safetensors")


@pytest.mark.parametrize(("name", "millions"), [("cct-2", 0.28), ("cct-7", 3.7)])
def test_the_transformers_have_their_published_sizes(name, millions):
    module = build(name, (3, 32, 32), 10)
    assert sum(p.numel() for p in module.parameters()) / 1e6 == pytest.approx(millions, rel=0.03)
    assert module(torch.zeros(2, 3, 32, 32)).shape == (2, 10)


def test_orthogonalising_comes_near_the_polar_factor():
    matrix = torch.randn(40, 20, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalised(matrix) - left @ right, 2) < 0.35


def test_an_interrupted_run_ends_with_the_same_weights(digits, few, tmp_path, monkeypatch):
    options = {"epochs": 3, "limit": 500, "batch_size": 32, "progress": False}
    whole = shaken.train("cct-2", digits, out=tmp_path / "a", keep_checkpoints=True, **options)
    assert shaken.audit(whole, few, noise="pixels:0").clean_accuracy > 0.8
    assert len(shaken.load(tmp_path / "a/epoch-2").to_dict()["losses"]) == 2
    epoch, begun = Trainer._epoch, []

    def interrupted(self, number, advance):
        begun.append(number)
        if len(begun) == 3:
            raise KeyboardInterrupt
        return epoch(self, number, advance)

    monkeypatch.setattr(Trainer, "_epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        shaken.train("cct-2", digits, out=tmp_path / "b", **options)
    with pytest.raises(shaken.ShakenError, match="unfinished"):
        shaken.load(tmp_path / "b")
    shaken.train("cct-2", digits, out=tmp_path / "b", **options)
    assert begun == [0, 1, 2, 2]
    first, second = weights_of(tmp_path / "a"), weights_of(tmp_path / "b")
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_head_only_keeps_the_backbone_and_learns_new_classes(net, digits, tmp_path):
    parity = digits[0], np.array(["even", "odd"])[digits[1] % 2]
    trained = shaken.train(net, parity, out=tmp_path, head_only=True, learning_rate=0.02)
    found = weights_of(tmp_path)
    kept = [name for name, value in net.state_dict().items() if torch.equal(value, found[name])]
    assert set(found) - set(kept) == {"head.weight", "head.bias"}
    assert trained.classes == ["even", "odd"]
    assert shaken.audit(trained, parity, noise="pixels:0").clean_accuracy > 0.85
    with pytest.raises(shaken.ShakenError, match="your own code"):
        shaken.load(tmp_path)
    assert shaken.load(tmp_path, model=SmallNet()).classes == ["even", "odd"]


@pytest.mark.parametrize(
    "flatten",
    [
        lambda maps: maps.flatten(1),
        lambda maps: maps.view(len(maps), -1),  # fails in channels-last
        lambda maps: maps.as_strided((len(maps), 256), (256, 1)),  # silently differs in it
    ],
)
def test_head_features_are_the_plain_models_whatever_layout_it_needs(flatten):
    torch.manual_seed(0)
    backbone = Wrapped(torch.nn.Conv2d(3, 4, 3, padding=1), after=flatten)
    model = torch.nn.Sequential(backbone, torch.nn.Linear(256, 64), torch.nn.Linear(64, 2))
    pixels = torch.rand(11, 3, 8, 8)
    found = HeadFeatures(
        model, model[2], Preprocess(mean=(0.5,) * 3, std=(0.25,) * 3), torch.float32
    )(pixels)
    assert np.allclose(found, model[:2]((pixels - 0.5) / 0.25).detach(), atol=1e-5)


def test_a_convnext_gets_a_head_and_its_folder_opens_again(few, tmp_path):
    state = timm.create_model("convnext_atto").state_dict()
    options = {"weights": state, "size": 32, "head_only": True, "epochs": 30}
    losses = shaken.train("timm:convnext_atto", few, out=tmp_path, **options).to_dict()["losses"]
    assert losses[-1] < 0.9 * losses[0]
    assert shaken.predict(tmp_path, few).values.shape == (60, 10)


def test_training_refuses_what_it_cannot_do(few, tmp_path):
    for data, options, message in [
        (few[0], {}, "needs labels"),
        ((few[0], [1] * 60), {}, "one class"),
        (few, {"epochs": 0}, "`epochs`"),
        (few, {"head_only": True}, "no pretrained backbone"),
    ]:
        with pytest.raises(shaken.ShakenError, match=message):
            shaken.train("linear", data, out=tmp_path, **options)


@pytest.mark.parametrize(
    "job",
    [
        lambda data, **options: shaken.train("linear", data, epochs=1, **options),
        lambda data, **options: shaken.mosaic(data, count=2, layout="scatter", **options),
    ],
)
def test_the_top_of_nested_folders_is_not_silently_taken_for_classes(job, few, tmp_path):
    write_folders(tmp_path / "data", few[0], few[1] % 2, ["north/camera", "south/camera"])
    with pytest.raises(shaken.ShakenError, match=r"'north', 'south' or 'camera'.*labels='folders'"):
        job(tmp_path / "data", out=tmp_path / "a")
    with warnings.catch_warnings(action="error", category=shaken.ShakenWarning):
        job(tmp_path / "data", out=tmp_path / "b", labels="folders")


def test_a_backslash_in_a_folders_name_merges_no_classes(few, tmp_path):
    names = ["cat\\black", "cat\\white", "dog"]
    write_folders(tmp_path / "data", few[0], few[1] % 3, names)
    assert shaken.train("linear", tmp_path / "data", out=tmp_path / "m", epochs=1).classes == names


def test_held_out_accuracy_with_numbered_labels_and_named_classes(digits, tmp_path):
    options = {"hold_out": 0.3, "epochs": 3, "learning_rate": 0.03, "progress": False}
    plain = shaken.train("linear", digits, out=tmp_path / "plain", **options)
    named = shaken.train(
        "linear", digits, out=tmp_path / "named", classes=list("abcdefghij"), **options
    )
    assert named.to_dict()["held_out_accuracy"] == plain.to_dict()["held_out_accuracy"] > 0.8


def test_a_pretrained_model_is_tuned_under_views_unless_the_paper_is_asked_for(net, few, tmp_path):
    def recipe(name, **options):
        shaken.train(net, few, out=tmp_path / name, epochs=1, **options)
        return json.loads((tmp_path / name / "shaken.json").read_text())["identity"]["recipe"]

    assert (
        recipe("views")["annealed"] and recipe("views")["shift"] and not recipe("views")["mirror"]
    )
    paper = recipe("paper", recipe="paper")
    assert paper == recipe("head", head_only=True) | {"head_only": False} and not paper["annealed"]
    assert recipe("paper") == paper  # work goes on as it began


def test_only_views_that_leave_the_classes_alone_are_trained_under():
    torch.manual_seed(0)
    labels, noise = torch.arange(300) % 3, torch.rand(300, 1, 24, 24)
    ramp = torch.linspace(0, 1, 24)

    def found(third_class):
        return symmetries_of(noise + (labels == 2).view(-1, 1, 1, 1) * third_class, labels)

    assert found(0.5) == (True, True)
    assert found(ramp[:, None]) == (True, False)  # it has a top and a bottom
    assert found(ramp) == (False, False)
    assert symmetries_of(noise[:12], labels[:12]) == (False, False)


def test_going_on_from_a_trained_model_keeps_its_classes(linear, digits, tmp_path):
    images, labels = digits[0][:300], np.where(digits[1] == 9, "nine", digits[1].astype(str))[:300]
    some = np.isin(labels, ["3", "5", "nine"])
    trained = shaken.train(linear, (images[some], labels[some]), out=tmp_path, epochs=1)
    assert trained.classes == [*"0123456789", "nine"]
    unseen = images[labels == "0"]
    assert (shaken.predict(trained, unseen).values.argmax(1) == 0).mean() > 0.9
