"""The one form that every kind of data takes."""

import hashlib
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shaken._errors import ShakenError, warn

# Height × width × channels; uint8, or float32 that is meant to lie in [0, 1].
Picture = NDArray[Any]
Rows = NDArray[np.int64]

# How pandas, R, spreadsheets and databases write a cell without a value.
MISSING = {"NaN", "nan", "<NA>", "NA", "#N/A", "NULL", "null", "\\N"}
MOST_LEFT_OPEN = 1 / 3  # if more images than this go unmentioned, nobody meant to label them all
UNLABELLED = -1  # in every format
MAX_BYTES_IN_MEMORY = 4 * 2**30


class Unreadable(Exception):
    """One image can't be decoded. Jobs name it and go on, unless they are strict."""

    def stops(self, image: str) -> ShakenError:
        return ShakenError(f"Can't read {image}: {self}. Fix or remove it, or drop --strict.")


# A file that is yet to be decoded, which any thread may do. It takes the least side needed, or 0.
Encoded = Callable[[int], Picture]


def decoded(source: Picture | Encoded, least_side: int = 0) -> Picture:
    return source(least_side) if callable(source) else source


class Pictures(Protocol):
    def __getitem__(self, row: int, /) -> Picture | Encoded: ...


@dataclass(frozen=True)
class Labels:
    codes: Rows  # for each image, an index into `names`, or UNLABELLED
    names: tuple[str, ...]
    skipped: NDArray[np.bool_]  # named by the source and left open, as against never mentioned
    numbers: tuple[int, ...] | None = None  # each name's class number, where the data gives one
    inner_folders: tuple[str, ...] = ()  # within those that give the labels, which may be classes
    meanings: Mapping[str, str] = field(default_factory=dict)  # of numbers, from a second column

    @classmethod
    def of(cls, values: Any, names: Sequence[str] | None = None) -> "Labels":
        """From one name or number an image. `names` says what the numbers stand for."""
        array = np.asarray(values)
        if array.ndim == 1:
            # In the array, a NaN among names has become the name "nan".
            is_list_of_names = array.dtype.kind in "US" and isinstance(values, list | tuple)
            cells = values if is_list_of_names else array.tolist()
            if (empty := np.array(list(map(_is_empty, cells)), bool)).any():
                return cls.of(list(compress(cells, ~empty)), names).among_skipped(empty)
        array = _one_value_an_image(array)
        withheld = array == (UNLABELLED if array.dtype.kind in "iu" else str(UNLABELLED))
        if names is None and withheld.any() and _are_signs(array):
            array = array.astype(str)
        elif withheld.any():
            return cls.of(array[~withheld], names).among_skipped(withheld)
        skipped = np.zeros(len(array), bool)
        if array.dtype.kind in "iu":
            if array.min(initial=0) < 0:
                raise ShakenError("Some labels are below -1. Fix them, or pass --labels none.")
            if names is not None:
                if array.max(initial=0) >= len(names):
                    raise ShakenError(
                        f"Label {array.max()} has no name among the data's {len(names)} classes. "
                        "Fix the labels or the names."
                    )
                texts = list(map(str, names))
                return cls(array.astype(np.int64), tuple(texts), skipped, tuple(range(len(names))))
        found, codes = np.unique(array, return_inverse=True)
        texts = [str(name) for name in found]
        order = sorted(range(len(texts)), key=lambda index: natural_order(texts[index]))
        ordered = tuple(texts[index] for index in order)
        numbers = tuple(map(int, ordered)) if all(name.isdecimal() for name in ordered) else None
        return cls(np.argsort(order)[codes], ordered, skipped, numbers)

    @classmethod
    def by_name(cls, labels: Sequence[str], order: Sequence[str] | None) -> "Labels":
        """`order` numbers the classes, which serves a model that doesn't name its outputs."""
        if order is None:
            return cls.of(labels)
        number = {name: at for at, name in enumerate(order)}
        return cls.of([number.get(label, UNLABELLED) for label in labels], order)

    @classmethod
    def joined(cls, parts: Sequence["Labels"]) -> "Labels":
        """By name, since the same number may mean another class in each part."""
        names = set(chain(*(part.names for part in parts)))
        numbered = (part for part in parts if part.numbers and not part.nameless)
        orders = {part.names for part in numbered if set(part.names) == names}
        labels = list(chain(*(part.each() for part in parts)))
        return cls.by_name(labels, orders.pop() if len(orders) == 1 else None)

    def each(self) -> list[str]:
        """Each image's label, or "" if it has none."""
        return [self.names[code] if code != UNLABELLED else "" for code in self.codes.tolist()]

    def take(self, indices: Rows) -> "Labels":
        return replace(self, codes=self.codes[indices], skipped=self.skipped[indices])

    def spread(self, rows: Rows, count: int) -> "Labels":
        """These as the labels of `rows`, among `count` images of which no other is mentioned."""
        codes, skipped = np.full(count, UNLABELLED), np.zeros(count, bool)
        codes[rows], skipped[rows] = self.codes, self.skipped
        return replace(self, codes=codes, skipped=skipped)

    def among_skipped(self, skipped: NDArray[np.bool_]) -> "Labels":
        spread = self.spread(np.flatnonzero(~skipped), len(skipped))
        return replace(spread, skipped=spread.skipped | skipped)

    @property
    def skipped_share(self) -> float:
        """Images that go unmentioned count too, unless nobody meant to label them all."""
        unmentioned = (self.codes == UNLABELLED) & ~self.skipped
        if unmentioned.mean() > MOST_LEFT_OPEN:
            return float(self.skipped.sum() / max(np.sum(~unmentioned), 1))
        return float(np.mean(self.codes == UNLABELLED))

    @property
    def nameless(self) -> bool:
        return all(name.isdecimal() for name in self.names)


def _is_empty(cell: object) -> bool:
    """A cell without a value is "" in text, None in Parquet and NaN in pandas."""
    return cell is None or str(cell) == "" or (isinstance(cell, float) and math.isnan(cell))


def _are_signs(labels: NDArray[Any]) -> bool:
    """Two classes named as for a support vector machine."""
    return set(np.unique(labels).astype(str)) in ({"-1", "1"}, {"-1", "+1"})


def _one_value_an_image(array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)
    if array.dtype.kind in "fb" and np.isfinite(array).all() and (array % 1 == 0).all():
        array = array.astype(np.int64)
    missing = array.dtype.kind == "O" and any(not isinstance(v, str | int) for v in array.flat)
    if array.ndim != 1 or array.dtype.kind == "f" or missing:
        raise ShakenError(
            "Labels must be one whole number or name an image. Fix them, or pass --labels none."
        )
    return array.astype(str) if array.dtype.kind in "OS" else array


@dataclass(frozen=True)
class Images:
    pictures: Pictures
    rows: Rows  # which of `pictures` belong to this set
    ids: Sequence[str]
    labels: Labels | None = None
    splits: tuple[str, ...] = ()  # those that the source offers
    by_model: Collection[str] = frozenset()  # the ids of those whose labels `annotate`'s model gave
    skipped: float = 0.0  # the share that was left out for lack of a label

    @classmethod
    def numbered(cls, pictures: Pictures, count: int, labels: Labels | None) -> "Images":
        if labels is not None and len(labels.codes) != count:
            raise ShakenError(
                f"There are {count} images but {len(labels.codes)} labels. Give one an image."
            )
        return cls(pictures, np.arange(count), [str(row) for row in range(count)], labels)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Picture:
        return decoded(self.source(index))

    @property
    def label_codes(self) -> Rows:
        """The same for all images where there are no labels."""
        return np.full(len(self), UNLABELLED) if self.labels is None else self.labels.codes

    def each_label(self) -> list[str]:
        return [""] * len(self) if self.labels is None else self.labels.each()

    def source(self, index: int) -> Picture | Encoded:
        return self.pictures[int(self.rows[index])]

    def take(self, indices: Rows) -> "Images":
        labels = self.labels and self.labels.take(indices)
        ids = [self.ids[index] for index in indices.tolist()]
        return replace(self, rows=self.rows[indices], ids=ids, labels=labels)

    def sample(self, count: int | None, seed: int) -> "Images":
        return self.take(sample_rows(len(self), count, seed))

    def readable(self, indices: Iterable[int]) -> list[Picture]:
        pictures = []
        for index in indices:
            with suppress(Unreadable):
                pictures.append(self[index])
        return pictures

    def fingerprint(self, groups: Rows | None = None) -> str:
        """Covers names and labels. Pixels are checked block by block, as they are read."""
        digest = hashlib.sha256("\0".join(self.ids).encode())
        if self.labels is not None:
            digest.update("\0".join(self.labels.names).encode() + self.labels.codes.tobytes())
            digest.update("\0".join(chain(*sorted(self.labels.meanings.items()))).encode())
        if groups is not None:
            digest.update(groups.tobytes())
        return digest.hexdigest()[:32]


def name_unreadable(images: Images, reasons: dict[int, str]) -> dict[str, str]:
    """The reasons by the images' ids, of which the user is warned."""
    named = {images.ids[row]: reason for row, reason in sorted(reasons.items())}
    if named:
        first = "; ".join(f"{name} ({reason})" for name, reason in list(named.items())[:5])
        warn(f"Could not read {len(named)} of {len(images)} images: {first}.")
    return named


def as_uint8(picture: Picture) -> Picture:
    if picture.dtype == np.uint8:
        return picture
    return np.asarray((np.nan_to_num(picture).clip(0, 1) * 255).round(), np.uint8)


def sample_rows(total: int, count: int | None, seed: int) -> Rows:
    if count is None or count >= total:
        return np.arange(total)
    return np.sort(sampling_order(total, seed)[:count])


def sampling_order(total: int, seed: int) -> Rows:
    """A sample of any size is the first so many of these rows."""
    return np.random.default_rng(seed).permutation(total)


def natural_order(name: str) -> list[int | str]:
    """A sort key under which 2 comes before 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def check_size(what: object, size: int) -> None:
    if size > MAX_BYTES_IN_MEMORY:
        raise ShakenError(
            f"{what} unpacks to {size / 2**30:.1f} GiB or more, past the limit of "
            f"{MAX_BYTES_IN_MEMORY // 2**30} GiB. Store it uncompressed, or as image files."
        )
