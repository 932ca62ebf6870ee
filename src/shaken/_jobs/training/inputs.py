"""Training inputs, decoded once into a temporary file."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import nn

from shaken._data.images import Images
from shaken._engine.blocks import Block, read_block
from shaken._jobs.unreadable import name_unreadable
from shaken._models.preprocess import Preprocess
from shaken._progress import progress_bar
from shaken._store.files import Json, writing


def compact_pixels(pixels: torch.Tensor) -> np.ndarray:
    return (pixels.clamp(0, 1) * 65535).round().numpy().astype(np.uint16)


def head_features(
    forward: Callable[[torch.Tensor], torch.Tensor], head: nn.Module
) -> Callable[[torch.Tensor], np.ndarray]:
    @torch.no_grad()
    def features(pixels: torch.Tensor) -> np.ndarray:
        seen: list[torch.Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].cpu())):
            for batch in pixels.split(8 if head.weight.device.type == "cpu" else 64):
                forward(batch.contiguous())
        return torch.cat(seen).numpy()

    return features


def in_blocks(images: Images, preprocess: Preprocess, strict: bool) -> Iterator[Block]:
    for start in range(0, len(images), 64):
        rows = range(start, min(start + 64, len(images)))
        yield read_block(images, rows, preprocess, views=False, strict=strict)


@contextmanager
def stored_inputs(
    images: Images,
    preprocess: Preprocess,
    keep: Callable[[torch.Tensor], np.ndarray],
    strict: bool,
    progress: bool,
) -> Iterator[tuple[np.ndarray, np.ndarray, Json, str]]:
    """Decode once, into a temporary file. Yields it, its rows, what was skipped, and a checksum."""
    rows, unreadable, checksum = [], dict[int, str](), 0
    with tempfile.TemporaryFile() as file:
        with progress_bar("Reading", len(images), progress) as advance:
            for block in in_blocks(images, preprocess, strict):
                unreadable |= block.unreadable
                if len(block):
                    kept = keep(block.pixels)
                    with writing(Path(tempfile.gettempdir())):
                        file.write(kept.tobytes())
                        file.flush()
                    rows += block.rows.tolist()
                    checksum += int(block.hashes.sum())
                advance(len(block) + len(block.unreadable))
        inputs = np.memmap(file, kept.dtype, "r", shape=(len(rows), *kept.shape[1:]))
        yield (
            np.asarray(inputs),
            np.array(rows),
            name_unreadable(images, unreadable),
            f"{checksum:x}",
        )
