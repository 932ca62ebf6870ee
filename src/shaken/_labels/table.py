"""The table of labels, and the guards that refuse labels which can't certify."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import scipy  # whose parts load on first use

from shaken._arrays import Array, first_of_each
from shaken._data.images import Images
from shaken._data.reviews import ALONE, PERSON
from shaken._errors import ShakenError

# Why a picture was labelled. Any other word means that it belongs to no fair sample.
RANDOM, GIVEN, UNSAMPLED = "random", "given", "unsampled"

_DEFAULTS = {
    "picture": "", "label": "", "by": PERSON, "asked": GIVEN, "chance": 1.0, "judged": ALONE,
    "group": 0, "trained": False,
}  # fmt: skip

_SHARES = (0.02, 0.05, 0.15, 0.5)  # of the least confident images
_FALSE_REFUSALS = 0.001
_NEAR_TIE = 0.15  # of the median lead
_LEAST_ERROR_AT_NEAR_TIES = 0.25
_SURE_ENOUGH, _OF_A_STATED_DOUBT = 0.9, 0.5
_CORRECTED = 0.1  # of the mistakes, by someone who only confirms


@dataclass(frozen=True)
class LabelTable:
    image: Array  # its name
    picture: Array  # its content, or "" where that was not read
    label: Array  # the class, "none" where no class fits, or "" if it was skipped
    by: Array
    asked: Array
    chance: Array  # of being asked for that reason
    judged: Array  # alone, confirmed in a grid, or imported from a file that only trains
    group: Array  # a hash, or 0 while it is unknown. Repeats of a picture keep their rows.
    trained: Array  # whether any model or fit has seen its group

    @classmethod
    def of(cls, image: Sequence[str] | Array, **columns: Any) -> "LabelTable":
        """Each column is given whole, as one value for all rows, or not at all."""
        arrays = {}
        for name, default in _DEFAULTS.items():
            kind = object if isinstance(default, str) else type(default)
            arrays[name] = np.full(len(image), np.array(columns.get(name, default), kind), kind)
        return cls(np.array(image, object), **arrays)

    def columns(self) -> dict[str, Array]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Array) -> "LabelTable":
        return LabelTable(**{name: values[rows] for name, values in self.columns().items()})

    def __add__(self, other: "LabelTable") -> "LabelTable":
        return LabelTable(*map(np.append, self.columns().values(), other.columns().values()))

    def in_groups_of(self, mask: Array) -> Array:
        """A mask of these rows and all others of their groups."""
        return np.isin(self.group, self.group[mask])

    def after_training_on(self, mask: Array) -> "LabelTable":
        return replace(self, trained=self.in_groups_of(self.trained | mask))

    @property
    def in_sample(self) -> Array:
        """The rows that stand for their source. One without a label counts as an error."""
        return np.asarray((self.asked == RANDOM) | (self.asked == GIVEN))

    @property
    def may_test(self) -> Array:
        """The rows whose labels may test a guarantee."""
        is_independent = (self.by == PERSON) & (self.judged == ALONE) & ~self.trained
        return np.asarray(self.in_sample & is_independent)


def require_peoples_labels(images: Images, way_out: str = "") -> None:
    if images.labels is not None and (count := sum(map(images.by_model.__contains__, images.ids))):
        raise labelled_by_a_model(count, len(images), way_out)


def labelled_by_a_model(count: int, labels: int, way_out: str = "") -> ShakenError:
    """Leaving those out would not do, since a pool asks people about its hard cases."""
    return ShakenError(
        f"A model gave {count:,} of these {labels:,} labels in shaken annotate, so they can train "
        f"a model but not test one. Have people label a random sample, and give that{way_out}."
    )


def require_a_fair_sample(labelled: Array, unlabelled: Array, way_out: str) -> None:
    """By the model's confidence, which a random choice of images to label would not follow."""
    both = np.append(labelled, unlabelled)
    for bar in np.quantile(both, _SHARES):
        by_chance = scipy.stats.hypergeom(len(both), np.sum(both <= bar), len(labelled))
        found, level = np.sum(labelled <= bar), _FALSE_REFUSALS / (2 * len(_SHARES))
        lacks_hard_ones = by_chance.cdf(found) < level
        if lacks_hard_ones or by_chance.sf(found - 1) < level:
            kind = "easier" if lacks_hard_ones else "harder"
            cause = "hard ones are skipped" if lacks_hard_ones else "a review queue is labelled"
            raise ShakenError(
                f"The labelled images are {kind} for the model than the others, as happens when "
                f"{cause}. A certificate from them would not hold for your images. Have a random "
                f"sample labelled whole{way_out}."
            )


def doubts_at_near_ties(leads: Array, usual_lead: float) -> Array:
    """However a model is calibrated, it often errs where its two likeliest classes nearly tie."""
    return np.asarray(_LEAST_ERROR_AT_NEAR_TIES * (leads < _NEAR_TIE * usual_lead))


def stated_doubts(p_correct: Array) -> Array:
    """A gate's estimates carry no guarantee, so only a part of its clear doubts is believed."""
    return np.asarray(_OF_A_STATED_DOUBT * (_SURE_ENOUGH - p_correct).clip(0))


def once_a_run(doubts: Array, suggested: Array) -> Array:
    """The frames of a burst are right together, so a run of one suggestion shares its doubt."""
    runs = np.cumsum(np.append(True, suggested[1:] != suggested[:-1]))[: len(doubts)]
    return np.asarray(doubts / np.bincount(runs)[runs])


def copied_stretch(agrees: Array, doubts: Array) -> Array:
    """The rows of a stretch in which labels merely repeat a model's suggestions, if there is one.

    `doubts` are the least chances that each suggestion is wrong. This is Page's cumulative sum of
    the log-likelihood ratio, which starts afresh at most once for each correction.
    """
    ratios = np.where(agrees, (1 - _CORRECTED * doubts) / (1 - doubts), _CORRECTED)
    evidence = np.append(0, np.cumsum(np.log(ratios)))
    rises = evidence - np.minimum.accumulate(evidence)
    if rises.max() < np.log((np.sum(~agrees) + 1) / _FALSE_REFUSALS):
        return np.arange(0)
    end = rises.argmax()
    return np.arange(evidence[:end].argmin(), end)


def count_copied(agrees: Array, leads: Array, groups: Array, hashes: Array) -> int:
    """How many labels merely repeat the model's answers, where the labels have no order.

    Each group counts once, through a random image of it.
    """
    shuffled = np.argsort(hashes)
    firsts = shuffled[first_of_each(groups, shuffled)[shuffled]]
    doubts = doubts_at_near_ties(leads[firsts], np.median(leads[firsts]))
    return int(agrees[firsts][copied_stretch(agrees[firsts], doubts)].sum())


def copied_labels(count: int, first: str, way_out: str) -> ShakenError:
    """Of such a stretch, which begins at the image `first` if the labels have an order."""
    where = f"from {first!r} on, " if first else ""
    return ShakenError(
        f"The labels seem to be the model's own answers: {where}{count:,} of them repeat it, "
        f"even where it is undecided. That hides its errors. {way_out}"
    )
