"""Accuracy under real harms, summed up as ImageNet-C does: each harm weighs the same."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct, field

from shaken._audit.stability import Votes
from shaken._audit.summary import AuditedSetting
from shaken.stats.estimate import Estimate, Interval
from shaken.stats.votes import agreeing, share_of

_FEWEST_OF_A_CLASS, _MOST_CLASSES = 5, 10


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
    """Without labels, accuracy is the share of clean answers that stay."""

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
