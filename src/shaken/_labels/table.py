"""One row for each labelled picture, with all that decides what its label can prove."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Images
from shaken._data.verdicts import ALONE, PERSON
from shaken._errors import ShakenError

# Why a picture was labelled. Any other word means that it belongs to no fair sample.
RANDOM, GIVEN, UNSAMPLED = "random", "given", "unsampled"

_DEFAULTS = {
    "picture": "", "label": "", "by": PERSON, "asked": GIVEN, "chance": 1.0, "judged": ALONE,
    "group": 0, "trained": False,
}  # fmt: skip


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
