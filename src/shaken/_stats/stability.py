"""PI, PSI and the map from entropy to accuracy, for one noise at one σ."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shaken._stats import Array
from shaken._stats.estimate import Estimate
from shaken._stats.votes import entropy

LAMBDAS = ("0.1", "0.5", "1", "2")
WINDOW = 0.1


@dataclass(frozen=True)
class Votes:
    """All that an audit measures."""

    ids: list[str]
    labels: Array | None
    clean: Array
    confidence: Array  # the clean model's probability for its own answer
    votes: list[Array]  # for each setting, (images, draws)
    certainty: list[Array]  # for each setting


@dataclass(frozen=True)
class PerImage:
    entropy: Array
    accuracy: Array | None
    certainty: Array
    flips: Array


def estimates(votes: Array, clean: Array, labels: Array | None) -> dict[str, Estimate | None]:
    """PI = α − α_σ and PSI(λ) = α_σ − λ·corr(a, H), with the figures that they rest on.

    Where the correlation is undefined it is None, and PSI = α_σ.
    """
    spread = entropy(votes)
    found: dict[str, Estimate | None] = {
        "entropy": spread,
        "flips": Estimate.share(votes != clean[:, None]),
    }
    if labels is None:
        return found
    accuracy = Estimate.share(votes == labels[:, None])
    right = (clean == labels).astype(np.float32)
    clean_accuracy = Estimate.mean(right.astype(np.float64), right[:, None])
    correlation = Estimate.correlation(accuracy, spread)
    found |= {
        "accuracy": accuracy,
        "pi": clean_accuracy.minus(accuracy),
        "correlation": correlation,
    }
    for weight in LAMBDAS:
        psi = accuracy if correlation is None else accuracy.minus(correlation, float(weight))
        found[f"psi({weight})"] = psi
    return found


def draw_correlation(accuracy: Array, spread: Array) -> float | None:
    """The correlation of H with each single draw's 0/1 correctness, as equation 3.10 reads."""
    mean = accuracy.mean()
    if np.ptp(spread) < 1e-12 or not 0 < mean < 1:
        return None
    covariance = np.mean((accuracy - mean) * (spread - spread.mean()))
    return float(covariance / np.sqrt(mean * (1 - mean)) / spread.std())


def windows(spread: Array, accuracy: Array) -> list[dict[str, Any]]:
    """p_σ(h): the mean accuracy within each entropy window that holds an image."""
    which = (spread / WINDOW + 1e-9).astype(np.int64)
    counts = np.bincount(which)
    entropies, accuracies = np.bincount(which, spread), np.bincount(which, accuracy)
    return [
        {
            "from": round(at * WINDOW, 6),
            "images": int(counts[at]),
            "entropy": float(entropies[at] / counts[at]),
            "accuracy": float(accuracies[at] / counts[at]),
        }
        for at in np.flatnonzero(counts).tolist()
    ]


def regression(means: list[dict[str, Any]]) -> dict[str, float] | None:
    """The least-squares line through the window means."""
    if len(means) < 2:
        return None
    slope, intercept = np.polyfit([m["entropy"] for m in means], [m["accuracy"] for m in means], 1)
    return {"slope": float(slope), "intercept": float(intercept)}


def class_means(groups: Array, columns: dict[str, Array]) -> dict[int, dict[str, float]]:
    counts = np.bincount(groups)
    sums = {name: np.bincount(groups, values) for name, values in columns.items()}
    return {
        at: {"images": int(counts[at])}
        | {name: float(sums[name][at] / counts[at]) for name in sums}
        for at in np.flatnonzero(counts).tolist()
    }
