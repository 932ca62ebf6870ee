import copy

import numpy as np
import pytest
import torch
from helpers import as_pixels
from test_engine import engine_for, shaken_logits
from torch import nn

import shaken


def test_dropout_hurts_as_much_as_torchs_own(net, digits):
    images, labels = digits[0][:300], digits[1][:300]
    plain = copy.deepcopy(net)
    plain.dropout.train().p = 0.5
    torch.manual_seed(0)
    right = [plain(as_pixels(images)).argmax(1).numpy() == labels for _ in range(40)]
    found = shaken.audit(net, (images, labels), noise="dropout:0,0.5", draws=40).to_dict()
    assert [result["pi"] > 0.05 for result in found["results"]] == [False, True]
    assert found["results"][1]["accuracy"] == pytest.approx(np.mean(right), abs=0.015)
    assert {"name": "cached layers ahead of dropout", "used": True, "reason": None} in found[
        "fast_paths"
    ]


class Shows(nn.Module):
    """Answers with what its dropout makes of ones, with the images along the second axis."""

    def __init__(self, dropout):
        super().__init__()
        self.dropout, self.head = dropout, nn.Linear(64, 64, bias=False)
        nn.init.eye_(self.head.weight)

    def forward(self, pixels):
        ones = torch.ones(len(pixels), 4, 4, 4)
        if isinstance(self.dropout, nn.Dropout):
            return self.head(self.dropout(ones.transpose(0, 1)).transpose(0, 1).flatten(1))
        return self.head(self.dropout(ones).flatten(1))


@pytest.mark.parametrize("layer", [nn.Dropout(0.1), nn.Dropout2d(0.1), nn.Identity()], ids=repr)
def test_masks_have_the_rate_and_follow_the_image_alone(few, layer):
    engine, block = engine_for(Shows(layer), few, outputs="logits")
    first, second = shaken_logits(engine, block, "dropout", 0.25)[0]
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.07)
    assert not torch.equal(first, second) and len(first.unique(dim=0)) > 8
    by_channel = (first.view(-1, 4, 16).std(2) == 0).all()
    assert by_channel == isinstance(layer, nn.Dropout2d)
    engine.batch_size, rows = 7, np.arange(len(block))[::-2].copy()
    assert torch.equal(shaken_logits(engine, block.take(rows), "dropout", 0.25)[0][0], first[rows])


def test_a_gate_with_dropout_opens_again(net, digits, tmp_path):
    gate = shaken.calibrate(net, digits, max_error=0.05, score="probability:dropout", draws=3)
    gate.save(tmp_path)
    again = shaken.load(tmp_path, model=net)
    assert list(again(digits[0][:40])) == list(gate(digits[0][:40]))


def test_a_function_has_no_place_for_dropout(net, few):
    with pytest.raises(shaken.ShakenError, match="hides its layers"):
        shaken.audit(lambda pixels: net(pixels), few, noise="dropout")
