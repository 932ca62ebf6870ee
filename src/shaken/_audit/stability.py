"""PI, PSI and the map from entropy to accuracy, for one noise at one σ."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shaken._stats import Array
from shaken._stats.estimate import Estimate
from shaken._stats.votes import INVALID, entropy

LAMBDAS = ("0.1", "0.5", "1", "2")
NO_ANSWER = "no valid answer"  # the name of an INVALID vote


@dataclass(frozen=True)
class Votes:
    """All that an audit measures."""

    ids: list[str]
    labels: Array | None
    clean: Array  # INVALID where the model's output isn't finite
    confidence: Array  # the clean model's probability for its own answer
    votes: list[Array]  # for each setting, (images, draws)
    certainty: list[Array]  # for each setting
    hashes: Array | None = None  # (images, 2): of what the model saw, and of the image as given

    def take(self, rows: Array) -> "Votes":
        return Votes(
            [self.ids[row] for row in rows.tolist()],
            None if self.labels is None else self.labels[rows],
            self.clean[rows],
            self.confidence[rows],
            [votes[rows] for votes in self.votes],
            [certainty[rows] for certainty in self.certainty],
            None if self.hashes is None else self.hashes[rows],
        )

    @property
    def groups(self) -> Array:
        """Each image's class: its label, or else the clean answer."""
        return self.clean if self.labels is None else self.labels

    @cached_property
    def copies(self) -> Array | None:
        return None if self.hashes is None else numbered_copies(self.hashes[:, 0])

    @property
    def invalid_answers(self) -> int:
        return int(np.sum(self.clean == INVALID))

    def class_sums(self, values: Array | None = None) -> Array:
        """Without values, the classes' sizes. An image with no label and no answer has no class."""
        return np.bincount(self.groups - INVALID, values)[1:]

    def class_means(self, values: Array) -> Array:
        return np.asarray(self.class_sums(values) / self.class_sums().clip(1))

    def clean_accuracy(self) -> Estimate:
        return Estimate.fixed(self.clean == self.labels)

    def estimates(self, setting: int, random: bool) -> dict[str, Estimate]:
        return estimates(self.votes[setting], self.clean, self.labels, random)


@dataclass(frozen=True)
class PerImage:
    entropy: Array | None
    accuracy: Array | None
    certainty: Array
    flips: Array


def numbered_copies(hashes: Array) -> Array | None:
    """A number for each image, which its copies share. None if there are no copies."""
    different, numbers = np.unique(hashes, return_inverse=True)
    return None if len(different) == len(hashes) else numbers


def agreeing(votes: Array, answers: Array) -> Array:
    """Which votes are for their image's answer. An invalid vote agrees with nothing."""
    return np.asarray((votes == answers[:, None]) & (votes != INVALID))


def share_of(hits: Array, random: bool) -> Estimate:
    return Estimate.share(hits) if random else Estimate.fixed(hits[:, 0])


def estimates(
    votes: Array, clean: Array, labels: Array | None, random: bool = True
) -> dict[str, Estimate]:
    """PI = α − α_σ and PSI(λ) = α_σ − λ·corr(a, H), with the figures that they rest on.

    Where the correlation is undefined it is left out, and PSI = α_σ. A noise that isn't `random`
    has no entropy.
    """
    found = {"flips": share_of(~agreeing(votes, clean), random)}
    if random:
        found["entropy"] = entropy(votes)
    if labels is None:
        return found
    accuracy = share_of(votes == labels[:, None], random)
    found |= {"accuracy": accuracy, "pi": Estimate.fixed(clean == labels).minus(accuracy)}
    correlation = Estimate.correlation(accuracy, found["entropy"]) if random else None
    if correlation is not None:
        found["correlation"] = correlation
    for weight in LAMBDAS:
        psi = accuracy if correlation is None else accuracy.minus(correlation, float(weight))
        found[f"psi({weight})"] = psi
    return found


def draw_correlation(accuracies: Array, entropies: Array) -> float | None:
    """The correlation of H with each single draw's 0/1 correctness, as equation 3.10 reads."""
    mean = accuracies.mean()
    if np.ptp(entropies) < 1e-12 or not 0 < mean < 1:
        return None
    covariance = np.mean((accuracies - mean) * (entropies - entropies.mean()))
    return float(covariance / np.sqrt(mean * (1 - mean)) / entropies.std())
