"""A triage's page, in which its queue is worked."""

from dataclasses import dataclass, field

from shaken._gate.page.drift import changes_in_words, what_changed
from shaken._gate.records import CheckedTriage, TriageSummary
from shaken._report.page import (
    BAD,
    GOOD,
    NEUTRAL,
    Badge,
    Gallery,
    KeyFigure,
    Page,
    Section,
    Step,
    Tile,
)
from shaken._report.queue import Queue
from shaken._report.words import number, percent, skipped

_NEARLY_ALL = 0.8
_LEARN = "shaken learn GATE DECISIONS.csv --labels REVIEWED.csv --out new-gate"


@dataclass(frozen=True)
class TriagePictures:
    queue: Queue | None = None
    drifted: dict[str, bytes] = field(default_factory=dict)
    ordinary: dict[str, bytes] = field(default_factory=dict)  # from the calibration


def triage_page(summary: TriageSummary, shown: TriagePictures) -> Page:
    sections = what_changed(summary.changes, shown.drifted, shown.ordinary)
    cautions = summary.warnings + skipped(summary.unreadable)
    return Page(
        "Triage",
        f"{summary.images:,} images of {summary.data}",
        _findings(summary),
        (),
        sections,
        cautions,
        decision=_decision(summary),
        steps=[_step(summary)],
        badge=_badge(summary),
        figures=[
            KeyFigure(percent(summary.coverage), "of the answers are accepted"),
            KeyFigure(f"{round(summary.images * (1 - (summary.coverage or 0))):,}", "go to review"),
            KeyFigure(f"{summary.spot_checks or 0:,}", "spot checks"),
            KeyFigure(f"{summary.foreign or 0:,}", "foreign images"),
        ],
        lead=_first_pictures(sections, shown.queue),
        queue=shown.queue if shown.queue is not None and shown.queue.images else None,
    )


def _badge(summary: TriageSummary) -> Badge:
    if summary.drift:
        return Badge("Drift", BAD)
    if not summary.certified:
        return Badge("Not certified", BAD)
    return Badge("Decided", NEUTRAL) if summary.drift is None else Badge("No drift", GOOD)


def _first_pictures(changes: list[Section], queue: Queue | None) -> list[Gallery]:
    for gallery in (part for section in changes for part in section.parts):
        if isinstance(gallery, Gallery):
            title, tiles = gallery.strips[0]
            return [Gallery("The images that show the drift most.", [(title, tiles[:4])])]
    # Without their answers, so that no spot check stands out.
    tiles = [Tile(each.jpeg, each.image, []) for each in (queue.images[:4] if queue else ())]
    return [Gallery("The first images of the queue.", [("", tiles)])] if tiles else []


def _decision(summary: TriageSummary) -> list[str]:
    accepted, limit = round(summary.images * (summary.coverage or 0)), percent(summary.max_error)
    found = [
        f"{accepted:,} answers ({percent(summary.coverage)}) are accepted, and "
        f"{summary.images - accepted:,} go to review"
        + (f", {summary.foreign:,} of them as foreign images." if summary.foreign else ".")
    ]
    if summary.drift:
        found.append(_about_drift(summary))
    elif not summary.certified:
        found.append("The gate is not certified, and so accepts nothing.")
    else:
        drift = "No drift was seen."
        if summary.drift is None:
            drift = "There are too few distinct images to test for drift."
        found.append(f"{drift} The gate promises at most {limit} errors among accepted answers.")
    # Another mix of classes is no drift, but a batch of one answer is worth a look.
    if summary.commonest_answer is not None and summary.commonest_share >= _NEARLY_ALL:
        share = percent(summary.commonest_share)
        found.append(f"The answer is {summary.commonest_answer!r} for {share} of the images.")
    if isinstance(summary, CheckedTriage) and summary.error is not None:
        found.append(f"By the labels, {percent(summary.error)} of the accepted answers are wrong.")
    return found


def _about_drift(summary: TriageSummary) -> str:
    drifted = sum(stretch.images for stretch in summary.stretches)
    changed = f"have changed ({changes_in_words(summary.changes)})"
    outcome = "they go to review" if summary.held_for_drift else "don't rely on the promise"
    if drifted >= summary.images - len(summary.unreadable):
        return f"The images {changed}, so {outcome}."
    longest, *others = sorted(summary.stretches, key=lambda stretch: -stretch.images)
    which = f"The longest of {1 + len(others):,} stretches" if others else "The stretch"
    return (
        f"{drifted:,} images {changed}, so {outcome}. "
        f"{which} runs from {longest.first} to {longest.last}."
    )


def _step(summary: TriageSummary) -> Step:
    if summary.drift:
        return Step(
            "fix the cause, or review the queue and learn from it",
            _LEARN,
        )
    if summary.spot_checks:
        return Step(
            f"review the queue with its {summary.spot_checks:,} spot checks, and test the promise",
            "shaken monitor GATE DECISIONS.csv --labels REVIEWED.csv",
        )
    if not summary.certified:
        return Step("have the images reviewed (--report), and learn a gate from that", _LEARN)
    return Step("run this with --report, for a queue in which reviewers also test the promise")


def _findings(summary: TriageSummary) -> list[str]:
    doubt = ", but drift makes that unreliable" if summary.drift else ""
    findings = [
        f"The estimated accuracy of all answers is {percent(summary.estimated_accuracy)}{doubt}. "
        f"An image took {summary.passes_per_image:.2f} passes on average."
    ]
    if isinstance(summary, CheckedTriage):
        findings.append(
            f"By the labels the accuracy is {percent(summary.accuracy)}. AURC is "
            f"{number(summary.aurc, 4)}; max softmax has {number(summary.baseline_aurc, 4)}."
        )
    if summary.sets_size is not None:
        findings.append(f"An image has {summary.sets_size:.2f} candidate classes on average.")
    return findings
