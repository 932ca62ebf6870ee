"""The demo's page."""

from collections.abc import Sequence
from typing import NamedTuple

from shaken._page.page import (
    DOUBTFUL,
    GOOD,
    Badge,
    Gallery,
    KeyFigure,
    Page,
    Section,
    Step,
    Table,
    Tile,
)
from shaken._page.words import percent
from shaken.stats.paired import FAILED, PASSED

_SHOWN = 6


class Specimen(NamedTuple):
    """A picture before the gate."""

    jpeg: bytes
    answer: str | None
    p_correct: float | None
    reason: str | None  # why it was not accepted
    label: str | None  # a photograph has none


class Story(NamedTuple):
    trained_on: int
    max_error: float
    digits: Sequence[Specimen]
    photographs: Sequence[Specimen]
    accuracies: tuple[float, float]  # of the model, and of the hasty one
    outcome: str | None  # of the release check


def story_page(story: Story) -> Page:
    digits, photographs = story.digits, story.photographs
    accepted = [each for each in digits if each.reason is None]
    reviewed = [each for each in digits if each.reason is not None]
    refused = sum(each.reason is not None for each in photographs)
    kept = "within" if _error(accepted) <= story.max_error else "this time above"
    good, hasty = map(percent, story.accuracies)
    checked = {FAILED: "caught", PASSED: "passed"}.get(story.outcome or "", "was undecided on")
    decision = [
        f"Its gate accepted {percent(len(accepted) / len(digits))} of {len(digits)} new digits, "
        f"and {percent(_error(accepted))} of those answers were wrong: {kept} its promise of "
        f"{percent(story.max_error)}.",
        f"It turned away {refused} of {len(photographs)} photographs.",
        f"A release check {checked} a hastily trained model, which "
        f"is right on {hasty} of the digits instead of {good}.",
    ]
    groups = {"all": digits, "accepted": accepted, "sent to review": reviewed}
    rows = [[name, str(len(group)), percent(_error(group))] for name, group in groups.items()]
    strips = {"Accepted": accepted, "Sent to review": reviewed, "Not digits": photographs}
    gallery = Gallery(
        "The first of each kind. The digits and photographs are scikit-learn's samples.",
        [(title, list(map(_tile, group[:_SHOWN]))) for title, group in strips.items() if group],
    )
    few = [*accepted[:2], *reviewed[:1], *photographs[:1]]
    command = "shaken calibrate MODEL LABELLED_IMAGES --max-error 0.05 --answer best --out gate"
    return Page(
        "Demo",
        f"a small transformer, trained on {story.trained_on} handwritten digits",
        [],
        decision=decision,
        key=Table("", ["the gate's answers", "count", "wrong"], rows),
        steps=[Step("make a gate for your own model", command)],
        badge=Badge("Promise kept", GOOD)
        if kept == "within"
        else Badge("Above the limit", DOUBTFUL),
        figures=[
            KeyFigure(percent(len(accepted) / len(digits)), "of the new digits are accepted"),
            KeyFigure(percent(_error(accepted)), "of those answers are wrong"),
            KeyFigure(percent(_error(reviewed)), "of the others are wrong"),
        ],
        sections=[Section("More pictures", [gallery])],
        lead=[
            Gallery(
                "Two answers that are accepted, and two that are not.",
                [("", list(map(_tile, few)))],
            )
        ],
    )


def _error(group: Sequence[Specimen]) -> float:
    return sum(each.answer != each.label for each in group) / max(len(group), 1)


def _tile(each: Specimen) -> Tile:
    if each.reason == "foreign":
        return Tile(each.jpeg, "", [f"The model says “{each.answer}”.", "Turned away as foreign."])
    verdict = "Right." if each.answer == each.label else f"Wrong: it is {each.label or 'none'}."
    return Tile(each.jpeg, "", [f"“{each.answer}”, {percent(each.p_correct)} sure.", verdict])
