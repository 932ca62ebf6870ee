"""Every fast path against a plain twin."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from helpers import Wrapped, as_pixels
from PIL import Image
from torch import nn

import shaken
from shaken._data.open import open_images
from shaken._engine import choices, network
from shaken._engine.choices import sample_block
from shaken._engine.engine import Cell
from shaken._engine.noise.keys import SAMPLER, pixel_normal, view_uniform, weight_normal
from shaken._engine.noise.settings import NOISES, Setting, aim
from shaken._engine.options import RunOptions
from shaken._engine.runner import start_engine
from shaken._models.classifier import loaded_of
from shaken._models.probe import probe, readable_sample
from shaken._store.run_records import FastPath

ALL_NOISES = ["weights:0.05", "weights-relative:0.3", "pixels:0.3", "views:0.4"]


def engine_for(model, data, dtype="fp32", device="cpu", **options):
    images = open_images(data)
    probed = probe(loaded_of(model, options), readable_sample(images))
    engine = start_engine(probed.with_sampler(SAMPLER), 0, RunOptions(device=device), dtype)
    return engine, sample_block(engine, images, 64)


def shaken_logits(engine, block, noise, sigma, layers=None):
    """For draws 0 and 1, and the parameters that were shaken."""
    part = aim(engine.probed, NOISES[noise], layers)[-1]
    setting = Setting(part.noise, sigma, part.reach)
    answers = engine.run(block, [Cell(setting, 0), Cell(setting, 1)])
    return [logits.cpu() for _, logits in answers], part.reach.parameters


def shaking(engine, layers):
    return [replace(aim(engine.probed, NOISES["weights"], layers)[0], sigma=0.1)]


@torch.no_grad()
def plain_weights(module, pixels, names, sigma, draw, relative):
    module = copy.deepcopy(module).eval()
    for name, weight in module.named_parameters():
        if name in names:
            rms = weight.flatten(1).square().mean(1).sqrt() if relative else torch.ones(1)
            scale = rms.view(-1, *[1] * (weight.ndim - 1))
            weight += sigma * scale * weight_normal(0, draw, name, torch.empty(weight.shape))
    return module(pixels.contiguous())


def assert_close(found, expected, tolerance=1e-4):
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def fresh(name):
    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=10).eval()
    for weight in module.parameters():  # a fresh residual branch is switched off
        weight.data += 0.05 * torch.randn_like(weight) * (weight.ndim < 2)
    return module


@pytest.mark.parametrize("layers", [None, "head", "backbone", "glob:inner.*", "each"])
@pytest.mark.parametrize("noise", ["weights", "weights-relative"])
def test_weight_noise_matches_a_plain_loop(net, few, noise, layers):
    engine, block = engine_for(net, few)
    assert len(engine.blueprint.shortcuts.folds) == 2
    found, names = shaken_logits(engine, block, noise, 0.1, layers)
    for draw, logits in enumerate(found):
        assert_close(logits, plain_weights(net, block.pixels, names, 0.1, draw, noise != "weights"))


def test_which_parameters_each_noise_reaches(net, few):
    engine, _ = engine_for(net, few)
    everything = aim(engine.probed, NOISES["weights"], None)[0].reach.parameters
    assert everything == tuple(dict(net.named_parameters()))
    assert aim(engine.probed, NOISES["weights-relative"], None)[0].reach.parameters == tuple(
        f"{layer}.weight" for layer in ("stem.0", "inner.0", "narrow", "first", "head")
    )


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext"])
def test_real_architectures_match_a_plain_loop_and_skip_their_clean_layers(name, monkeypatch):
    monkeypatch.setattr(network, "has_avx512", lambda: True)
    module = fresh(name)
    images = np.random.default_rng(0).integers(0, 256, (4, 160, 160, 3), np.uint8)
    engine, block = engine_for(module, images)
    for layers in (None, "head"):
        found, names = shaken_logits(engine, block, "weights-relative", 0.1, layers)
        assert_close(found[1], plain_weights(module, block.pixels, names, 0.1, 1, True))
    assert all(path.used for path in engine.fast_paths(shaking(engine, "head"))[-1:])
    for part in aim(engine.probed, NOISES["weights-relative"], "each")[-3:-1]:
        found, names = shaken_logits(
            engine, block, "weights-relative", 0.1, f"glob:{part.reach.layers}"
        )
        assert_close(found[1], plain_weights(module, block.pixels, names, 0.1, 1, True))


def test_a_model_that_cannot_be_split_is_run_whole(net, few):
    class Bypass(Wrapped):
        def forward(self, pixels):
            return self.inner(pixels) + pixels.flatten(1)[:, 20:30]

    engine, block = engine_for(Bypass(net), few)
    found, names = shaken_logits(engine, block, "weights", 0.1, "head")
    assert_close(found[0], plain_weights(Bypass(net), block.pixels, names, 0.1, 0, False))


def test_results_say_which_fast_paths_ran_and_why_the_others_did_not(net, few):
    class ReadsBeforeTheNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = net.stem, nn.Linear(512, 10)

        def forward(self, pixels):
            raw = self.stem[0](pixels)
            return self.head((raw + self.stem[1](raw)).flatten(1)) + pixels.flatten(1)[:, 20:30]

    def paths(model):
        found = shaken.audit(model, few, noise="weights:0.1", layers="head", draws=1).to_dict()
        return {path["name"]: path["used"] or path["reason"] for path in found["fast_paths"]}

    usual, odd = paths(net), paths(ReadsBeforeTheNorm())
    assert usual["folded batch norm"] is usual["cached layers ahead of head"] is True
    assert odd["channels last"] is True and "tiny model" in odd["stacked draws"]
    assert "changed the answers" in odd["folded batch norm"]
    assert "in a trial" in odd["cached layers ahead of head"]


@pytest.mark.parametrize("name", ["resnet18", "test_vit"])
def test_named_outputs_are_the_plain_models_and_cost_no_pass(name):
    module, passes = fresh(name), []
    module.register_forward_pre_hook(lambda *_: passes.append(1))
    images = np.random.default_rng(0).integers(0, 256, (4, 160, 160, 3), np.uint8)
    engine, block = engine_for(module, images)
    names = list(engine.probed.taps)
    passes.clear()
    found = engine.inspect(block, Cell(), names)
    assert len(passes) == 1 and set(engine.inspect(block, Cell(), [])) == {"logits"}
    with torch.no_grad():
        last = module.forward_features(block.pixels)
        assert_close(found["logits"], module(block.pixels))
        assert_close(found["features"], module.forward_head(last, pre_logits=True))
    blocks = [each for each in names if each.startswith("block/")]
    places = (2, 3) if name == "resnet18" else (1,)
    pooled = torch.cat([last.mean(places), last.std(places, correction=0)], 1)
    assert len(blocks) >= 4
    assert_close(found[blocks[-1]], pooled, 1e-3)
    if name == "resnet18":
        assert_close(found["map"], last)


def test_stacked_draws_of_a_tiny_model_match_a_plain_loop(linear, few):
    engine, block = engine_for(linear, few)
    found, names = shaken_logits(engine, block, "weights", 0.5)
    assert engine.fast_paths(shaking(engine, None))[3] == FastPath("stacked draws", True)
    module = shaken.Classifier(linear).module
    assert_close(found[1], plain_weights(module, block.pixels, names, 0.5, 1, False))


def test_pixel_noise_is_clamped_before_normalisation(net, few):
    engine, block = engine_for(net, few, mean=0.3, std=0.5)
    normal = pixel_normal(0, 1, block.hashes, torch.empty_like(block.pixels))
    expected = net(((as_pixels(few[0]) + 0.4 * normal).clamp(0, 1) - 0.3) / 0.5)
    assert_close(shaken_logits(engine, block, "pixels", 0.4)[0][1], expected)


def test_pixel_noise_is_standard_normal_and_unrelated_across_images_and_draws():
    hashes = np.random.default_rng(0).integers(2**64, size=40, dtype=np.uint64)
    draws = [pixel_normal(0, d, hashes, torch.empty(40, 1, 50, 50)).flatten(1) for d in (0, 1)]
    values = torch.cat(draws)
    assert abs(values.mean()) < 0.02 and abs(values.std() - 1) < 0.02
    assert (torch.corrcoef(values) - torch.eye(80)).abs().max() < 0.1


def test_views_are_pillow_crops(net, few):
    engine, block = engine_for(net, few)
    window = NOISES["views"].shake(shaken.Window(), view_uniform(0, 0), 0.5)
    box = tuple(8 * edge for edge in window[:4])
    crops = [Image.fromarray(one).resize((8, 8), Image.Resampling.BILINEAR, box) for one in few[0]]
    assert window[:4] != (0, 0, 1, 1)
    assert_close(shaken_logits(engine, block, "views", 0.5)[0][0], net(as_pixels(np.array(crops))))


def test_bf16_adds_noise_in_fp32_and_stays_close(net, few):
    engine, block = engine_for(net, few, dtype="bf16")
    found, names = shaken_logits(engine, block, "weights-relative", 0.2)
    assert_close(found[0], plain_weights(net, block.pixels, names, 0.2, 0, True), 0.03)
    assert torch.equal(engine.network.clean["narrow.weight"], net.narrow.weight)


@pytest.mark.parametrize(("sigma", "dtype"), [(0.5, "bf16"), (0.001, "fp32")])
def test_auto_takes_bf16_only_where_its_rounding_is_small(net, few, monkeypatch, sigma, dtype):
    monkeypatch.setattr(choices, "has_fast_bf16", lambda device: True)
    monkeypatch.setattr(choices, "_LEAST_MULTIPLICATIONS_FOR_BF16", 0)
    found = shaken.audit(net, few, noise="weights-relative", sigma=sigma, draws=2).to_dict()
    assert found["dtype"] == dtype
    assert (found["precision"]["rounding"] < 0.25) == (dtype == "bf16")


def test_batch_size_and_image_order_change_no_vote(net, few):
    whole = shaken.audit(net, few, noise=ALL_NOISES).votes
    backwards = shaken.audit(net, (few[0][::-1], few[1][::-1]), noise=ALL_NOISES, batch_size=7)
    assert np.array_equal(backwards.votes[:, ::-1], whole)
    assert not np.array_equal(shaken.audit(net, few, noise=ALL_NOISES, seed=1).votes, whole)


def test_wrappers_change_no_draw(net, few):
    votes = [
        shaken.audit(model, few, noise="weights:0.1", draws=3).votes
        for model in (net, nn.DataParallel(net), torch.compile(net, backend="eager"))
    ]
    assert np.array_equal(votes[0], votes[1]) and np.array_equal(votes[0], votes[2])


def test_running_out_of_memory_halves_the_batch(net, few):
    def small_only(pixels):
        if len(pixels) > 20:
            raise torch.OutOfMemoryError
        return pixels

    options = {"noise": "pixels:0.3", "draws": 2, "outputs": "logits"}
    found = shaken.audit(Wrapped(net, before=small_only), few, **options)
    assert np.array_equal(found.votes, shaken.audit(net, few, **options).votes)


@pytest.mark.parametrize("fails", [False, True])
def test_the_users_model_images_and_random_state_are_untouched(net, few, fails):
    class Failing(shaken.PixelNoise):
        def shake(self, pixels, normal, sigma):
            raise ZeroDivisionError

    model, pixels = copy.deepcopy(net).train(), as_pixels(few[0])
    before = copy.deepcopy(model.state_dict())
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    if fails:
        with pytest.raises(ZeroDivisionError):
            shaken.audit(model, (pixels, few[1]), noise=["weights", Failing()], sigma=0.1)
    else:
        shaken.audit(model, (pixels, few[1]), noise=ALL_NOISES)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(part.training for part in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())
    assert model.first.weight is model.second.weight
    assert torch.equal(pixels, as_pixels(few[0]))
    assert torch.equal(states[0], torch.get_rng_state())
    assert np.array_equal(states[1], np.random.get_state()[1]) and states[2] == random.getstate()
