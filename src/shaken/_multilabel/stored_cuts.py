"""Stored thresholds, fitted to the columns and the class frequencies of other scores."""

import numpy as np

from shaken._arrays import Array
from shaken._data.classes import Classes
from shaken._errors import ShakenError, listed, warn
from shaken._multilabel.records import ThresholdsRecord
from shaken._multilabel.rules import apply_rule
from shaken._multilabel.score_tables import ScoreStream
from shaken._store.identity import differences


class LabelRule:
    """A rule, with the cuts that it needs."""

    def __init__(
        self, rule: str | float, record: ThresholdsRecord | None, stream: ScoreStream, adapt: bool
    ) -> None:
        self._rule, self._adapt = rule, adapt
        self._roc: float | None = None
        self._tuned: Array | None = None
        if record is None:
            return
        order, roc, tuned = _match(record, stream), record.summary.roc, record.summary.tuned
        self._roc = roc.score_threshold
        if rule in ("roc", "hybrid") and self._roc is None:
            raise ShakenError(f"Method 1 has no cut: {roc.no_cut}. Use another --rule.")
        if rule != "tuned":
            return
        if tuned.cuts is None:
            raise ShakenError(
                "These thresholds could not certify their guarantee, so they have no tuned cut. "
                "Label more pictures, or ask for less."
            )
        if adapt and tuned.guarantee:
            warn("The guarantee was certified for the fixed cut. With --adapt it lapses.")
        self._tuned = np.array(list(tuned.cuts.values()))[order]
        self._prevalence = record.prevalence.reordered(order)
        self._evidence, self._pictures = np.zeros(len(order)), 0

    def __call__(self, scores: Array) -> tuple[Array, Array]:
        """A mask of the classes that are named, and each row's status."""
        tuned = self._tuned
        if self._adapt and tuned is not None:
            tuned = self._prevalence.move(tuned, self.frequencies())
        return apply_rule(self._rule, scores, self._roc, tuned)

    def learn(self, scores: Array) -> None:
        readable = scores[~np.isnan(scores[:, 0])]
        self._evidence += self._prevalence.evidence(readable)
        self._pictures += len(readable)

    def frequencies(self) -> Array:
        return self._prevalence.estimate(self._evidence, self._pictures)


def _match(record: ThresholdsRecord, stream: ScoreStream) -> list[int]:
    """The stored class of each of the stream's columns."""
    ours, theirs = record.origin, stream.origin
    if ours and theirs and (changed := differences(ours, theirs)):
        raise ShakenError(
            f"The thresholds were chosen on scores that differ from these in "
            f"{'; '.join(changed)}. Predict with the same model, views and class map, or run "
            "`shaken threshold` again."
        )
    if ours and not theirs:
        warn(f"{stream.name} doesn't say which model and views made it, so that can't be checked.")
    order = list(Classes(record.classes).find(stream.classes.ids).values())
    if sorted(order) != list(range(len(record.classes))) or len(order) < len(stream.classes):
        odd = set(record.classes) ^ set(stream.classes.ids)
        raise ShakenError(
            f"The thresholds and the scores differ in the classes {listed(sorted(odd))}. "
            "Use scores from the same model."
        )
    return order
