"""The report on a labelled pool."""

from shaken._annotate.records import AnnotationSummary, ClassCount
from shaken._errors import listed
from shaken._page.page import Page, Step, Table
from shaken._page.words import percent, skipped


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


def _row(count: ClassCount) -> list[str]:
    low, high = count.interval
    numbers = count.by_person + count.by_model, count.by_person, count.by_model
    spread = f"{low:,}" if low == high else f"{low:,} to {high:,}"
    return [
        count.label,
        *(f"{each:,}" for each in numbers),
        spread + ", may be missed" * count.may_be_missed,
    ]
