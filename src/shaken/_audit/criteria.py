"""`--fail-if`: limits that a team's own CI can hold a model to."""

import operator
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shaken._audit.pairing import Pair
from shaken._audit.records import AuditedSetting, AuditRecord, Check, Doubt, setting_name
from shaken._audit.run import Run
from shaken._errors import ShakenError, listed
from shaken.stats.estimate import Estimate
from shaken.stats.paired import (
    FAILED,
    PASSED,
    UNDECIDED,
    WORSE,
    Loss,
    is_shown_within,
    outcomes,
    overall_verdict,
    sample_needed,
)
from shaken.stats.votes import LAMBDAS

_DROPS = ("accuracy_drop", "clean_accuracy_drop")
_OF_A_PAIR = (*_DROPS, "changed")
_WITHOUT_LABELS = ("entropy", "flips", "invalid_votes", "changed")
_SHARES = (*_OF_A_PAIR, "flips", "pi", "accuracy", "clean_accuracy")
_FIGURES = (*_SHARES, "entropy", "invalid_votes", "psi", *(f"psi({w})" for w in LAMBDAS))
_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_CRITERION = re.compile(r"(.+?)([<>]=?)(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)")


class _Criterion(NamedTuple):
    text: str
    figure: str
    comparison: str
    limit: float

    @classmethod
    def of(cls, text: str) -> "_Criterion":
        figure, comparison, limit = _CRITERION.findall(text)[0]
        return cls(text, figure, comparison, float(limit))

    @property
    def is_a_drop(self) -> bool:
        return self.figure in _DROPS and self.comparison[0] == ">" and self.limit >= 0


class _Measurement(NamedTuple):
    """A criterion's figure on the clean images, or at one setting."""

    criterion: _Criterion
    setting: AuditedSetting | None
    value: float
    share: Estimate | None = None  # the same, if it is a share of the images that chance can move

    @property
    def is_met(self) -> bool:
        # Rounded, since 0.9 − 0.88 is a little over 0.02.
        holds = _COMPARISONS[self.criterion.comparison]
        return bool(holds(round(self.value, 12), self.criterion.limit))

    @property
    def loss(self) -> Loss | None:
        """None where the measured value decides alone."""
        criterion, share, setting = self.criterion, self.share, self.setting
        is_accuracy = criterion.figure in ("accuracy", "clean_accuracy")
        is_a_guard = criterion.comparison[0] == ("<" if is_accuracy else ">")
        if share is None or not (criterion.is_a_drop or (is_a_guard and 0 < criterion.limit < 1)):
            return None
        return Loss(
            share.rest() if is_accuracy else share,
            1 - criterion.limit if is_accuracy else criterion.limit,
            self.is_met,
            criterion.is_a_drop,
            bool(setting and setting.sigma and setting.random and setting.weights_shaken),
        )

    def line(self, outcome: str) -> str:
        where = "clean images" if self.setting is None else setting_name(self.setting)
        undecided = "undecided; " if outcome == UNDECIDED else ""
        return f"{self.criterion.text}: {undecided}it is {self.value:.4g} for {where}"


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
        _require_a_guard(_Criterion.of(criterion))
    return criteria


def _require_a_guard(criterion: _Criterion) -> None:
    """A limit that is out of reach, or the wrong way round, would pass the worst of models."""
    text, figure, comparison, limit = criterion
    if figure in _DROPS and comparison[0] == "<" and limit > 0:
        raise ShakenError(
            f"--fail-if says what fails, so {text} would pass a bad model and fail a good one. "
            f"Write {figure}>{limit:g}."
        )
    ends = -1 if figure in (*_DROPS, "pi") else 0, 1
    if figure in _SHARES and not any(_COMPARISONS[comparison](end, limit) for end in ends):
        raise ShakenError(
            f"{text} could never be met, since {figure} is a share. Write 0.02 for 2%."
        )


def require_measurable(record: AuditRecord) -> None:
    """A criterion that nothing is measured for would pass any model."""
    figures = {_Criterion.of(text).figure for text in record.criteria}
    if "entropy" in figures and not any(setting.random for setting in record.settings):
        raise ShakenError(
            "These noises have no randomness, and so no entropy for --fail-if to test. Use flips "
            "instead, or add a random noise."
        )
    if (of_noise := figures & {"flips", "pi"}) and not any(each.sigma for each in record.settings):
        raise ShakenError(
            f"No noise shakes this model, so --fail-if has no {min(of_noise)} to test. Pass a "
            "--noise that does."
        )


def needs_labels(criteria: Sequence[str]) -> bool:
    return any(_Criterion.of(text).figure not in _WITHOUT_LABELS for text in criteria)


def _judged(
    measurements: Sequence[_Measurement], skipped: float
) -> tuple[list[_Measurement], list[Doubt]]:
    """Those that fail, and the doubts about those that neither fail nor pass."""
    losses = [each.loss for each in measurements]
    tested = iter(outcomes([loss for loss in losses if loss is not None]))
    failed, doubts = [], []
    for each, loss in zip(measurements, losses, strict=True):
        outcome = next(tested) if loss is not None else FAILED if each.is_met else PASSED
        if outcome == FAILED:
            failed.append(each)
        elif outcome == UNDECIDED and loss is not None:
            doubts.append(Doubt(each.line(outcome), *sample_needed(loss)))
        elif loss and needs_labels([each.criterion.text]) and not is_shown_within(loss, skipped):
            doubts.append(Doubt(each.line(UNDECIDED), for_skips=True))
    return failed, doubts


def _of_one_model(run: Run) -> Iterator[_Measurement]:
    for criterion in map(_Criterion.of, run.record.criteria):
        figure = criterion.figure
        if figure == "clean_accuracy":
            right = run.accuracy().merging(run.groups)
            yield _Measurement(criterion, None, right.value, right)
        elif figure in ("accuracy", "flips", "pi"):
            for at, setting in enumerate(run.settings):
                share = run.estimates(at)[figure].merging(run.groups)
                yield _Measurement(criterion, setting, share.value, share)
        elif figure not in _OF_A_PAIR:
            for setting, result in zip(run.settings, run.results, strict=True):
                is_psi = figure.startswith("psi")
                value = result.psi[figure[4:-1] or "1"] if is_psi else getattr(result, figure)
                if value is not None:
                    yield _Measurement(criterion, setting, value)
        if figure == "invalid_votes":
            yield _Measurement(criterion, None, run.invalid_answers)


def _of_a_pair(pair: Pair) -> Iterator[_Measurement]:
    criteria = list(map(_Criterion.of, pair.second.record.criteria))
    clean_has_its_own = any(each.figure == "clean_accuracy_drop" for each in criteria)
    for criterion in (each for each in criteria if each.figure in _OF_A_PAIR):
        settings: list[int | None] = [None]
        if criterion.figure == "accuracy_drop" and pair.guarded:
            settings = [*([] if clean_has_its_own else [None]), *pair.guarded]
        for at in settings:
            share = pair.changed() if criterion.figure == "changed" else pair.lost(at)
            setting = None if at is None else pair.first.settings[at]
            yield _Measurement(
                criterion, setting, share.value, None if pair.is_one_model else share
            )


def against_baseline(baseline: Run, new: Run) -> Run:
    """The new run, with the comparison and what it fails or leaves undecided."""
    pair = Pair(baseline, new)
    summary = pair.summary()
    failed, doubts = _judged(list(_of_a_pair(pair)), new.record.skipped)
    if summary.verdict is not None and any(each.criterion.is_a_drop for each in failed):
        # Under a strict limit, the check finds a drop that the verdict alone would overlook.
        summary = replace(summary, verdict=overall_verdict([summary.verdict, WORSE]))
    failures = [each.line(FAILED) for each in failed]
    return new.with_record(baseline=summary, baseline_failures=failures, baseline_doubts=doubts)


def check_of(run: Run) -> tuple[Check | None, list[str]]:
    """The outcome, and a line for each criterion and setting that keeps it from being a pass."""
    record = run.record
    if not record.criteria:
        return None, []
    failed, doubts = _judged(list(_of_one_model(run)), record.skipped)
    if failures := record.baseline_failures + [each.line(FAILED) for each in failed]:
        return Check(FAILED, record.criteria), failures
    if not (doubts := record.baseline_doubts + doubts):
        return Check(PASSED, record.criteria), []
    doubts.sort(key=lambda doubt: (doubt.images is not None, -(doubt.images or 0)))
    draws = max(doubt.draws or 0 for doubt in doubts) or None
    skipped = record.skipped if doubts[0].for_skips else None
    check = Check(UNDECIDED, record.criteria, doubts[0].images, draws, skipped)
    return check, [doubt.line for doubt in doubts]
