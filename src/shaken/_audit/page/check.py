"""A check's outcome in words, which are the same in the terminal, the page and the Markdown."""

import re

from shaken._audit.limits import FAILED, PASSED
from shaken._audit.records import AuditSummary, Check
from shaken._page.page import Step
from shaken._page.words import series


def check_decision(summary: AuditSummary) -> list[str]:
    check, lines = summary.check, summary.failures
    if check is None:
        return []
    if check.outcome == PASSED:
        limits = "limits" if check.criteria[1:] else "limit"
        return [f"The check passed: the model keeps within the {limits} {series(check.criteria)}."]
    more = f", and {len(lines) - 1} more" if lines[1:] else ""
    if check.outcome == FAILED:
        return [f"The check failed: {lines[0]}{more}."]
    criterion = lines[0].partition(": ")[0]
    doubt = f"The check is undecided: this sample is too small to test the limit {criterion}."
    if check.images_needed is not None:
        return [doubt, f"About {_sample(check)} would do."]
    if re.search(r">=?[0.]+$", criterion):
        return [doubt, "A limit of 0 passes only a model that is shown to be better, so raise it."]
    return [doubt]


def check_findings(summary: AuditSummary) -> list[str]:
    if summary.check is not None and summary.check.outcome == FAILED:
        return [f"Failed {line}." for line in summary.failures[1:6]]
    return [f"{line}." for line in summary.failures[:5]]


def check_steps(summary: AuditSummary) -> list[Step]:
    """There are none for a passed check of one model, which goes on as any audit does."""
    check, has_baseline = summary.check, summary.comparison is not None
    if check is None:
        return []
    if check.outcome == PASSED:
        return [Step("release the new model, and calibrate its gate anew")] if has_baseline else []
    if check.outcome == FAILED:
        return [Step("hold this model back, and see in the report where it goes wrong")]
    runs = "the baseline's audit and this check" if has_baseline else "this check"
    if check.images_needed is None:
        return [Step(f"repeat {runs} with more images or a higher limit")]
    return [Step(f"repeat {runs} with {_sample(check)}, and without --within")]


def _sample(check: Check) -> str:
    draws = "" if check.draws_needed is None else f" and {check.draws_needed:,} draws"
    return f"{check.images_needed:,} different images{draws}"
