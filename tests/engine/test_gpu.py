"""A GPU gives the answers of a CPU. Run these alone with `pytest -m gpu`."""

import json

import numpy as np
import pytest
import torch
from helpers import ROOT
from pinned import GATES, shapes
from sklearn.linear_model import LogisticRegression
from test_engine import assert_close, engine_for, fresh, shaken_logits

import shaken
from shaken._audit.counting import CountVotes
from shaken._data.open import open_images
from shaken._engine.engine import Cell
from shaken._engine.noise.keys import weight_normal
from shaken._engine.noise.settings import NOISES, Setting, aim
from shaken._engine.task import Task, Work
from shaken._models.cutting import Cutter
from shaken._models.preprocess import CPU, Preprocess, Window

pytestmark = pytest.mark.gpu
EXPECTED = json.loads((ROOT / "tests/stored/format-1/pinned/expected.json").read_text())
NEW = shapes(300, 2)
DEVICES, CUDA = ("cuda", "cpu"), torch.device("cuda")
PICTURES = np.random.default_rng(0).integers(0, 256, (6, 160, 160, 3), np.uint8)


@pytest.mark.parametrize("sampler", [1, 2])
def test_weight_noise_is_the_cpus(sampler):
    empty = [torch.empty(2**24 + 5, device=device) for device in DEVICES]
    on_gpu, on_cpu = (weight_normal(0, 1, "a", out, sampler) for out in empty)
    assert (on_gpu.cpu() - on_cpu).abs().max() < 1e-4


@pytest.mark.parametrize("name", ["resnet18", "test_vit"])
def test_every_noise_gives_the_cpus_logits_and_not_those_of_tf32(name):
    engines = [engine_for(fresh(name), PICTURES, device=device) for device in DEVICES]
    for noise in NOISES:
        on_gpu, on_cpu = (shaken_logits(*each, noise, 0.02)[0][1] for each in engines)
        assert_close(on_gpu, on_cpu, 1e-2 if noise == "jpeg" else 1e-4)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_views_of_photographs_are_pillows_but_for_rounding(interpolation):
    random = np.random.default_rng(0)
    steps = Preprocess((224, 224), interpolation=interpolation, batched_views=True)
    sides = random.integers((100, 500), (500, 700), (70, 2))  # wide, so Pillow goes across first
    pictures = [random.integers(256, size=(*each, 3), dtype=np.uint8) for each in sides]
    windows = [Window(*random.uniform(0, 0.4, 2), 0.9, 1, at % 2 == 1) for at in range(70)]
    on_gpu, on_cpu = (Cutter(steps, pictures, on)(slice(None), windows) for on in (CUDA, CPU))
    levels = (255 * (on_gpu.cpu() - on_cpu)).round().abs()
    assert levels.max() <= 2 and levels.mean() < 1e-3


@pytest.mark.parametrize("noise", ["weights-relative", "pixels", "views"])
def test_the_host_waits_once_a_block(noise):
    engine, _ = engine_for(fresh("resnet18"), PICTURES, device="cuda", mean=0.4, std=0.2)
    setting = Setting(NOISES[noise], 0.1, aim(engine.probed, NOISES[noise], None)[0].reach)
    task = Task(open_images(PICTURES), CountVotes([setting], 5, None), strict=True)
    block, _ = task.read(engine, Work(range(6), {}, {}))
    list(engine.run(block, [Cell(), Cell(setting)]))  # its trials do wait
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            list(task.reducer(engine, block, {}))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


@pytest.mark.parametrize("name", GATES)
def test_a_released_gate_decides_as_on_a_cpu(shapes_model, name):
    folder, expected = ROOT / f"tests/stored/format-1/pinned/gate-{name}", EXPECTED["gates"][name]
    found = shaken.triage(folder, NEW, model=shapes_model, device="cuda")
    assert found.label == expected["label"] and found.accepted.tolist() == expected["accepted"]


def test_each_job_gives_the_cpus_result(shapes_model, linear, few):
    def results(**where):
        data, exact = shapes(1500, 1), where | {"dtype": "fp32"}
        gate = shaken.calibrate(shapes_model, data, max_error=0.05, answer="best", **where)
        return [
            shaken.audit(shapes_model, NEW, noise=["camera", "weights:0.02"], **exact).votes,
            shaken.audit(linear, few, noise="weights:0.1", **exact).votes,
            gate(NEW[0]).accepted,
            gate(NEW[0][0]).accepted,
            shaken.predict(shapes_model, NEW, views=12, **exact).values,
            shaken.predict(shapes_model, NEW, views="auto", limit=20, **exact).values,
            [row.suspicion for row in shaken.suspects(shapes_model, NEW, **exact)],
        ]

    for on_gpu, on_cpu in zip(results(device="cuda"), results(device="cpu"), strict=True):
        assert np.isclose(on_gpu, on_cpu, atol=0.01).mean() > 0.99


def test_training_learns_and_its_model_runs_in_bf16(tmp_path):
    data = shapes(600, 1)
    trained = shaken.train("cct-2", data, out=tmp_path / "model", epochs=20, device="cuda")
    found = shaken.audit(trained.folder, data, noise="pixels:0.3", dtype="bf16", device="cuda")
    assert found.clean_accuracy > 0.5 and found.to_dict()["dtype"] == "bf16"


class WithPlainTensor(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.mean = inner, torch.full((1, 1, 1), 0.1)

    def forward(self, pixels):
        return self.inner(pixels - self.mean)


@pytest.mark.parametrize("kind", ["scikit-learn", "function", "plain tensor"])
def test_models_that_torch_does_not_move_give_the_cpus_votes(net, few, kind):
    model = {
        "scikit-learn": LogisticRegression().fit(few[0].reshape(60, -1) / 255, few[1]),
        "function": lambda pixels: net(pixels),
        "plain tensor": WithPlainTensor(net),
    }[kind]
    on_gpu, on_cpu = (
        shaken.audit(model, few, noise="pixels:0.2", dtype="fp32", device=device).votes
        for device in DEVICES
    )
    assert (on_gpu == on_cpu).mean() > 0.99


def test_the_precision_is_chosen_on_pixel_noise_and_views_together():
    noises = ["pixels:0.1", "views:0.2"]
    found = shaken.audit(fresh("resnet18"), PICTURES, noise=noises, draws=2, device="cuda")
    assert found.votes.shape == (2, len(PICTURES), 2)
