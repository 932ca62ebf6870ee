"""The page of doubtful labels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shaken._audit.records import LIKELY, SuspectsSummary
from shaken._page.page import Gallery, Page, Part, Section, Step, Table, Tile
from shaken._page.words import number, percent, skipped

_IN_A_TERMINAL = 8


class Suspect(NamedTuple):
    """An unreadable image has no suggestion and no suspicion."""

    image: str
    label: str
    suggested: str | None
    suspicion: float | None


def suspects_page(
    summary: SuspectsSummary, first: Sequence[Suspect], pictures: Mapping[str, bytes]
) -> Page:
    rows = [[s.image, s.label, s.suggested or "", number(s.suspicion, 4)] for s in first]
    tiles = [
        Tile(
            pictures.get(s.image),
            s.image,
            [f"Labelled “{s.label}”, but it looks like “{s.suggested}”."],
        )
        for s in first
        if s.suggested not in (None, s.label)
    ]
    findings = [
        f"{summary.suspects:,} labels ({percent(summary.suspects / summary.images)}) have less "
        f"than a {1 - LIKELY:.0%} chance by the model. Either they are wrong, or the model is."
    ]
    if summary.confusions:
        most = summary.confusions[0]
        findings.append(f"Most often, {most.label} looks like {most.suggested} ({most.images:,}).")
    pairs = [[each.label, each.suggested, str(each.images)] for each in summary.confusions]
    parts: list[Part] = [
        Gallery("The most suspect first.", [("", tiles)]),
        Table("The most frequent doubts.", ["label", "suggested", "images"], pairs),
    ]
    return Page(
        f"Suspect labels in {summary.data}",
        f"{summary.images:,} images, by {summary.model} with {len(summary.views)} views",
        [],
        [],
        [Section("Labels to check", parts)],
        summary.warnings + skipped(summary.unreadable),
        decision=findings,
        key=Table("Suspicion runs from 0 to 1.", Suspect._fields, rows[:_IN_A_TERMINAL]),
        steps=[Step("check the labels from the top, until most that you meet are right")],
    )
