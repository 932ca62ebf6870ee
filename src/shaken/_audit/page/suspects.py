"""The page of doubtful labels."""

from collections.abc import Sequence
from typing import NamedTuple

from shaken._audit.records import LIKELY, SuspectsSummary
from shaken._report.page import (
    DOUBTFUL,
    GOOD,
    NEUTRAL,
    Badge,
    Gallery,
    KeyFigure,
    Page,
    Part,
    Section,
    Step,
    Table,
    Tile,
)
from shaken._report.queue import Queue
from shaken._report.words import number, percent, quoted, skipped

MOST_SHOWN = 200

_IN_A_TERMINAL = 8
_LEAST_AGREEMENT = 0.8  # few data sets have a fifth of their labels wrong
_SURE_MISTAKES = 0.15  # a model is very sure of up to about this share of its own mistakes


class Suspect(NamedTuple):
    """An unreadable image has no suggestion and no suspicion."""

    image: str
    label: str
    suggested: str | None
    suspicion: float | None


def worth_a_look(summary: SuspectsSummary, ranked: Sequence[Suspect]) -> Sequence[Suspect]:
    """The list that a report shows: all suspects, or else the few that come closest."""
    doubted = ranked[: min(summary.suspects or _IN_A_TERMINAL, MOST_SHOWN)]
    return [each for each in doubted if each.suggested not in (None, each.label)]


def suspects_page(summary: SuspectsSummary, ranked: Sequence[Suspect], queue: Queue) -> Page:
    rows = [
        [each.image, each.label, each.suggested or "", number(each.suspicion, 4)]
        for each in ranked[:_IN_A_TERMINAL]
    ]
    tiles = [
        Tile(
            shown.jpeg,
            each.image,
            [f"{rank}. Labelled {quoted(each.label)}, but it looks like {quoted(each.suggested)}."],
        )
        for rank, (each, shown) in enumerate(
            zip(worth_a_look(summary, ranked), queue.images, strict=True), 1
        )
    ]
    end = f"These are all {len(tiles):,}." if summary.suspects else "None is likely to be wrong."
    if summary.suspects > MOST_SHOWN:
        end = f"These are the first {len(tiles):,} of {summary.suspects:,}. The table has all."
    pairs = [[each.label, each.suggested, str(each.images)] for each in summary.confusions]
    parts: list[Part] = [
        Gallery(f"The most suspect first. {end}", [("", tiles)]),
        Table("The most frequent doubts.", ["label", "suggested", "images"], pairs),
    ]
    return Page(
        f"Suspect labels in {summary.data}",
        f"{summary.images:,} images, by {summary.model} with {len(summary.views)} views",
        [],
        [],
        [Section("Labels to check", parts)],
        summary.warnings + skipped(summary.unreadable),
        decision=_decision(summary),
        key=Table("Suspicion runs from 0 to 1.", Suspect._fields, rows),
        steps=[Step("correct the labels in the review page below the report, and export them")],
        badge=_badge(summary),
        figures=[
            KeyFigure(f"{summary.suspects:,}", "labels are suspect"),
            KeyFigure(percent(summary.suspects / summary.images), "of all labels"),
            KeyFigure(percent(summary.agreement), "of the labels agree with the model"),
        ],
        lead=[Gallery("The most suspect labels.", [("", tiles[:4])])] if tiles else [],
        queue=queue if tiles else None,
        opens_with_queue=False,
    )


def _are_mostly_false(summary: SuspectsSummary) -> bool:
    disputed = (1 - summary.agreement) * summary.images
    is_weak = summary.agreement < _LEAST_AGREEMENT
    return bool(summary.suspects) and (is_weak or summary.suspects < _SURE_MISTAKES * disputed)


def _badge(summary: SuspectsSummary) -> Badge:
    if _are_mostly_false(summary):
        return Badge("Likely the model's mistakes", NEUTRAL)
    if summary.suspects:
        return Badge(f"{summary.suspects:,} to check", DOUBTFUL)
    return Badge("No suspects", GOOD)


def _decision(summary: SuspectsSummary) -> list[str]:
    found = [
        f"{summary.suspects:,} labels ({percent(summary.suspects / summary.images)}) have less "
        f"than a {1 - LIKELY:.0%} chance by the model."
    ]
    if not _are_mostly_false(summary):
        found.append("Either they are wrong, or the model is.")
    else:
        found.append(
            f"But the model disagrees with {percent(1 - summary.agreement)} of all labels, so the "
            "top ones are likely to be mostly the model's own mistakes."
        )
    for most in summary.confusions[:1]:
        found.append(
            f"Most often, {quoted(most.label)} looks like {quoted(most.suggested)} "
            f"({most.images:,})."
        )
    return found
