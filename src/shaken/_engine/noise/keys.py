"""All randomness, as a function of its key. Every device gets the same."""

import hashlib
import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from shaken._models.modules import on_device

_AT_ONCE_ON_CPU, _AT_ONCE = 2**18, 2**24  # the first stays in the cache
_ROUNDS = (0x21F0AAAD, 16), (0x735A2D97, 15)  # an odd multiplier, and a shift
_LAST_MULTIPLIER = 0x2C1B3C6D
# Any change to these values needs a new version, and must keep the old one.
# Version 1 draws weight noise from the CPU's generator. Only 2 decodes large JPEGs smaller.
SAMPLER = 2
# A gate decodes large JPEGs whole, so that a file and its pixels in memory get the same answer.
GATE_SAMPLER = NEWEST_SAMPLER = 3

_OFFSET_BITS = 18


def counted_normal(key: bytes, out: torch.Tensor) -> torch.Tensor:
    """Fill contiguous `out` from a hash of each position, which every device computes alike.

    Values reach 5.4 deviations, and repeat after 2³² of them.
    """
    offset, *masks = (int.from_bytes(key[at : at + 4], signed=True) for at in (0, 4, 8))
    step = _AT_ONCE_ON_CPU if out.is_cpu else _AT_ONCE
    places = torch.arange(min(out.numel(), step), dtype=torch.int32, device=out.device)
    for at, part in enumerate(out.view(-1).split(step)):
        bits = places[: len(part)] + ((offset + at * step + 2**31) % 2**32 - 2**31)
        for (multiplier, shift), mask in zip(_ROUNDS, masks, strict=True):
            bits *= multiplier
            bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)  # torch shifts the sign in
            bits ^= mask
        bits *= _LAST_MULTIPLIER
        # The top bits as an odd number, which fp32 holds exactly and which is never ±1 once scaled.
        part.copy_(bits.bitwise_right_shift_(7).bitwise_or_(1))
        part.mul_(2**-24).erfinv_().mul_(math.sqrt(2))
    return out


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
