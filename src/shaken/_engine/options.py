"""The options that jobs share. No torch."""

from dataclasses import dataclass
from typing import get_args

from shaken._errors import ShakenError, require_choice, require_count
from shaken._options import Dtype

MOST_VOTES = 2**28  # a job keeps some tens of bytes for each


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
