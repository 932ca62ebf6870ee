"""Which images a trained model has seen, and which were kept from it."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial

import numpy as np
import safetensors.numpy

from shaken._data.images import Rows
from shaken._data.related import linked, near_copies, nearest_images
from shaken._data.sketches import SIGNATURE_LENGTH, Sketches
from shaken._stats import Array

_no_numbers = partial(np.zeros, 0, np.int64)
_FEWEST_FRAMES = 3
_SUSPECT, _TRAINED_ON = 0.2, 1 / 3  # shares of a burst's frames
_MANY_BURSTS = 0.3


@dataclass(frozen=True)
class TrainingImages:
    """Those of its ancestors too. It holds no pictures and no names."""

    hashes: Array = field(default_factory=_no_numbers)
    signatures: Array = field(default_factory=partial(np.zeros, (0, SIGNATURE_LENGTH), np.float16))
    held_out: Array = field(default_factory=_no_numbers)  # hashes
    held_out_groups: Array = field(default_factory=_no_numbers)
    # Of training sets that are known only as a whole: the sum of the hashes of the model's inputs.
    checksums: Array = field(default_factory=partial(np.zeros, 0, np.uint64))

    @classmethod
    def from_bytes(cls, stored: bytes) -> "TrainingImages":
        return cls(**safetensors.numpy.load(stored))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(asdict(self))

    def extended(self, trained: Sketches, held_out: Sketches, groups: Rows) -> "TrainingImages":
        """For a model that is trained further from this one."""
        hashes = np.append(self.hashes, trained.hashes)
        signatures = np.vstack([self.signatures, trained.signatures.astype(np.float16)])
        hashes, firsts = np.unique(hashes, return_index=True)
        return replace(
            self,
            hashes=hashes,
            signatures=signatures[firsts],
            held_out=held_out.hashes,
            held_out_groups=groups,
        )

    def includes_whole(self, input_hashes: Array) -> bool:
        return bool(input_hashes.view(np.uint64).sum() in self.checksums)

    def seen(self, sketches: Sketches, scenes: Rows | None) -> Array:
        """A mask of the training images, their copies, and other shots of their `scenes`."""
        seen = np.isin(sketches.hashes, self.hashes)
        open_rows = np.flatnonzero(~seen & ~np.isin(sketches.hashes, self.held_out))
        if not len(self.hashes) or not len(open_rows):
            return seen
        signatures, trained = sketches.signatures, self.signatures.astype(np.float32)
        seen[open_rows[near_copies(signatures[open_rows], trained)[:, 0]]] = True
        if scenes is not None:
            touched = np.isin(scenes, scenes[seen]) | _interleaved(signatures, scenes, trained)
            seen[open_rows] = touched[open_rows]
        return seen

    def with_held_out_groups(self, sketches: Sketches, groups: Rows) -> Rows:
        """`groups`, joined further where training kept images together."""
        rows = np.flatnonzero(np.isin(sketches.hashes, self.held_out))
        order = np.argsort(self.held_out)
        own = self.held_out_groups[order][
            np.searchsorted(self.held_out[order], sketches.hashes[rows])
        ]
        offset = groups.max() + 1
        pairs = np.stack([groups[rows], offset + own], 1)
        return linked(offset + own.max(initial=0) + 1, pairs)[groups]


def _interleaved(signatures: Array, scenes: Rows, trained: Array) -> Array:
    """A mask of the bursts whose other frames were trained on, as after a split by frames.

    Most frames of a new scene are closer to their own burst than to any training image.
    """
    closer_to_training = np.full(len(scenes), np.nan)  # the share of each image's burst
    for scene in np.flatnonzero(np.bincount(scenes) >= _FEWEST_FRAMES):
        rows = np.flatnonzero(scenes == scene)
        to_training, _ = nearest_images(signatures[rows], trained, 1)
        to_own, _ = nearest_images(signatures[rows], None, 1)
        closer_to_training[rows] = np.mean(to_training < to_own)
    # Where many bursts are suspect, the data was split by frames, and one such frame is enough.
    suspect = np.sum(closer_to_training >= _SUSPECT)
    if suspect > _MANY_BURSTS * np.isfinite(closer_to_training).sum():
        return closer_to_training > 0
    return closer_to_training >= _TRAINED_ON
