"""Which images a trained model has seen; and images as a table of labels, with their groups."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import scipy  # whose parts load on first use

from shaken._arrays import Array
from shaken._data.decode import file_of
from shaken._data.images import Images, Rows, Unreadable
from shaken._data.reviews import MODEL, PERSON
from shaken._data.sketches import SIGNATURE_LENGTH, Sketches, read_sketches, without_exposure
from shaken._errors import ShakenError
from shaken._labels.groups import (
    FOUND,
    VALUES,
    Grouping,
    find_groups,
    joined_groups,
    near_copies,
    nearest_images,
)
from shaken._labels.table import LabelTable
from shaken._store.migrations import migrated_training_images

_no_numbers = partial(np.zeros, 0, np.int64)
_FEWEST_FRAMES = 3
_BURSTS_BY_CHANCE = 50  # fewer frames than this may only look alike
_SUSPECT, _TRAINED_ON = 0.2, 1 / 3  # shares of a burst's frames
_MANY_BURSTS = 0.3
_CROWD = 50
_MOST_FRAMES = 200  # of a burst are compared
_TRIED = 500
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
    groups: Array = field(default_factory=_no_numbers)  # that it was trained on, if they have names
    grouping: str = FOUND

    @classmethod
    def from_bytes(cls, stored: bytes) -> "TrainingImages":
        arrays = migrated_training_images(safetensors.numpy.load(stored))
        grouping = bytes(arrays.pop("grouping")).decode()
        return cls(**arrays, grouping=grouping)

    @property
    def exists(self) -> bool:
        """Whether shaken trained the model."""
        return bool(len(self.hashes) or len(self.checksums))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(
            asdict(self) | {"grouping": np.frombuffer(self.grouping.encode(), "u1")}
        )

    def extended(self, trained: Sketches) -> "TrainingImages":
        """For a model that is trained further from this one."""
        hashes = np.append(self.hashes, trained.hashes)
        signatures = np.vstack([self.signatures, trained.signatures.astype(np.float16)])
        hashes, firsts = np.unique(hashes, return_index=True)
        return replace(
            self,
            hashes=hashes,
            signatures=signatures[firsts],
            names=np.append(self.names, trained.names)[firsts],
        )

    def includes_whole(self, input_hashes: Array) -> bool:
        return bool(input_hashes.view(np.uint64).sum() in self.checksums)

    def seen(self, sketches: Sketches, labels: Rows, bursts: Rows | None) -> Array:
        """A mask of the training images, their copies, and other frames of their bursts."""
        seen = np.isin(sketches.hashes, self.hashes)
        rows = np.flatnonzero(~seen & ~np.isin(sketches.hashes, self.held_out))
        if not len(self.hashes) or not len(rows):
            return seen
        trained = self.signatures.astype(np.float32)
        seen[rows] = self._edited(sketches[rows], labels[rows], trained)
        for plain_or_mirrored in sketches[rows].turned()[:2]:
            seen[rows[near_copies(plain_or_mirrored.signatures, trained)[:, 0]]] = True
        if bursts is not None:
            touched = np.isin(bursts, bursts[seen]) | _interleaved(sketches, bursts, trained)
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

    def known_groups(self, sketches: Sketches) -> Array:
        """Those in which images were held out, and 0 for other images.

        A training image gets one of its own, so that it needs no name to be left out.
        """
        known = np.where(np.isin(sketches.hashes, self.hashes), sketches.hashes, 0)
        rows = np.flatnonzero(np.isin(sketches.hashes, self.held_out))
        known[rows] = self.held_out_groups[_places(sketches.hashes[rows], self.held_out)]
        return known


def label_table(
    images: Images,
    sketches: Sketches,
    grouping: Grouping,
    model: TrainingImages,
    known: Array | None = None,
    batches: Rows | None = None,
) -> LabelTable:
    """The images with their labels and groups, and whether the `model` has seen each one's group.

    `known` are groups from an earlier job, and `batches` is as for `find_groups`.
    """
    if known is None:
        known = model.known_groups(sketches) * grouping.is_carried
    _, first_copy, copy_of = np.unique(sketches.hashes, return_index=True, return_inverse=True)
    groups, bursts = sketches.hashes, None
    # New parts often look like old ones, so pixels decide only where names can't.
    named_alike = len(model.groups) and grouping.stored == model.grouping != VALUES
    names_tell = named_alike or np.isin(model.hashes, sketches.hashes).all()
    if grouping.stored == FOUND or (grouping.is_named and not names_tell):
        bursts = copy_of
        if grouping.has_pictures:
            bursts = find_groups(_named_as_files(images), sketches, batches)
        groups = joined_groups(bursts, known, sketches.hashes)
    if grouping.is_named:
        groups = grouping.named(images.ids, images.rows, known)[first_copy][copy_of]
    seen = model.seen(sketches, images.label_codes, bursts) | np.isin(groups, model.groups)
    # Only groups that the user names anew outrank those in which training held images out.
    stays = np.isin(sketches.hashes, model.held_out) & grouping.is_carried
    seen |= np.isin(groups, groups[seen]) & ~stays
    by = [MODEL if name in images.by_model else PERSON for name in images.ids]
    return LabelTable.of(images.ids, label=images.each_label(), by=by, group=groups, trained=seen)


def seen_in_training(images: Images, grouping: Grouping, model: TrainingImages) -> Array:
    if not len(model.hashes):
        return np.zeros(len(images), bool)
    return label_table(images, read_sketches(images, False), grouping, model).trained


def has_training_images(images: Images, grouping: Grouping, model: TrainingImages) -> bool:
    """By a sample, so that a large set of new images isn't read twice."""
    return bool(seen_in_training(images.sample(_TRIED, 0), grouping, model).any())


def _named_as_files(images: Images) -> Images:
    """A list of files is numbered, but their names may be all that orders a burst's frames."""
    names = list(images.ids)
    for row, name in enumerate(images.ids):
        with suppress(Unreadable):
            if not (name.isdecimal() and isinstance(file := file_of(images.source(row)), Path)):
                return images
            names[row] = file.as_posix()
    return replace(images, ids=names)


def trained_on_them(seen: int, images: int) -> ShakenError:
    return ShakenError(
        f"The model was trained on {seen:,} of these {images:,} images, or on others of their "
        "groups, so they can't show how it does on new ones. Use other images, or train again with "
        "--hold-out 0.3."
    )


def _places(wanted: Array, among: Array) -> Array:
    """Where each of these values stands. All must be there."""
    order = np.argsort(among)
    return np.asarray(order[np.searchsorted(among[order], wanted)])


def _interleaved(sketches: Sketches, bursts: Rows, trained: Array) -> Array:
    """A mask of the bursts whose other frames were trained on, as after a split by frames.

    Most frames of a new burst are closer to their own burst than to any training image. That says
    little where another burst or a crowd of training images is closer still, as for the digits of
    one writer.
    """
    closer, clearly = np.zeros((2, len(bursts)))  # to training, as shares of each image's burst
    in_bursts = np.bincount(bursts)[bursts] >= _FEWEST_FRAMES
    if in_bursts.sum() < _BURSTS_BY_CHANCE:
        return closer > 0
    shapes, trained = without_exposure(sketches.signatures), without_exposure(trained)
    to_any = nearest_images(shapes, None, 1)[0][:, 0]
    to_training = nearest_images(shapes, trained, min(_CROWD, len(trained)))[0]
    to_any = np.minimum(to_any, to_training[:, -1])
    for burst in np.unique(bursts[in_bursts]):
        rows = np.flatnonzero(bursts == burst)[:_MOST_FRAMES]
        turned = (without_exposure(each.signatures) for each in sketches[rows].turned())
        distances = np.min([scipy.spatial.distance.cdist(shapes[rows], t) for t in turned], 0)
        np.fill_diagonal(distances, np.inf)
        to_own = distances.min(1)
        is_closer = to_training[rows, 0] < to_own
        closer[bursts == burst] = is_closer.mean()
        clearly[bursts == burst] = np.mean(is_closer & (to_own < to_any[rows] + 1e-3))
    # Where many bursts are suspect, the data was split by frames, and one such frame is enough.
    if np.mean(clearly[in_bursts] >= _SUSPECT) > _MANY_BURSTS:
        return closer > 0
    return clearly >= _TRAINED_ON
