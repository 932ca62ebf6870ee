"""Paired differences between two audits. No torch."""

import numpy as np
import pyarrow as pa

from shaken._errors import ShakenError, warn
from shaken._jobs.auditing.result import Audit, open_audit
from shaken._jobs.result import Result
from shaken._report.comparison import comparison_page
from shaken._report.page import Page
from shaken._stats import Array
from shaken._stats.audit_summary import Level, as_figures
from shaken._stats.estimate import Estimate
from shaken._stats.stability import Votes, estimates
from shaken._store.audit import ComparisonSummary
from shaken._store.files import Location


class Comparison(Result):
    """Each figure of the second audit minus the first's, with a 95% interval."""

    def __init__(self, summary: ComparisonSummary, audits: tuple[Audit, Audit]) -> None:
        self._differences, self._audits = summary, audits

    @property
    def _summary(self) -> ComparisonSummary:
        return self._differences

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist(self.to_dict()["results"])

    def page(self) -> Page:
        return comparison_page(self._summary, [audit.measured.summary for audit in self._audits])


def compare(first: Audit | Location, second: Audit | Location) -> Comparison:
    """`second` minus `first`, on the images and settings that they share.

    Pairing images and draws cancels most of the noise. `audit(..., like=first)` makes a full pair.
    """
    one, other = open_audit(first), open_audit(second)
    before, after = _on_shared_images(one, other)
    places, other_places = _places(one), _places(other)
    results = []
    for level in places:
        if level in other_places:
            old, new = _estimates(before, places[level]), _estimates(after, other_places[level])
            changes = {name: new[name].minus(old[name]) for name in old if name in new}
            results.append(as_figures(level, changes, cautious=False))
    cautions = _differences(one, other)
    for caution in cautions:
        warn(caution)
    gain = _clean_gain(before, after)
    summary = ComparisonSummary(
        [one.record.model, other.record.model],
        len(before.ids),
        None if gain is None else gain.value,
        None if gain is None else gain.interval(),
        results,
        cautions,
    )
    return Comparison(summary, (one, other))


def _on_shared_images(one: Audit, other: Audit) -> tuple[Votes, Votes]:
    if one.record.draws != other.record.draws:
        raise ShakenError(
            f"The audits have {one.record.draws} and {other.record.draws} draws, and entropy "
            "grows with the draws. Run the second again with --like the first."
        )
    before, after = one.measured.votes, other.measured.votes
    _, rows, other_rows = np.intersect1d(before.ids, after.ids, return_indices=True)
    if not len(rows) or _places(one).keys().isdisjoint(_places(other)):
        raise ShakenError(
            f"The audits share no {'noise and σ' if len(rows) else 'images'}. "
            "Run the second again on the same data, with --like the first."
        )
    return before.take(rows), after.take(other_rows)


def _differences(one: Audit, other: Audit) -> list[str]:
    found = []
    fingerprints = {audit.contents.manifest.identity.data for audit in (one, other)}
    if len(fingerprints) > 1 or one.record.data != other.record.data:
        found.append("The runs differ in their data. Only images with the same name are compared.")
    if _places(one).keys() != _places(other).keys():
        found.append("The runs differ in their noises, σ or layers. Only shared ones are compared.")
    theirs = _places(other)
    for level, at in _places(one).items():
        ours = one.record.settings[at]
        if level in theirs and ours.key != other.record.settings[theirs[level]].key:
            found.append(f"The runs differ in what their noise {level.noise} does.")
            break
    if one.record.seed != other.record.seed:
        found.append(
            "The runs differ in their seed, so their draws differ and intervals are wider."
        )
    if one.record.precision.dtype != other.record.precision.dtype:
        found.append("The runs differ in their precision: one is fp32 and one bf16.")
    return found


def _places(audit: Audit) -> dict[Level, int]:
    return {
        Level(noise=setting.noise, sigma=setting.sigma, layers=setting.layers): at
        for at, setting in enumerate(audit.record.settings)
    }


def _estimates(found: Votes, place: int) -> dict[str, Estimate]:
    return estimates(found.votes[place], found.clean, found.labels)


def _clean_gain(before: Votes, after: Votes) -> Estimate | None:
    if before.labels is None or after.labels is None:
        return None
    gain: Array = (after.clean == after.labels).astype(float) - (before.clean == before.labels)
    # No draw changes a clean answer.
    return Estimate.mean(gain, np.stack([gain, gain], 1), (-1, 1))
