"""Which of two models is the better, and which answers changed."""

from collections.abc import Mapping, Sequence

from shaken._audit.records import Check, ComparisonSummary
from shaken._audit.stability import Changes, PairedAccuracy
from shaken._report.page import (
    BAD,
    DOUBTFUL,
    GOOD,
    Badge,
    Gallery,
    KeyFigure,
    Part,
    Section,
    Step,
    Table,
    Tile,
)
from shaken._report.words import MISSING, percent, quoted, series
from shaken.stats.paired import BETTER, MIXED, PASSED, SAME, UNCLEAR, WORSE

_MOST_CLASS_ROWS = 200


def _points(row: PairedAccuracy) -> str:
    points, *ends = (f"{100 * value:+.1f}" for value in (row.difference, *(row.interval or ())))
    return f"{points} ({' to '.join(ends)})" if ends else points


def _row_verdict(row: PairedAccuracy) -> str:
    if row.verdict == WORSE and row.interval and row.interval[0] < 0 < row.interval[1]:
        return "worse at some σ"
    return "unclear" if row.verdict == UNCLEAR else row.verdict


def comparison_decision(
    summary: ComparisonSummary, second: str, first: str, check: Check | None
) -> list[str]:
    """Only a passed check leaves room for a verdict beside its own outcome."""
    if summary.verdict is None:
        return [
            "Without labels, neither model can be called better.",
            _about_changes(summary.changes),
        ]
    figures = ", and ".join(
        f"{percent(row.second)} against {percent(row.first)} "
        + ("on clean images" if row.under == "clean" else f"under {row.under}")
        for row in summary.accuracies[:2]
    )
    if check is not None and (check.outcome != PASSED or summary.verdict == UNCLEAR):
        return [f"{second} has an accuracy of {figures}."]
    within = "" if check is None else ", but within the limits"
    rows = [row.under for row in summary.accuracies if row.verdict == summary.verdict]
    leading = [row.under for row in summary.accuracies[:2]]
    where = f" under {series(rows[:3])}" if rows and rows[0] not in leading else ""
    words = {
        BETTER: f"{second} is better than {first}{where}.",
        WORSE: f"{second} is worse than {first}{where}{within}.",
        MIXED: f"{second} is better than {first} in one way, and worse in another{within}.",
        SAME: f"{second} is as accurate as {first}.",
        UNCLEAR: f"{second} may be better or worse than {first}: there are too few images to tell.",
    }
    return [f"{words[summary.verdict]} Its accuracy is {figures}."]


def comparison_badge(summary: ComparisonSummary) -> Badge:
    tone = {BETTER: GOOD, SAME: GOOD, WORSE: BAD}.get(summary.verdict or "", DOUBTFUL)
    words = "Unclear" if summary.verdict in (None, UNCLEAR) else str(summary.verdict).capitalize()
    return Badge(words, tone)


def comparison_figures(summary: ComparisonSummary) -> list[KeyFigure]:
    changes = summary.changes
    if not summary.accuracies:
        return [
            KeyFigure(f"{summary.images:,}", "images without labels"),
            KeyFigure(f"{changes.changed:,}", "answers changed"),
            KeyFigure(percent(changes.share), "of all"),
        ]
    clean = summary.accuracies[0]
    return [
        KeyFigure(percent(clean.first), f"accuracy before, of {summary.models[0]}"),
        KeyFigure(percent(clean.second), f"accuracy now, of {summary.models[1]}"),
        KeyFigure(f"{changes.newly_wrong or 0:,}", "answers are newly wrong"),
        KeyFigure(f"{changes.newly_right or 0:,}", "are newly right"),
    ]


def first_changes(sections: Sequence[Section]) -> list[Gallery]:
    """A row of the pictures of `changed_answers`, the newly wrong ones if there are any."""
    for gallery in (part for section in sections for part in section.parts):
        if isinstance(gallery, Gallery):
            kind, tiles = max(gallery.strips, key=lambda strip: strip[0] == "newly wrong")
            return [Gallery(f"Some answers that are {kind}.", [("", tiles[:4])])]
    return []


def comparison_findings(summary: ComparisonSummary) -> list[str]:
    if summary.verdict is None:
        return []
    found = []
    for verdict, moved in {WORSE: "fell", MIXED: "fell at some strengths", BETTER: "rose"}.items():
        if clear := [row.under for row in summary.accuracies[2:] if row.verdict == verdict]:
            found.append(f"Its accuracy {moved} under {series(clear[:8])}.")
    return [*found, _about_changes(summary.changes)]


def comparison_steps(summary: ComparisonSummary) -> list[Step]:
    advice = {
        BETTER: "release the new model, and calibrate its gate anew",
        SAME: "release either model; each needs a gate of its own",
        WORSE: "keep the old model, and see in the report which answers are newly wrong",
        MIXED: "decide which of these conditions your images will meet",
        UNCLEAR: "audit both models on more labelled images",
    }
    return [Step(advice.get(summary.verdict or "", "label the images whose answers changed"))]


def _about_changes(changes: Changes) -> str:
    if not changes.changed:
        return "No clean answer changed."
    text = f"{changes.changed:,} clean answers changed ({percent(changes.share)})"
    worst = changes.classes[0]
    if changes.newly_wrong is None:
        return f"{text}, most of all those for {quoted(worst.name)} ({worst.changed:,})."
    text += f": {changes.newly_wrong:,} are newly wrong, and {changes.newly_right:,} newly right."
    loss = (worst.newly_wrong or 0) - (worst.newly_right or 0)
    if loss <= 0:
        return text
    return f"{text} The class {quoted(worst.name)} loses most, a net {loss:,} of {worst.images:,}."


def accuracy_tables(summary: ComparisonSummary, second: str, first: str) -> list[Table]:
    rows = [
        [row.under, percent(row.first), percent(row.second), _points(row), _row_verdict(row)]
        for row in summary.accuracies
    ]
    note = (
        "Mean accuracy over each noise's strengths, and its change with a paired 95% interval. "
        "A noise's verdict also counts a loss at a single strength, and allows for the "
        "number of tests."
    )
    return [Table(note, ["images", first, second, "points", "verdict"], rows)] if rows else []


def changed_answers(changes: Changes, pictures: Mapping[str, bytes]) -> list[Section]:
    if not changes.changed:
        return []
    strips: dict[str, list[Tile]] = {}
    for each in changes.examples:
        kind = "newly wrong" if each.first == each.label else "newly right"
        if each.image in pictures:
            lines = [f"The answer was {quoted(each.first)}, and is now {quoted(each.second)}."]
            lines += [] if each.label is None else [f"It is labelled {quoted(each.label)}."]
            tile = Tile(pictures[each.image], each.image, lines)
            strips.setdefault("changed" if each.label is None else kind, []).append(tile)
    rows = [
        [
            row.name,
            *(
                MISSING if count is None else str(count)
                for count in (row.images, row.changed, row.newly_wrong, row.newly_right)
            ),
        ]
        for row in changes.classes[:_MOST_CLASS_ROWS]
    ]
    header = ["class", "images", "changed", "newly wrong", "newly right"]
    parts: list[Part] = [Table("The classes that lose most come first.", header, rows)]
    if strips:
        parts.append(Gallery("A sample of them.", list(strips.items())))
    return [Section("Answers that changed", parts)]
