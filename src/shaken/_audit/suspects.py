"""Which labels are probably wrong?"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np
import pyarrow as pa
from scipy.special import expit

from shaken._arrays import Array
from shaken._audit.page.suspects import Suspect, suspects_page, worth_a_look
from shaken._audit.records import COLUMNS, LIKELY, BegunSuspects, Confusion, SuspectsSummary
from shaken._data.images import Rows, name_unreadable, sample_rows
from shaken._data.open import describe_data
from shaken._data.sketches import picture_id, read_sketches
from shaken._data.thumbnails import thumbnail
from shaken._engine.choices import choose_precision
from shaken._engine.diagnosis import warn_of_a_misfit
from shaken._engine.engine import Cell
from shaken._engine.inputs import Inputs, open_inputs
from shaken._engine.noise.keys import SAMPLER
from shaken._engine.options import DataOptions, RunOptions
from shaken._engine.output import output_table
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
from shaken._models.classifier import ModelOptions
from shaken._report.page import Page
from shaken._report.queue import Queue, Queued
from shaken._report.result import Result
from shaken._store.files import Location
from shaken._store.identity import Preprocessing
from shaken._store.output import REPORT_MARK, require_replaceable, write_report

_SHORTLIST, _MOST_VIEWS, _CONFUSIONS = 20, 5, 20
_SIDE = 384  # of a picture in the report
_TRIAL_IMAGES, _TRIAL_IMAGES_OF_FEW = 600, 40
_FEWEST_TO_FIT = 500
_PLAINLY_WRONG = 4.0  # in log-odds; such labels would teach the fit to doubt the model


@dataclass(frozen=True)
class Doubts:
    log_odds: Array  # against the label
    suggested: Array


@dataclass(frozen=True)
class Judge:
    pooling: ViewPooling
    neighbours: Neighbours | None = None

    def __call__(self, evidence: Evidence, labels: Array) -> Doubts:
        shortlists = evidence.shortlists
        assert shortlists is not None
        if self.neighbours is not None and evidence.features is not None:
            nearness = self.neighbours.nearness(evidence.features, shortlists.classes)
            shortlists = replace(shortlists, nearness=nearness)
        return _against_labels(self.pooling(shortlists, best=True).log_p, shortlists, labels)


def _against_labels(log_p: Array, shortlists: Shortlists, labels: Array) -> Doubts:
    """Each label is on its image's shortlist."""
    is_label = shortlists.classes == labels[:, None]
    others = np.logaddexp.reduce(np.where(is_label, -np.inf, log_p), 1)
    best = shortlists.classes[np.arange(len(labels)), log_p.argmax(1)]
    return Doubts(others - log_p[is_label], best)


def fit_judge(evidence: Evidence, labels: Array, classes: int) -> tuple[Judge, Doubts]:
    """A judge for other images, and the doubts on these from fits that did not see them.

    Copies share a fold, and so can't vouch for each other.
    """
    shortlists, features = evidence.shortlists, evidence.features
    assert shortlists is not None
    plain = Judge(ViewPooling())(evidence, labels)
    folds = np.unique(evidence.hashes, return_inverse=True)[1] % FOLDS
    trusted = plain.log_odds < _PLAINLY_WRONG
    if np.bincount(folds[trusted], minlength=FOLDS).min() < _FEWEST_TO_FIT / FOLDS / 2:
        return Judge(ViewPooling()), plain
    neighbours = None
    if features is not None:
        neighbours, nearness = held_out_nearness(features, labels, folds, shortlists.classes)
        shortlists = replace(shortlists, nearness=nearness)
    # It has so few weights that no single label can sway them.
    pooling = fit_pooling(shortlists[trusted], labels[trusted], classes)
    return Judge(pooling, neighbours), _against_labels(
        pooling(shortlists, True).log_p, shortlists, labels
    )


@dataclass(repr=False)
class Suspects(Result):
    """A list of (image, label, suggested, suspicion), the most suspect first."""

    _rows: list[Suspect]
    _figures: SuspectsSummary
    _queue: Queue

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
        return pa.Table.from_pylist([row._asdict() for row in self._rows])

    @property
    def _preprocessing(self) -> Preprocessing | None:
        return self._figures.preprocessing

    def _page(self) -> Page:
        return suspects_page(self._figures, self._rows, self._queue)


def suspects(
    model: object,
    data: object,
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
    dtype: str = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Suspects:
    """Rank every image by the evidence against its label, from its views and its neighbours.

    Use a model that was not trained on these labels, since a model remembers them.

    Args:
        out: A CSV file. An interrupted run resumes.
        report: An HTML file with the most suspect pictures, in which they can be corrected.
    """
    run = RunOptions(batch_size, device, dtype, ray, strict, progress)
    if report is not None:
        require_replaceable(Path(report), REPORT_MARK)
    images = DataOptions(labels, split, limit, seed, label_column, glob, needs_labels=True).open(
        data
    )
    if images.labels is None:
        raise ShakenError("There are no labels to doubt. Use class folders, or --labels FILE.")
    inputs = open_inputs(model, images, model_options, SAMPLER, progress).without_classless()
    exact = start_engine(inputs.probed, seed, run)
    engine, _ = choose_precision(exact, inputs.images, [], dtype)

    with (
        output_table(out, BegunSuspects(identity=inputs.identity(seed)), COLUMNS) as (add, blocks),
        running(engine, run, blocks) as runner,
    ):
        views = _choose_views(runner, inputs, seed)
        doubts, hashes, unreadable = _doubts(runner, inputs, list(views.values()), seed)
        warn_of_a_misfit(exact, inputs, doubts.suggested)
        seen = _seen_in_training(inputs, hashes, progress)
        name = describe_data(data)
        found = _ranked(inputs, name, doubts, list(views), unreadable, seen)
        add(found)
        if report is not None:  # while the saved work is still there
            write_report(Path(report), found.to_html(), keep=True)
    return found


def _seen_in_training(inputs: Inputs, hashes: Array, progress: bool) -> int:
    known = inputs.loaded.trained_on
    if known.includes_whole(hashes):
        return len(hashes)
    if not len(known.hashes):
        return 0
    sketches = read_sketches(inputs.images, progress)
    return int(label_table(inputs.images, sketches, Grouping(INDEPENDENT), known).trained.sum())


def _observer(inputs: Inputs, rows: Rows, cells: Sequence[Cell], features: bool) -> Observe:
    assert inputs.targets is not None
    return Observe(cells, _SHORTLIST, features, labels=inputs.targets[rows])


def _choose_views(runner: Runner, inputs: Inputs, seed: int) -> dict[str, Cell]:
    """As a gate does: by the labels where there are many, and else by what the model agrees on."""
    images, pool = inputs.images, views_for(inputs.probed)
    many = len(images) >= MANY_LABELS
    rows = sample_rows(len(images), _TRIAL_IMAGES if many else _TRIAL_IMAGES_OF_FEW, seed)
    passes = len(rows) * len(pool) + len(images) * (1 + _MOST_VIEWS)
    runner.engine.expect(passes)
    runner.announce(images, passes, [], at_most=True)
    observe = _observer(inputs, rows, list(pool.values()), features=False)
    read = runner.run("Trying views", images, observe, rows, "trying")
    if not len(read) or inputs.targets is None:
        return {}
    draws = {name: [at] for at, name in enumerate(pool)}
    tried = LabelledEvidence(read.found, inputs.targets[read.rows], len(inputs.classes), draws)
    choose = order_views if many else suitable_views
    return {name: pool[name] for name in choose(tried, _MOST_VIEWS)}


def _doubts(
    runner: Runner, inputs: Inputs, cells: Sequence[Cell], seed: int
) -> tuple[Doubts, Array, dict[int, str]]:
    """With the images' hashes, and the unreadable ones. A sample fits the judge, to save memory."""
    images, targets, count = inputs.images, inputs.targets, len(inputs.images)
    assert targets is not None
    found = Doubts(np.full(count, np.nan), np.full(count, -1))
    hashes, unreadable = np.zeros(count, np.int64), dict[int, str]()

    def valid(read: Reduced[Evidence]) -> Reduced[Evidence]:
        read = read.without_invalid(read.found.invalid) if len(read) else read
        hashes[read.rows] = read.hashes
        unreadable.update(read.unreadable)
        return read

    fitting = sample_rows(count, MOST_FITTING_IMAGES, seed)
    observe = _observer(inputs, fitting, cells, shows_features(inputs.probed))
    read = valid(runner.run("Shaking", images, observe, fitting, "fitting"))
    judge, own = fit_judge(read.found, targets[read.rows], len(inputs.classes))
    found.log_odds[read.rows], found.suggested[read.rows] = own.log_odds, own.suggested
    others = np.setdiff1d(np.arange(count), fitting)
    observe = _observer(inputs, others, cells, judge.neighbours is not None)
    blocks = runner.stream("Shaking the rest", images, observe, others, "rest")
    for read in filter(len, map(valid, blocks)) if len(others) else ():
        own = judge(read.found, targets[read.rows])
        found.log_odds[read.rows], found.suggested[read.rows] = own.log_odds, own.suggested
    return found, hashes, unreadable


def _ranked(
    inputs: Inputs,
    data: str,
    doubts: Doubts,
    views: list[str],
    unreadable: dict[int, str],
    seen: int,
) -> Suspects:
    images, names, targets = inputs.images, inputs.classes.ids, inputs.targets
    assert targets is not None
    order = np.argsort(-doubts.log_odds, kind="stable").tolist()  # NaN comes last
    chances = expit(tamed(doubts.log_odds)).round(12).tolist()
    rows = []
    for row in order:
        suggested = None if doubts.suggested[row] < 0 else names[doubts.suggested[row]]
        chance = None if suggested is None else chances[row]
        rows.append(Suspect(images.ids[row], names[targets[row]], suggested, chance))
    pairs = Counter((r.label, r.suggested or "") for r in rows if (r.suspicion or 0) >= LIKELY)
    cautions = []
    if seen:
        cautions.append(
            f"The model was trained on {seen:,} of these images, and remembers their labels, wrong "
            "ones too. Use a model that was trained on others."
        )
        warn(cautions[0])
    summary = SuspectsSummary(
        model=inputs.probed.name,
        data=data,
        images=len(rows),
        suspects=pairs.total(),
        agreement=float(np.mean(doubts.suggested == targets)),
        views=views,
        confusions=[Confusion(*pair, count) for pair, count in pairs.most_common(_CONFUSIONS)],
        unreadable=name_unreadable(images, unreadable),
        warnings=cautions,
        preprocessing=inputs.probed.preprocess.to_record(),
    )
    return Suspects(rows, summary, _to_review(inputs, summary, worth_a_look(summary, rows)))


def _to_review(inputs: Inputs, summary: SuspectsSummary, doubted: Sequence[Suspect]) -> Queue:
    """With the whole pictures, since the model's crop may lack the very thing that was labelled."""
    images, queued = inputs.images, []
    row_of = {name: row for row, name in enumerate(images.ids)}
    for each in doubted:
        row = row_of[each.image]
        picture = images[row]
        if picture.dtype != np.uint8:
            picture = inputs.probed.preprocess.standardise(picture)
        choices = [each.label, each.suggested or ""]
        queued.append(
            Queued(each.image, picture_id(images, row), choices, jpeg=thumbnail(picture, _SIDE))
        )
    return Queue(
        title=f"suspects in {summary.data}",
        classes=inputs.classes.ids,
        examples={},
        images=queued,
        gate=f"suspects-{images.fingerprint()[:10]}",
    )
