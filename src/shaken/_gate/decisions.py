"""What a gate has decided, as users get it: the result, its figures and its page. No torch."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa

from shaken._arrays import Array
from shaken._data.images import Images
from shaken._data.taxonomy import FINEST
from shaken._gate.acceptance import DecisionTable
from shaken._gate.drift import CHANGES_SHOWN, changes_in_words
from shaken._gate.drift_detector import DriftFound
from shaken._gate.figures import (
    ClassMisses,
    RankFigures,
    about_misses,
    about_ranks,
    class_misses,
    mean_of,
    rank_figures,
)
from shaken._gate.report import rank_sections
from shaken._report import page
from shaken._report.page import Badge, Gallery, KeyFigure, Page, Section, Step, Table, Tile
from shaken._report.queue import Queue
from shaken._report.result import Result
from shaken._report.words import number, percent, skipped
from shaken._store.files import Json, as_dict
from shaken.stats.selective import aurc
from shaken.stats.votes import NO_CLASS

_NEARLY_ALL = 0.8
_OF_A_TABLE = (
    "A table can't show training images, bursts, or whether the model is still the same. Drift is "
    "tested on its scores alone, so keep up the spot checks."
)
_LEARN = "shaken learn GATE DECISIONS.csv --labels REVIEWED.csv --out new-gate"


class Decision(NamedTuple):
    """An unreadable image has no label and no `p_correct`; one that wasn't shaken, no entropy."""

    image: str
    label: str | None
    p_correct: float | None
    accepted: bool
    entropy: float | None = None
    passes: int = 0
    reason: str | None = None  # why it goes to review
    spot_check: bool = False
    candidates: list[str] | None = None  # from a gate made with `sets`
    group: str | None = None  # from a gate made with `per_group`
    rank: str = FINEST  # or the taxonomy's column that the label is from


@dataclass(frozen=True)
class TriagePictures:
    queue: Queue | None = None
    drifted: dict[str, bytes] = field(default_factory=dict)
    ordinary: dict[str, bytes] = field(default_factory=dict)  # from the calibration


class Decisions(Result):
    """A list of `Decision`, and a column for each of their fields, with NaN where one is empty."""

    image: list[str]
    label: list[str | None]
    p_correct: Array
    accepted: Array
    entropy: Array
    passes: Array
    reason: list[str | None]
    spot_check: Array | None  # where a share was asked for, or a queue written
    candidates: list[list[str]] | None  # from a gate made with `sets`
    group: list[str] | None  # from a gate made with `per_group`
    rank: list[str]

    def __init__(
        self, table: DecisionTable, shown: TriagePictures | None = None, data: Images | None = None
    ) -> None:
        self._table, self._shown, self._data = table, shown or TriagePictures(), data
        vars(self).update(table.main_columns)

    def __reduce__(self) -> tuple[object, ...]:
        return Decisions, (self._table, self._shown)

    def __len__(self) -> int:
        return len(self.image)

    def __iter__(self) -> Iterator[Decision]:
        return (self[at] for at in range(len(self)))

    @overload
    def __getitem__(self, key: int) -> Decision: ...
    @overload
    def __getitem__(self, key: slice) -> "Decisions": ...
    @overload
    def __getitem__(self, key: str) -> Sequence[Any] | Array: ...
    def __getitem__(self, key: int | slice | str) -> "Decisions | Sequence[Any] | Array":
        """An image's `Decision` by its position, some `Decisions`, or a column by its name.

        The shares of a slice are its own. Its drift and warnings remain those of the whole.
        """
        if isinstance(key, slice):
            return Decisions(self._table[key], data=self._data)
        if isinstance(key, str):
            return self.reason if key == "reason" else self._table.columns()[key]
        return Decision(
            self.image[key],
            self.label[key],
            _or_none(self.p_correct[key]),
            bool(self.accepted[key]),
            _or_none(self.entropy[key]),
            int(self.passes[key]),
            self.reason[key],
            self.spot_check is not None and bool(self.spot_check[key]),
            None if self.candidates is None else self.candidates[key],
            None if self.group is None else self.group[key],
            self.rank[key],
        )

    def to_arrow(self) -> pa.Table:
        columns = self._table.columns().items()
        return pa.table({name: pa.array(cells, from_pandas=True) for name, cells in columns})

    @property
    def _summary(self) -> Json:
        return _summary(self._table)

    def _page(self) -> Page:
        return triage_page(self._table, self._shown)


def images_of(decisions: Decisions) -> Images | None:
    """Those of a triage, for `learn`."""
    return decisions._data  # noqa: SLF001


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _summary(table: DecisionTable) -> Json:
    facts, columns, drift = table.facts, table.main_columns, table.facts.drift
    counted, sets = table.counted, columns["candidates"]
    read, accepted = (table.predictions.passes > 0) & counted, table.accepted & counted
    answer, count = (Counter(columns["label"]).most_common(1) or [(None, 0)])[0]
    held = int(table.drifted.sum()) if facts.options.on_drift == "review" else 0
    own = set(table.images) if facts.unreadable else ()
    summary = facts.remarks | {
        "images": len(table),
        "groups": None if table.groups is None else int(counted.sum()),
        "coverage": mean_of(accepted[counted]),
        "ranks": _ranks(table),
        "passes_per_image": mean_of(table.predictions.passes[read]) or 0.0,
        "estimated_accuracy": mean_of(columns["p_correct"][read]),
        "estimated_error": mean_of(1 - columns["p_correct"][accepted]),
        "certified": facts.certified,
        **facts.promise.as_json(facts.classes),
        "drift": bool(drift.changes) if drift.tested else None,
        "changes": drift.changes,
        "stretches": drift.stretches,
        "held_for_drift": held,
        "all_reviewed": bool(held and not accepted.any()),
        "unreadable": {name: why for name, why in facts.unreadable.items() if name in own},
        "sets_size": None if sets is None else mean_of(np.array(list(map(len, sets)))[read]),
        "foreign": int(np.sum((table.reasons == "foreign") & counted)),
        "spot_checks": int(np.sum(accepted & table.drawn)),
        "spot_check_share": facts.checked_share or 0.0,
        "commonest_answer": answer,
        "commonest_share": count / max(len(table), 1),
        "preprocessing": facts.preprocessing,
    }
    if table.targets is not None and read.any():
        summary |= _by_the_labels(table, table.targets, read)
    return as_dict(summary)


def _ranks(table: DecisionTable) -> list[RankFigures]:
    rows = table.counted
    labels = None if table.targets is None else table.targets[rows]
    return rank_figures(labels, table.answers[rows], table.accepted[rows], table.facts.taxonomy)


def _misses(table: DecisionTable) -> list[ClassMisses]:
    """Of the classes that have a limit, if the images have labels."""
    facts, rows = table.facts, table.counted
    if table.targets is None or not facts.promise.max_miss:
        return []
    decided = table.targets[rows], table.answers[rows], table.accepted[rows]
    found = class_misses(*decided, facts.promise, facts.taxonomy, facts.classes)
    return [row for row in found if row.max_miss is not None]


def _by_the_labels(table: DecisionTable, targets: Array, read: Array) -> Json:
    found, in_sets = table.predictions, None
    right, model_is_right = found.answers == targets, found.model_answers == targets
    taxonomy = table.facts.taxonomy
    if table.candidates is not None:
        listed = np.array(
            [label in own for label, own in zip(targets, table.candidates, strict=True)]
        )
        in_sets = mean_of(listed[read & (targets != NO_CLASS) & ~taxonomy.is_coarse(targets)])
    return {
        "accuracy": float(right[read].mean()),
        "error": mean_of(~taxonomy.holds(table.answers, targets)[table.accepted & read]),
        "misses": _misses(table),
        "aurc": aurc(found.log_odds[read], right[read]),
        "baseline_aurc": aurc(found.model_log_odds[read], model_is_right[read]),
        "sets_coverage": in_sets,
    }


def triage_page(table: DecisionTable, shown: TriagePictures) -> Page:
    summary, drift, queue = _summary(table), table.facts.drift, shown.queue
    badge = Badge("No drift", page.GOOD) if drift.tested else Badge("Decided", page.NEUTRAL)
    if drift.changes or not table.facts.certified:
        badge = Badge("Drift" if drift.changes else "Not certified", page.BAD)
    strips, is_a_table = _what_changed(drift, shown), table.facts.preprocessing is None
    # Without their answers, so that no spot check stands out.
    first = [Tile(each.jpeg, each.image, []) for each in (queue.images[:4] if queue else ())]
    lead = [Gallery("The first images of the queue.", [("", first)])] if first else []
    ranks = _ranks(table)
    sections = [*rank_sections(ranks), Section("Figures", [_figures(summary)])]
    if strips:
        note = "The images that show the drift most."
        lead = [Gallery(note, [(strips[0][0], strips[0][1][:4])])]
        sections.insert(0, Section("What has changed", [Gallery(note, strips)]))
    return Page(
        "Triage",
        f"{len(table):,} images of {summary['data']}",
        badge=badge,
        decision=_decision(table, summary, ranks),
        figures=[
            KeyFigure(percent(summary["coverage"]), f"of the {_unit(table)} are accepted"),
            KeyFigure(f"{np.sum(~table.accepted & table.counted):,}", "go to review"),
            KeyFigure(f"{summary['spot_checks']:,}", "spot checks"),
            KeyFigure(f"{summary['foreign']:,}", "foreign images"),
        ],
        lead=lead,
        steps=[_step(summary)],
        cautions=summary["warnings"] + skipped(summary["unreadable"]) + [_OF_A_TABLE] * is_a_table,
        sections=sections,
        preprocessing=None if is_a_table else str(table.facts.preprocessing),
        queue=queue if queue is not None and queue.images else None,
    )


def _what_changed(drift: DriftFound, shown: TriagePictures) -> list[tuple[str, list[Tile]]]:
    strips = [
        (change.what, [Tile(shown.drifted.get(name), name, []) for name in change.examples])
        for change in drift.changes[:CHANGES_SHOWN]
    ]
    if strips and shown.ordinary:
        ordinary = [Tile(jpeg, name, []) for name, jpeg in shown.ordinary.items()]
        strips.append(("ordinary images of the calibration", ordinary))
    return strips


def _unit(table: DecisionTable) -> str:
    return "answers" if table.groups is None else "groups"


def _decision(table: DecisionTable, summary: Json, ranks: list[RankFigures]) -> list[str]:
    facts = table.facts
    accepted, foreign = int(table.accepted[table.counted].sum()), summary["foreign"]
    found = [
        f"{accepted:,} {_unit(table)} ({percent(summary['coverage'])}) are accepted, and "
        f"{table.counted.sum() - accepted:,} go to review"
        + (f", {foreign:,} of them as foreign images." if foreign else "."),
        *about_ranks(ranks),
    ]
    if summary["drift"]:
        found.append(_about_drift(table))
    elif not table.facts.certified:
        found.append("The gate is not certified, and so accepts nothing.")
    else:
        drift = "No drift was seen."
        if summary["drift"] is None:
            drift = "There are too few distinct images to test for drift."
        promise = facts.promise.in_words(facts.classes, bool(facts.taxonomy))
        found.append(f"{drift} The gate promises that {promise}.")
    # Another mix of classes is no drift, but a batch of one answer is worth a look.
    if summary["commonest_answer"] is not None and summary["commonest_share"] >= _NEARLY_ALL:
        share = percent(summary["commonest_share"])
        found.append(f"The answer is {summary['commonest_answer']!r} for {share} of the images.")
    if (error := summary.get("error")) is not None:
        found.append(f"By the labels, {percent(error)} of the accepted answers are wrong.")
    return found + about_misses(_misses(table))


def _about_drift(table: DecisionTable) -> str:
    drift, is_held = table.facts.drift, table.facts.options.on_drift == "review"
    drifted = sum(stretch.images for stretch in drift.stretches)
    changed = f"have changed ({changes_in_words(drift.changes)})"
    outcome = "they go to review" if is_held else "don't rely on the promise"
    if drifted >= np.count_nonzero(table.predictions.passes[table.counted]):
        return f"The images {changed}, so {outcome}."
    longest, *others = sorted(drift.stretches, key=lambda stretch: -stretch.images)
    which = f"The longest of {1 + len(others):,} stretches" if others else "The stretch"
    return (
        f"{drifted:,} {'images' if table.groups is None else 'groups'} {changed}, so {outcome}. "
        f"{which} runs from {longest.first} to {longest.last}."
    )


def _step(summary: Json) -> Step:
    if summary["drift"]:
        return Step("fix the cause, or review the queue and learn from it", _LEARN)
    if checks := summary["spot_checks"]:
        return Step(
            f"review the queue with its {checks:,} spot checks, and test the promise",
            "shaken monitor GATE DECISIONS.csv --labels REVIEWED.csv",
        )
    if not summary["certified"]:
        return Step("have the images reviewed (--report), and learn a gate from that", _LEARN)
    if summary["preprocessing"] is None:
        return Step("run this with --spot-check 0.02, and have the rows that are `asked` labelled")
    return Step("run this with --report, for a queue in which reviewers also test the promise")


def _figures(summary: Json) -> Table:
    doubt = ", unreliable under drift" if summary["drift"] else ""
    rows = [
        [f"estimated accuracy of all answers{doubt}", percent(summary["estimated_accuracy"])],
        ["passes an image", number(summary["passes_per_image"], 2)],
    ]
    if summary["sets_size"] is not None:
        rows.append(["candidate classes an image", number(summary["sets_size"], 2)])
    if "accuracy" in summary:
        rows.append(["accuracy by the labels", percent(summary["accuracy"])])
        rows.append(["AURC", number(summary["aurc"], 4)])
        rows.append(["AURC of max softmax", number(summary["baseline_aurc"], 4)])
    return Table("", ["figure", "value"], rows)
