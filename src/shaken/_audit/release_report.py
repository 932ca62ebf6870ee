"""What a report says of two models, and of a check."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec.structs import astuple

from shaken._audit.records import AuditSummary, Changes, ComparisonSummary, PairedAccuracy
from shaken._report.page import (
    BAD,
    DOUBTFUL,
    GOOD,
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
from shaken._report.words import percent, quoted, series
from shaken.stats.paired import BETTER, FAILED, MIXED, PASSED, SAME, UNCLEAR, WORSE

MOST_ROWS = 200  # of classes

_RELEASE = "release the new model, and calibrate its gate anew"
# For each verdict: its badge, its sentence and the next step.
_VERDICTS = {
    BETTER: (Badge("Better", GOOD), "{second} is better than {first}{where}.", _RELEASE),
    SAME: (
        Badge("Same", GOOD),
        "{second} is as accurate as {first}.",
        "release either model; each needs a gate of its own",
    ),
    WORSE: (
        Badge("Worse", BAD),
        "{second} is worse than {first}{where}.",
        "keep the old model, and see in the report which answers are newly wrong",
    ),
    MIXED: (
        Badge("Mixed", DOUBTFUL),
        "{second} is better than {first} in one way, and worse in another.",
        "decide which of these conditions your images will meet",
    ),
    UNCLEAR: (
        Badge("Unclear", DOUBTFUL),
        "{second} may be better or worse than {first}: there are too few images to tell.",
        "audit both models on more labelled images",
    ),
    None: (
        Badge("Unclear", DOUBTFUL),
        "Without labels, neither model can be called better.",
        "label the images whose answers changed",
    ),
}


def paired_page(
    summary: ComparisonSummary,
    checked: AuditSummary | None,
    pictures: Mapping[str, bytes],
    names: Sequence[str],
) -> Page:
    """`checked` is the second audit. Beside its check, the page gives no advice of its own."""
    (first, second), changes = names, summary.changes
    badge, sentence, step = _VERDICTS[summary.verdict]
    under = [row.under for row in summary.accuracies if row.verdict == summary.verdict]
    is_leading = not under or under[0] in [row.under for row in summary.accuracies[:2]]
    where = "" if is_leading else f" under {series(under[:3])}"
    sentence = sentence.format(first=first, second=second, where=where)
    decision = [sentence[0].upper() + sentence[1:], _about_changes(changes)]
    strips, parts = _changed_pictures(changes, pictures), list[Part]()
    if changes.changed:
        width = 3 if changes.newly_wrong is None else 5
        header = ["class", "images", "changed", "newly wrong", "newly right"][:width]
        rows = [list(map(str, astuple(row)[:width])) for row in changes.classes[:MOST_ROWS]]
        parts.append(Table("The classes that lose most come first.", header, rows))
    if strips:
        parts.append(Gallery("The more a class loses or gains, the more of its pictures.", strips))
    page = Page(
        "Comparison",
        f"{second} ({summary.models[1]}) against {first} ({summary.models[0]}), on "
        f"{summary.images:,} images",
        badge=badge,
        decision=decision,
        figures=_key_figures(summary),
        lead=[Gallery(f"Answers that are {kind}.", [("", own[:4])]) for kind, own in strips[:1]],
        steps=[Step(step)],
        cautions=summary.warnings,
        key=_accuracies(summary.accuracies, names) if summary.accuracies else None,
        sections=[Section("Answers that changed", parts)] if parts else [],
    )
    if checked is None:
        return page
    shows_the_verdict = not checked.failures and summary.verdict != UNCLEAR
    return with_check(page, checked, decision if shows_the_verdict else decision[1:])


def _about_changes(changes: Changes) -> str:
    if not changes.changed:
        return "No clean answer changed."
    worst = changes.classes[0]
    if changes.newly_wrong is None:
        return f"Most of the answers that changed were {quoted(worst.name)} before."
    if (loss := (worst.newly_wrong or 0) - (worst.newly_right or 0)) <= 0:
        return "No class loses accuracy on clean images."
    return f"The class {quoted(worst.name)} loses most, a net {loss:,} of {worst.images:,} images."


def _key_figures(summary: ComparisonSummary) -> list[KeyFigure]:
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


def _accuracies(accuracies: Sequence[PairedAccuracy], names: Sequence[str]) -> Table:
    rows = []
    for row in accuracies:
        points, *ends = (f"{100 * value:+.1f}" for value in (row.difference, *(row.interval or ())))
        verdict = "unclear" if row.verdict == UNCLEAR else row.verdict
        if verdict == WORSE and row.interval and row.interval[0] < 0 < row.interval[1]:
            verdict = "worse at some σ"
        change = f"{points} ({' to '.join(ends)})" if ends else points
        rows.append([row.under, percent(row.first), percent(row.second), change, verdict])
    note = (
        "Mean accuracy over each noise's strengths, and its change with a paired 95% interval. "
        "A noise's verdict also counts a loss at a single strength, and allows for the "
        "number of tests."
    )
    return Table(note, ["images", *names, "points", "verdict"], rows)


def _changed_pictures(
    changes: Changes, pictures: Mapping[str, bytes]
) -> list[tuple[str, list[Tile]]]:
    strips: dict[str, list[Tile]] = {}
    for each in (each for each in changes.examples if each.image in pictures):
        kind = "newly wrong" if each.first == each.label else "newly right"
        kind = "different" if each.label is None else kind
        lines = [f"Was {quoted(each.first)}, and is now {quoted(each.second)}."]
        strips.setdefault(kind, []).append(Tile(pictures[each.image], each.image, lines))
    return list(strips.items())


def with_check(page: Page, summary: AuditSummary, beside: Sequence[str]) -> Page:
    """The check's outcome leads, in the same words everywhere. `beside` it stand few sentences."""
    check, lines, has_baseline = summary.check, summary.failures, summary.comparison is not None
    if check is None:
        return page
    if check.outcome == PASSED:
        decision = [f"The check passed: nothing meets {series(check.criteria)}.", *beside]
        steps = [Step(_RELEASE)] if has_baseline else page.steps
        return replace(page, badge=Badge("Passed", GOOD), decision=decision, steps=steps)
    runs = "the baseline's audit and this check" if has_baseline else "this check"
    badge, doubt = Badge("Undecided", DOUBTFUL), "The check is undecided: the sample is too small."
    if check.outcome == FAILED:
        badge, more = Badge("Failed", BAD), f" in {len(lines)} places, first" * (len(lines) > 1)
        told = [f"The check failed{more} on {lines[0]}."]
        step = "hold this model back, and see in the report where it goes wrong"
    elif check.skipped is not None:
        told = [
            f"The check is undecided: the labelled images keep the limits, but {check.skipped:.1%} "
            "have no label, and those may be the hardest."
        ]
        step = "label those images, or take them out if no model has to get them right"
    elif check.images_needed is None:
        told = [doubt, "A limit of 0 passes only a model that is shown to be better."]
        step = f"repeat {runs} with more images or a higher limit"
    else:
        unit = "groups" if summary.copies > summary.images / 10 else "different images"
        draws = "" if check.draws_needed is None else f" and {check.draws_needed:,} draws"
        told = [doubt, f"About {check.images_needed:,} {unit}{draws} would do."]
        step = f"repeat {runs} with that many, and without --within"
    table = Table("", ["criterion, and the measured value"], [[line] for line in lines])
    sections = [Section("What keeps the check from passing", [table]), *page.sections]
    return replace(
        page, badge=badge, decision=[*told, *beside], steps=[Step(step)], sections=sections
    )
