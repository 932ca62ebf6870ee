"""All randomness, as a function of its key. Every device gets the same."""

import hashlib
import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from shaken._models.devices import on_device
from shaken._noise.counter import counted_normal

# Any change to these values needs a new version, and must keep the old one.
# Version 1 draws weight noise from the CPU's generator. Only 2 decodes large JPEGs smaller.
SAMPLER = 2
# A gate decodes large JPEGs whole, so that a file and its pixels in memory get the same answer.
GATE_SAMPLER = NEWEST_SAMPLER = 3

_OFFSET_BITS = 18


def _digest(*key: object) -> bytes:
    return hashlib.sha256("/".join(map(str, key)).encode()).digest()


def _normal(out: torch.Tensor, *key: object) -> torch.Tensor:
    return out.normal_(generator=torch.Generator().manual_seed(int.from_bytes(_digest(*key)[:8])))


def weight_normal(
    seed: int, draw: int, name: str, out: torch.Tensor, sampler: int = SAMPLER
) -> torch.Tensor:
    key = "weights", seed, draw, name
    if sampler > 1:
        return counted_normal(_digest(*key), out)
    if out.is_cpu:
        return _normal(out, *key)
    return out.copy_(_normal(torch.empty_like(out, device="cpu"), *key))


def view_uniform(seed: int, draw: int) -> tuple[float, ...]:
    return tuple((np.frombuffer(_digest("views", seed, draw), "<u4") / 2**32).tolist())


def pixel_normal(
    seed: int, draw: int, hashes: NDArray[np.uint64], out: torch.Tensor
) -> torch.Tensor:
    """Fill channels-last `out` with normal values that each image's hash decides."""
    flat = out.permute(0, 2, 3, 1).view(len(out), math.prod(out.shape[1:]))
    image_normal("pixels", seed, draw, hashes, flat)
    return out


def image_normal(
    purpose: str, seed: int, draw: int, hashes: NDArray[np.uint64], out: torch.Tensor
) -> torch.Tensor:
    """Fill each row of `out` with normal values that an image's hash decides.

    Seeding a generator for each image costs more than a small model's whole pass. So a draw makes
    one long run of values, and each image takes a stretch of it that starts where its hash says.
    """
    size = out.shape[1]
    run, multiplier = _run(purpose, seed, draw, size, out.device)
    starts = torch.from_numpy(((hashes * multiplier) >> (64 - _OFFSET_BITS)).astype(np.int64))
    if out.is_mps:  # before torch 2.14 it would copy the unfolded run whole
        return out.copy_(torch.stack([run[start : start + size] for start in starts.tolist()]))
    return torch.index_select(run.unfold(0, size, 1), 0, on_device(starts, out.device), out=out)


@lru_cache(maxsize=16)
def _run(
    purpose: str, seed: int, draw: int, size: int, device: torch.device
) -> tuple[torch.Tensor, np.uint64]:
    multiplier = np.uint64(int.from_bytes(_digest("offsets", seed, draw)[:8]) | 1)
    run = torch.empty(size + 2**_OFFSET_BITS, dtype=torch.float32, device="cpu")
    return on_device(_normal(run, purpose, seed, draw), device), multiplier
