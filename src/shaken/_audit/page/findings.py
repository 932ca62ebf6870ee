"""An audit in plain sentences."""

from collections.abc import Sequence
from typing import NamedTuple

from shaken._audit.page.check import check_decision, check_findings, check_steps
from shaken._audit.page.gallery import is_sound
from shaken._audit.page.setting_names import in_plain_words, noise_name, setting_name
from shaken._audit.page.verdict import comparison_decision, comparison_findings, comparison_steps
from shaken._audit.records import AuditSummary
from shaken._audit.stability import Votes
from shaken._audit.summary import ClassFigures, HarmSummary, SettingResult
from shaken._report.page import Step, Table
from shaken._report.words import percent, percent_between, quoted, series

_FEW_COPIES = 0.05
_FEWEST_OF_A_CLASS = 5
_HARMLESS = 0.02  # of accuracy lost, or without labels twice that share of flipped votes


def curves_of(results: list[SettingResult]) -> dict[str, list[SettingResult]]:
    curves: dict[str, list[SettingResult]] = {}
    for result in results:
        curves.setdefault(noise_name(result), []).append(result)
    return {name: sorted(group, key=lambda r: r.sigma) for name, group in curves.items()}


def weakest_first(result: SettingResult) -> list[ClassFigures]:
    return sorted(result.classes, key=lambda row: (row.accuracy or 0, -row.flips))


def cautions(summary: AuditSummary) -> list[str]:
    compared = [] if summary.comparison is None else summary.comparison.warnings
    return compared + _about_images(summary) + _about_votes(summary.results) + _about_width(summary)


def _about_images(summary: AuditSummary) -> list[str]:
    found = []
    if summary.invalid_answers:
        found.append(
            f"The model gives NaN or infinity on {summary.invalid_answers:,} of the "
            f"{summary.images:,} clean images. Those answers count as wrong."
        )
    if summary.copies > _FEW_COPIES * summary.images:
        found.append(
            f"{summary.copies:,} of the {summary.images:,} images are copies of others, or share "
            "their groups. They weigh as often as they come, but are no new evidence, so the "
            "intervals are wider. If they are in fact independent, pass --group none."
        )
    return found


def _about_width(summary: AuditSummary) -> list[str]:
    wide = []
    for result in summary.results if summary.within else ():
        value, ends = result.accuracy, result.intervals.accuracy
        if value is None:
            value, ends = result.flips, result.intervals.flips
        if ends is None or max(value - ends[0], ends[1] - value) > (summary.within or 0):
            wide.append(setting_name(result))
    if not wide:
        return []
    return [
        f"{len(wide)} accuracies are not known within {summary.within:g}, as under {wide[0]}. The "
        "images ran out, or the draws differ too much: raise --draws."
    ]


def _about_votes(results: list[SettingResult]) -> list[str]:
    collapsed = [r for r in results if r.fallback_classes and r.entropy is not None]
    invalid = [result for result in results if result.invalid_votes]
    found = []
    if collapsed:
        cases = [
            f"{series(list(map(quoted, r.fallback_classes)))} under {setting_name(r)}"
            for r in collapsed
        ]
        more = f", and in {len(cases) - 3} more settings" if len(cases) > 3 else ""
        found.append(
            f"The votes collapse onto {'; onto '.join(cases[:3])}{more}. "
            "Low entropy there is no sign of confidence."
        )
    if invalid:
        found.append(
            f"{sum(result.invalid_votes for result in invalid):,} votes were NaN or infinite, "
            f"first under {setting_name(invalid[0])}. They count as wrong, and low entropy among "
            "them is no sign of stability."
        )
    return found


class ClassFall(NamedTuple):
    name: str
    clean: float
    accuracy: float
    setting: SettingResult


def furthest_fall(summary: AuditSummary, found: Votes, names: Sequence[str]) -> ClassFall | None:
    """Of any class under any setting."""
    if found.labels is None or summary.clean_accuracy is None:
        return None
    clean = dict(zip(names, found.class_means(found.clean == found.labels), strict=False))
    # Of equal falls, that under the mildest setting says most.
    mildest_first = sorted(summary.results, key=lambda result: -share_kept(result))
    falls = [
        ClassFall(row.name, float(clean[row.name]), row.accuracy or 0, result)
        for result in mildest_first
        for row in result.classes
        if row.images >= _FEWEST_OF_A_CLASS and len(result.classes) > 1
    ]
    falls = [fall for fall in falls if fall.clean - fall.accuracy > _HARMLESS]
    return max(falls, key=lambda fall: fall.clean - fall.accuracy, default=None)


def _about_the_worst(summary: AuditSummary, fall: ClassFall | None) -> list[str]:
    worst = min(summary.results, key=share_kept)
    parts = []
    if is_harmful(worst) and len(summary.results) > 1:
        harm = f"changes {percent(worst.flips)} of the answers"
        harm = harm if worst.pi is None else f"costs {100 * worst.pi:.0f} points"
        parts.append(f"the worst setting is {in_plain_words(worst)}, which {harm}")
    if fall is not None:
        where = (
            "there" if parts and fall.setting is worst else f"under {in_plain_words(fall.setting)}"
        )
        parts.append(
            f"the class that falls furthest is {quoted(fall.name)}, from {percent(fall.clean)} to "
            f"{percent(fall.accuracy)} {where}"
        )
    sentence = "; ".join(parts)
    return [f"{sentence[0].upper()}{sentence[1:]}."] if parts else []


def is_harmful(result: SettingResult) -> bool:
    return (result.flips / 2 if result.pi is None else result.pi) > _HARMLESS


def decision(summary: AuditSummary, fall: ClassFall | None) -> list[str]:
    checked = check_decision(summary)
    if summary.comparison is not None:
        names = "The new model", "the baseline"
        return checked + comparison_decision(summary.comparison, *names, summary.check)
    accuracy = summary.clean_accuracy
    found = ["Without labels, this shows only how often the model changes its answer."]
    if accuracy is not None:
        right = percent_between(accuracy, summary.clean_accuracy_interval)
        found = [f"Without noise the model is right on {right} of the images."]
    if summary.harms is not None:
        found += _about_harms(summary.harms, labelled=accuracy is not None)[:1]
    elif summary.fragility:
        worst = summary.fragility[0]
        found.append(
            f"Its most fragile part is {worst.layers}, where noise changes "
            f"{percent(worst.flips)} of the answers."
        )
    else:
        curves = curves_of(summary.results)
        found += _what_it_withstands([curves[name] for name in worst_first(curves)])
    return checked + found + ([] if checked else _about_the_worst(summary, fall))


def _harmless_and_harmful(
    curve: list[SettingResult],
) -> tuple[list[SettingResult], list[SettingResult]]:
    hurt = list(filter(is_harmful, curve))
    return [r for r in curve if r.sigma and (not hurt or r.sigma < hurt[0].sigma)], hurt


def _what_it_withstands(curves: list[list[SettingResult]]) -> list[str]:
    held: list[str] = []
    lost: list[str] = []
    for harmless, harmful in map(_harmless_and_harmful, curves[:3]):
        held += map(in_plain_words, harmless[-1:])
        lost += [] if harmless else map(in_plain_words, harmful[:1])
    limit = f"loses {100 * _HARMLESS:g} points of accuracy"
    if curves[0][0].pi is None:
        limit = f"changes {2 * _HARMLESS:.0%} of its answers"
    parts = [f"{limit} at most under {series(held)}"] if held else []
    if lost:
        parts.append(f"{'more' if held else limit + ' or more'} already under {series(lost)}")
    return [f"It {', but '.join(parts)}."] if parts else []


def share_kept(result: SettingResult) -> float:
    """The accuracy, or without labels the share of the answers that stay."""
    return 1 - result.flips if result.accuracy is None else result.accuracy


def worst_first(curves: dict[str, list[SettingResult]]) -> list[str]:
    return sorted(curves, key=lambda name: -curves[name][-1].flips)


def key_table(summary: AuditSummary) -> Table:
    labelled = summary.clean_accuracy is not None
    curves = curves_of(summary.results)

    def kept(result: SettingResult) -> str:
        return f"{percent(share_kept(result))} at {result.sigma:g}"

    rows = []
    for name in worst_first(curves):
        curve = curves[name]
        middle = kept(curve[len(curve) // 2]) if len(curve) > 2 else ""
        rows.append([name, kept(curve[0]), middle, kept(curve[-1]) if len(curve) > 1 else ""])
    header = [
        "accuracy under" if labelled else "answers kept under",
        "lightest",
        "middle",
        "heaviest",
    ]
    used = [at for at in range(len(header)) if any(row[at] for row in rows)]
    note = "At the strengths σ that were tried. The worst noise comes first."
    return Table(note, [header[at] for at in used], [[row[at] for at in used] for row in rows])


def steps(summary: AuditSummary) -> list[Step]:
    if after_a_check := check_steps(summary):
        return after_a_check
    if summary.comparison is not None:
        return comparison_steps(summary.comparison)
    if summary.clean_accuracy is None:
        return [Step("look at the least stable images in the report, and label some")]
    harms = Step(
        "try real harms, such as blur and darkness",
        "shaken audit MODEL DATA --noise camera --out harms",
    )
    return [
        Step(
            "learn which answers to accept unseen",
            "shaken calibrate MODEL DATA --max-error 0.05 --answer best --out gate",
        ),
        *([] if summary.harms else [harms]),
        Step(
            "find wrong labels",
            "shaken suspects MODEL DATA --out suspects.csv --report suspects.html",
        ),
    ]


def findings(summary: AuditSummary, focus: SettingResult) -> list[str]:
    results, accuracy = summary.results, summary.clean_accuracy
    found = check_findings(summary)
    if summary.comparison is not None:
        return found + comparison_findings(summary.comparison)
    if summary.harms is not None:
        found += _about_harms(summary.harms, labelled=accuracy is not None)[1:]
    blocks = summary.fragility
    whole = [result for result in results if not blocks or result.layers is None]
    if summary.harms is not None and len(summary.harms.harms) > 2:
        whole = [result for result in whole if result.meaning is None]
    found += [_about_noise(name, curve) for name, curve in curves_of(whole).items()]
    if blocks:
        named = [f"{block.layers} ({percent(block.flips)})" for block in blocks[:3]]
        found.append(f"The most fragile blocks, by the votes that flip, are {series(named)}.")
    sizeable = [row for row in weakest_first(focus) if row.images >= _FEWEST_OF_A_CLASS]
    if len(sizeable) > 1 and focus.flips and summary.harms is None:
        key, verb = ("flips", "flip") if accuracy is None else ("accuracy", "right")
        named = [
            f"{quoted(r.name)} ({percent(getattr(r, key))} {verb})"
            for r in sizeable[: min(3, len(sizeable) // 2)]
        ]
        found.append(f"Weakest under {setting_name(focus)}: {series(named)}.")
    if focus.swings:
        found.append(
            f"Votes swing most between {series(list(map(quoted, focus.swings[0].classes)))}."
        )
    return found + _trust(summary)


def _about_harms(summary: HarmSummary, labelled: bool) -> list[str]:
    worst, mean = summary.harms[0], percent_between(summary.mean_accuracy, summary.interval)
    text = f"it is right on {mean}" if labelled else f"{mean} of its answers stay"
    found = [f"Under real harms {text} on average."]
    if len(summary.harms) > 1:
        found[0] = f"{found[0][:-1]}, and {percent(worst.accuracy)} under {worst.noise}."
    else:
        found[0] += f" For {worst.noise}, the strength is {worst.meaning}."
    if len(summary.classes) > 1:
        named = [
            f"{quoted(row.name)} ({percent(row.clean_accuracy)} to {percent(row.accuracy)})"
            for row in summary.classes[: min(3, len(summary.classes) // 2)]
        ]
        found.append(f"The classes that suffer most: {series(named)}.")
    return found


def _about_noise(name: str, curve: list[SettingResult]) -> str:
    labelled = curve[0].pi is not None

    def harm(result: SettingResult) -> str:
        if labelled:
            return f"accuracy is {percent(result.accuracy)}"
        return f"{percent(result.flips)} of the votes flip"

    held, hurt = _harmless_and_harmful(curve)
    parts = [f"little is lost up to σ = {held[-1].sigma:g} ({harm(held[-1])})"] if held else []
    for result in [*hurt[:1], *hurt[1:][-1:]] or ([] if held else curve[:1]):
        parts.append(f"at σ = {result.sigma:g}, {harm(result)}")
    return f"Under {name}: {'; '.join(parts)}."


def _trust(summary: AuditSummary) -> list[str]:
    baseline = summary.max_softmax_auroc
    sound = [
        (r.entropy_auroc, r) for r in summary.results if is_sound(r) and r.entropy_auroc is not None
    ]
    if baseline is None or not sound:
        return []
    found, best = max(sound, key=lambda pair: pair[0])
    worth = "can't be trusted to find" if found < 0.6 else "finds"
    rival = "better" if baseline > found else "worse"
    if abs(baseline - found) <= 0.005:
        rival = "as well"
    return [
        f"Vote entropy {worth} the clean model's errors: its AUROC is at best {found:.3f}, under "
        f"{setting_name(best)}. Max softmax, which is free, does {rival} ({baseline:.3f})."
    ]
