"""What `audit` returns, and its folder. No torch."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
from msgspec.structs import asdict

from shaken._arrays import Array
from shaken._audit.criteria import check_of
from shaken._audit.pairing import Pair
from shaken._audit.records import (
    AuditManifest,
    AuditRecord,
    AuditSummary,
    ClassFigures,
    ComparisonSummary,
    Intervals,
    SettingResult,
    setting_name,
)
from shaken._audit.report import audit_page, comparison_page
from shaken._audit.run import Run, best_sigmas, corruptions, fragility, stored_run
from shaken._errors import ShakenError, warn
from shaken._report.page import Page
from shaken._report.result import Result, Stored, contents_of, page_of, report_of
from shaken._report.text import to_markdown
from shaken._store.contents import SUMMARY, Contents, read_contents
from shaken._store.files import Location, as_dict
from shaken._store.identity import Preprocessing
from shaken._store.output import replacing_own
from shaken.stats.bounds import wilson
from shaken.stats.selective import auroc


def summary_of(run: Run) -> AuditSummary:
    record, (check, failures) = run.record, check_of(run)
    accuracy = interval = area = None
    if run.labels is not None:
        right = run.clean == run.labels
        accuracy, area = float(right.mean()), auroc(run.confidence, right)
        exact = wilson(int(right.sum()), len(right))
        interval = exact if run.groups is None else run.interval(run.accuracy())
    return AuditSummary(
        model=record.model,
        data=record.data,
        draws=record.draws,
        seed=record.seed,
        precision=record.precision,
        dtype=record.precision.dtype,
        fast_paths=record.fast_paths,
        images=len(run.ids),
        unreadable=record.unreadable,
        clean_accuracy=accuracy,
        max_softmax_auroc=area,
        results=run.results,
        best_sigma=best_sigmas(run.results),
        fragility=fragility(run.results) if record.layers == "each" else [],
        failures=failures,
        clean_accuracy_interval=interval,
        corruptions=corruptions(run),
        within=record.within,
        comparison=record.baseline,
        check=check,
        invalid_answers=run.invalid_answers,
        copies=run.copies,
        training_images=record.training_images,
    )


class SettingFigures(dict[str, Any]):
    """One setting's figures, as attributes and as the dictionary that `--json` prints."""

    noise: str
    sigma: float
    layers: str | None
    accuracy: float | None
    pi: float | None
    psi: dict[str, float | None]  # by λ
    correlation: float | None
    entropy: float | None
    flips: float
    certainty: float
    intervals: Intervals
    classes: list[ClassFigures]
    fallback_classes: list[str]
    invalid_votes: int
    weights_shaken: float | None

    def __init__(self, result: SettingResult) -> None:
        super().__init__(as_dict(result))
        vars(self).update(asdict(result))


class Audit(Stored[AuditManifest]):
    """The result of `shaken.audit`. Its table has one row for each image and setting."""

    def __init__(self, contents: Contents[AuditManifest], run: Run | None = None) -> None:
        super().__init__(contents)
        self._run = run or stored_run(contents.manifest, contents.table)

    def __getstate__(self) -> dict[str, object]:
        # The user's own noises may not be picklable.
        return vars(self) | {"_run": dataclasses.replace(self._run, noises=())}

    @cached_property
    def _summary(self) -> AuditSummary:
        return summary_of(self._run)

    @property
    def classes(self) -> list[str]:
        """The names of the numbers in `votes`."""
        return list(self._run.record.classes)

    @property
    def clean_accuracy(self) -> float | None:
        """The accuracy without noise, or None without labels."""
        return self._summary.clean_accuracy

    @property
    def results(self) -> list[SettingFigures]:
        """The figures for each noise, σ and choice of layers, as `result.pi` or `result["pi"]`."""
        return list(map(SettingFigures, self._run.results))

    @property
    def votes(self) -> Array:
        """(settings, images, draws), in the order of `results`. An invalid vote is -1."""
        return self._run.votes.copy()

    @property
    def outcome(self) -> str | None:
        """Of the check, if there are `fail_if` criteria: "passed", "failed" or "undecided"."""
        return None if self._summary.check is None else self._summary.check.outcome

    @property
    def failures(self) -> list[str]:
        """The `fail_if` criteria that were met or, if none was, those that are undecided."""
        return list(self._summary.failures)

    @property
    def _preprocessing(self) -> Preprocessing | None:
        return self._contents.manifest.identity.preprocessing

    def _page(self) -> Page:
        return audit_page(self._run, self._summary, self._contents.pictures)

    def _written_to(self, claimed: Path | None) -> Self:
        write_audit(self, claimed)
        return self

    def _may_replace(self, earlier: AuditManifest, folder: Path) -> None:
        if earlier.record.precision.dtype != self._run.record.precision.dtype:
            raise ShakenError(f"{folder} holds work in another precision. Name a new folder.")
        refuse_to_shrink(earlier.record, self._run.record, folder)


def open_audit(given: Audit | Location) -> Audit:
    return given if isinstance(given, Audit) else Audit(read_contents(Path(given), AuditManifest))


def run_of(audit: Audit) -> Run:
    return audit._run  # noqa: SLF001


def write_audit(audit: Audit, claimed: Path | None) -> None:
    if claimed is None:
        return
    page, record = page_of(audit), run_of(audit).record
    contents_of(audit).write(claimed, report_of(claimed, page))
    if record.baseline or record.criteria or (claimed / SUMMARY).exists():
        with replacing_own(claimed / SUMMARY, None) as scratch:
            scratch.write_bytes(to_markdown(page).encode())


def refuse_to_shrink(earlier: AuditRecord, record: AuditRecord, folder: Path | None) -> None:
    """A finished audit may grow by more settings or draws. Anything else would lose results."""
    lost = []
    for old in earlier.settings:
        if not any(map(old.is_same_as, record.settings)):
            namesake = setting_name(old) in map(setting_name, record.settings)
            lost.append(f"another {setting_name(old)}" if namesake else setting_name(old))
    if earlier.draws > record.draws:
        lost.append(f"{earlier.draws} draws")
    if lost:
        raise ShakenError(
            f"{folder} holds an audit with {'; '.join(lost[:4])}, which this one lacks. "
            "Ask for those too, and only what is new is computed; or name a new folder."
        )


class Comparison(Result):
    """Each figure of the second audit minus the first's, with a 95% interval."""

    def __init__(self, first: Audit, second: Audit, letters: Sequence[str] = "AB") -> None:
        self._audits, self._letters = (first, second), letters
        self._differences = Pair(run_of(first), run_of(second)).summary()
        for caution in self._differences.warnings:
            warn(caution)

    @property
    def _summary(self) -> ComparisonSummary:
        return self._differences

    @property
    def verdict(self) -> str | None:
        """On the second model: "better", "worse", "mixed", "same" or "too few images to tell"."""
        return self._differences.verdict

    def to_arrow(self) -> pa.Table:
        """A row of differences for each shared setting."""
        return pa.Table.from_pylist(self.to_dict()["results"])

    def _page(self) -> Page:
        first, second = self._audits
        pictures = contents_of(first).pictures | contents_of(second).pictures
        audits = summary_of(run_of(first)), summary_of(run_of(second))
        return comparison_page(self._differences, audits, pictures, self._letters)


def compare(first: Audit | Location, second: Audit | Location) -> Comparison:
    """`second` minus `first`, on the images and settings that they share.

    Pairing images and draws cancels most of the noise. `audit(..., like=first)` makes a full pair.

    Args:
        first: An audit or its folder, usually of the older model.
        second: Another. The verdict is on its model.
    """
    return Comparison(open_audit(first), open_audit(second))
