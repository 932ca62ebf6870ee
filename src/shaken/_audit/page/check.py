"""A check's outcome in words, which are the same in the terminal, the page and the Markdown."""

import re

from shaken._audit.records import AuditSummary, Check
from shaken._report.page import Step
from shaken._report.words import series
from shaken.stats.paired import FAILED, PASSED

_FAILURE = re.compile(
    r"(?P<figure>\w+)[<>]=?(?P<limit>\S+): it is (?P<value>\S+) for (?P<where>.+)"
)
_SHARES = {
    "accuracy_drop": ("the accuracy fell by", " points"),
    "clean_accuracy_drop": ("the accuracy fell by", " points"),
    "accuracy": ("the accuracy is", "%"),
    "clean_accuracy": ("the accuracy is", "%"),
    "pi": ("the noise costs", " points"),
    "flips": ("the share of votes that flip is", "%"),
    "changed": ("the share of answers that changed is", "%"),
}


def check_decision(summary: AuditSummary) -> list[str]:
    check, lines = summary.check, summary.failures
    if check is None:
        return []
    if check.outcome == PASSED:
        return [f"The check passed: nothing meets {series(check.criteria)}."]
    more = f" in {len(lines)} places" if lines[1:] else ""
    if check.outcome == FAILED:
        return [f"The check failed{more}: {_in_words(lines[0])}."]
    criterion = lines[0].partition(": ")[0]
    if check.skipped is not None:
        return [
            f"The check is undecided: the labelled images keep the limit {criterion}, but "
            f"{check.skipped:.1%} have no label, and those may be the hardest."
        ]
    doubt = f"The check is undecided: this sample is too small to test the limit {criterion}."
    if check.images_needed is not None:
        return [doubt, f"About {_sample(check, summary)} would do."]
    if re.search(r">=?[0.]+$", criterion):
        return [doubt, "A limit of 0 passes only a model that is shown to be better, so raise it."]
    return [doubt]


def _in_words(failure: str) -> str:
    """Of a line of `failures`, which programs read."""
    if not (match := _FAILURE.fullmatch(failure)) or match["figure"] not in _SHARES:
        return failure
    value, limit = (f"{100 * float(match[name]):.3g}" for name in ("value", "limit"))
    told, unit = _SHARES[match["figure"]]
    where = "on clean images" if match["where"] == "clean images" else f"under {match['where']}"
    return f"{where} {told} {value}{unit}, where the limit is {limit}{unit}"


def check_findings(summary: AuditSummary) -> list[str]:
    if summary.check is not None and summary.check.outcome == FAILED:
        return [f"It failed too because {_in_words(line)}." for line in summary.failures[1:6]]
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
    if check.skipped is not None:
        return [Step("label those images, or take them out if no model has to get them right")]
    if check.images_needed is None:
        return [Step(f"repeat {runs} with more images or a higher limit")]
    return [Step(f"repeat {runs} with {_sample(check, summary)}, and without --within")]


def _sample(check: Check, summary: AuditSummary) -> str:
    draws = "" if check.draws_needed is None else f" and {check.draws_needed:,} draws"
    unit = "groups" if summary.copies > summary.images / 10 else "different images"
    return f"{check.images_needed:,} {unit}{draws}"
