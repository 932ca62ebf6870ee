"""Two audits' votes on the images and settings that they share. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from shaken._ambiguity import settle
from shaken._arrays import Array
from shaken._audit.page.setting_names import noise_name
from shaken._audit.records import AuditManifest, AuditRecord, ComparisonSummary
from shaken._audit.stability import NO_ANSWER, PairedAccuracy, Votes, changes
from shaken._audit.summary import AuditedSetting, accuracy_at, as_figures
from shaken._errors import ShakenError, listed
from shaken._report.words import series
from shaken._store.identity import same_weights
from shaken._store.run_records import NoiseLevel
from shaken.stats.estimate import Estimate
from shaken.stats.paired import (
    CLEAR,
    MIXED,
    UNCLEAR,
    WORSE,
    overall_verdict,
    verdict_on,
)

_SAME_REACH = 0.05  # of the weights
Names = tuple[Array, Array]  # of each model's classes, and last of an invalid answer

_AUDIT_AGAIN = "audit the old model again on this data, and compare with that."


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


def require_none_lost(first: Run, second: Run) -> None:
    """Else a model would be spared the images that its preprocessing fails on."""
    if lost := [name for name in first.votes.ids if name in second.record.unreadable]:
        raise ShakenError(
            f"The second audit could not use {len(lost):,} of the first one's images: "
            f"{listed(lost, 3)}. Restore them, or {_AUDIT_AGAIN}"
        )


def verify_pixels(first: Run, second: Run) -> bool:
    """Refuse other pixels under the same names. False if too little was recorded to tell."""
    before, after = first.votes.hashes, second.votes.hashes
    if before is None or after is None:
        return _verify_all_pixels_at_once(first, second)
    # Another preprocessing changes one of an image's hashes, and saving it again the other.
    other = np.array(first.votes.ids)[(before != after).all(1)]
    if len(other):
        raise ShakenError(
            f"{len(other):,} images have other pixels in the two audits, under the same names: "
            f"{listed(other, 3)}. Use the same images for both, or {_AUDIT_AGAIN}"
        )
    return True


def _verify_all_pixels_at_once(first: Run, second: Run) -> bool:
    """By the one hash of all that a model saw and had an answer for."""

    def what_the_hash_depends_on(run: Run) -> tuple[object, ...]:
        identity, record = run.manifest.identity, run.record
        resizing = replace(identity.preprocessing, mean=None, std=None)
        return identity.data, identity.sampler, resizing, record.seed, list(record.unreadable)

    hashes = first.manifest.identity.pixels, second.manifest.identity.pixels
    if UNSET in hashes or first.votes.invalid_answers or second.votes.invalid_answers:
        return False
    if what_the_hash_depends_on(first) != what_the_hash_depends_on(second):
        return False
    if hashes[0] != hashes[1]:
        raise ShakenError(
            "The two audits have other pixels under the same names. Use the same images for both, "
            f"or {_AUDIT_AGAIN}"
        )
    return True


def shared_class_names(first: Run, second: Run) -> Names:
    """Names that mean the same for both models. Refuses other labels for the same images."""
    before, after = first.votes.labels, second.votes.labels
    ours, theirs = (np.array([*run.record.classes, NO_ANSWER], object) for run in (first, second))

    def relabelled(names: Names) -> Array:
        if before is None or after is None:
            return np.array([])
        return np.asarray(np.array(first.votes.ids)[names[0][before] != names[1][after]])

    readings = {"by their names": (ours, theirs)}
    numbers = [*map(str, range(len(ours) - 1)), NO_ANSWER]
    # An export often has only numbers for the classes that its original names.
    if len(ours) == len(theirs) and numbers in (list(ours), list(theirs)):
        named = theirs if list(ours) == numbers else ours
        readings["by their order"] = named, named
    ours, theirs = settle(
        "How do the two models' classes match?",
        readings,
        "Pass --classes for the model that only numbers them.",
        lambda names: not len(relabelled(names)),
        lambda names: set(names[0]) == set(names[1]),
        same=lambda one, other: all(map(np.array_equal, one, other)),
    )
    if before is not None and first.manifest.identity.data == second.manifest.identity.data:
        theirs = theirs.copy()
        theirs[after] = ours[before]  # the labels are the same, however each model spells them
    if len(other := relabelled((ours, theirs))):
        raise ShakenError(
            f"{len(other):,} images have other labels in the two audits: {listed(other, 3)}. Use "
            f"the same labels and --classes for both, or {_AUDIT_AGAIN}"
        )
    return ours, theirs


class PairedAudits:
    def __init__(self, first: Run, second: Run) -> None:
        require_none_lost(first, second)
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
        self._left_out = len(first.votes.ids) + len(second.votes.ids) - 2 * len(rows)
        self._groups = self.second.votes.related
        self._pixels_are_verified = verify_pixels(self.first, self.second)
        self._names = shared_class_names(self.first, self.second)
        self._require_the_same_noises()

    def _require_the_same_noises(self) -> None:
        for level in self.levels:
            if self.first.setting(level).key != self.second.setting(level).key:
                raise ShakenError(
                    f"The noise {level.noise} has other attributes in the two audits. Use the same "
                    "for both, or give each a name of its own."
                )

    @property
    def _runs(self) -> tuple[Run, Run]:
        return self.first, self.second

    @cached_property
    def is_one_model(self) -> bool:
        """Then nothing is left to chance, however few the images."""
        one, other = (run.manifest.identity for run in self._runs)
        before, after = self.first.votes, self.second.votes
        return (
            same_weights(one.weights, other.weights)
            and one.preprocessing == other.preprocessing
            and np.allclose(before.confidence, after.confidence, atol=1e-4)
            and not self.changed().value
            and not any(self.lost(level).terms.any() for level in self.guarded_levels)
        )

    @property
    def guarded_levels(self) -> list[NoiseLevel]:
        """Noise that reaches fewer weights of a quantised model would make it look the stabler."""

        def reach(run: Run, level: NoiseLevel) -> float:
            return run.setting(level).weights_shaken or 0

        return [
            level
            for level in self.levels
            if level.layers != "all"
            or abs(reach(self.first, level) - reach(self.second, level)) <= _SAME_REACH
        ]

    def _depends_on_the_size(self, level: NoiseLevel) -> bool:
        sizes = {run.manifest.identity.preprocessing.size for run in self._runs}
        return len(sizes) > 1 and "in pixels" in (self.first.setting(level).meaning or "")

    def lost(self, level: NoiseLevel | None) -> Estimate:
        return self.first.accuracy(level).minus(self.second.accuracy(level)).merging(self._groups)

    def changed(self) -> Estimate:
        before, after = self._answers()
        return Estimate.fixed(before != after).merging(self._groups)

    def _answers(self) -> tuple[Array, Array]:
        return self._names[0][self.first.votes.clean], self._names[1][self.second.votes.clean]

    def summary(self) -> ComparisonSummary:
        results = []
        for level in self.levels:
            old, new = self.first.estimates(level), self.second.estimates(level)
            differences = {name: new[name].minus(old[name]) for name in old if name in new}
            results.append(as_figures(level, differences, self._groups, cautious=False))
        leading, by_noise = self._accuracies() if self.labelled else ([], [])
        verdicts = [row.verdict for row in leading]
        # A gain under one noise doesn't make a model better that may be worse as a whole.
        if UNCLEAR not in verdicts or any(row.verdict in (WORSE, MIXED) for row in by_noise):
            verdicts += [row.verdict for row in by_noise if row.verdict in CLEAR]
        gain = self._gain([None]) if leading else None
        labels = self._names[0][self.first.votes.labels] if self.labelled else None
        return ComparisonSummary(
            models=[run.record.model for run in self._runs],
            images=len(self.first.votes.ids),
            verdict=overall_verdict(verdicts) if leading else None,
            clean_accuracy=None if gain is None else gain.value,
            clean_accuracy_interval=None if gain is None else gain.interval(),
            accuracies=leading + by_noise,
            changes=changes(self.first.votes.ids, *self._answers(), labels),
            results=results,
            warnings=self._cautions(),
        )

    def _gain(self, *noises: Sequence[NoiseLevel | None]) -> Estimate:
        old, new = (run.mean_accuracy(noises) for run in self._runs)
        return new.minus(old).merging(self._groups)

    def _accuracies(self) -> tuple[list[PairedAccuracy], list[PairedAccuracy]]:
        """Clean and under all noises; and under each, which counts only where it is clear."""
        noises: dict[str, list[NoiseLevel]] = {}
        for level in self.guarded_levels:
            if level.sigma and not self._depends_on_the_size(level):
                noises.setdefault(noise_name(level), []).append(level)
        # The noises and their single strengths are many, so they share one 5%.
        chance = 0.05 / max(len(noises) + sum(map(len, noises.values())), 1)

        def under(title: str, groups: Sequence[Sequence[NoiseLevel | None]]) -> PairedAccuracy:
            old, new = (run.mean_accuracy(groups).value for run in self._runs)
            gain, is_leading = self._gain(*groups), title not in noises or len(noises) == 1
            verdicts = [verdict_on(gain) if is_leading else verdict_on(gain, chance)]
            # A loss at one strength must not hide in the mean.
            strengths = (verdict_on(self._gain([at]), chance) for at in noises.get(title, ()))
            verdicts += [verdict for verdict in strengths if verdict == WORSE]
            interval = gain.interval(cautious=True)
            return PairedAccuracy(title, old, new, gain.value, interval, overall_verdict(verdicts))

        clean = under("clean", [[None]])
        by_noise = [under(name, [levels]) for name, levels in noises.items()]
        if len(by_noise) < 2:
            return [clean, *by_noise], []
        only_harms = all(self.first.setting(levels[0]).meaning for levels in noises.values())
        overall = under("all harms" if only_harms else "all noises", list(noises.values()))
        return [clean, overall], by_noise

    def _cautions(self) -> list[str]:
        one, other = self.first.manifest, self.second.manifest
        found = []
        if self._left_out:
            found.append(
                f"The runs differ in their data. {self._left_out:,} images that are in only one of "
                "them are not compared."
            )
        if not self._pixels_are_verified:
            found.append(
                "One audit did not record its images' pixels, so they are matched by their names "
                "alone. Run it again to have them checked."
            )
        if self.first.places.keys() != self.second.places.keys():
            found.append(
                "The runs differ in their noises, σ or layers. Only shared ones are compared."
            )
        if unfair := {level.noise for level in set(self.levels) - set(self.guarded_levels)}:
            found.append(
                f"The models differ in the share of weights that {series(sorted(unfair))} reaches, "
                "so it counts for neither the verdict nor --fail-if."
            )
        if sized := {level.noise for level in self.levels if self._depends_on_the_size(level)}:
            found.append(
                f"The models differ in their input size, so the smaller one suffers more from "
                f"{series(sorted(sized))}. That doesn't enter the verdict, but --fail-if tests it."
            )
        if one.record.seed != other.record.seed:
            found.append(
                "The runs differ in their seed, so their draws differ and intervals are wider."
            )
        if one.record.precision.dtype != other.record.precision.dtype:
            found.append("The runs differ in their precision: one is fp32 and one bf16.")
        return found
