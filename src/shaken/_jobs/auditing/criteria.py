"""`--fail-if`: limits that a team's own CI can hold a model to."""

import operator
import re
from collections.abc import Sequence

from shaken._errors import ShakenError, listed
from shaken._report.words import setting_name
from shaken._stats.audit_summary import SettingResult
from shaken._stats.stability import LAMBDAS

_WITHOUT_LABELS = ("entropy", "flips", "invalid_votes")
_FIGURES = (
    *_WITHOUT_LABELS,
    "clean_accuracy",
    "accuracy",
    "pi",
    "psi",
    *(f"psi({w})" for w in LAMBDAS),
)
_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_CRITERION = re.compile(r"(.+?)([<>]=?)(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)")


def parse_criteria(given: str | Sequence[str] | None, labelled: bool) -> list[str]:
    texts = [given] if isinstance(given, str) else given or []
    criteria = [str(text).replace(" ", "").lower() for text in texts]
    for criterion in criteria:
        match = _CRITERION.fullmatch(criterion)
        if match is None or match[1] not in _FIGURES:
            raise ShakenError(
                "--fail-if takes a figure, < or > and a number, as in 'pi>0.05', not "
                f"{criterion!r}. "
                f"The figures are {listed(_FIGURES, 20)}."
            )
        if not labelled and match[1] not in _WITHOUT_LABELS:
            raise ShakenError(
                f"{match[1]} needs labels. Without them, use {listed(_WITHOUT_LABELS)}."
            )
    return criteria


def failures(
    criteria: Sequence[str], clean_accuracy: float | None, results: Sequence[SettingResult]
) -> list[str]:
    """One line for each setting at which a criterion is met."""
    met = []
    for criterion in criteria:
        figure, comparison, limit = _CRITERION.findall(criterion)[0]
        values: dict[str, float | None]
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
