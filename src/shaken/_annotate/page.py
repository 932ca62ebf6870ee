"""The figures of a labelled pool, and its report."""

from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from shaken._errors import listed
from shaken._page.canvas import COLOURS, canvas, legend, literal
from shaken._page.page import GOOD, NEUTRAL, Badge, KeyFigure, Page, Plot, Step, Table
from shaken._page.words import percent, skipped

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BARS = 12


class ClassCount(Struct, frozen=True):
    label: str
    by_person: int
    by_model: int
    interval: tuple[int, int]  # for the true number of its images in the pool
    may_be_missed: bool  # whether half of them or more may carry another label


class AnnotationSummary(Struct, frozen=True, kw_only=True):
    data: str
    images: int
    by_person: int
    by_model: int
    certified: bool  # false where people labelled everything
    max_error: float
    most_errors: int  # among the model's labels, with 95% confidence
    skipped: int  # by a person, and left without a label
    checks: int  # of the attempt that certified
    wrong_checks: int
    attempts: int
    rounds: int
    learner: str | None
    classes: list[ClassCount]
    unreadable: dict[str, str]


def annotation_page(summary: AnnotationSummary) -> Page:
    cautions = skipped(summary.unreadable)
    gaps = [f"{summary.skipped:,} images were skipped, and have no label."] * bool(summary.skipped)
    counts = Table(
        "The true number of each class's images lies in its range, with 95% confidence.",
        ["class", "labelled", "by people", "by the model", "true number"],
        list(map(_row, summary.classes)),
    )
    return Page(
        "Labels",
        f"{summary.images:,} images of {summary.data}",
        _findings(summary),
        cautions=cautions,
        decision=_decision(summary) + gaps,
        key=counts,
        badge=Badge("Certified", GOOD)
        if summary.by_model
        else Badge("Labelled by people", NEUTRAL),
        figures=[
            KeyFigure(f"{summary.by_person:,}", "images were seen by people"),
            KeyFigure(f"{summary.by_model:,}", "were labelled by the model"),
            KeyFigure(percent(summary.max_error), "is the limit on errors among those"),
        ],
        lead=[Plot("classes", "Who labelled the largest classes.", partial(_class_bars, summary))],
        steps=[Step("to correct labels or to add pictures, run the same command again")],
    )


def _decision(summary: AnnotationSummary) -> list[str]:
    limit = percent(summary.max_error)
    if not summary.by_model:
        return [f"People saw every image. No model could be shown to keep a limit of {limit}."]
    share = percent(summary.by_person / summary.images)
    did = "saw" if summary.skipped else "labelled"
    found = [
        f"People {did} {summary.by_person:,} images ({share}), and the model labelled the other "
        f"{summary.by_model:,}.",
        f"With 95% confidence, at most {limit} of the model's labels are wrong.",
    ]
    if rare := [each.label for each in summary.classes if each.may_be_missed]:
        found.append(
            f"The model can't be shown to find {listed(rare, 5)}: half of such a rare class, or "
            "more, may carry another label."
        )
    return found


def _findings(summary: AnnotationSummary) -> list[str]:
    if not summary.by_model:
        return []
    return [
        f"The labels come from {summary.learner}, in round {summary.rounds} of training.",
        f"In attempt {summary.attempts} at a certificate, {summary.wrong_checks:,} of "
        f"{summary.checks:,} random checks were wrong or skipped. So at most "
        f"{summary.most_errors:,} of the model's labels are wrong.",
    ]


def _class_bars(summary: AnnotationSummary) -> "Figure":
    rows = sorted(summary.classes, key=lambda row: -row.by_person - row.by_model)[:_MOST_BARS]
    figure, (plot,) = canvas(("images", ""))
    places, by_person = range(len(rows)), [row.by_person for row in rows]
    plot.barh(places, by_person, color=COLOURS[4], label="people")
    plot.barh(
        places, [row.by_model for row in rows], left=by_person, color=COLOURS[0], label="the model"
    )
    plot.set_yticks(places, [literal(row.label, 24) for row in rows], fontsize=9)
    plot.invert_yaxis()
    legend(figure, plot)
    return figure


def _row(count: ClassCount) -> list[str]:
    low, high = count.interval
    numbers = count.by_person + count.by_model, count.by_person, count.by_model
    spread = f"{low:,}" if low == high else f"{low:,} to {high:,}"
    return [
        count.label,
        *(f"{each:,}" for each in numbers),
        spread + ", may be missed" * count.may_be_missed,
    ]
