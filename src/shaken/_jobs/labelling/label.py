"""Scores -> label sets, row by row. No torch."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shaken._data.classes import Classes
from shaken._errors import ShakenError, listed, warn
from shaken._jobs.labelling.rules import RULES, TRIVIAL_RULES, apply_rule
from shaken._jobs.labelling.scores import ScoreStream, open_scores
from shaken._jobs.labelling.threshold import Thresholds
from shaken._jobs.labelling.truth import SEPARATOR, Truth, require_joinable
from shaken._jobs.result import Result
from shaken._report.page import Page
from shaken._report.thresholds import label_page
from shaken._stats import Array
from shaken._stats.prevalence import Prevalence
from shaken._stats.sets import SetScore
from shaken._store.files import Json, Location
from shaken._store.output import growing_table


@dataclass(repr=False)
class LabelSets(Result):
    """The result of `shaken.label`. Its lists stay empty for a stream, which may be endless."""

    images: list[str]
    labels: list[list[str]]
    status: list[str]
    _summary: Json

    def to_dict(self) -> Json:
        return copy.deepcopy(self._summary)

    def to_arrow(self) -> pa.Table:
        return pa.table({"image": self.images, "labels": self.labels, "status": self.status})

    def _page(self) -> Page:
        return label_page(self._summary)


def label(
    scores: Any,
    *,
    rule: str | float,
    out: Location | None = None,
    thresholds: Thresholds | Location | None = None,
    truth: Any = None,
    adapt: bool = False,
    classes: Any = None,
) -> LabelSets:
    """Name the classes in each picture.

    Args:
        scores: As for `threshold`, or "-" to answer each line of standard input as it comes.
        rule: "knee", a number, or with `thresholds` also "roc", "hybrid" and "tuned".
        out: A CSV file, or "-" for standard output.
        truth: Score the sets against this, beside the trivial rules.
        adapt: Estimate how frequent each class is in these scores, and move the tuned cut to suit.
    """
    rule = _parse_rule(rule)
    if adapt and rule != "tuned":
        raise ShakenError("--adapt moves the tuned cut. Pass --rule tuned.")
    if rule in RULES[1:] and thresholds is None:
        raise ShakenError(
            f"The rule {rule} needs --thresholds, a folder that `shaken threshold` wrote."
        )
    record = None
    if thresholds is not None:
        record = (
            thresholds if isinstance(thresholds, Thresholds) else Thresholds._read(Path(thresholds))
        )._record
    result, statuses, example = LabelSets([], [], [], {}), Counter[str](), ""
    with open_scores(scores, classes) as stream:
        names = stream.classes.ids
        require_joinable(names)
        cuts = _Cuts(record, stream, rule, adapt)
        if adapt and not stream.live:
            with open_scores(scores, classes) as whole:
                for _, values in whole.chunks:
                    cuts.learn(values)
        known = None if truth is None else Truth(truth, stream.classes)
        tallies = {each: SetScore(len(names)) for each in (rule, *TRIVIAL_RULES)}
        with growing_table(
            None if out is None else Path(out), ("image", "labels", "status"), stream.live
        ) as add:
            for images, values in stream.chunks:
                if adapt and stream.live:
                    cuts.learn(values)
                named, status = apply_rule(rule, values, cuts.roc, cuts.tuned())
                ranked = np.argsort(-values, 1, kind="stable")
                sets = [
                    [names[at] for at in order[mask[order]]]
                    for order, mask in zip(ranked, named, strict=True)
                ]
                add(zip(images, map(SEPARATOR.join, sets), status, strict=True))
                statuses.update(status)
                example = images[0]
                if not stream.live or out is None:
                    result.images += images
                    result.labels += sets
                    result.status += status.tolist()
                if known is not None:
                    rows, present = known.join(images)
                    for each, tally in tallies.items():
                        tally.add(
                            (named if each == rule else apply_rule(each, values)[0])[rows], present
                        )
            if known is not None:
                known.require_all_joined(example)
    if statuses["unreadable"]:
        warn(f"{statuses['unreadable']} rows have empty or NaN scores. Their status is unreadable.")
    result._summary = {"rule": rule, "images": statuses.total(), "status": dict(statuses)}
    if adapt:
        result._summary["frequencies"] = dict(zip(names, cuts.frequencies().tolist(), strict=True))
    if known is not None:
        result._summary |= tallies[rule].figures() | {
            "labelled": tallies[rule].pictures,
            "baselines": {
                each.replace(" ", "_"): tallies[each].figures() for each in TRIVIAL_RULES
            },
        }
    return result


def _parse_rule(rule: str | float) -> str | float:
    if rule in RULES:
        return rule
    try:
        cut = float(rule)
    except (TypeError, ValueError):
        cut = np.nan
    if not 0 <= cut <= 1:
        raise ShakenError(f"--rule takes {listed(RULES)} or a number from 0 to 1, not {rule!r}.")
    return cut


class _Cuts:
    """Stored cuts in the order of these scores' columns, and the frequencies in these scores."""

    def __init__(self, record: Json | None, stream: ScoreStream, rule: str | float, adapt: bool):
        self.roc: float | None = None
        self.tuned: Callable[[], Array | None] = lambda: None
        if record is None:
            return
        order, summary = _match(record, stream), record["summary"]
        self.roc = summary["roc"]["score_threshold"]
        if rule in ("roc", "hybrid") and self.roc is None:
            raise ShakenError(
                f"Method 1 has no cut: {summary['roc']['no_cut']}. Use another --rule."
            )
        if rule != "tuned":
            return
        if summary["tuned"]["cuts"] is None:
            raise ShakenError(
                "These thresholds could not certify their guarantee, so they have no tuned cut. "
                "Label more pictures, or ask for less."
            )
        if adapt and summary["tuned"]["guarantee"]:
            warn("The guarantee was certified for the fixed cut. With --adapt it lapses.")
        fixed = np.array(list(summary["tuned"]["cuts"].values()))[order]
        self._model = Prevalence(**{k: np.array(v)[order] for k, v in record["prevalence"].items()})
        self._evidence, self._pictures = np.zeros(len(order)), 0
        self.tuned = lambda: self._model.move(fixed, self.frequencies()) if adapt else fixed

    def learn(self, scores: Array) -> None:
        readable = scores[~np.isnan(scores[:, 0])]
        self._evidence += self._model.evidence(readable)
        self._pictures += len(readable)

    def frequencies(self) -> Array:
        return self._model.estimate(self._evidence, self._pictures)


def _match(record: Json, stream: ScoreStream) -> list[int]:
    ours, theirs = record["origin"], stream.origin
    if ours and theirs and (changed := [key for key in ours if ours[key] != theirs.get(key)]):
        raise ShakenError(
            f"The thresholds were chosen on scores that differ from these in their "
            f"{', '.join(changed)}. Predict with the same model and views, or run `shaken "
            "threshold` again."
        )
    if ours and not theirs:
        warn(f"{stream.name} doesn't say which model and views made it, so that can't be checked.")
    found = Classes(tuple(record["classes"])).find(stream.classes.ids)
    if sorted(found.values()) != list(range(len(record["classes"]))) or len(found) < len(
        stream.classes
    ):
        odd = set(record["classes"]) ^ set(stream.classes.ids)
        raise ShakenError(
            f"The thresholds and the scores differ in the classes {listed(sorted(odd))}. "
            "Use scores from the same model."
        )
    return list(found.values())
