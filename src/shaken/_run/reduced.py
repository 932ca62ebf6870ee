"""What a reducer found in some of a job's images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Rows
from shaken._engine.task import Found, Reducer, Work
from shaken._store.files import Arrays


@dataclass(frozen=True)
class Reduced(Generic[Found]):
    rows: Rows  # of the readable images, among the job's
    unreadable: dict[int, str]  # the reasons, by row
    saved: Arrays
    reducer: Reducer[Found]

    @classmethod
    def of(cls, work: Work, reducer: Reducer[Found], rows: Rows | None) -> "Reduced[Found]":
        """`work` counts among these `rows` of the job's images."""
        saved = dict(work.saved)
        own = saved.pop("rows")
        if rows is None:
            return cls(own, work.unreadable, saved, reducer)
        unreadable = {int(rows[at]): reason for at, reason in work.unreadable.items()}
        return cls(rows[own], unreadable, saved, reducer)

    @classmethod
    def joined(
        cls, parts: Sequence["Reduced[Found]"], asked: Rows | None = None
    ) -> "Reduced[Found]":
        """In the order of the `asked` rows. A pass that no image of a block needed is NaN."""
        unreadable = {row: reason for part in parts for row, reason in part.unreadable.items()}
        read = [part for part in parts if len(part)] or parts[:1]
        rows = np.concatenate([part.rows for part in read])
        order, saved = np.argsort(rows, kind="stable"), Arrays()
        if asked is not None:
            places = np.argsort(asked)[np.searchsorted(np.sort(asked), rows)]
            order = np.argsort(places)
        examples = {name: values for part in read for name, values in part.saved.items()}
        for name, like in examples.items():
            saved[name] = np.concatenate([part.column(name, like) for part in read])[order]
        return cls(rows[order], unreadable, saved, parts[0].reducer)

    def column(self, name: str, like: Array) -> Array:
        if name in self.saved:
            return self.saved[name]
        return np.full(
            (len(self), *like.shape[1:]), np.nan if like.dtype.kind == "f" else 0, like.dtype
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def span(self) -> range:
        """The rows of one block, readable or not."""
        rows = [*self.rows.tolist(), *self.unreadable]
        return range(min(rows), max(rows) + 1)

    @property
    def hashes(self) -> Array:
        """Of each image's pixels, as the model sees them."""
        return self.saved["hashes"]

    @cached_property
    def found(self) -> Found:
        """There must be a readable image."""
        return self.reducer.read(self.saved)

    def without_invalid(self, invalid: Array) -> "Reduced[Found]":
        """Images that the clean model has no finite answer for count as unreadable."""
        if not invalid.any():
            return self
        reasons = dict.fromkeys(
            self.rows[invalid].tolist(), "the model gives NaN or infinity for it"
        )
        saved = {name: values[~invalid] for name, values in self.saved.items()}
        return replace(
            self, rows=self.rows[~invalid], unreadable=self.unreadable | reasons, saved=saved
        )
