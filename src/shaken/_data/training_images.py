"""Which images a trained model has seen, and which were kept from it."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial

import numpy as np
import safetensors.numpy
from scipy.spatial.distance import cdist

from shaken._data.images import Rows
from shaken._data.related import linked, near_copies, nearest_images
from shaken._data.sketches import SIGNATURE_LENGTH, Sketches
from shaken._stats import Array

_no_numbers = partial(np.zeros, 0, np.int64)
_FEWEST_FRAMES = 3
_SUSPECT, _TRAINED_ON = 0.2, 1 / 3  # shares of a burst's frames
_MANY_BURSTS = 0.3
_MOST_FRAMES = 200  # of a burst are compared
_DEVIATIONS = 4  # of a sign test


@dataclass(frozen=True)
class TrainingImages:
    """Those of its ancestors too. It holds no pictures, and names only as hashes."""

    hashes: Array = field(default_factory=_no_numbers)
    signatures: Array = field(default_factory=partial(np.zeros, (0, SIGNATURE_LENGTH), np.float16))
    names: Array = field(default_factory=_no_numbers)
    held_out: Array = field(default_factory=_no_numbers)  # hashes
    held_out_groups: Array = field(default_factory=_no_numbers)
    # Of training sets that are known only as a whole: the sum of the hashes of the model's inputs.
    checksums: Array = field(default_factory=partial(np.zeros, 0, np.uint64))

    @classmethod
    def from_bytes(cls, stored: bytes) -> "TrainingImages":
        return cls(**safetensors.numpy.load(stored))

    @property
    def exists(self) -> bool:
        """Whether shaken trained the model."""
        return bool(len(self.hashes) or len(self.checksums))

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
            names=np.append(self.names, trained.names)[firsts],
            held_out=held_out.hashes,
            held_out_groups=groups,
        )

    def includes_whole(self, input_hashes: Array) -> bool:
        return bool(input_hashes.view(np.uint64).sum() in self.checksums)

    def seen(self, sketches: Sketches, labels: Rows, scenes: Rows | None) -> Array:
        """A mask of the training images, their copies, and other shots of their `scenes`."""
        seen = np.isin(sketches.hashes, self.hashes)
        rows = np.flatnonzero(~seen & ~np.isin(sketches.hashes, self.held_out))
        if not len(self.hashes) or not len(rows):
            return seen
        trained = self.signatures.astype(np.float32)
        seen[rows] = self._edited(sketches[rows], labels[rows], trained)
        for plain_or_mirrored in sketches[rows].turned()[:2]:
            seen[rows[near_copies(plain_or_mirrored.signatures, trained)[:, 0]]] = True
        if scenes is not None:
            touched = np.isin(scenes, scenes[seen]) | _interleaved(sketches, scenes, trained)
            seen[rows] = touched[rows]
        return seen

    def _edited(self, sketches: Sketches, labels: Rows, trained: Array) -> Array:
        """A mask of the images with a training image's name, if they are those pictures.

        Names come again by chance. But after cropping or darkening, an image is still nearer to
        its namesake than to the namesake of another image of its class.
        """
        named = np.isin(sketches.names, self.names)
        rows = np.flatnonzero(named)[np.argsort(labels[named], kind="stable")]
        namesakes = trained[_places(sketches.names[rows], self.names)]
        # Two images of a class either fit their own namesakes better, or each other's.
        pairs = np.arange(0, len(rows) - 1, 2)
        pairs = pairs[labels[rows[pairs]] == labels[rows[pairs + 1]]]
        signatures = sketches.signatures[rows]
        own, theirs = (each[pairs] - each[pairs + 1] for each in (signatures, namesakes))
        fit = np.sign(np.sum(own * theirs, 1))
        return np.asarray(named & (fit.sum() > _DEVIATIONS * np.sqrt(len(fit))))

    def with_held_out_groups(self, sketches: Sketches, groups: Rows) -> Rows:
        """`groups`, joined further where training kept images together."""
        rows = np.flatnonzero(np.isin(sketches.hashes, self.held_out))
        own = self.held_out_groups[_places(sketches.hashes[rows], self.held_out)]
        offset = groups.max() + 1
        pairs = np.stack([groups[rows], offset + own], 1)
        return linked(offset + own.max(initial=0) + 1, pairs)[groups]


def _places(wanted: Array, among: Array) -> Array:
    """Where each of these values stands. All must be there."""
    order = np.argsort(among)
    return np.asarray(order[np.searchsorted(among[order], wanted)])


def _interleaved(sketches: Sketches, scenes: Rows, trained: Array) -> Array:
    """A mask of the bursts whose other frames were trained on, as after a split by frames.

    Most frames of a new scene are closer to their own burst than to any training image.
    """
    closer_to_training = np.full(len(scenes), np.nan)  # the share of each image's burst
    for scene in np.flatnonzero(np.bincount(scenes) >= _FEWEST_FRAMES):
        frames = sketches[np.flatnonzero(scenes == scene)[:_MOST_FRAMES]]
        to_training = nearest_images(frames.signatures, trained, 1)[0][:, 0]
        to_own = np.min([cdist(frames.signatures, each.signatures) for each in frames.turned()], 0)
        np.fill_diagonal(to_own, np.inf)
        closer_to_training[scenes == scene] = np.mean(to_training < to_own.min(1))
    # Where many bursts are suspect, the data was split by frames, and one such frame is enough.
    suspect = np.sum(closer_to_training >= _SUSPECT)
    if suspect > _MANY_BURSTS * np.isfinite(closer_to_training).sum():
        return closer_to_training > 0
    return closer_to_training >= _TRAINED_ON
