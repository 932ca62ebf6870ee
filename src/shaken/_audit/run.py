"""An audit's votes, their table, and the figures that follow from them. No torch."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import asdict, replace

from shaken._arrays import Array
from shaken._audit.records import (
    AuditedSetting,
    AuditManifest,
    AuditRecord,
    ClassFigures,
    ClassUnderCorruption,
    Corruptions,
    Figures,
    Fragility,
    Intervals,
    SettingResult,
    UnderCorruption,
    noise_name,
)
from shaken._store.contents import class_numbers, named_column
from shaken._store.files import Json
from shaken._store.run_records import NoiseLevel, entropy_windows
from shaken.stats.estimate import Estimate, Interval, group_numbers
from shaken.stats.selective import auroc
from shaken.stats.votes import (
    INVALID,
    LAMBDAS,
    agreeing,
    draw_correlation,
    estimates,
    fallback_classes,
    share_of,
    swings,
)

if TYPE_CHECKING:
    from shaken._engine.noise.kinds import Noise

FEWEST_OF_A_CLASS = 5  # images, to be named as a weak one

_MOST_CLASSES = 10
_HASHES = ("hash", "source_hash")


class PerImage(NamedTuple):
    entropy: Array | None
    accuracy: Array | None
    certainty: Array
    flips: Array


@dataclasses.dataclass(frozen=True)
class Run:
    """The facts of an audit. All else is derived from them."""

    manifest: AuditManifest
    ids: list[str]
    labels: Array | None
    clean: Array  # INVALID where the model's output isn't finite
    confidence: Array  # the clean model's probability for its own answer
    votes: Array  # (settings, images, draws)
    certainty: Array  # (settings, images)
    hashes: Array | None  # (images, 2): of what the model saw, and of the image as given
    group: Array | None
    noises: "Sequence[Noise]" = ()  # for `like`. A folder can't hold the user's own.

    @property
    def record(self) -> AuditRecord:
        return self.manifest.record

    @property
    def settings(self) -> list[AuditedSetting]:
        return self.record.settings

    @property
    def names(self) -> Array:
        """Of the classes, and last of an invalid vote, which INVALID picks as −1."""
        return np.array([*self.record.classes, "no valid answer"], object)

    @property
    def image_classes(self) -> Array:
        """Each image's class: its label, or else the clean answer."""
        return self.clean if self.labels is None else self.labels

    @cached_property
    def groups(self) -> Array | None:
        """Each image's group as a number, or None if each stands alone."""
        return group_numbers(self.group, len(self.ids))

    @property
    def copies(self) -> int:
        return 0 if self.groups is None else len(self.ids) - 1 - int(self.groups.max())

    @property
    def invalid_answers(self) -> int:
        return int(np.sum(self.clean == INVALID))

    def with_record(self, **changes: object) -> "Run":
        manifest = replace(self.manifest, record=replace(self.record, **changes))
        return dataclasses.replace(self, manifest=manifest)

    def take(self, settings: list[int], rows: Array) -> "Run":
        cells = np.ix_(np.array(settings, int), rows)
        return dataclasses.replace(
            self.with_record(settings=[self.settings[at] for at in settings]),
            ids=[self.ids[row] for row in rows.tolist()],
            labels=None if self.labels is None else self.labels[rows],
            clean=self.clean[rows],
            confidence=self.confidence[rows],
            votes=self.votes[cells],
            certainty=self.certainty[cells],
            hashes=None if self.hashes is None else self.hashes[rows],
            group=None if self.group is None else self.group[rows],
        )

    def class_sums(self, values: Array | None = None) -> Array:
        """Without values, the classes' sizes. An image with no label and no answer has no class."""
        return np.bincount(self.image_classes - INVALID, values, len(self.record.classes) + 1)[1:]

    def class_means(self, values: Array) -> Array:
        return np.asarray(self.class_sums(values) / self.class_sums().clip(1))

    def accuracy(self, setting: int | None = None) -> Estimate:
        """At a setting, or else on clean images. Without labels, the clean answers stand in."""
        if setting is None:
            return Estimate.fixed(self.clean == self.image_classes)
        right = agreeing(self.votes[setting], self.image_classes)
        return share_of(right, self.settings[setting].random)

    def mean_accuracy(self, noises: Iterable[Sequence[int | None]]) -> Estimate:
        """Each noise weighs the same, however many settings it has."""
        return Estimate.average([Estimate.average(list(map(self.accuracy, own))) for own in noises])

    def estimates(self, setting: int) -> dict[str, Estimate]:
        random = self.settings[setting].random
        return estimates(self.votes[setting], self.clean, self.labels, random)

    def interval(self, estimate: Estimate) -> Interval | None:
        return estimate.merging(self.groups).interval(cautious=True)

    @cached_property
    def _measured(self) -> list[tuple[SettingResult, PerImage]]:
        return [_measure(self, at) for at in range(len(self.settings))]

    @cached_property
    def results(self) -> list[SettingResult]:
        return [result for result, _ in self._measured]

    @cached_property
    def per_image(self) -> list[PerImage]:
        return [images for _, images in self._measured]


def votes_table(run: Run) -> pa.Table:
    """A row for each setting and image."""
    settings, names, (_, count, draws) = run.settings, run.record.classes, run.votes.shape
    setting_of_row = np.repeat(np.arange(len(settings)), count)
    image_of_row = np.tile(np.arange(count), len(settings))
    labels = np.full(count, -1) if run.labels is None else run.labels
    assert run.hashes is not None and run.group is not None

    def joined(each: Iterable[Array | None]) -> pa.Array:
        values = [np.full(count, np.nan) if own is None else own for own in each]
        return pa.array(np.concatenate(values), from_pandas=True)

    return pa.table(
        {
            "image": pa.array(run.ids, pa.string()).take(image_of_row),
            "noise": pa.array([s.noise for s in settings], pa.string()).take(setting_of_row),
            "sigma": pa.array([s.sigma for s in settings], pa.float64()).take(setting_of_row),
            "layers": pa.array([s.layers for s in settings], pa.string()).take(setting_of_row),
            "label": named_column(labels[image_of_row], names),
            "prediction": named_column(run.clean[image_of_row], names),
            "confidence": run.confidence[image_of_row],
            "entropy": joined(each.entropy for each in run.per_image),
            "accuracy": joined(each.accuracy for each in run.per_image),
            "certainty": run.certainty.ravel(),
            "flips": joined(each.flips for each in run.per_image),
            "invalid_votes": (run.votes == INVALID).sum(2).ravel(),
            "votes": pa.FixedSizeListArray.from_arrays(run.votes.ravel(), draws),
            **dict(zip(_HASHES, run.hashes[image_of_row].T, strict=True)),
            "group": run.group[image_of_row],
        }
    )


def stored_run(manifest: AuditManifest, table: pa.Table) -> Run:
    settings, names = len(manifest.record.settings), manifest.record.classes
    first = table.slice(0, len(table) // settings)
    hashes = [first[name] for name in _HASHES if name in first.column_names]
    return Run(
        manifest,
        first["image"].to_pylist(),
        None if first["label"].null_count else class_numbers(first["label"], names),
        class_numbers(first["prediction"], names),
        np.asarray(first["confidence"]),
        np.asarray(pc.list_flatten(table["votes"])).reshape(settings, len(first), -1),
        np.asarray(table["certainty"]).reshape(settings, -1),
        np.stack(hashes, 1) if hashes else None,
        # Where no groups are stored, exact copies form them.
        next((np.asarray(first[n]) for n in ("group", "hash") if n in first.column_names), None),
    )


def as_figures(
    level: NoiseLevel, found: Mapping[str, Estimate], groups: Array | None, cautious: bool
) -> Figures:
    values = {name: each.value for name, each in found.items()}
    ends = {name: each.merging(groups).interval(cautious=cautious) for name, each in found.items()}
    return Figures(
        noise=level.noise,
        sigma=level.sigma,
        layers=level.layers,
        accuracy=values.get("accuracy"),
        pi=values.get("pi"),
        correlation=values.get("correlation"),
        entropy=values.get("entropy"),
        flips=values["flips"],
        psi={weight: values.get(f"psi({weight})") for weight in LAMBDAS},
        intervals=Intervals(
            accuracy=ends.get("accuracy"),
            pi=ends.get("pi"),
            correlation=ends.get("correlation"),
            entropy=ends.get("entropy"),
            flips=ends["flips"],
            psi={weight: ends.get(f"psi({weight})") for weight in LAMBDAS},
        ),
    )


def _measure(run: Run, at: int) -> tuple[SettingResult, PerImage]:
    setting, names, estimated = run.settings[at], run.record.classes, run.estimates(at)
    votes = run.votes[at] if setting.random else run.votes[at, :, :1]
    entropy = estimated["entropy"].terms if setting.random else None
    accuracy = None if run.labels is None else estimated["accuracy"].terms
    images = PerImage(entropy, accuracy, run.certainty[at], estimated["flips"].terms)
    windows = line = correlation = area = None
    if accuracy is not None and entropy is not None:
        windows, line = entropy_windows(entropy, accuracy)
        correlation = draw_correlation(accuracy, entropy)
        area = auroc(-entropy, run.clean == run.labels)
    answered = votes[run.clean != INVALID], run.clean[run.clean != INVALID], len(names)
    result = SettingResult(
        **asdict(as_figures(setting, estimated, run.groups, cautious=setting.sigma > 0)),
        weights_shaken=setting.weights_shaken,
        meaning=setting.meaning,
        certainty=float(images.certainty.mean()),
        invalid_votes=int((votes == INVALID).sum()),
        fallback_classes=[names[each] for each in fallback_classes(*answered)],
        swings=[
            {"classes": [names[one], names[other]], "votes": count}
            for one, other, count in swings(*answered)
        ],
        classes=_by_class(run, images),
        draw_correlation=correlation,
        entropy_auroc=area,
        windows=windows,
        regression=line,
    )
    return result, images


def _by_class(run: Run, images: PerImage) -> list[ClassFigures]:
    names, counts = run.record.classes, run.class_sums().tolist()
    means: dict[str, list[Any]] = {
        figure: [None] * len(names) if values is None else run.class_means(values).tolist()
        for figure, values in images._asdict().items()
    }
    return [
        ClassFigures(name=name, images=counts[at], **{key: means[key][at] for key in means})
        for at, name in enumerate(names)
        if counts[at]
    ]


def by_noise(results: Iterable[SettingResult]) -> dict[str, list[SettingResult]]:
    curves: dict[str, list[SettingResult]] = {}
    for result in results:
        curves.setdefault(noise_name(result), []).append(result)
    return curves


def best_sigmas(results: Sequence[SettingResult]) -> list[Json]:
    """For each noise and λ, the σ with the highest PSI."""

    def best(curve: list[SettingResult], weight: str) -> float:
        return max(curve, key=lambda result: result.psi[weight] or 0).sigma

    return [
        {"noise": c[0].noise, "layers": c[0].layers, "sigma": {w: best(c, w) for w in LAMBDAS}}
        for c in by_noise(results).values()
        if c[0].accuracy is not None and c[0].entropy is not None
    ]


def fragility(results: Sequence[SettingResult]) -> list[Fragility]:
    """The blocks, from the one whose noise flips the most votes."""
    blocks = [
        Fragility(
            noise=curve[0].noise,
            layers=curve[0].layers,
            weights_shaken=curve[0].weights_shaken,
            flips=float(np.mean([result.flips for result in curve])),
            pi=None if curve[0].pi is None else float(np.mean([each.pi or 0 for each in curve])),
        )
        for curve in by_noise(results).values()
        if curve[0].layers is not None
    ]
    return sorted(blocks, key=lambda block: (block.noise, -block.flips))


def corruptions(run: Run) -> Corruptions | None:
    settings: dict[tuple[str, str], list[int]] = {}
    for at, setting in enumerate(run.settings):
        if setting.meaning is not None and setting.sigma:
            settings.setdefault((setting.noise, setting.meaning), []).append(at)
    if not settings:
        return None
    means = {noise: run.mean_accuracy([own]) for noise, own in settings.items()}
    each = [UnderCorruption(*noise, own.value, run.interval(own)) for noise, own in means.items()]
    each.sort(key=lambda row: row.accuracy)
    overall, names, counts = Estimate.average(list(means.values())), run.names, run.class_sums()
    clean, corrupted = run.class_means(run.accuracy().terms), run.class_means(overall.terms)
    classes = [
        ClassUnderCorruption(names[at], int(counts[at]), float(clean[at]), float(corrupted[at]))
        for at in np.argsort(corrupted - clean, kind="stable")
        if counts[at] >= FEWEST_OF_A_CLASS
    ]
    interval = run.interval(overall)
    return Corruptions(overall.value, interval, each[0].noise, each, classes[:_MOST_CLASSES])
