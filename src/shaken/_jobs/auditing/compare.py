"""Paired differences between two audits. No torch."""

import copy
from pathlib import Path

import numpy as np
import pyarrow as pa

from shaken._errors import ShakenError, warn
from shaken._jobs.auditing.result import Audit
from shaken._jobs.auditing.summary import as_figures
from shaken._jobs.result import Result
from shaken._report.comparison import comparison_page
from shaken._report.page import Page
from shaken._stats import Array
from shaken._stats.estimate import Estimate
from shaken._stats.stability import estimates
from shaken._store.files import Json, Location


class Comparison(Result):
    """Each figure of the second audit minus the first's, with a 95% interval."""

    def __init__(self, summary: Json, audits: tuple[Audit, Audit]) -> None:
        self._summary, self._audits = summary, audits

    def to_dict(self) -> Json:
        return copy.deepcopy(self._summary)

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist(self._summary["results"])

    def _page(self) -> Page:
        return comparison_page(self._summary, [audit._summary for audit in self._audits])


def compare(first: Audit | Location, second: Audit | Location) -> Comparison:
    """`second` minus `first`, on the images and settings that they share.

    Pairing images and draws cancels most of the noise. `audit(..., like=first)` makes a full pair.
    """
    one, other = (a if isinstance(a, Audit) else Audit._read(Path(a)) for a in (first, second))
    if one._record["draws"] != other._record["draws"]:
        raise ShakenError(
            f"The audits have {one._record['draws']} and {other._record['draws']} draws, and "
            "entropy "
            "grows with the draws. Run the second again with --like the first."
        )
    _, rows, other_rows = np.intersect1d(one._votes.ids, other._votes.ids, return_indices=True)
    places, other_places = _places(one), _places(other)
    shared = [key for key in places if key in other_places]
    if not len(rows) or not shared:
        raise ShakenError(
            f"The audits share no {'noise and σ' if len(rows) else 'images'}. "
            "Run the second again on the same data, with --like the first."
        )
    results = []
    for key in shared:
        before = _estimates(one, places[key], rows)
        after = _estimates(other, other_places[key], other_rows)
        results.append(
            dict(zip(("noise", "sigma", "layers"), key, strict=True))
            | as_figures(
                {
                    name: new.minus(old)
                    for name, old in before.items()
                    if old and (new := after.get(name))
                },
                cautious=False,
            )
        )
    cautions = differences(one, other)
    for caution in cautions:
        warn(caution)
    summary = {
        "models": [one._record["model"], other._record["model"]],
        "images": len(rows),
        **_clean_difference(one, rows, other, other_rows),
        "results": results,
        "warnings": cautions,
    }
    return Comparison(summary, (one, other))


def differences(one: Audit, other: Audit) -> list[str]:
    found = []
    if (one._identity["data"], one._record["data"]) != (
        other._identity["data"],
        other._record["data"],
    ):
        found.append("The runs differ in their data. Only images with the same name are compared.")
    if _places(one).keys() != _places(other).keys():
        found.append("The runs differ in their noises, σ or layers. Only shared ones are compared.")
    if one._record["seed"] != other._record["seed"]:
        found.append(
            "The runs differ in their seed, so their draws differ and intervals are wider."
        )
    if one._summary["dtype"] != other._summary["dtype"]:
        found.append("The runs differ in their precision: one is fp32 and one bf16.")
    return found


def _places(audit: Audit) -> dict[tuple[object, ...], int]:
    return {
        (s["noise"], s["sigma"], s["layers"]): at for at, s in enumerate(audit._record["settings"])
    }


def _estimates(audit: Audit, place: int, rows: Array) -> dict[str, Estimate | None]:
    found = audit._votes
    labels = None if found.labels is None else found.labels[rows]
    return estimates(found.votes[place][rows], found.clean[rows], labels)


def _clean_difference(one: Audit, rows: Array, other: Audit, other_rows: Array) -> Json:
    first, second = one._votes, other._votes
    if first.labels is None or second.labels is None:
        return {"clean_accuracy": None, "clean_accuracy_interval": None}
    gain = 1.0 * (second.clean == second.labels)[other_rows] - (first.clean == first.labels)[rows]
    estimate = Estimate.mean(gain, np.stack([gain, gain], 1))  # no draw changes a clean answer
    return {"clean_accuracy": estimate.value, "clean_accuracy_interval": estimate.interval()}
