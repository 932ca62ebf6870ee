"""`--fail-if`: limits that a team's own CI can hold a model to."""

import operator
import re
from collections.abc import Sequence

from msgspec.structs import replace

from shaken._audit.page.setting_names import setting_name
from shaken._audit.paired_tests import Drop, beyond_chance
from shaken._audit.pairing import PairedAudits, Run
from shaken._audit.records import AuditManifest
from shaken._audit.stability import LAMBDAS
from shaken._audit.summary import SettingResult
from shaken._errors import ShakenError, listed
from shaken._store.run_records import NoiseLevel

_DROPS = ("accuracy_drop", "clean_accuracy_drop")
_OF_A_PAIR = (*_DROPS, "changed")
_WITHOUT_LABELS = ("entropy", "flips", "invalid_votes", "changed")
_FIGURES = (
    *_WITHOUT_LABELS,
    "clean_accuracy",
    "accuracy",
    *_DROPS,
    "pi",
    "psi",
    *(f"psi({w})" for w in LAMBDAS),
)
_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_CRITERION = re.compile(r"(.+?)([<>]=?)(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)")


def parse_criteria(given: str | Sequence[str] | None, labelled: bool, paired: bool) -> list[str]:
    texts = [given] if isinstance(given, str) else given or []
    criteria = [str(text).replace(" ", "").lower() for text in texts]
    for criterion in criteria:
        match = _CRITERION.fullmatch(criterion)
        if match is None or match[1] not in _FIGURES:
            raise ShakenError(
                "--fail-if takes a figure, < or > and a number, as in 'accuracy<0.9', not "
                f"{criterion!r}. The figures are {listed(_FIGURES, 20)}."
            )
        if not labelled and match[1] not in _WITHOUT_LABELS:
            raise ShakenError(
                f"{match[1]} needs labels. Without them, use {listed(_WITHOUT_LABELS)}."
            )
        if not paired and match[1] in _OF_A_PAIR:
            raise ShakenError(f"{match[1]} compares two models. Pass --baseline RUN.")
    return criteria


def failures(
    criteria: Sequence[str], clean_accuracy: float | None, results: Sequence[SettingResult]
) -> list[str]:
    """One line for each setting at which a criterion is met."""
    met = []
    for criterion in criteria:
        figure, comparison, limit = _CRITERION.findall(criterion)[0]
        values: dict[str, float | None]
        if figure in _OF_A_PAIR:
            continue
        if figure == "clean_accuracy":
            values = {"clean images": clean_accuracy}
        elif figure.startswith("psi"):
            values = {setting_name(result): result.psi[figure[4:-1] or "1"] for result in results}
        else:
            values = {setting_name(result): getattr(result, figure) for result in results}
        met += [
            f"{criterion}: it is {value:.4g} for {where}"
            for where, value in values.items()
            if value is not None and _COMPARISONS[comparison](value, float(limit))
        ]
    return met


def _failures_of_a_pair(
    criteria: Sequence[str], pair: PairedAudits, changed: float
) -> tuple[list[str], list[str]]:
    """The criteria that are met, and the drops over a limit that chance could explain."""
    met, lines, drops = [], [], []
    for criterion in criteria:
        figure, comparison, text = _CRITERION.findall(criterion)[0]
        limit, holds = float(text), _COMPARISONS[comparison]
        if figure == "changed" and holds(changed, limit):
            met.append(f"{criterion}: it is {changed:.4g} for clean images")
        if figure not in _DROPS:
            continue
        # Where the models share no setting, the clean images are all that can be guarded.
        levels: Sequence[NoiseLevel | None] = pair.fair_levels if figure == "accuracy_drop" else []
        for level in levels or [None]:
            lost, where = pair.lost(level), setting_name(level) if level else "clean images"
            line = f"{criterion}: it is {lost.value:.4g} for {where}"
            if comparison.startswith(">") and limit >= 0:
                drops.append(Drop(lost, limit))
                lines.append(line if holds(lost.value, limit) else None)
            elif holds(lost.value, limit):
                met.append(line)
    doubts: list[str] = []
    for over, sure in zip(lines, beyond_chance(drops), strict=True):
        if over is not None:
            (met if sure else doubts).append(over)
    return met, doubts


def against_baseline(baseline: Run, new: Run) -> AuditManifest:
    """The new run's manifest, with the comparison and what it fails."""
    pair, record = PairedAudits(baseline, new), new.manifest.record
    summary = pair.summary()
    met, doubts = _failures_of_a_pair(record.criteria, pair, summary.changes.share)
    if doubts:
        doubt = (
            f"Over the limit, but within chance: {'; '.join(doubts[:3])}. More images would tell."
        )
        summary = replace(summary, warnings=[*summary.warnings, doubt])
    return replace(new.manifest, record=replace(record, baseline=summary, baseline_failures=met))
