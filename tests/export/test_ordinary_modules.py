"""What people write in their models must survive tracing, for any number of pictures."""

import builtins
import logging
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torchvision import models, transforms

import shaken
from shaken._engine import onnx_graphs

pytestmark = pytest.mark.usefixtures("cli", "undrawn")


class Habits(nn.Module):
    """Many at once, since each trace takes a second or more."""

    def __init__(self):
        super().__init__()
        self.prepare = nn.Sequential(transforms.Resize(12), transforms.Normalize(0.5, 0.25))
        self.layer, self.head = nn.Conv2d(3, 6, 3), nn.Linear(6, 3)
        self.attention = models.VisionTransformer(12, 6, 1, 2, 6, 8, num_classes=6)
        self.attention.heads = nn.Identity()
        self.pools = nn.Sequential(nn.AdaptiveMaxPool2d((4, None)), nn.AdaptiveAvgPool2d(3))
        self.mix = nn.Linear(6 * 9, 6)
        self.register_buffer("temperature", torch.tensor(0.01))

    def forward(self, images):
        images = self.prepare(images)
        maps = self.pools(self.layer(images).relu()).contiguous()
        features = self.mix(maps.view(len(images), -1)) + self.attention(images)
        return self.head(features[..., None, None].squeeze()).squeeze(0) / self.temperature.item()


class Plain(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.before, self.layer, self.head = before, nn.Conv2d(3, 6, 3), nn.Linear(6, 3)

    def forward(self, images):
        return 100 * self.head(self.layer(self.before(images)).mean((2, 3)))


def pictures(count, seed):
    cells = np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), np.uint8)
    return cells.repeat(4, 1).repeat(4, 2)


@torch.no_grad()
def gate_of(build, **options):
    """The labels are drawn from the model's own probabilities."""
    torch.manual_seed(0)
    model, images = build().eval(), pictures(150, 0)
    pixels = torch.tensor(images).permute(0, 3, 1, 2) / 255
    model.head.bias -= model(pixels).mean(0) / 100  # both models scale their logits so
    labels = model(pixels).softmax(1).multinomial(1)[:, 0].numpy()
    options |= {"max_error": 0.5, "passes": 1, "group": "none", "progress": False}
    return shaken.calibrate(model, (images, labels), **options)


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_the_file_answers_as_its_gate_for_one_picture_two_and_seven(dtype, capfd):
    plain_len, level = builtins.len, logging.getLogger("onnxscript").level
    gate, images = gate_of(Habits, dtype=dtype), pictures(7, 1)
    shaken.export(gate, out="gate.onnx")
    expected, session = gate(images), onnxruntime.InferenceSession("gate.onnx")
    assert len(set(expected.label)) > 1
    for count in (1, 2, 7):
        label, p_correct, _ = session.run(None, {"image": images[:count]})
        assert [gate.classes[at] for at in label] == expected.label[:count]
        assert p_correct == pytest.approx(expected.p_correct[:count], abs=1e-3)
    assert Path(__file__).name.encode() not in Path("gate.onnx").read_bytes()
    assert builtins.len is plain_len and logging.getLogger("onnxscript").level == level
    assert not capfd.readouterr().out


@pytest.mark.parametrize(
    ("before", "why"),
    [
        (lambda images: images if len(images) != 500 else 1 - images, "number of images"),
        (lambda images: torch.stack([each.flip(1) for each in images]), "number of images"),
        (lambda images: images - min(images.min().item(), 0), "values"),
    ],
)
def test_code_that_a_trace_would_hold_fixed_is_refused(before, why):
    with pytest.raises(shaken.ShakenError, match=why):
        gate_of(lambda: Plain(before), dtype="int8")


def test_a_graph_that_is_wrong_only_for_one_picture_is_refused(monkeypatch):
    """torch.export proves nothing about a batch of one."""
    trace = onnx_graphs.trace

    def wrong_for_one(module, *rest):
        module.network.before = lambda images: images * (images.new_ones(len(images)).sum() > 1)
        graph = trace(module, *rest)
        module.network.before = torch.clone
        return graph

    monkeypatch.setattr(onnx_graphs, "trace", wrong_for_one)
    with pytest.raises(shaken.ShakenError, match="in a batch of 1"):
        gate_of(lambda: Plain(torch.clone), dtype="int8")
