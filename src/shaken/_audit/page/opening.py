"""The first screen of an audit's report."""

from functools import partial

from shaken._audit.page.figures import against_sigma, range_of_each_noise
from shaken._audit.page.findings import ClassFall, curves_of, is_harmful, share_kept, worst_first
from shaken._audit.page.setting_names import in_plain_words
from shaken._audit.page.verdict import comparison_badge
from shaken._audit.records import AuditSummary
from shaken._page.page import BAD, DOUBTFUL, GOOD, NEUTRAL, Badge, KeyFigure, Plot
from shaken._page.words import number, percent, quoted
from shaken.stats.paired import FAILED, PASSED

_CHECKS = {PASSED: Badge("Passed", GOOD), FAILED: Badge("Failed", BAD)}
_MOST_CURVES, _MOST_NOISES = 3, 14


def badge(summary: AuditSummary) -> Badge:
    if summary.check is not None:
        return _CHECKS.get(summary.check.outcome, Badge("Undecided", DOUBTFUL))
    if summary.comparison is not None:
        return comparison_badge(summary.comparison)
    shaken = [result for result in summary.results if result.sigma]
    if not shaken:
        return Badge("Not shaken", NEUTRAL)
    if not any(map(is_harmful, shaken)):
        return Badge("Stable", GOOD)
    if any(is_harmful(curve[0]) for curve in curves_of(shaken).values()):
        return Badge("Fragile", BAD)
    return Badge("Stable under light noise", NEUTRAL)


def key_figures(summary: AuditSummary, fall: ClassFall | None) -> list[KeyFigure]:
    worst = min(summary.results, key=share_kept)
    harmless = [each for each in summary.results if each.sigma and not is_harmful(each)]
    found = []
    if summary.clean_accuracy is None:
        found.append(KeyFigure(f"{summary.images:,}", "images without labels"))
        found.append(
            KeyFigure(percent(worst.flips), f"of the votes flip under {in_plain_words(worst)}")
        )
        found.append(KeyFigure(number(worst.entropy, 2), "is their entropy there"))
    else:
        found.append(KeyFigure(percent(summary.clean_accuracy), "accuracy without noise"))
        found.append(KeyFigure(percent(worst.accuracy), f"under {in_plain_words(worst)}"))
        found.append(KeyFigure(f"{len(harmless)} of {len(summary.results)}", "settings do no harm"))
    if fall is not None:
        meaning = f"of {quoted(fall.name)} stay right, down from {percent(fall.clean)}"
        found.append(KeyFigure(percent(fall.accuracy), meaning))
    return found


def chart(summary: AuditSummary) -> Plot:
    curves = curves_of(summary.results)
    if len(curves) <= _MOST_CURVES and len(summary.results) > len(curves):
        note = "The further right a curve stays flat, the more noise the model can take."
        return Plot("overview", note, partial(against_sigma, curves))
    kept = {
        name: list(map(share_kept, curves[name])) for name in worst_first(curves)[:_MOST_NOISES]
    }
    note = "A larger dot is a stronger setting, and the worst noise comes first."
    if len(curves) > len(kept):
        note += f" These are the worst {len(kept)} of {len(curves)}."
    return Plot("overview", note, partial(range_of_each_noise, kept, summary.clean_accuracy))
