"""Which of two audited models is the better? No torch."""

from collections.abc import Sequence

import pyarrow as pa

from shaken._audit.pairing import Pair
from shaken._audit.records import ComparisonSummary
from shaken._audit.report import comparison_page
from shaken._audit.result import Audit, open_audit, run_of, summary_of
from shaken._errors import warn
from shaken._report.page import Page
from shaken._report.result import Result, contents_of
from shaken._store.files import Location


class Comparison(Result):
    """Each figure of the second audit minus the first's, with a 95% interval."""

    def __init__(self, first: Audit, second: Audit, letters: Sequence[str] = "AB") -> None:
        self._audits, self._letters = (first, second), letters
        self._differences = Pair(run_of(first), run_of(second)).summary()
        for caution in self._differences.warnings:
            warn(caution)

    @property
    def _summary(self) -> ComparisonSummary:
        return self._differences

    @property
    def verdict(self) -> str | None:
        """On the second model: "better", "worse", "mixed", "same" or "too few images to tell"."""
        return self._differences.verdict

    def to_arrow(self) -> pa.Table:
        """A row of differences for each shared setting."""
        return pa.Table.from_pylist(self.to_dict()["results"])

    def _page(self, letters: Sequence[str] = ()) -> Page:
        first, second = self._audits
        pictures = contents_of(first).pictures | contents_of(second).pictures
        audits = summary_of(run_of(first)), summary_of(run_of(second))
        return comparison_page(self._differences, audits, pictures, letters or self._letters)


def compare(first: Audit | Location, second: Audit | Location) -> Comparison:
    """`second` minus `first`, on the images and settings that they share.

    Pairing images and draws cancels most of the noise. `audit(..., like=first)` makes a full pair.

    Args:
        first: An audit or its folder, usually of the older model.
        second: Another. The verdict is on its model.
    """
    return Comparison(open_audit(first), open_audit(second))
