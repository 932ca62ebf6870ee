"""Building and training a model, which draw from torch's global generator and from no other."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Layers take no generator for their first weights or their dropout, so borrow the global one.

    It is put back as it was.
    """
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed % 2**63)
        if gpus:
            torch.cuda.manual_seed_all(seed % 2**63)
        yield
