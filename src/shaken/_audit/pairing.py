"""Two audits' votes on the images and settings that they share. No torch."""

from dataclasses import dataclass

import numpy as np

from shaken._audit.harm_summary import accuracy_at
from shaken._audit.page.setting_names import noise_name
from shaken._audit.paired_tests import (
    Changes,
    PairedAccuracy,
    changes,
    overall_verdict,
    paired_accuracy,
)
from shaken._audit.records import AuditManifest, ComparisonSummary
from shaken._audit.stability import Votes, estimates
from shaken._audit.summary import AuditedSetting, as_figures
from shaken._errors import ShakenError
from shaken._page.words import series
from shaken._stats import Array
from shaken._stats.estimate import Estimate
from shaken._store.run_records import NoiseLevel

_SAME_REACH = 0.05  # of the weights


@dataclass(frozen=True)
class Run:
    manifest: AuditManifest
    votes: Votes

    @property
    def places(self) -> dict[NoiseLevel, int]:
        return {
            NoiseLevel(noise=setting.noise, sigma=setting.sigma, layers=setting.layers): at
            for at, setting in enumerate(self.manifest.record.settings)
        }

    def setting(self, level: NoiseLevel) -> AuditedSetting:
        return self.manifest.record.settings[self.places[level]]

    def accuracy(self, level: NoiseLevel | None) -> Estimate:
        if level is None:
            return Estimate.fixed(self.votes.clean == self.votes.labels)
        return accuracy_at(self.votes, self.places[level], self.setting(level))

    def estimates(self, level: NoiseLevel) -> dict[str, Estimate]:
        found, random = self.votes, self.setting(level).random
        return estimates(found.votes[self.places[level]], found.clean, found.labels, random)


class PairedAudits:
    def __init__(self, first: Run, second: Run) -> None:
        _, rows, other_rows = np.intersect1d(first.votes.ids, second.votes.ids, return_indices=True)
        if not len(rows):
            raise ShakenError(
                "The audits share no images. Run the second again on the same data, with --like "
                "the first."
            )
        self.first = Run(first.manifest, first.votes.take(rows))
        self.second = Run(second.manifest, second.votes.take(other_rows))
        self.levels = [level for level in first.places if level in second.places]
        self.labelled = first.votes.labels is not None and second.votes.labels is not None
        draws = first.manifest.record.draws, second.manifest.record.draws
        if draws[0] != draws[1] and any(first.setting(level).random for level in self.levels):
            raise ShakenError(
                f"The audits have {draws[0]} and {draws[1]} draws, and entropy grows with the "
                "draws. Run the second again with --like the first."
            )

    @property
    def fair_levels(self) -> list[NoiseLevel]:
        """Noise that reaches fewer weights of a quantised model would make it look the stabler."""

        def reach(run: Run, level: NoiseLevel) -> float:
            return run.setting(level).weights_shaken or 0

        return [
            level
            for level in self.levels
            if level.layers != "all"
            or abs(reach(self.first, level) - reach(self.second, level)) <= _SAME_REACH
        ]

    def lost(self, level: NoiseLevel | None) -> Estimate:
        return self.first.accuracy(level).minus(self.second.accuracy(level))

    def summary(self) -> ComparisonSummary:
        results = []
        for level in self.levels:
            old, new = self.first.estimates(level), self.second.estimates(level)
            differences = {name: new[name].minus(old[name]) for name in old if name in new}
            results.append(as_figures(level, differences, cautious=False))
        leading, by_noise = self._accuracies() if self.labelled else ([], [])
        gain = self.second.accuracy(None).minus(self.first.accuracy(None)) if leading else None
        return ComparisonSummary(
            models=[run.manifest.record.model for run in (self.first, self.second)],
            images=len(self.first.votes.ids),
            verdict=overall_verdict(leading) if leading else None,
            clean_accuracy=None if gain is None else gain.value,
            clean_accuracy_interval=None if gain is None else gain.interval(),
            accuracies=leading + by_noise,
            changes=self._changes(),
            results=results,
            warnings=self._cautions(),
        )

    def _accuracies(self) -> tuple[list[PairedAccuracy], list[PairedAccuracy]]:
        """Those that give the verdict, and the others."""
        noises: dict[str, list[NoiseLevel]] = {}
        for level in self.fair_levels:
            if level.sigma:
                noises.setdefault(noise_name(level), []).append(level)

        def under(title: str, names: list[str]) -> PairedAccuracy:
            first, second = (
                Estimate.average(
                    [Estimate.average(list(map(run.accuracy, noises[name]))) for name in names]
                )
                for run in (self.first, self.second)
            )
            return paired_accuracy(title, first, second)

        clean = paired_accuracy("clean", self.first.accuracy(None), self.second.accuracy(None))
        by_noise = [under(name, [name]) for name in noises]
        if len(by_noise) < 2:
            return [clean, *by_noise], []
        harms = [name for name, own in noises.items() if self.first.setting(own[0]).meaning]
        overall = under("all harms", harms) if harms else under("all noises", list(noises))
        return [clean, overall], by_noise

    def _names(self) -> tuple[Array, Array]:
        """An export often has only numbers for the classes that its original names."""
        ours, theirs = (run.manifest.record.classes for run in (self.first, self.second))
        numbers = [str(at) for at in range(len(ours))]
        if len(ours) == len(theirs) and numbers in (ours, theirs):
            ours = theirs = theirs if ours == numbers else ours
        return np.array(ours), np.array(theirs)

    def _changes(self) -> Changes:
        before, after, (ours, theirs) = self.first.votes, self.second.votes, self._names()
        labels = ours[before.labels] if self.labelled else None
        return changes(before.ids, ours[before.clean], theirs[after.clean], labels)

    def _cautions(self) -> list[str]:
        one, other = self.first.manifest, self.second.manifest
        found = []
        if (one.identity.data, one.record.data) != (other.identity.data, other.record.data):
            found.append(
                "The runs differ in their data. Only images with the same name are compared."
            )
        if self.first.places.keys() != self.second.places.keys():
            found.append(
                "The runs differ in their noises, σ or layers. Only shared ones are compared."
            )
        for level in self.levels:
            if self.first.setting(level).key != self.second.setting(level).key:
                found.append(f"The runs differ in what their noise {level.noise} does.")
                break
        if unfair := {level.noise for level in set(self.levels) - set(self.fair_levels)}:
            found.append(
                f"The models differ in the share of weights that {series(sorted(unfair))} reaches, "
                "so it counts for neither the verdict nor --fail-if."
            )
        in_pixels = any("pixels" in (self.first.setting(at).meaning or "") for at in self.levels)
        if in_pixels and one.identity.preprocessing.size != other.identity.preprocessing.size:
            found.append(
                "The models differ in their input size, so a blur of so many pixels harms the "
                "smaller one more."
            )
        if one.record.seed != other.record.seed:
            found.append(
                "The runs differ in their seed, so their draws differ and intervals are wider."
            )
        if one.record.precision.dtype != other.record.precision.dtype:
            found.append("The runs differ in their precision: one is fp32 and one bf16.")
        return found
