"""What a policy says of each image, before any cut is applied."""

from dataclasses import dataclass, fields

import numpy as np

from shaken._arrays import Array
from shaken.stats.votes import INVALID


@dataclass(frozen=True)
class Predictions:
    hashes: Array
    answers: Array
    log_odds: Array  # that the answer is right; −inf where a vote is invalid
    model_answers: Array
    model_log_odds: Array  # max softmax
    passes: Array  # 0 for an unreadable image
    entropy: Array  # of the votes; NaN for an image that wasn't shaken
    foreign: Array
    signs: Array  # (images, signs), by which drift is told
    # Lists of classes, the likeliest first. They are None until `with_rankings` adds them.
    candidates: Array
    choices: Array  # for a reviewer

    @classmethod
    def unread(cls, count: int, signs: int) -> "Predictions":
        return cls(
            hashes=np.zeros(count, np.int64),
            answers=np.full(count, INVALID),
            log_odds=np.full(count, np.nan),
            model_answers=np.full(count, INVALID),
            model_log_odds=np.full(count, np.nan),
            passes=np.zeros(count, np.int64),
            entropy=np.full(count, np.nan),
            foreign=np.zeros(count, bool),
            signs=np.zeros((count, signs), np.float32),
            candidates=np.full(count, None),
            choices=np.full(count, None),
        )

    def __len__(self) -> int:
        return len(self.answers)

    def __getitem__(self, rows: Array | slice) -> "Predictions":
        return Predictions(*(getattr(self, name)[rows] for name in _COLUMNS))

    def __setitem__(self, rows: Array | slice, others: "Predictions") -> None:
        for name in _COLUMNS:
            getattr(self, name)[rows] = getattr(others, name)

    @property
    def scores(self) -> Array:
        """What a cut is tested on and applied to: the log-odds of images that pass the screen."""
        return past_the_screen(self.log_odds, self.foreign)


_COLUMNS = [column.name for column in fields(Predictions)]


def past_the_screen(log_odds: Array, foreign: Array) -> Array:
    return np.where(foreign, -np.inf, log_odds)
