"""Two audits' votes on the images and settings that they share. No torch."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from shaken._arrays import Array
from shaken._audit.records import (
    ChangedAnswer,
    Changes,
    ClassChanges,
    ComparisonSummary,
    PairedAccuracy,
    noise_name,
)
from shaken._audit.run import Run, as_figures
from shaken._errors import ShakenError, listed, settle
from shaken._report.words import series
from shaken._store.identity import same_weights
from shaken.stats.estimate import Estimate
from shaken.stats.paired import CLEAR, MIXED, UNCLEAR, WORSE, overall_verdict, verdict_on

_SAME_REACH = 0.05  # of the weights
_EXAMPLES = 48  # of each kind of change
_AUDIT_AGAIN = "audit the old model again on this data, and compare with that."


def flattered(model: str) -> str:
    return (
        f"{model} was trained on all or nearly all of these images, so the figures flatter it. "
        "Audit it on other images, or train again with --hold-out 0.3."
    )


def _shared(first: Run, second: Run) -> tuple[Run, Run]:
    """Both, with the same images and settings in the same order."""
    # Else a model would be spared the images that its preprocessing fails on.
    if lost := [name for name in first.ids if name in second.record.unreadable]:
        raise ShakenError(
            f"The second audit could not use {len(lost):,} of the first one's images: "
            f"{listed(lost, 3)}. Restore them, or {_AUDIT_AGAIN}"
        )
    _, rows, other_rows = np.intersect1d(first.ids, second.ids, return_indices=True)
    if not len(rows):
        raise ShakenError(
            "The audits share no images. Run the second again on the same data, with --like the "
            "first."
        )
    ours, theirs = ([(s.noise, s.sigma, s.layers) for s in run.settings] for run in (first, second))
    both = [setting for setting in ours if setting in theirs]
    first = first.take(list(map(ours.index, both)), rows)
    second = second.take(list(map(theirs.index, both)), other_rows)
    for one, other in zip(first.settings, second.settings, strict=True):
        if one.random and first.record.draws != second.record.draws:
            raise ShakenError(
                f"The audits have {first.record.draws} and {second.record.draws} draws, and "
                "entropy grows with the draws. Run the second again with --like the first."
            )
        if one.key != other.key:
            raise ShakenError(
                f"The noise {one.noise} has other attributes in the two audits. Use the same for "
                "both, or give each a name of its own."
            )
    return first, second


def _verify_pixels(first: Run, second: Run) -> bool:
    """Refuse other pixels under the same names. False if too little was recorded to tell."""
    way_out = f"Use the same images for both, or {_AUDIT_AGAIN}"
    if first.hashes is not None and second.hashes is not None:
        # Another preprocessing changes one of an image's hashes, and saving it again the other.
        if len(other := np.array(first.ids)[(first.hashes != second.hashes).all(1)]):
            raise ShakenError(
                f"{len(other):,} images have other pixels in the two audits, under the same names: "
                f"{listed(other, 3)}. {way_out}"
            )
        return True

    # That leaves the one hash of all that a model saw and had an answer for.
    def what_it_depends_on(run: Run) -> tuple[object, ...]:
        identity, record = run.manifest.identity, run.record
        resizing = replace(identity.preprocessing, mean=None, std=None)
        return identity.data, identity.sampler, resizing, record.seed, list(record.unreadable)

    hashes = first.manifest.identity.pixels, second.manifest.identity.pixels
    if UNSET in hashes or first.invalid_answers or second.invalid_answers:
        return False
    is_comparable = what_it_depends_on(first) == what_it_depends_on(second)
    if is_comparable and hashes[0] != hashes[1]:
        raise ShakenError(f"The two audits have other pixels under the same names. {way_out}")
    return is_comparable


def _shared_names(first: Run, second: Run) -> tuple[Array, Array]:
    """Class names that mean the same for both models. Refuses other labels for the same images."""
    before, after, ours, theirs = first.labels, second.labels, first.names, second.names

    def relabelled(names: tuple[Array, Array]) -> Array:
        if before is None or after is None:
            return np.array([])
        return np.asarray(np.array(first.ids)[names[0][before] != names[1][after]])

    readings = {"by their names": (ours, theirs)}
    numbers = list(map(str, range(len(first.record.classes))))
    # An export often has only numbers for the classes that its original names.
    if len(ours) == len(theirs) and numbers in (first.record.classes, second.record.classes):
        named = theirs if first.record.classes == numbers else ours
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


def shared_out(rows: Array, classes: Array, claims: Array) -> Array:
    """The rows in an order in which the `classes` take turns, each as often as it `claims`."""
    own = classes[rows]
    by_class, turns = np.argsort(own, kind="stable"), np.empty(len(rows))
    turns[by_class] = 1 + np.arange(len(rows)) - np.searchsorted(own[by_class], own[by_class])
    return np.asarray(rows[np.argsort(turns / claims[own].clip(0.5), kind="stable")])


class Pair:
    """A setting is its place among the shared ones, and None stands for the clean images."""

    def __init__(self, first: Run, second: Run) -> None:
        self._whole = first, second
        self._runs = self.first, self.second = _shared(first, second)
        self._pixels_are_verified = _verify_pixels(*self._runs)
        ours, theirs = _shared_names(*self._runs)
        self._answers = ours[self.first.clean], theirs[self.second.clean]
        is_labelled = first.labels is not None and second.labels is not None
        self._labels = ours[self.first.labels] if is_labelled else None
        settings = list(enumerate(zip(self.first.settings, self.second.settings, strict=True)))
        # Noise that reaches fewer weights of a quantised model would make it look the stabler.
        self.guarded = [
            at
            for at, (one, other) in settings
            if one.layers != "all"
            or abs((one.weights_shaken or 0) - (other.weights_shaken or 0)) <= _SAME_REACH
        ]
        sizes = {run.manifest.identity.preprocessing.size for run in self._runs}
        self._depend_on_the_size = [
            at for at, (one, _) in settings if len(sizes) > 1 and "in pixels" in (one.meaning or "")
        ]

    @cached_property
    def is_one_model(self) -> bool:
        """Then nothing is left to chance, however few the images."""
        one, other = (run.manifest.identity for run in self._runs)
        return (
            same_weights(one.weights, other.weights)
            and one.preprocessing == other.preprocessing
            and np.allclose(self.first.confidence, self.second.confidence, atol=1e-4)
            and not self.changed().value
            and not any(self.lost(at).terms.any() for at in self.guarded)
        )

    def lost(self, setting: int | None) -> Estimate:
        old, new = (run.accuracy(setting) for run in self._runs)
        return old.minus(new).merging(self.second.groups)

    def changed(self) -> Estimate:
        return Estimate.fixed(self._answers[0] != self._answers[1]).merging(self.second.groups)

    def summary(self) -> ComparisonSummary:
        results = []
        for at, setting in enumerate(self.first.settings):
            old, new = self.first.estimates(at), self.second.estimates(at)
            differences = {name: new[name].minus(old[name]) for name in old if name in new}
            results.append(as_figures(setting, differences, self.second.groups, cautious=False))
        leading, by_noise = ([], []) if self._labels is None else self._accuracies()
        verdicts = [row.verdict for row in leading]
        # A gain under one noise doesn't make a model better that may be worse as a whole.
        if UNCLEAR not in verdicts or any(row.verdict in (WORSE, MIXED) for row in by_noise):
            verdicts += [row.verdict for row in by_noise if row.verdict in CLEAR]
        gain = self._gain([None]) if leading else None
        return ComparisonSummary(
            models=[run.record.model for run in self._runs],
            images=len(self.first.ids),
            verdict=overall_verdict(verdicts) if leading else None,
            clean_accuracy=None if gain is None else gain.value,
            clean_accuracy_interval=None if gain is None else gain.interval(),
            accuracies=leading + by_noise,
            changes=self._changes(),
            results=results,
            warnings=self._cautions(),
        )

    def _gain(self, *noises: Sequence[int | None]) -> Estimate:
        old, new = (run.mean_accuracy(noises) for run in self._runs)
        return new.minus(old).merging(self.second.groups)

    def _accuracies(self) -> tuple[list[PairedAccuracy], list[PairedAccuracy]]:
        """Clean and under all noises; and under each, which counts only where it is clear."""
        settings, noises = self.first.settings, dict[str, list[int]]()
        for at in self.guarded:
            if settings[at].sigma and at not in self._depend_on_the_size:
                noises.setdefault(noise_name(settings[at]), []).append(at)
        # The noises and their single strengths are many, so they share one 5%.
        chance = 0.05 / max(len(noises) + sum(map(len, noises.values())), 1)

        def under(title: str, *groups: Sequence[int | None]) -> PairedAccuracy:
            old, new = (run.mean_accuracy(groups).value for run in self._runs)
            gain, is_leading = self._gain(*groups), title not in noises or len(noises) == 1
            verdicts = [verdict_on(gain) if is_leading else verdict_on(gain, chance)]
            # A loss at one strength must not hide in the mean.
            strengths = (verdict_on(self._gain([at]), chance) for at in noises.get(title, ()))
            verdicts += [verdict for verdict in strengths if verdict == WORSE]
            interval = gain.interval(cautious=True)
            return PairedAccuracy(title, old, new, gain.value, interval, overall_verdict(verdicts))

        clean, by_noise = under("clean", [None]), [under(*each) for each in noises.items()]
        if len(by_noise) < 2:
            return [clean, *by_noise], []
        only_corruptions = all(settings[own[0]].meaning for own in noises.values())
        title = "all harms" if only_corruptions else "all noises"
        return [clean, under(title, *noises.values())], by_noise

    def _changes(self) -> Changes:
        (old, new), labels = self._answers, self._labels
        names, classes = np.unique(old if labels is None else labels, return_inverse=True)
        changed = old != new
        # Without labels, each change counts as a loss.
        lost = changed if labels is None else changed & (old == labels)
        gained = np.zeros_like(changed) if labels is None else changed & (new == labels)
        sizes = np.bincount(classes).tolist()
        counts = np.array([np.bincount(classes, each) for each in (changed, lost, gained)], int)
        losses = counts[1] - counts[2]

        def counted(own: Array) -> tuple[int, int | None, int | None]:
            every, wrong, right = own.tolist()
            return (every, None, None) if labels is None else (every, wrong, right)

        worst_first = [at for at in np.lexsort((-counts[0], -losses)) if counts[0, at]]
        examples = []
        for kind, claims, run in ((lost, losses, self.second), (gained, -losses, self.first)):
            # An audit keeps the pictures of its least sure mistakes.
            rows = np.flatnonzero(kind)[np.argsort(run.confidence[kind], kind="stable")]
            for row in shared_out(rows, classes, claims)[:_EXAMPLES]:
                label = None if labels is None else labels[row]
                examples.append(ChangedAnswer(run.ids[row], label, old[row], new[row]))
        return Changes(
            float(changed.mean()),
            *counted(counts.sum(1)),
            [ClassChanges(names[at], sizes[at], *counted(counts[:, at])) for at in worst_first],
            examples,
        )

    def _cautions(self) -> list[str]:
        one, other = (run.record for run in self._whole)
        found = [
            flattered(f"The {place} model")
            for place, record in (("first", one), ("second", other))
            if record.training_images == "included"
        ]
        if left_out := sum(len(run.ids) - len(self.first.ids) for run in self._whole):
            found.append(
                f"The runs differ in their data. {left_out:,} images that are in only one of "
                "them are not compared."
            )
        if not self._pixels_are_verified:
            found.append(
                "One audit did not record its images' pixels, so they are matched by their names "
                "alone. Run it again to have them checked."
            )
        noises = [setting.noise for setting in self.first.settings]
        if len(noises) < max(len(one.settings), len(other.settings)):
            found.append(
                "The runs differ in their noises, σ or layers. Only shared ones are compared."
            )
        if unfair := {noise for at, noise in enumerate(noises) if at not in self.guarded}:
            found.append(
                f"The models differ in the share of weights that {series(sorted(unfair))} reaches, "
                "so it counts for neither the verdict nor --fail-if."
            )
        if sized := {noises[at] for at in self._depend_on_the_size}:
            found.append(
                f"The models differ in their input size, so the smaller one suffers more from "
                f"{series(sorted(sized))}. That doesn't enter the verdict, but --fail-if tests it."
            )
        if one.seed != other.seed:
            found.append(
                "The runs differ in their seed, so their draws differ and intervals are wider."
            )
        if one.precision.dtype != other.precision.dtype:
            found.append("The runs differ in their precision: one is fp32 and one bf16.")
        return found
