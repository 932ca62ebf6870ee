"""The papers' own models: a linear map, and Compact Convolutional Transformers."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

ARCHITECTURES = ("linear", "cct-2", "cct-7")


def build(name: str, shape: Sequence[int], outputs: int) -> nn.Module:
    """`shape` is the input's channels, height and width."""
    if name == "linear":
        head = nn.Linear(math.prod(shape), outputs, bias=False)
        return nn.Sequential(OrderedDict(flatten=nn.Flatten(), head=head))
    if name == "cct-2":
        return CCT(shape, outputs, convolutions=(64, 128), depth=2, heads=2, expansion=1)
    return CCT(shape, outputs, convolutions=(256,), depth=7, heads=4, expansion=2)


class CCT(nn.Module):
    """After Hassani et al., arXiv 2104.05704, with batch norm in the tokenizer to train faster."""

    def __init__(
        self,
        shape: Sequence[int],
        outputs: int,
        convolutions: Sequence[int],
        depth: int,
        heads: int,
        expansion: int,
    ) -> None:
        super().__init__()
        width = convolutions[-1]
        stages = pairwise((shape[0], *convolutions))
        self.tokenizer = nn.Sequential(*(_stage(before, after) for before, after in stages))
        tokens = math.prod(math.ceil(side / 2 ** len(convolutions)) for side in shape[1:])
        self.position = nn.Parameter(0.2 * torch.randn(tokens, width))
        self.blocks = nn.Sequential(*(_Encoder(width, heads, expansion) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.pool = nn.Linear(width, 1)
        self.head = nn.Linear(width, outputs)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        tokens = self.tokenizer(pixels).flatten(2).transpose(1, 2) + self.position
        tokens = self.norm(self.blocks(tokens))
        importance = self.pool(tokens).softmax(1)
        logits: torch.Tensor = self.head((importance * tokens).sum(1))
        return logits


def _stage(before: int, after: int) -> nn.Module:
    # Pooling first leaves the norm and the ReLU a quarter of the work.
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1, bias=False),
        nn.MaxPool2d(3, stride=2, padding=1),
        nn.BatchNorm2d(after),
        nn.ReLU(inplace=True),
    )


class _Encoder(nn.Module):
    def __init__(self, width: int, heads: int, expansion: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, expansion * width)
        self.contract = nn.Linear(expansion * width, width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(2, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        tokens = tokens + self.project(attended.transpose(1, 2).flatten(2))
        return torch.add(tokens, self.contract(F.gelu(self.expand(self.mlp_norm(tokens)))))
