"""Which labels are probably wrong?"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import pyarrow as pa
from msgspec import Struct
from scipy.special import expit

from shaken._arrays import Array
from shaken._data.images import Images, name_unreadable, sample_rows
from shaken._data.open import Data, DataOptions, describe_data
from shaken._data.sketches import picture_id, read_sketches, thumbnail
from shaken._engine.blocks import Block
from shaken._engine.choices import choose_precision
from shaken._engine.engine import Cell
from shaken._engine.job import Inputs, open_inputs, output_table, warn_if_at_chance
from shaken._engine.noise.keys import SAMPLER
from shaken._engine.options import RunOptions
from shaken._engine.runner import Reduced, Runner, running, start_engine
from shaken._errors import ShakenError, warn
from shaken._gate.fitting.search import FOLDS, MANY_LABELS, MOST_FITTING_IMAGES
from shaken._gate.fitting.view_selection import order_views, suitable_views
from shaken._gate.passes.reducers import Observe, shows_features, views_for
from shaken._gate.policy.evidence import Evidence, LabelledEvidence, Shortlists, tamed
from shaken._gate.policy.neighbours import Neighbours, held_out_nearness
from shaken._gate.policy.scores import ViewPooling, fit_pooling
from shaken._labels.groups import INDEPENDENT, Grouping
from shaken._labels.overlap import label_table
from shaken._models.classifier import Model, ModelOptions
from shaken._options import Dtype, documented
from shaken._report.page import (
    DOUBTFUL,
    GOOD,
    NEUTRAL,
    Badge,
    Gallery,
    KeyFigure,
    Page,
    Section,
    Step,
    Table,
    Tile,
)
from shaken._report.queue import Queue, Queued
from shaken._report.result import Result
from shaken._report.words import number, percent, quoted, skipped
from shaken._store.files import Arrays, Location
from shaken._store.identity import Preprocessing, RunIdentity
from shaken._store.manifest import Manifest
from shaken._store.output import REPORT_MARK, require_replaceable, write_report

_SHORTLIST, _MOST_VIEWS, _CONFUSIONS = 20, 5, 20
_TRIAL_IMAGES, _TRIAL_IMAGES_OF_FEW = 600, 40
_FEWEST_TO_FIT = 500
_PLAINLY_WRONG = 4.0  # in log-odds; such labels would teach the fit to doubt the model
_BEYOND_DOUBT = 0.0  # in log-odds for the label; views seldom make suspects of such images
_ONE_IN = 8  # of them, by their hashes
_LIKELY = 0.99  # the suspicion from which a label is listed
_MOST_SHOWN, _IN_A_TERMINAL, _SIDE = 200, 8, 384
_LEAST_AGREEMENT = 0.8  # few data sets have a fifth of their labels wrong
_SURE_MISTAKES = 0.15  # a model is very sure of up to about this share of its own mistakes

# Against the label; the likeliest class; the model's clean answer; the hash of its input.
_DOUBTS = np.dtype([("log_odds", "f8"), ("suggested", "i8"), ("answer", "i8"), ("hash", "i8")])


class BegunSuspects(Manifest[RunIdentity], frozen=True, kw_only=True, tag="suspects"):
    pass


class Suspect(NamedTuple):
    """A row, as `row.label` or `row["label"]`. An unreadable image has None in the last two."""

    image: str
    label: str
    suggested: str | None
    suspicion: float | None

    def __getitem__(self, key: Any) -> Any:
        return self._asdict()[key] if isinstance(key, str) else tuple.__getitem__(self, key)


class Confusion(Struct, frozen=True):
    label: str
    suggested: str
    images: int


class SuspectsSummary(Struct, frozen=True, kw_only=True):
    model: str
    data: str
    images: int
    suspects: int  # those whose suspicion is at least `_LIKELY`
    agreement: float  # the share of the labels that are the model's own clean answer
    views: list[str]
    confusions: list[Confusion]
    unreadable: dict[str, str]
    warnings: list[str]
    preprocessing: Preprocessing


class Corrections(Queue, frozen=True, kw_only=True):
    labels: dict[str, str]  # every image's current one, so that the export is the whole data set


@dataclass(repr=False)
class Suspects(Result):
    """A list of (image, label, suggested, suspicion), the most suspect first."""

    _rows: list[Suspect]
    _figures: SuspectsSummary
    _queue: Corrections

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Suspect]:
        return iter(self._rows)

    def __getitem__(self, at: int) -> Suspect:
        return self._rows[at]

    @property
    def _summary(self) -> SuspectsSummary:
        return self._figures

    def to_arrow(self) -> pa.Table:
        """The rows, as they are written to `out`."""
        return pa.Table.from_pylist([row._asdict() for row in self._rows])

    @property
    def _preprocessing(self) -> Preprocessing | None:
        return self._figures.preprocessing

    def _page(self) -> Page:
        return _suspects_page(self._figures, self._rows, self._queue)


@documented
def suspects(
    model: Model,
    data: Data,
    *,
    out: Location | None = None,
    report: Location | None = None,
    labels: Location | None = None,
    label_column: str | None = None,
    split: str | None = None,
    glob: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: Dtype = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Suspects:
    """Rank every image by the evidence against its label, from its views and its neighbours.

    Use a model that was not trained on these labels, since a model remembers them.

    Args:
        model: As for `audit`.
        data: Labelled images: a path, arrays or a data set.
        out: A CSV file. An interrupted run resumes.
        report: An HTML file with the most suspect pictures, in which they can be corrected.
    """
    run = RunOptions(batch_size, device, dtype, ray, strict, progress)
    if report is not None:
        require_replaceable(Path(report), REPORT_MARK)
    sample = DataOptions(labels, split, limit, seed, label_column, glob, needs_labels=True)
    images = sample.open(data)
    if images.labels is None:
        raise ShakenError("There are no labels to doubt. Use class folders, or --labels FILE.")
    inputs = open_inputs(model, images, model_options, SAMPLER, progress).without_classless()
    exact = start_engine(inputs.probed, seed, run)
    engine, _ = choose_precision(exact, inputs.images, [], dtype)
    begun = BegunSuspects(identity=inputs.identity(seed))

    with (
        output_table(out, begun, Suspect._fields) as (add, blocks),
        running(engine, run, blocks) as runner,
    ):
        views = _choose_views(runner, inputs, seed)
        doubts, unreadable = _doubts(runner, inputs, list(views.values()), seed)
        warn_if_at_chance(inputs, doubts["answer"])
        rows = _ranked(inputs, doubts)
        pairs = Counter((r.label, r.suggested or "") for r in rows if (r.suspicion or 0) >= _LIKELY)
        summary = SuspectsSummary(
            model=inputs.probed.name,
            data=describe_data(data),
            images=len(rows),
            suspects=pairs.total(),
            agreement=float(np.mean((doubts["answer"] == inputs.targets)[doubts["answer"] >= 0])),
            views=list(views),
            confusions=[Confusion(*pair, count) for pair, count in pairs.most_common(_CONFUSIONS)],
            warnings=_about_training(inputs, doubts["hash"], progress),
            unreadable=name_unreadable(inputs.images, unreadable),
            preprocessing=inputs.probed.preprocess.to_record(),
        )
        if len(images) == limit and isinstance(data, str | os.PathLike):  # which can be read again
            images = replace(sample, limit=None).open(data)
        found = Suspects(rows, summary, _corrections(inputs, images, summary, rows))
        add(found)
        if report is not None:  # while the saved work is still there
            write_report(Path(report), found.to_html(), keep=True)
    return found


def _about_training(inputs: Inputs, hashes: Array, progress: bool) -> list[str]:
    known, seen = inputs.loaded.trained_on, 0
    if known.includes_whole(hashes):
        seen = len(hashes)
    elif len(known.hashes):
        sketches = read_sketches(inputs.images, progress)
        seen = int(label_table(inputs.images, sketches, Grouping(INDEPENDENT), known).trained.sum())
    if not seen:
        return []
    caution = (
        f"The model was trained on {seen:,} of these images, and remembers their labels, wrong "
        "ones too. Use a model that was trained on others."
    )
    warn(caution)
    return [caution]


class _ObserveDoubtful(Observe):
    """Where the model gives the label itself over half, its clean pass stands in for the views."""

    def rows_to_shake(self, evidence: Evidence, block: Block) -> Array:
        assert self.labels is not None
        return np.flatnonzero(_times_counted(evidence, self.labels[block.rows]))

    def read(self, saved: Arrays) -> Evidence:
        evidence = super().read(saved)
        np.copyto(evidence.shaken["vote"], evidence.answers[:, None], where=~evidence.observed)
        return evidence


def _times_counted(evidence: Evidence, labels: Array) -> Array:
    """Some images beyond doubt get their views all the same, and stand for the others in a fit."""
    is_sure = (evidence.answers == labels) & (evidence.clean["log_odds"] > _BEYOND_DOUBT)
    return np.where(is_sure, _ONE_IN * (evidence.hashes % _ONE_IN == 0), 1)


def _shortlists(evidence: Evidence, labels: Array, nearness: Array | None) -> Shortlists:
    """Each begins with the model's own answer, and holds its image's label."""
    assert evidence.shortlists is not None
    passes, spared = evidence.shortlists.passes.copy(), _times_counted(evidence, labels) == 0
    passes[spared] = passes[spared, :1]
    return replace(evidence.shortlists, passes=passes, nearness=nearness)


def _choose_views(runner: Runner, inputs: Inputs, seed: int) -> dict[str, Cell]:
    """As a gate does: by the labels where there are many, and else by what the model agrees on."""
    images, pool = inputs.images, views_for(inputs.probed)
    many = len(images) >= MANY_LABELS
    rows = sample_rows(len(images), _TRIAL_IMAGES if many else _TRIAL_IMAGES_OF_FEW, seed)
    passes = len(rows) * len(pool) + len(images) * (1 + _MOST_VIEWS)
    runner.engine.expect(passes)
    runner.announce(images, passes, [], at_most=True)

    def chosen_of(names: Sequence[str]) -> list[str]:
        assert inputs.targets is not None
        observe = Observe([pool[name] for name in names], _SHORTLIST, labels=inputs.targets[rows])
        read = runner.run("Trying views", images, observe, rows, "trying")
        if not len(read):
            return []
        draws = {name: [at] for at, name in enumerate(names)}
        tried = LabelledEvidence(read.found, inputs.targets[read.rows], len(inputs.classes), draws)
        return (order_views if many else suitable_views)(tried, _MOST_VIEWS)

    # Few labels take the first views that suit, so the others are seldom needed.
    chosen = [] if many else chosen_of(list(pool)[:_MOST_VIEWS])
    if len(chosen) < _MOST_VIEWS:
        chosen = chosen_of(list(pool))
    return {name: pool[name] for name in chosen}


def _doubts(
    runner: Runner, inputs: Inputs, cells: Sequence[Cell], seed: int
) -> tuple[Array, dict[int, str]]:
    """`_DOUBTS` for each image, and the unreadable ones. Only a sample fits, to save memory."""
    images, targets, count = inputs.images, inputs.targets, len(inputs.images)
    assert targets is not None
    found, unreadable = np.full(count, np.array((np.nan, -1, -1, 0), _DOUBTS)), dict[int, str]()

    def valid(read: Reduced[Evidence]) -> Reduced[Evidence]:
        read = read.without_invalid(read.found.invalid) if len(read) else read
        unreadable.update(read.unreadable)
        return read

    def judge(read: Reduced[Evidence], pooling: ViewPooling, nearness: Array | None) -> None:
        shortlists = _shortlists(read.found, targets[read.rows], nearness)
        own = _against_labels(pooling, shortlists, targets[read.rows])
        found["log_odds"][read.rows], found["suggested"][read.rows] = own
        found["answer"][read.rows], found["hash"][read.rows] = shortlists.classes[:, 0], read.hashes

    fitting = sample_rows(count, MOST_FITTING_IMAGES, seed)
    observe = _ObserveDoubtful(
        cells, _SHORTLIST, shows_features(inputs.probed), labels=targets[fitting]
    )
    read = valid(runner.run("Shaking", images, observe, fitting, "fitting"))
    pooling, neighbours, nearness = _fit(read.found, targets[read.rows], len(inputs.classes))
    judge(read, pooling, nearness)
    others = np.setdiff1d(np.arange(count), fitting)
    observe = _ObserveDoubtful(cells, _SHORTLIST, neighbours is not None, labels=targets[others])
    blocks = runner.stream("Shaking the rest", images, observe, others, "rest")
    for read in filter(len, map(valid, blocks)) if len(others) else ():
        features, nearness = read.found.features, None
        if neighbours is not None and features is not None:
            classes = _shortlists(read.found, targets[read.rows], None).classes
            nearness = neighbours.nearness(features, classes)
        judge(read, pooling, nearness)
    return found, unreadable


def _against_labels(
    pooling: ViewPooling, shortlists: Shortlists, labels: Array
) -> tuple[Array, Array]:
    """The log-odds against each label, and the likeliest class."""
    log_p, is_label = pooling(shortlists, True).log_p, shortlists.classes == labels[:, None]
    others = np.logaddexp.reduce(np.where(is_label, -np.inf, log_p), 1)
    return others - log_p[is_label], shortlists.classes[np.arange(len(labels)), log_p.argmax(1)]


def _fit(
    evidence: Evidence, labels: Array, classes: int
) -> tuple[ViewPooling, Neighbours | None, Array | None]:
    """What judges other images, and these images' nearness to the classes of other folds.

    Copies share a fold, and so can't vouch for each other.
    """
    shortlists, neighbours, nearness = _shortlists(evidence, labels, None), None, None
    folds = np.unique(evidence.hashes, return_inverse=True)[1] % FOLDS
    trusted = _against_labels(ViewPooling(), shortlists, labels)[0] < _PLAINLY_WRONG
    if np.bincount(folds[trusted], minlength=FOLDS).min() < _FEWEST_TO_FIT / FOLDS / 2:
        return ViewPooling(), None, None
    if (features := evidence.features) is not None:
        neighbours, nearness = held_out_nearness(features, labels, folds, shortlists.classes)
    # It has so few weights that no single label can sway them.
    rows = np.arange(len(labels)).repeat(trusted * _times_counted(evidence, labels))
    pooling = fit_pooling(_shortlists(evidence, labels, nearness)[rows], labels[rows], classes)
    return pooling, neighbours, nearness


def _ranked(inputs: Inputs, doubts: Array) -> list[Suspect]:
    names, targets, rows = inputs.classes.ids, inputs.targets, []
    assert targets is not None
    chances, suggested = expit(tamed(doubts["log_odds"])).round(12).tolist(), doubts["suggested"]
    for row in np.argsort(-doubts["log_odds"], kind="stable").tolist():  # NaN comes last
        found = (None, None) if suggested[row] < 0 else (names[suggested[row]], chances[row])
        rows.append(Suspect(inputs.images.ids[row], names[targets[row]], *found))
    return rows


def _corrections(
    inputs: Inputs, whole: Images, summary: SuspectsSummary, ranked: Sequence[Suspect]
) -> Corrections:
    """Of all suspects, or else the few that come closest. `whole` is the data before `--limit`."""
    images, queued = inputs.images, []
    row_of = {name: row for row, name in enumerate(images.ids)}
    for each in ranked[: min(summary.suspects or _IN_A_TERMINAL, _MOST_SHOWN)]:
        if each.suggested is not None and each.suggested != each.label:
            # Uncropped, since the model's crop may lack the very thing that was labelled.
            picture = images[row := row_of[each.image]]
            if picture.dtype != np.uint8:
                picture = inputs.probed.preprocess.standardise(picture)
            choices, jpeg = [each.label, each.suggested], thumbnail(picture, _SIDE)
            queued.append(Queued(each.image, picture_id(images, row), choices, jpeg=jpeg))
    assert whole.labels is not None
    labels = dict(zip(whole.ids, whole.labels.each(), strict=True))
    # Corrections use the model's names for the classes, so the other labels must too.
    spelling = {labels[each.image]: each.label for each in ranked}
    return Corrections(
        title=f"labels of {summary.data}",
        classes=inputs.classes.ids,
        examples={},
        images=queued,
        gate=f"suspects-{images.fingerprint()[:10]}",
        labels={image: spelling.get(label, label) for image, label in labels.items()},
    )


def _suspects_page(summary: SuspectsSummary, ranked: Sequence[Suspect], queue: Queue) -> Page:
    count, disputed = summary.suspects, 1 - summary.agreement
    decision = [f"{count:,} labels have less than a {1 - _LIKELY:.0%} chance by the model."]
    if not count:
        badge, end = Badge("No suspects", GOOD), "None is likely to be wrong."
    else:
        badge, end = Badge(f"{count:,} to check", DOUBTFUL), "The table ranks all labels."
        why = "Either they are wrong, or the model is."
        is_weak = summary.agreement < _LEAST_AGREEMENT
        if is_weak or count < _SURE_MISTAKES * disputed * summary.images:
            badge = Badge("Likely the model's mistakes", NEUTRAL)
            why = (
                f"But the model disagrees with {percent(disputed)} of all labels, so the top ones "
                "are likely to be mostly the model's own mistakes."
            )
        most = summary.confusions[0]
        decision += [why, f"Most often, {quoted(most.label)} looks like {quoted(most.suggested)}."]
    told = "{}. Labelled {}, but it looks like {}."
    tiles = [
        Tile(each.jpeg, each.image, [told.format(rank, *map(quoted, each.choices))])
        for rank, each in enumerate(queue.images, 1)
    ]
    pairs = [[each.label, each.suggested, str(each.images)] for each in summary.confusions]
    gallery = Gallery(f"The most suspect first. {end}", [("", tiles)])
    confusions = Table("The most frequent doubts.", ["current label", "suggested", "images"], pairs)
    first = [
        [each.image, each.label, each.suggested or "", number(each.suspicion, 4)]
        for each in ranked[:_IN_A_TERMINAL]
    ]
    return Page(
        f"Suspect labels in {summary.data}",
        f"{summary.images:,} images, by {summary.model} with {len(summary.views)} views",
        badge=badge,
        decision=decision,
        figures=[
            KeyFigure(f"{count:,}", "labels are suspect"),
            KeyFigure(percent(count / summary.images), "of all labels"),
            KeyFigure(percent(summary.agreement), "of the labels are the model's own answer"),
        ],
        lead=[Gallery("The most suspect labels.", [("", tiles[:4])])] if tiles else [],
        steps=[Step("correct them below the report, and export the corrected labels")],
        cautions=summary.warnings + skipped(summary.unreadable),
        key=Table("", ["image", "current label", "suggested", "suspicion"], first),
        sections=[Section("Labels to check", [gallery, confusions] if count else [gallery])],
        queue=queue if tiles else None,
        opens_with_queue=False,
    )
