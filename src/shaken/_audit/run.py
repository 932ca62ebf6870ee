"""One audit's votes, looked up by their noise and σ. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from shaken._audit.harm_summary import accuracy_at
from shaken._audit.records import AuditManifest, AuditRecord
from shaken._audit.stability import Votes
from shaken._audit.summary import AuditedSetting
from shaken._store.run_records import NoiseLevel
from shaken.stats.estimate import Estimate


@dataclass(frozen=True)
class Run:
    manifest: AuditManifest
    votes: Votes

    @property
    def record(self) -> AuditRecord:
        return self.manifest.record

    @cached_property
    def places(self) -> dict[NoiseLevel, int]:
        return {
            NoiseLevel(noise=setting.noise, sigma=setting.sigma, layers=setting.layers): at
            for at, setting in enumerate(self.manifest.record.settings)
        }

    def setting(self, level: NoiseLevel) -> AuditedSetting:
        return self.manifest.record.settings[self.places[level]]

    def accuracy(self, level: NoiseLevel | None) -> Estimate:
        if level is None:
            return self.votes.clean_accuracy()
        return accuracy_at(self.votes, self.places[level], self.setting(level))

    def mean_accuracy(self, noises: Sequence[Sequence[NoiseLevel | None]]) -> Estimate:
        """Each noise weighs the same, however many strengths it has."""
        return Estimate.average([Estimate.average(list(map(self.accuracy, own))) for own in noises])

    def estimates(self, level: NoiseLevel) -> dict[str, Estimate]:
        return self.votes.estimates(self.places[level], self.setting(level).random)
