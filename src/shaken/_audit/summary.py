"""Votes -> the figures of one setting, and what the settings say together."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from msgspec import Struct, field
from msgspec.structs import asdict

from shaken._arrays import Array
from shaken._audit.stability import PerImage, Votes
from shaken._store.behaviour import Response
from shaken._store.run_records import EntropyWindow, Line, NoiseLevel, NoiseTarget, entropy_windows
from shaken.stats.estimate import Estimate, Interval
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

_FEWEST_OF_A_CLASS, _MOST_CLASSES = 5, 10


class AuditedSetting(NoiseLevel, frozen=True, kw_only=True):
    """A setting as an audit stores it."""

    weights_shaken: float | None
    random: bool = True
    meaning: str | None = None  # of σ, for a real harm
    key: str  # names its saved work
    response: Response | None = None  # what the noise does; without it, the key alone decides

    def is_same_as(self, other: "AuditedSetting") -> bool:
        if self.response is None or other.response is None:
            return self.key == other.key
        return self.key == other.key and self.response.matches(other.response)


class Intervals(Struct, frozen=True):
    accuracy: Interval | None
    pi: Interval | None
    correlation: Interval | None
    entropy: Interval | None
    flips: Interval | None
    psi: dict[str, Interval | None]


class Figures(NoiseLevel, frozen=True, kw_only=True):
    """Of one audit, or the differences between two. Those that need labels may be None."""

    accuracy: float | None
    pi: float | None
    correlation: float | None
    entropy: float | None  # a harm without randomness has none
    flips: float
    psi: dict[str, float | None]
    intervals: Intervals


class ClassFigures(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str = field(name="class")
    images: int
    entropy: float | None
    accuracy: float | None = None
    certainty: float
    flips: float


class Swing(Struct, frozen=True):
    classes: list[str]
    votes: int


class SettingResult(Figures, frozen=True, kw_only=True):
    weights_shaken: float | None
    meaning: str | None
    certainty: float
    invalid_votes: int
    fallback_classes: list[str]
    swings: list[Swing]
    classes: list[ClassFigures]
    draw_correlation: float | None
    entropy_auroc: float | None
    windows: list[EntropyWindow] | None
    regression: Line | None


class BestSigma(NoiseTarget, frozen=True, kw_only=True):
    sigma: dict[str, float]  # by λ


class Fragility(NoiseTarget, frozen=True, kw_only=True):
    weights_shaken: float | None
    flips: float
    pi: float | None


def as_figures(
    level: NoiseLevel, found: Mapping[str, Estimate], groups: Array | None, cautious: bool
) -> Figures:
    def value(name: str) -> float | None:
        return found[name].value if name in found else None

    def interval(name: str) -> Interval | None:
        return found[name].merging(groups).interval(cautious=cautious) if name in found else None

    return Figures(
        noise=level.noise,
        sigma=level.sigma,
        layers=level.layers,
        accuracy=value("accuracy"),
        pi=value("pi"),
        correlation=value("correlation"),
        entropy=value("entropy"),
        flips=found["flips"].value,
        psi={weight: value(f"psi({weight})") for weight in LAMBDAS},
        intervals=Intervals(
            interval("accuracy"),
            interval("pi"),
            interval("correlation"),
            interval("entropy"),
            interval("flips"),
            {weight: interval(f"psi({weight})") for weight in LAMBDAS},
        ),
    )


def summarise(
    level: AuditedSetting, found: Votes, at: int, names: Sequence[str]
) -> tuple[SettingResult, PerImage]:
    """The setting at this position among the votes."""
    votes, clean, labels = found.votes[at], found.clean, found.labels
    votes = votes if level.random else votes[:, :1]
    estimated = estimates(votes, clean, labels, level.random)
    entropy = estimated["entropy"].terms if level.random else None
    accuracy = None if labels is None else estimated["accuracy"].terms
    images = PerImage(entropy, accuracy, found.certainty[at], estimated["flips"].terms)
    means = line = correlation = area = None
    if accuracy is not None and entropy is not None:
        means, line = entropy_windows(entropy, accuracy)
        correlation = draw_correlation(accuracy, entropy)
        area = auroc(-entropy, clean == labels)
    answered = votes[clean != INVALID], clean[clean != INVALID], len(names)
    result = SettingResult(
        **asdict(as_figures(level, estimated, found.related, cautious=level.sigma > 0)),
        weights_shaken=level.weights_shaken,
        meaning=level.meaning,
        certainty=float(images.certainty.mean()),
        invalid_votes=int((votes == INVALID).sum()),
        fallback_classes=[names[each] for each in fallback_classes(*answered)],
        swings=[
            Swing([names[one], names[other]], count) for one, other, count in swings(*answered)
        ],
        classes=_by_class(found, images, names),
        draw_correlation=correlation,
        entropy_auroc=area,
        windows=means,
        regression=line,
    )
    return result, images


def _by_class(found: Votes, images: PerImage, names: Sequence[str]) -> list[ClassFigures]:
    counts = found.class_sums()

    def means(values: Array) -> list[float]:
        return list(found.class_means(values).tolist())

    certainty, flips = means(images.certainty), means(images.flips)
    entropy = None if images.entropy is None else means(images.entropy)
    accuracy = None if images.accuracy is None else means(images.accuracy)
    return [
        ClassFigures(
            name=names[at],
            images=int(counts[at]),
            entropy=None if entropy is None else entropy[at],
            accuracy=None if accuracy is None else accuracy[at],
            certainty=certainty[at],
            flips=flips[at],
        )
        for at in np.flatnonzero(counts).tolist()
    ]


_Placed = TypeVar("_Placed", bound=NoiseTarget)


def by_place(results: Sequence[_Placed]) -> dict[NoiseTarget, list[_Placed]]:
    groups: dict[NoiseTarget, list[_Placed]] = {}
    for result in results:
        groups.setdefault(NoiseTarget(noise=result.noise, layers=result.layers), []).append(result)
    return groups


def best_sigmas(results: Sequence[SettingResult]) -> list[BestSigma]:
    """For each noise and λ, the σ with the highest PSI."""
    found = []
    for place, group in by_place(results).items():
        if group[0].accuracy is None or group[0].entropy is None:
            continue
        best = {}
        for weight in LAMBDAS:
            indices = np.array([result.psi[weight] for result in group])
            best[weight] = group[int(indices.argmax())].sigma
        found.append(BestSigma(noise=place.noise, layers=place.layers, sigma=best))
    return found


def fragility(results: Sequence[SettingResult]) -> list[Fragility]:
    """The blocks, from the one whose noise flips the most votes on average over σ."""
    blocks = []
    for place, group in by_place(results).items():
        if place.layers is None:
            continue
        losses = [result.pi for result in group if result.pi is not None]
        blocks.append(
            Fragility(
                noise=place.noise,
                layers=place.layers,
                weights_shaken=group[0].weights_shaken,
                flips=float(np.mean([result.flips for result in group])),
                pi=float(np.mean(losses)) if losses else None,
            )
        )
    return sorted(blocks, key=lambda block: (block.noise, -block.flips))


class UnderHarm(Struct, frozen=True):
    """On average over its strengths."""

    noise: str
    meaning: str | None
    accuracy: float
    interval: Interval | None


class ClassUnderHarm(Struct, frozen=True):
    name: str = field(name="class")
    images: int
    clean_accuracy: float
    accuracy: float


class HarmSummary(Struct, frozen=True):
    """Each harm weighs the same, as in ImageNet-C. Without labels, clean answers stand in."""

    mean_accuracy: float
    interval: Interval | None
    worst: str
    harms: list[UnderHarm]  # the worst first
    classes: list[ClassUnderHarm]  # those that lose most


def accuracy_at(found: Votes, at: int, setting: AuditedSetting) -> Estimate:
    return share_of(agreeing(found.votes[at], found.image_classes), setting.random)


def harm_summary(
    settings: Sequence[AuditedSetting], found: Votes, names: Sequence[str]
) -> HarmSummary | None:
    strengths: dict[tuple[str, str], list[Estimate]] = {}
    for at, setting in enumerate(settings):
        if setting.meaning is not None and setting.sigma:
            own = strengths.setdefault((setting.noise, setting.meaning), [])
            own.append(accuracy_at(found, at, setting))
    if not strengths:
        return None
    means = {harm: Estimate.average(own) for harm, own in strengths.items()}
    harms = [
        UnderHarm(*harm, mean.value, mean.merging(found.related).interval(cautious=True))
        for harm, mean in means.items()
    ]
    harms.sort(key=lambda harm: harm.accuracy)
    overall = Estimate.average(list(means.values()))
    counts = found.class_sums()
    clean, harmed = (
        found.class_means(found.clean == found.image_classes),
        found.class_means(overall.terms),
    )
    classes = [
        ClassUnderHarm(names[at], int(counts[at]), float(clean[at]), float(harmed[at]))
        for at in np.argsort(harmed - clean, kind="stable")
        if counts[at] >= _FEWEST_OF_A_CLASS
    ]
    interval = overall.merging(found.related).interval(cautious=True)
    return HarmSummary(overall.value, interval, harms[0].noise, harms, classes[:_MOST_CLASSES])
