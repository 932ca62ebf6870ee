"""Scores -> label sets, row by row. No torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict, replace

from shaken._arrays import Array
from shaken._data.classes import SEPARATOR, Classes, Names, require_joinable
from shaken._data.score_tables import ScoreSource
from shaken._errors import ShakenError, listed
from shaken._multilabel.records import LabelSummary, ThresholdsRecord
from shaken._multilabel.report import about_roc, label_page
from shaken._multilabel.rules import TRIVIAL_RULES, Adaptation, Rule, Rules, SetCounts
from shaken._multilabel.scores import JoinedTruth, Scores, ScoreStream, open_scores
from shaken._multilabel.threshold import Thresholds, open_thresholds
from shaken._multilabel.truth import Truth, TruthSource, read_truth
from shaken._options import documented
from shaken._report.page import Page
from shaken._report.result import Result, contents_of
from shaken._store.files import Location
from shaken._store.identity import differences
from shaken._store.output import growing_table

_HEADER = ("image", "labels", "status")


@dataclass(repr=False)
class LabelSets(Result):
    """The result of `shaken.label`. Its lists stay empty for a stream, which may be endless."""

    images: list[str]
    labels: list[list[str]]
    status: list[str]
    _figures: LabelSummary
    _cautions: list[str]

    @property
    def _summary(self) -> LabelSummary:
        return self._figures

    def to_arrow(self) -> pa.Table:
        return pa.table({"image": self.images, "labels": self.labels, "status": self.status})

    def _page(self) -> Page:
        return label_page(self._figures, self._cautions)


@documented
def label(
    scores: Scores | ScoreSource,
    *,
    rule: Rule | float,
    out: Location | None = None,
    thresholds: Thresholds | Location | None = None,
    truth: TruthSource | None = None,
    adapt: bool = False,
    classes: Names | None = None,
) -> LabelSets:
    """Name the classes in each picture.

    Args:
        scores: As for `threshold`, or "-" to answer each line of standard input as it comes.
        rule: "knee", a number, or with `thresholds` also "roc", "hybrid" and "tuned".
        out: A CSV or Parquet file, or "-" for standard output.
        thresholds: What `threshold` returned, or the folder that it wrote.
        truth: As for `threshold`. The sets are rated against it, beside the trivial rules.
        adapt: Estimate how frequent each class is in these scores, and move the tuned threshold.
        classes: Names for the columns of an array, or for a detector's ids.
    """
    rule = _parse_rule(rule, bool(thresholds), adapt)
    record = contents_of(open_thresholds(thresholds)).manifest.record if thresholds else None
    known = None if truth is None else read_truth(truth)
    opened = partial(open_scores, scores, classes, known, record.categories if record else {})
    with opened() as stream:
        order = [] if record is None else _stored_order(record, stream)
        threshold = _threshold(rule, record, order)
        adaptation = Adaptation(record.prevalence, order) if record and adapt else None
        if record and adapt and record.summary.tuned.guarantee:
            stream.caution("The guarantee holds for the fixed threshold. With --adapt it lapses.")
        if adaptation and not stream.table.live:
            with opened() as whole:
                for _, values in whole:
                    adaptation.learn(values)
        return _label(stream, rule, threshold, adaptation, known, out)


def _label(
    stream: ScoreStream,
    rule: Rule | float,
    threshold: Array,
    adaptation: Adaptation | None,
    truth: Truth | None,
    out: Location | None,
) -> LabelSets:
    names, live = stream.table.classes.ids, stream.table.live
    require_joinable(names)
    joined = None if truth is None else JoinedTruth(truth, stream)
    counts = {each: SetCounts(len(names)) for each in (rule, *TRIVIAL_RULES)}
    statuses, all_images, all_sets, all_status = Counter[str](), [], [], []
    with growing_table(None if out is None else Path(out), _HEADER, live) as add:
        for images, values in stream:
            if adaptation and live:
                adaptation.learn(values)
            rules = Rules(values)
            named = rules.named(rule, adaptation.moved(threshold) if adaptation else threshold)
            sets, status = _surest_first(named, values, names), rules.status(rule, named)
            add(zip(images, map(SEPARATOR.join, sets), status, strict=True))
            statuses.update(status)
            if not live or out is None:
                all_images += images
                all_sets += sets
                all_status += status
            if joined:
                rows, present, counted = joined.join(images)
                for each, own in counts.items():
                    own.add((named if each == rule else rules.named(each))[rows] & counted, present)
        summary = LabelSummary(rule=rule, images=statuses.total(), status=dict(statuses))
        if joined:  # which may still refuse the truth, and then no table is written
            trivial = {each.replace(" ", "_"): counts[each].figures() for each in TRIVIAL_RULES}
            summary = replace(summary, baselines=trivial, unnamed_classes=joined.finish())
            own = counts[rule]
            summary = replace(summary, **asdict(own.figures()), labelled=own.pictures)
    if adaptation:
        frequencies = dict(zip(names, adaptation.frequencies().tolist(), strict=True))
        summary = replace(summary, frequencies=frequencies)
    if unreadable := statuses["unreadable"]:
        stream.caution(f"{unreadable} rows have empty or NaN scores. Their status is unreadable.")
    return LabelSets(all_images, all_sets, all_status, summary, stream.cautions)


def _parse_rule(rule: Rule | float, has_thresholds: bool, adapt: bool) -> Rule | float:
    """The command gives a number as text."""
    if rule not in get_args(Rule):
        try:
            number = float(rule)
        except (TypeError, ValueError):
            number = np.nan
        if not 0 <= number <= 1:
            raise ShakenError(
                f"--rule takes {listed(get_args(Rule))} or a number from 0 to 1, not {rule!r}."
            )
        rule = number
    if adapt and rule != "tuned":
        raise ShakenError("--adapt moves the tuned threshold. Pass --rule tuned.")
    if rule in ("roc", "hybrid", "tuned") and not has_thresholds:
        raise ShakenError(
            f"The rule {rule} needs --thresholds, a folder that `shaken threshold` wrote."
        )
    return rule


def _threshold(rule: Rule | float, record: ThresholdsRecord | None, order: list[int]) -> Array:
    if not isinstance(rule, str):
        return np.array(rule)
    if record is None or rule == "knee":
        return np.zeros(0)
    if (stored := record.summary.threshold_of(rule)) is not None:
        return np.broadcast_to(stored, len(order))[order]
    if rule != "tuned":
        raise ShakenError(f"{about_roc(record.summary)[0]} Use another --rule.")
    raise ShakenError(
        "`shaken threshold` could not certify its guarantee, so there is no tuned threshold. "
        "Label more pictures, or ask for less."
    )


def _stored_order(record: ThresholdsRecord, stream: ScoreStream) -> list[int]:
    """The stored class of each of the stream's columns."""
    ours, theirs = record.origin, stream.origin
    if ours and theirs and (changed := differences(ours, theirs)):
        raise ShakenError(
            f"The thresholds were chosen on scores that differ from these in "
            f"{'; '.join(changed)}. Predict with the same model, views and class map, or run "
            "`shaken threshold` again."
        )
    if ours and not theirs:
        stream.caution("The scores don't say which model made them, so that can't be checked.")
    order = list(Classes(record.classes).find(stream.table.classes.ids).values())
    if sorted(order) != list(range(len(record.classes))) or len(order) < len(stream.table.classes):
        odd = set(record.classes) ^ set(stream.table.classes.ids)
        raise ShakenError(
            f"The thresholds and the scores differ in the classes {listed(sorted(odd))}. "
            "Use scores from the same model."
        )
    return order


def _surest_first(named: Array, scores: Array, names: Sequence[str]) -> list[list[str]]:
    rows = zip(named, np.argsort(-scores, 1, kind="stable"), strict=True)
    return [[names[at] for at in order[mask[order]]] for mask, order in rows]
