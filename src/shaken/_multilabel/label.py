"""Scores -> label sets, row by row. No torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict, replace

from shaken._arrays import Array
from shaken._data.classes import SEPARATOR, Classes, Names, require_joinable
from shaken._errors import ShakenError, listed, warn
from shaken._multilabel.page.thresholds import label_page
from shaken._multilabel.records import LabelSummary, ThresholdsRecord
from shaken._multilabel.rules import RULES, TRIVIAL_RULES, SetCounts, apply_rule
from shaken._multilabel.score_tables import ScoreStream
from shaken._multilabel.scores import open_scores
from shaken._multilabel.threshold import Thresholds, open_thresholds
from shaken._multilabel.truth import GivenTruth, Truth
from shaken._report.page import Page
from shaken._report.result import Result
from shaken._store.files import Location
from shaken._store.identity import differences
from shaken._store.output import growing_table

_HEADER = ("image", "labels", "status")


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


@dataclass(repr=False)
class LabelSets(Result):
    """The result of `shaken.label`. Its lists stay empty for a stream, which may be endless."""

    images: list[str]
    labels: list[list[str]]
    status: list[str]
    _figures: LabelSummary

    @property
    def _summary(self) -> LabelSummary:
        return self._figures

    def to_arrow(self) -> pa.Table:
        return pa.table({"image": self.images, "labels": self.labels, "status": self.status})

    def _page(self) -> Page:
        return label_page(self._summary)


def label(
    scores: object,
    *,
    rule: str | float,
    out: Location | None = None,
    thresholds: Thresholds | Location | None = None,
    truth: object = None,
    adapt: bool = False,
    classes: Names | None = None,
) -> LabelSets:
    """Name the classes in each picture.

    Args:
        scores: As for `threshold`, or "-" to answer each line of standard input as it comes.
        rule: "knee", a number, or with `thresholds` also "roc", "hybrid" and "tuned".
        out: A CSV file, or "-" for standard output.
        truth: Score the sets against this, beside the trivial rules.
        adapt: Estimate how frequent each class is in these scores, and move the tuned cut to suit.
    """
    rule = _parse_rule(rule, thresholds is not None, adapt)
    record = None if thresholds is None else open_thresholds(thresholds)._contents.manifest.record
    given = None if truth is None else GivenTruth(truth)
    opened = partial(
        open_scores, scores, classes, given, None if record is None else record.categories
    )
    with opened() as stream:
        cuts = LabelRule(rule, record, stream, adapt)
        if adapt and not stream.live:
            with opened() as whole:
                for _, values in whole.chunks:
                    cuts.learn(values)
        tally = _SetTally(stream, given, keeps_rows=not stream.live or out is None)
        with growing_table(None if out is None else Path(out), _HEADER, stream.live) as add:
            for images, values in stream.chunks:
                if adapt and stream.live:
                    cuts.learn(values)
                named, status = cuts(values)
                sets = _surest_first(named, values, stream.classes.ids)
                add(zip(images, map(SEPARATOR.join, sets), status, strict=True))
                tally.add(images, values, named, sets, status)
            return tally.result(rule, cuts.frequencies() if adapt else None)


def _parse_rule(rule: str | float, has_thresholds: bool, adapt: bool) -> str | float:
    if rule not in RULES:
        try:
            cut = float(rule)
        except (TypeError, ValueError):
            cut = np.nan
        if not 0 <= cut <= 1:
            raise ShakenError(
                f"--rule takes {listed(RULES)} or a number from 0 to 1, not {rule!r}."
            )
        rule = cut
    if adapt and rule != "tuned":
        raise ShakenError("--adapt moves the tuned cut. Pass --rule tuned.")
    if rule in ("roc", "hybrid", "tuned") and not has_thresholds:
        raise ShakenError(
            f"The rule {rule} needs --thresholds, a folder that `shaken threshold` wrote."
        )
    return rule


def _surest_first(named: Array, scores: Array, names: Sequence[str]) -> list[list[str]]:
    sets = []
    for mask, order in zip(named, np.argsort(-scores, 1, kind="stable"), strict=True):
        sets.append([names[at] for at in order[mask[order]]])
    return sets


class _SetTally:
    """What has been named so far and, if there is a truth, how well."""

    def __init__(self, stream: ScoreStream, truth: GivenTruth | None, keeps_rows: bool) -> None:
        self._names, self._keeps_rows = stream.classes.ids, keeps_rows
        require_joinable(self._names)
        self._truth = None if truth is None else Truth(truth, stream)
        self._own = SetCounts(len(self._names))
        self._trivial = {rule: SetCounts(len(self._names)) for rule in TRIVIAL_RULES}
        self._counts, self._example = Counter[str](), ""
        self._images: list[str] = []
        self._sets: list[list[str]] = []
        self._status: list[str] = []

    def add(
        self, images: list[str], scores: Array, named: Array, sets: list[list[str]], status: Array
    ) -> None:
        self._counts.update(status)
        self._example = images[0]
        if self._keeps_rows:
            self._images += images
            self._sets += sets
            self._status += status.tolist()
        if self._truth is not None:
            rows, present, counted = self._truth.join(images)
            self._own.add(named[rows] & counted, present)
            for rule, tally in self._trivial.items():
                tally.add(apply_rule(rule, scores)[0][rows] & counted, present)

    def result(self, rule: str | float, frequencies: Array | None) -> LabelSets:
        summary = LabelSummary(rule=rule, images=self._counts.total(), status=dict(self._counts))
        if frequencies is not None:
            by_name = dict(zip(self._names, frequencies.tolist(), strict=True))
            summary = replace(summary, frequencies=by_name)
        if self._truth is not None:
            summary = replace(summary, unnamed_classes=self._truth.finish(self._example))
            trivial = {name.replace(" ", "_"): s.figures() for name, s in self._trivial.items()}
            figures = asdict(self._own.figures())
            summary = replace(summary, **figures, labelled=self._own.pictures, baselines=trivial)
        if unreadable := self._counts["unreadable"]:
            warn(f"{unreadable} rows have empty or NaN scores. Their status is unreadable.")
        return LabelSets(self._images, self._sets, self._status, summary)
