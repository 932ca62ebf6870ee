"""Votes -> the figures of one setting, and what they say together."""

import numpy as np

from shaken._stats import Array
from shaken._stats.estimate import Estimate
from shaken._stats.ranking import auroc
from shaken._stats.stability import (
    LAMBDAS,
    PerImage,
    class_means,
    draw_correlation,
    estimates,
    regression,
    windows,
)
from shaken._stats.votes import INVALID, fallback_classes, swings
from shaken._store.files import Json


def as_figures(found: dict[str, Estimate | None], cautious: bool) -> Json:
    """Values and intervals, each laid out as in the JSON."""

    def laid_out(values: Json) -> Json:
        plain = {k: values.get(k) for k in ("accuracy", "pi", "correlation", "entropy", "flips")}
        return plain | {"psi": {weight: values.get(f"psi({weight})") for weight in LAMBDAS}}

    known = {name: estimate for name, estimate in found.items() if estimate is not None}
    intervals = {name: estimate.interval(cautious=cautious) for name, estimate in known.items()}
    return laid_out({name: e.value for name, e in known.items()}) | {
        "intervals": laid_out(intervals)
    }


def summarise(
    setting: Json,
    votes: Array,
    certainty: Array,
    clean: Array,
    labels: Array | None,
    names: list[str],
) -> tuple[Json, PerImage]:
    found = estimates(votes, clean, labels)
    terms = {name: estimate.terms for name, estimate in found.items() if estimate is not None}
    images = PerImage(terms["entropy"], terms.get("accuracy"), certainty, terms["flips"])
    columns = {name: values for name, values in vars(images).items() if values is not None}
    by_class = class_means(clean if labels is None else labels, columns)
    result = {key: setting[key] for key in ("noise", "sigma", "layers", "weights_shaken")}
    result |= as_figures(found, cautious=setting["sigma"] > 0) | {
        "certainty": float(certainty.mean()),
        "invalid_votes": int((votes == INVALID).sum()),
        "fallback_classes": [names[at] for at in fallback_classes(votes, clean, len(names))],
        "swings": [
            {"classes": [names[one], names[other]], "votes": count}
            for one, other, count in swings(votes, clean, len(names))
        ],
        "classes": [{"class": names[at], **means} for at, means in by_class.items()],
        **dict.fromkeys(("draw_correlation", "entropy_auroc", "windows", "regression")),
    }
    if images.accuracy is not None:
        means = windows(images.entropy, images.accuracy)
        result |= {
            "draw_correlation": draw_correlation(images.accuracy, images.entropy),
            "entropy_auroc": auroc(-images.entropy, clean == labels),
            "windows": means,
            "regression": regression(means),
        }
    return result, images


def _grouped(results: list[Json]) -> dict[tuple[str, str | None], list[Json]]:
    groups: dict[tuple[str, str | None], list[Json]] = {}
    for result in results:
        groups.setdefault((result["noise"], result["layers"]), []).append(result)
    return groups


def best_sigmas(results: list[Json]) -> list[Json]:
    """For each noise and λ, the σ with the highest PSI."""
    return [
        {
            "noise": noise,
            "layers": layers,
            "sigma": {w: group[np.argmax([r["psi"][w] for r in group])]["sigma"] for w in LAMBDAS},
        }
        for (noise, layers), group in _grouped(results).items()
        if group[0]["accuracy"] is not None
    ]


def fragility(results: list[Json]) -> list[Json]:
    """The blocks, from the one whose noise flips the most votes on average over σ."""
    ranked = [
        {
            "noise": noise,
            "layers": layers,
            "weights_shaken": group[0]["weights_shaken"],
            "flips": float(np.mean([result["flips"] for result in group])),
            "pi": None if group[0]["pi"] is None else float(np.mean([r["pi"] for r in group])),
        }
        for (noise, layers), group in _grouped(results).items()
        if layers is not None
    ]
    return sorted(ranked, key=lambda block: (block["noise"], -block["flips"]))
