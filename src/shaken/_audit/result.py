"""An audit's votes, and the figures that follow from them. No torch."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from shaken._arrays import Array
from shaken._audit.criteria import check_of
from shaken._audit.page.audit import audit_page
from shaken._audit.page.gallery import GalleryRows, choose_shown
from shaken._audit.page.setting_names import setting_name
from shaken._audit.pairing import Run
from shaken._audit.records import AuditManifest, AuditRecord, AuditSummary, table_votes
from shaken._audit.stability import Votes
from shaken._audit.summary import best_sigmas, fragility, harm_summary, summarise
from shaken._errors import ShakenError
from shaken._report.page import Page
from shaken._report.result import Stored
from shaken._store.contents import SUMMARY, Contents, read_contents
from shaken._store.files import Json, Location, as_dict
from shaken._store.identity import Preprocessing
from shaken._store.output import replacing_own
from shaken.stats.bounds import wilson
from shaken.stats.selective import auroc

if TYPE_CHECKING:
    from shaken._engine.noise.kinds import Noise


class Measured:
    """All that follows from an audit's votes."""

    def __init__(self, record: AuditRecord, votes: Votes) -> None:
        each = [
            summarise(setting, votes, at, record.classes)
            for at, setting in enumerate(record.settings)
        ]
        results = [result for result, _ in each]
        right = None if votes.labels is None else votes.clean == votes.labels
        clean_accuracy = None if right is None else float(right.mean())
        interval = None if right is None else wilson(int(right.sum()), len(right))
        if right is not None and votes.related is not None:
            interval = votes.clean_accuracy().merging(votes.related).interval(cautious=True)
        check, failures = check_of(record, votes, results)
        self.votes = votes
        self.images = [images for _, images in each]
        self.summary = AuditSummary(
            model=record.model,
            data=record.data,
            draws=record.draws,
            seed=record.seed,
            precision=record.precision,
            dtype=record.precision.dtype,
            fast_paths=record.fast_paths,
            images=len(votes.ids),
            unreadable=record.unreadable,
            clean_accuracy=clean_accuracy,
            max_softmax_auroc=None if right is None else auroc(votes.confidence, right),
            results=results,
            best_sigma=best_sigmas(results),
            fragility=fragility(results) if record.layers == "each" else [],
            failures=failures,
            clean_accuracy_interval=interval,
            harms=harm_summary(record.settings, votes, record.classes),
            within=record.within,
            comparison=record.baseline,
            check=check,
            invalid_answers=votes.invalid_answers,
            copies=0 if votes.related is None else len(votes.ids) - 1 - int(votes.related.max()),
        )

    @cached_property
    def shown(self) -> GalleryRows:
        return choose_shown(self.summary.results, self.votes, self.images)


class Audit(Stored[AuditManifest]):
    """The result of `shaken.audit`. Its table has one row for each image and setting."""

    def __init__(
        self,
        contents: Contents[AuditManifest],
        measured: Measured | None = None,
        noises: "Sequence[Noise]" = (),
    ) -> None:
        super().__init__(contents)
        self._noises = noises  # for `like`. A folder can't hold the user's own.
        self._record = contents.manifest.record
        self._measured = measured or Measured(
            self._record, table_votes(self._record, contents.table)
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_noises": ()}  # which may not be picklable

    @property
    def _summary(self) -> AuditSummary:
        return self._measured.summary

    @property
    def classes(self) -> list[str]:
        """The names of the numbers in `votes`."""
        return list(self._record.classes)

    @property
    def clean_accuracy(self) -> float | None:
        return self._summary.clean_accuracy

    @property
    def results(self) -> list[Json]:
        """The figures for each noise, σ and choice of layers."""
        return [as_dict(result) for result in self._summary.results]

    @property
    def votes(self) -> Array:
        """(settings, images, draws), in the order of `results`. An invalid vote is -1."""
        return np.stack(self._measured.votes.votes)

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
        found, pictures = self._measured, self._contents.pictures
        return audit_page(
            found.summary, self.classes, found.votes, found.images, found.shown, pictures
        )

    def _written_to(self, claimed: Path | None) -> Self:
        super()._written_to(claimed)
        guards = self._record.baseline or self._record.criteria
        if claimed is not None and (guards or (claimed / SUMMARY).exists()):
            with replacing_own(claimed / SUMMARY, None) as scratch:
                scratch.write_bytes(self.to_markdown().encode())
        return self

    def _may_replace(self, earlier: AuditManifest, folder: Path) -> None:
        if earlier.record.precision.dtype != self._record.precision.dtype:
            raise ShakenError(f"{folder} holds work in another precision. Name a new folder.")
        refuse_to_shrink(earlier.record, self._record, str(folder))


def open_audit(given: Audit | Location) -> Audit:
    return given if isinstance(given, Audit) else Audit(read_contents(Path(given), AuditManifest))


def run_of(audit: Audit) -> Run:
    return Run(audit._contents.manifest, table_votes(audit._record, audit._contents.table))


def refuse_to_shrink(earlier: AuditRecord, record: AuditRecord, folder: str) -> None:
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
