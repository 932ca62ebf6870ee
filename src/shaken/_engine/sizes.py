"""How much is done at once. Sizes follow from the model alone, never from timing."""

import torch

from shaken._models.probe import Probed

_CACHE_BYTES = 2**25  # for one batch's largest activation on a CPU
_GPU_BYTES = 2**29
_BLOCK_PIXELS = 2**25
_BLOCK_LOGITS = 2**19
_BLOCK_MULTIPLICATIONS = 2**40  # keeps one pass over a block well under half a minute
_MOST_IMAGES = 2048


def _power_of_two(most: float, least: int = 1) -> int:
    return max(1 << max(int(most), 1).bit_length() - 1, least)


def block_size(probed: Probed) -> int:
    most = min(
        _BLOCK_PIXELS / probed.example[0].numel(),
        _BLOCK_LOGITS / probed.reading.count,
        1.1 * _BLOCK_MULTIPLICATIONS / max(probed.multiplications, 1),
        _MOST_IMAGES if probed.is_tiny else 256,
    )
    return _power_of_two(most, 4)


def batch_size(probed: Probed, device: torch.device, dtype: torch.dtype) -> int:
    # A model that can't be traced is taken to widen its input as a ResNet does.
    widest = max((call.outputs_per_image for call in probed.calls), default=0)
    values = max(widest, probed.example[0].numel() * (1 if probed.calls else 6))
    room = _CACHE_BYTES if device.type == "cpu" else _GPU_BYTES
    return min(_power_of_two(room / values / dtype.itemsize), block_size(probed))


def draws_at_once(probed: Probed, images: int) -> int:
    """For a tiny model: as many as keep the stacked weights and activations in the cache."""
    # What only reshapes the input is the same in every draw, and is not stacked.
    layers = [call for call in probed.calls if next(call.module.parameters(), None) is not None]
    widest = max(call.outputs_per_image for call in layers)
    weights = sum(weight.numel() for weight in probed.module.parameters())
    return max(_CACHE_BYTES // (4 * (widest * images + weights)), 1)
