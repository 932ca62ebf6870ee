"""Normal values from a hash of their position, in integers that every device computes alike."""

import math

import torch

_AT_ONCE_ON_CPU, _AT_ONCE = 2**18, 2**24  # the first stays in the cache
_ROUNDS = (0x21F0AAAD, 16), (0x735A2D97, 15)  # an odd multiplier, and a shift
_LAST_MULTIPLIER = 0x2C1B3C6D


def counted_normal(key: bytes, out: torch.Tensor) -> torch.Tensor:
    """Fill contiguous `out`. Values reach 5.4 deviations, and repeat after 2³² of them."""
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
