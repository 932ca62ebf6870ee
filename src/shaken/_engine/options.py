"""The options that jobs share. No torch."""

from dataclasses import dataclass
from typing import get_args

from shaken._data.images import Images, Split
from shaken._data.open import open_images
from shaken._data.selection import ALL_SPLITS, Glob, Whole
from shaken._errors import ShakenError, require_choice, require_count
from shaken._options import Dtype
from shaken._store.files import Location

MOST_VOTES = 2**28  # a job keeps some tens of bytes for each


@dataclass(frozen=True)
class DataOptions:
    labels: Location | None = None
    split: str | None = None
    limit: int | None = None
    seed: int = 0
    label_column: str | None = None
    glob: str | None = None
    needs_labels: bool = False
    needs_all_images: bool = False
    keeps_unlabelled: bool = False

    def open(self, data: object, preferred_split: str = "test") -> Images:
        is_whole = (self.split or preferred_split).casefold() == ALL_SPLITS
        split = (Whole if is_whole else Split)(
            None if is_whole else self.split,
            preferred_split,
            self.needs_labels,
            self.needs_all_images,
            self.keeps_unlabelled,
            self.label_column,
        )
        return open_images(
            data,
            labels=self.labels,
            split=split,
            glob=Glob(self.glob),
            limit=self.limit,
            seed=self.seed,
        )


@dataclass(frozen=True)
class RunOptions:
    batch_size: int | None = None
    device: str | None = None
    dtype: str = "auto"
    ray: str | None = None
    strict: bool = False  # whether an unreadable image stops the job
    progress: bool = False

    def __post_init__(self) -> None:
        require_count("--batch-size", self.batch_size)
        require_choice("--dtype", self.dtype, get_args(Dtype))


def require_room(images: int, settings: int, draws: int) -> None:
    if images * settings * draws > MOST_VOTES:
        raise ShakenError(
            f"{images:,} images × {settings} settings × {draws:,} draws is past the limit of "
            f"{MOST_VOTES:,} votes. Pass --limit, or fewer --draws."
        )
