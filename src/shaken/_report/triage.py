"""A triage's page, in which its queue is worked."""

from dataclasses import dataclass, field

from shaken._report.drift import what_changed
from shaken._report.page import Page, Section
from shaken._report.words import number, percent, skipped
from shaken._store.gate import CheckedTriage, TriageSummary
from shaken._store.review import Queue


@dataclass(frozen=True)
class Shown:
    queue: Queue | None = None
    drifted: dict[str, bytes] = field(default_factory=dict)
    ordinary: dict[str, bytes] = field(default_factory=dict)  # from the calibration


def triage_page(summary: TriageSummary, shown: Shown) -> Page:
    sections = what_changed(summary.changes, shown.drifted, shown.ordinary)
    if shown.queue is not None and shown.queue.images:
        sections.insert(0, Section("The review queue", [shown.queue]))
    cautions = summary.warnings + skipped(summary.unreadable)
    return Page("Triage", f"{summary.images:,} images", _findings(summary), (), sections, cautions)


def _findings(summary: TriageSummary) -> list[str]:
    doubt = ", but drift makes that unreliable" if summary.drift else ""
    findings = [
        f"{percent(summary.coverage)} are accepted and the rest go to review, at "
        f"{summary.passes_per_image:.2f} passes an image.",
        f"The estimated accuracy of all answers is {percent(summary.estimated_accuracy)}{doubt}.",
    ]
    if summary.all_reviewed:
        findings[0] = "The guarantee has lapsed, so every image goes to review."
    if isinstance(summary, CheckedTriage):
        findings.append(
            f"By the labels it is {percent(summary.accuracy)}, and {percent(summary.error)} "
            f"of the accepted answers are wrong, against a limit of {percent(summary.max_error)}. "
            f"AURC is {number(summary.aurc, 4)}; "
            f"max softmax has {number(summary.baseline_aurc, 4)}."
        )
    if summary.foreign:
        findings.append(f"{summary.foreign:,} images were turned away as foreign.")
    if summary.sets_size is not None:
        findings.append(f"An image has {summary.sets_size:.2f} candidate classes on average.")
    if summary.spot_checks:
        findings.append(
            f"Next: review the queue, which holds {summary.spot_checks:,} unmarked spot checks, "
            "and give its labels to `shaken monitor`."
        )
    return findings
