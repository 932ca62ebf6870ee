"""A labelled pool: each image's label, how many each class truly has, its files and its report."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from shaken._annotate.state import PoolIdentity, PoolManifest, PoolState, Stratum
from shaken._arrays import Array
from shaken._data.classes import Classes
from shaken._data.taxonomy import FINEST
from shaken._errors import ShakenError, listed
from shaken._labels.ledger import NO_CLASS_FITS, SKIPPED
from shaken._report.canvas import COLOURS, canvas, legend, literal
from shaken._report.page import (
    GOOD,
    NEUTRAL,
    Badge,
    Gallery,
    KeyFigure,
    Page,
    Plot,
    Section,
    Step,
    Table,
    Tile,
)
from shaken._report.result import Result
from shaken._report.words import percent, series, skipped
from shaken._store.contents import REPORT
from shaken._store.manifest import MANIFEST, read_manifest, require_unchanged, write_manifest
from shaken._store.model import WEIGHTS, ModelManifest
from shaken._store.output import (
    REPORT_MARK,
    discard,
    replacing_own,
    require_replaceable,
    set_aside,
    write_report,
)
from shaken._store.tables import csv_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LABELS, MODEL = "labels.csv", "model"

_MARK = b"image,label,by,p_correct"
_MOST_CLASSES_SHOWN, _MOST_CLASSES_PRINTED, _EXAMPLES = 12, 50, 7


class ClassCount(Struct, frozen=True):
    label: str
    by_person: int
    by_model: int
    interval: tuple[int, int]  # for the true number of its images in the pool
    may_be_missed: bool  # whether half of them or more may carry another label


class AnnotationSummary(Struct, frozen=True, kw_only=True):
    data: str
    images: int
    by_person: int
    by_model: int
    certified: bool  # false where people labelled everything
    max_error: float
    most_errors: int  # among the model's labels, with 95% confidence
    skipped: int  # by a person, and left without a label
    checks: int  # of the attempt that certified
    wrong_checks: int
    attempts: int
    rounds: int
    learner: str | None
    classes: list[ClassCount]
    unreadable: dict[str, str]
    ranks: dict[str, int]  # how many of the model's labels are at each, from fine to coarse


@dataclass(repr=False)
class Annotation(Result):
    """The result of `shaken.annotate`. Its table is `labels.csv`."""

    _figures: AnnotationSummary
    _table: pa.Table
    _examples: dict[str, list[Tile]]  # of the model's labels, by class

    @property
    def _summary(self) -> AnnotationSummary:
        return self._figures

    @property
    def certified(self) -> bool:
        """False where people labelled every image, so that there is nothing to certify."""
        return self._figures.certified

    @property
    def by_person(self) -> int:
        """How many images people saw."""
        return self._figures.by_person

    @property
    def by_model(self) -> int:
        """How many images the model labelled."""
        return self._figures.by_model

    def to_arrow(self) -> pa.Table:
        return self._table

    def _page(self) -> Page:
        return _annotation_page(self._figures, self._examples)


def annotation_of(state: PoolState, data: str) -> Annotation:
    """Of a finished pool, whose open images the model labels."""
    pool, by_model, ranking = state.pool, state.is_open, state.ranking
    rows = np.flatnonzero(pool.readable)
    labels = np.where(by_model, state.answers, state.labels)
    p_correct = np.where(labels == SKIPPED, np.nan, 1)
    if ranking is not None:
        chances = 1 - state.chances
        p_correct[state.ranked] = np.where(by_model[state.ranked], chances, p_correct[state.ranked])
    names = map(state.ledger.name_of, labels[rows].tolist())
    ranks = state.ranks.names(labels)
    table = {
        "image": [pool.images.ids[row] for row in rows.tolist()],
        "label": pa.array([name or None for name in names], pa.string()),
        "by": np.where(by_model[rows], "model", "person"),
        "p_correct": pa.array(p_correct[rows].round(6), from_pandas=True),
        "picture": [pool.key(row)[1] if pool.has_pictures else "" for row in rows.tolist()],
        "rank": pa.array(ranks[rows], mask=labels[rows] == SKIPPED),
    }
    strata, wrong = state.strata(), state.wrong
    inspections = [each.inspection(wrong) for each in strata]
    most_errors = _most_unseen(strata, wrong) if by_model.any() else 0
    classes = list(state.ledger.names) + [NO_CLASS_FITS] * (NO_CLASS_FITS in labels[rows])
    summary = AnnotationSummary(
        data=data,
        images=len(rows),
        by_person=len(rows) - int(by_model.sum()),
        by_model=int(by_model.sum()),
        certified=state.is_certified,
        max_error=state.limit,
        most_errors=most_errors,
        skipped=int(np.sum(labels[rows] == SKIPPED)),
        checks=sum(int(each.random.sum()) for each in inspections),
        wrong_checks=sum(int(each.wrong[each.random].sum()) for each in inspections),
        attempts=state.attempt.number,
        rounds=0 if ranking is None else ranking.round.number,
        learner=None if ranking is None else ranking.round.learner,
        classes=list(_counts(state, strata, classes, most_errors)),
        unreadable={pool.images.ids[row]: why for row, why in pool.unreadable().items()},
        ranks={
            rank: int(np.sum(ranks[by_model] == rank))
            for rank in (FINEST, *state.ranks.taxonomy.ranks)
        },
    )
    return Annotation(
        summary, pa.table(table), _examples(state, p_correct) if pool.has_pictures else {}
    )


def _examples(state: PoolState, p_correct: Array) -> dict[str, list[Tile]]:
    """For the largest classes, at even steps from the least sure image to the surest."""
    rows = state.least_sure_first()
    rows = rows[state.is_open[rows]]
    answers, examples = state.answers[rows], dict[str, list[Tile]]()
    for label, count in Counter(answers.tolist()).most_common(_MOST_CLASSES_SHOWN):
        steps = np.unique(np.linspace(0, count - 1, _EXAMPLES).astype(int))
        examples[state.ledger.name_of(label)] = [
            Tile(state.pool.thumbnail(row), state.pool.images.ids[row], [percent(p_correct[row])])
            for row in rows[answers == label][steps].tolist()
        ]
    return examples


def _most_unseen(strata: list[Stratum], wrong: Array, bounds: int = 1) -> int:
    """Of such errors, among the images that the model labels. So many bounds share the level."""
    most = (
        (each.inspection(wrong).most_errors(each.level / bounds) - each.found(wrong), each.left)
        for each in strata
    )
    return sum(int(np.clip(errors, 0, left)) for errors, left in most)


def _counts(
    state: PoolState, strata: list[Stratum], classes: list[int], most_errors: int
) -> Iterator[ClassCount]:
    holds, answers, reviews, is_open = (
        state.ranks.holds,
        state.answers,
        state.reviews,
        state.is_open,
    )
    labels, skips = state.labels[state.usable], np.sum(state.labels[: len(state.pool)] == SKIPPED)
    for label in classes:
        answered, by_person = holds(label, answers), int(holds(label, labels).sum())
        by_model, too_many, too_few = int(np.sum(answered & is_open)), 0, 0
        coarser = int(np.sum(holds(answers, label) & ~answered & is_open))
        if is_open.any():
            given = holds(label, reviews)
            too_many = min(_most_unseen(strata, answered & ~given, 2), most_errors, by_model)
            missed = ~answered & (given | (reviews == SKIPPED))
            too_few = min(_most_unseen(strata, missed, 2), most_errors + coarser)
        fewest = by_person + by_model - too_many
        most = by_person + by_model + too_few + int(skips)  # each skip may be of this class
        name = state.ledger.name_of(label)
        may_be_missed = too_few - coarser >= max(fewest + coarser, 1)
        yield ClassCount(name, by_person, by_model, (fewest, most), may_be_missed)


def require_own_files(folder: Path) -> None:
    require_replaceable(folder / LABELS, _MARK)
    require_replaceable(folder / REPORT, REPORT_MARK)
    _require_own_model(folder / MODEL)


def _require_own_model(folder: Path) -> None:
    """Each round of training replaces it."""
    manifest = read_manifest(folder, ModelManifest) if (folder / MANIFEST).exists() else None
    is_from_train = manifest is not None and manifest.training.data  # a pool's names no data
    if folder.is_symlink() or is_from_train or (manifest is None and (folder / WEIGHTS).exists()):
        raise ShakenError(
            f"{folder} is not this pool's model, and would be replaced. Move it away."
        )
    if manifest is not None:
        require_unchanged(folder, manifest)


def write_pool_files(folder: Path, result: Annotation, state: PoolState) -> None:
    table = result.to_arrow()
    rows = [table.column_names, *zip(*table.to_pydict().values(), strict=True)]
    with replacing_own(folder / LABELS, _MARK) as scratch:
        scratch.write_bytes("".join(map(csv_line, rows)).encode())
    write_report(folder / REPORT, result.to_html())
    _rename_the_models_classes(folder / MODEL, state)
    write_manifest(folder, PoolManifest(identity=PoolIdentity(), finished=True))


def withdraw_pool_files(folder: Path) -> None:
    """Their guarantee may no longer hold."""
    if (folder / LABELS).exists():
        write_manifest(folder, PoolManifest(identity=PoolIdentity()))
        discard(folder / REPORT)
        set_aside(folder / LABELS)


def _rename_the_models_classes(folder: Path, state: PoolState) -> None:
    """People may have changed them since it was trained."""
    if state.ranking is None or not (folder / MANIFEST).exists():
        return
    manifest = read_manifest(folder, ModelManifest)
    names = Classes.named(list(map(state.ledger.name_of, state.ranking.round.classes))).ids
    if len(names) == len(manifest.classes) and names != manifest.classes:
        write_manifest(folder, replace(manifest, classes=names))


def _annotation_page(summary: AnnotationSummary, examples: dict[str, list[Tile]]) -> Page:
    limit, cautions = percent(summary.max_error), skipped(summary.unreadable)
    if summary.skipped:
        cautions.append(f"{summary.skipped:,} images were skipped, and have no label.")
    badge = Badge("Labelled by people", NEUTRAL)
    decision = [f"People saw every image. No model could be shown to keep a limit of {limit}."]
    figures, sections = [KeyFigure(f"{summary.by_person:,}", "images were seen by people")], []
    if summary.by_model:
        badge = Badge("Certified", GOOD)
        decision = [
            f"People saw {summary.by_person:,} images, and the model labelled the other "
            f"{summary.by_model:,}.",
            f"With 95% confidence, at most {limit} of those are wrong.",
        ]
        if len(summary.ranks) > 1:
            shares = (
                f"{percent(n / summary.by_model)} at {rank!r}" for rank, n in summary.ranks.items()
            )
            decision.append(
                "That holds for the fine labels alone, and for the coarse ones alone. By rank, the "
                f"model gave {series(list(shares))}."
            )
            if not summary.ranks[FINEST]:
                decision.append(
                    "Too few of its fine answers seemed safe to be worth a check. If you need "
                    "fine labels, label the pool without --taxonomy."
                )
        if rare := [each.label for each in summary.classes if each.may_be_missed]:
            decision.append(
                f"The model can't be shown to find {listed(rare, 5)}: the checks are too few to "
                "rule out that half of such a class carries another label."
            )
        figures += [
            KeyFigure(percent(summary.by_model / summary.images), "were labelled by the model"),
            KeyFigure(f"{summary.wrong_checks:,} of {summary.checks:,}", "random checks failed"),
        ]
        note = (
            f"The labels come from {summary.learner}. Each row goes from its least sure image to "
            "its surest, with the estimated chance that the label is right."
        )
        if examples:
            sections = [Section("What the model labelled", [Gallery(note, list(examples.items()))])]
        else:
            decision.append(f"The labels come from {summary.learner}, and no picture was read.")
    counts = Table(
        "The true number of each class's images lies in its range, with 95% confidence."
        + (" A coarser class counts all within it." if len(summary.ranks) > 1 else ""),
        ["class", "by people", "by the model", "true number"],
        list(map(_row, summary.classes)),
    )
    is_long = len(summary.classes) > _MOST_CLASSES_PRINTED
    return Page(
        "Labels",
        f"{summary.images:,} images of {summary.data}",
        badge=badge,
        decision=decision,
        figures=figures,
        lead=[Plot("classes", "Who labelled the largest classes.", partial(_class_bars, summary))],
        steps=[Step("to correct labels or to add pictures, run the same command again")],
        cautions=cautions,
        key=None if is_long else counts,
        sections=[*sections, Section("Each class", [counts])] if is_long else sections,
    )


def _class_bars(summary: AnnotationSummary) -> "Figure":
    rows = sorted(summary.classes, key=lambda row: -row.by_person - row.by_model)[
        :_MOST_CLASSES_SHOWN
    ]
    figure, (plot,) = canvas(("images", ""))
    places, by_person = range(len(rows)), [row.by_person for row in rows]
    plot.barh(places, by_person, color=COLOURS[4], label="people")
    plot.barh(
        places, [row.by_model for row in rows], left=by_person, color=COLOURS[0], label="the model"
    )
    plot.set_yticks(places, [literal(row.label, 24) for row in rows], fontsize=9)
    plot.invert_yaxis()
    legend(figure, plot)
    return figure


def _row(count: ClassCount) -> list[str]:
    low, high = count.interval
    spread = f"{low:,}" if low == high else f"{low:,} to {high:,}"
    return [count.label, f"{count.by_person:,}", f"{count.by_model:,}", spread]
