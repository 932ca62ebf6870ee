"""What the passes over some images showed: a few numbers of each, in typed columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from shaken._arrays import Array, log_softmax, log_sum_exp, picked, replaced
from shaken._gate.policy.ood import OodFindings
from shaken.stats.votes import INVALID

POWERS = (1, 2, 3, 4, 5, 6, 7, 8)
LEAST_LOG_P = -60.0

Columns = dict[str, Array]

# What one pass says about the clean model's answer. Saved work holds them in this order.
ANSWER_FIELDS = np.dtype(
    [
        ("vote", "f4"),
        ("log_odds", "f4"),
        ("margin", "f4"),  # its logit's lead over the best other
        ("scaled_margin", "f4"),  # that, over the length of the centred logits
    ]
)
# The clean pass adds the answer's centred logit over the p-norm of them all, for each power p.
CLEAN_FIELDS = np.dtype([*ANSWER_FIELDS.descr, ("normed_logit", "f4", len(POWERS))])


def shortlist_fields(shortlist: int) -> np.dtype[np.void]:
    """What one pass says about each class of the shortlist: the clean pass's likeliest."""
    return np.dtype(
        [
            ("log_p", "f4", (shortlist,)),
            ("normed_logits", "f4", (shortlist,)),  # centred, over their length
            ("log_p_of_the_rest", "f4"),
        ]
    )


def answer_statistics(logits: Array, answers: Array | None, independent: bool) -> Columns:
    """Each image's `ANSWER_FIELDS`. The clean pass has no `answers`, and gets `CLEAN_FIELDS`."""
    valid = np.isfinite(logits).all(1)
    logits = _finite(logits)
    votes = logits.argmax(1)
    chosen = votes if answers is None else answers.clip(0)
    own, others = picked(logits, chosen), replaced(logits, chosen[:, None], -np.inf)
    lead, centred = own - others.max(1), logits - logits.mean(1, keepdims=True)

    def over_norm(values: Array, power: int) -> Array:
        scaled: Array = values / np.linalg.norm(centred, power, 1).clip(1e-30)
        return scaled

    seen = {
        "vote": np.where(valid, votes, INVALID),
        "log_odds": (own if independent else own - log_sum_exp(others)).clip(-1e6, 1e6),
        "margin": lead.clip(-1e6, 1e6),
        "scaled_margin": over_norm(lead, 2),
    }
    if answers is None:
        seen["normed_logit"] = np.stack([over_norm(picked(centred, chosen), p) for p in POWERS], 1)
    return seen


def shortlist_of(logits: Array, length: int) -> Array:
    """Each image's likeliest classes, with the model's own answer first."""
    return np.argsort(-_finite(logits), 1, kind="stable")[:, :length].astype(np.int32)


def shortlist_statistics(logits: Array, shortlist: Array) -> Columns:
    """Each image's `shortlist_fields`."""
    logits = _finite(logits)
    log_p, centred = log_softmax(logits), logits - logits.mean(1, keepdims=True)
    length = np.linalg.norm(centred, 2, 1).clip(1e-30)[:, None]
    rest = replaced(np.exp(log_p), shortlist, 0)
    return {
        "log_p": np.take_along_axis(log_p, shortlist, 1).clip(LEAST_LOG_P),
        "normed_logits": np.take_along_axis(centred, shortlist, 1) / length,
        "log_p_of_the_rest": np.log(rest.sum(1) + np.exp(LEAST_LOG_P)),
    }


def packed(columns: Columns, fields: np.dtype[np.void]) -> Array:
    records = np.zeros(len(next(iter(columns.values()))), fields)
    for name, values in columns.items():
        records[name] = values
    return records


def _finite(logits: Array) -> Array:
    """An invalid row's vote marks it. Its other numbers only have to be harmless."""
    return np.where(np.isfinite(logits).all(1, keepdims=True), logits, 0).astype(np.float64)


def unobserved(images: int, passes: int, fields: np.dtype[np.void]) -> Array:
    """All NaN, so that a pass which never ran can't be taken for one that did."""
    values = np.full((images, passes, fields.itemsize // 4), np.nan, np.float32)
    return values.view(fields)[..., 0]


@dataclass(frozen=True)
class CleanPass:
    hashes: Array  # of each image's pixels
    logits: Array
    features: Array | None  # what the model's head received
    descriptors: tuple[
        Array, ...
    ]  # the `IMAGE_STATISTICS`, some values of each layer, and the edges


class Runtime(Protocol):
    """What a policy needs of a model: some images, and the views or noises to show them in."""

    @property
    def independent(self) -> bool:
        """Whether each class has a sigmoid of its own, in place of one softmax."""

    def clean(self, features: bool, layers: Sequence[str] | None) -> CleanPass:
        """Without `layers` it gives no descriptors."""

    def shaken(self, draws: Sequence[int], rows: Array) -> Iterator[tuple[int, Array]]:
        """Each of these draws, in any order, with its logits for the images in `rows`."""

    def matmul(self, one: Array, other: Array, /) -> Array:
        """In the runtime's own threads, so that no others compete with them."""


@dataclass(frozen=True)
class Shortlists:
    """The classes that each image might belong to."""

    classes: Array  # (images, shortlist)
    passes: Array  # (images, 1 + draws) of `shortlist_fields`, the clean pass first
    nearness: Array | None = None  # (images, shortlist, kinds), to each class's labelled images

    def __getitem__(self, rows: Array) -> "Shortlists":
        nearness = None if self.nearness is None else self.nearness[rows]
        return Shortlists(self.classes[rows], self.passes[rows], nearness)

    def place_of(self, labels: Array) -> Array:
        """Each label's place in its image's shortlist, or −1."""
        found = self.classes == labels[:, None]
        return np.where(found.any(1), found.argmax(1), -1)


@dataclass(frozen=True)
class Posterior:
    """What all passes so far say together."""

    log_p: Array  # (images, shortlist)
    choice: Array  # the place of the gate's answer
    log_odds: Array  # of that answer


@dataclass(frozen=True)
class Evidence:
    """A row for each image. Its draws are filled in as they are needed."""

    hashes: Array
    clean: Array  # (images,) of CLEAN_FIELDS
    shaken: Array  # (images, draws) of ANSWER_FIELDS
    shortlists: Shortlists | None = None
    features: Array | None = None  # what the model's head received, until there is nearness
    descriptors: tuple[Array, ...] = ()  # for an OOD detector, until there is `ood`
    ood: OodFindings | None = None
    posterior: Posterior | None = None  # a stage adds it, for its score

    @classmethod
    def begun(
        cls,
        clean: CleanPass,
        independent: bool,
        draws: int,
        shortlist: int,
        labels: Array | None = None,
    ) -> "Evidence":
        """With room for so many draws. `labels` get on the shortlists, however unlikely."""
        count, shortlists = len(clean.logits), None
        if shortlist:
            classes = shortlist_of(clean.logits, shortlist)
            if labels is not None:
                unlisted = (classes != labels[:, None]).all(1)
                classes[unlisted, -1] = labels[unlisted]
            passes = unobserved(count, 1 + draws, shortlist_fields(classes.shape[1]))
            passes[:, 0] = packed(shortlist_statistics(clean.logits, classes), passes.dtype)
            shortlists = Shortlists(classes, passes)
        answers = packed(answer_statistics(clean.logits, None, independent), CLEAN_FIELDS)
        shaken = unobserved(count, draws, ANSWER_FIELDS)
        return cls(clean.hashes, answers, shaken, shortlists, clean.features, clean.descriptors)

    def complete(self, draws: int, rows: Array, runtime: Runtime | None) -> Iterator[None]:
        """Get what these rows lack of the first `draws` from the runtime. Yields after each."""
        missing = np.flatnonzero(np.isnan(self.shaken["vote"][rows, :draws]).any(0)).tolist()
        if draws > self.draws or (missing and runtime is None):
            raise ValueError(f"The evidence lacks some of its first {draws} draws.")
        if not missing or runtime is None:
            return
        answers, shortlists = self.answers[rows], self.shortlists
        for draw, logits in runtime.shaken(missing, rows):
            statistics = answer_statistics(logits, answers, runtime.independent)
            self.shaken[rows, draw] = packed(statistics, ANSWER_FIELDS)
            if shortlists is not None:
                statistics = shortlist_statistics(logits, shortlists.classes[rows])
                shortlists.passes[rows, 1 + draw] = packed(statistics, shortlists.passes.dtype)
            yield

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, rows: Array) -> "Evidence":
        return Evidence(
            self.hashes[rows],
            self.clean[rows],
            self.shaken[rows],
            None if self.shortlists is None else self.shortlists[rows],
            None if self.features is None else self.features[rows],
            tuple(values[rows] for values in self.descriptors),
            None if self.ood is None else self.ood[rows],
        )

    def of_draws(self, draws: Sequence[int]) -> "Evidence":
        shortlists = self.shortlists
        if shortlists is not None:
            passes = shortlists.passes.take([0, *(1 + draw for draw in draws)], 1)
            shortlists = replace(shortlists, passes=passes)
        shaken = self.shaken.take(np.array(draws, int), 1)
        return replace(self, shaken=shaken, shortlists=shortlists)

    def first(self, draws: int) -> "Evidence":
        shortlists = self.shortlists
        if shortlists is not None:
            shortlists = replace(shortlists, passes=shortlists.passes[:, : 1 + draws])
        return replace(self, shaken=self.shaken[:, :draws], shortlists=shortlists)

    def with_nearness(self, nearness: Array) -> "Evidence":
        assert self.shortlists is not None
        return replace(self, shortlists=replace(self.shortlists, nearness=nearness), features=None)

    def with_ood(self, ood: OodFindings) -> "Evidence":
        return replace(self, ood=ood, descriptors=())

    @property
    def draws(self) -> int:
        return int(self.shaken.shape[1])

    @property
    def shortlist(self) -> int:
        return 0 if self.shortlists is None else int(self.shortlists.classes.shape[1])

    @property
    def observed(self) -> Array:
        """(images, draws)"""
        return np.asarray(~np.isnan(self.shaken["vote"]))

    @property
    def answers(self) -> Array:
        """The clean model's."""
        return self.clean["vote"].astype(np.int64)

    @property
    def votes(self) -> Array:
        return self.shaken["vote"].astype(np.int64)

    @property
    def invalid(self) -> Array:
        invalid: Array = (self.answers == INVALID) | (self.votes == INVALID).any(1)
        return invalid


@dataclass(frozen=True)
class LabelledEvidence:
    evidence: Evidence
    labels: Array
    classes: int
    # Where several ways of shaking are to be compared: the draws of each, by its name.
    sources: Mapping[str, Sequence[int]] = field(default_factory=dict)
    related: Array | None = None  # equal for the images of a group

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Array) -> "LabelledEvidence":
        related = None if self.related is None else self.related[rows]
        evidence, labels = self.evidence[rows], self.labels[rows]
        return replace(self, evidence=evidence, labels=labels, related=related)

    @property
    def groups(self) -> Array:
        """Numbers from 0 for the independent pieces of evidence: groups, or else images."""
        if self.related is None:
            return np.arange(len(self))
        return np.unique(self.related, return_inverse=True)[1]

    def under(self, source: str | None) -> Evidence:
        """With None, the clean pass alone."""
        return self.evidence.of_draws(() if source is None else self.sources[source])


def tamed(log_odds: Array) -> Array:
    """The same order, but a saturated softmax no longer dominates a linear fit."""
    return 8 * np.arcsinh(log_odds.astype(np.float64) / 8)
