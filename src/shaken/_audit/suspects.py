"""Which labels are probably wrong?"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
import pyarrow as pa
from scipy.special import expit

from shaken._audit.label_errors import Doubts, fit_judge
from shaken._audit.page.suspects import Suspect, suspects_page
from shaken._audit.records import COLUMNS, LIKELY, BegunSuspects, Confusion, SuspectsSummary
from shaken._data.images import Rows, sample_rows
from shaken._engine.engine import Cell
from shaken._errors import ShakenError, warn
from shaken._gate.evidence import Rivals, tamed
from shaken._gate.reducers import (
    HEAD_FEATURES,
    Observe,
    evidence_of,
    settings_of,
    shows_features,
    views_for,
)
from shaken._gate.split import FEWEST_TO_FIT, MOST_FITTING_IMAGES
from shaken._gate.view_selection import order_views, suitable_views
from shaken._models.classifier import ModelOptions
from shaken._page.page import Page
from shaken._page.result import Result
from shaken._run.options import DataOptions, RunOptions
from shaken._run.workspace import Options, Workspace
from shaken._stats import Array
from shaken._store.files import Arrays, Location
from shaken._store.identity import Preprocessing
from shaken._store.output import REPORT_MARK, require_replaceable, write_report

_SHORTLIST, _MOST_VIEWS, _SHOWN, _CONFUSIONS = 20, 5, 200, 20
_TRIAL_IMAGES, _TRIAL_IMAGES_OF_FEW = 600, 40


@dataclass(repr=False)
class Suspects(Result):
    """A list of (image, label, suggested, suspicion), the most suspect first."""

    _rows: list[Suspect]
    _figures: SuspectsSummary
    _pictures: dict[str, bytes]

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
        return suspects_page(self._figures, self._rows[:_SHOWN], self._pictures)


def suspects(
    model: object,
    data: object,
    *,
    out: Location | None = None,
    report: Location | None = None,
    labels: Location | None = None,
    split: str | None = None,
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
        report: An HTML file with the most suspect pictures.
    """
    run = RunOptions(batch_size, device, dtype, ray, progress)
    sample = DataOptions(labels, split, limit, seed, strict, needs_labels=True)
    options = Options(sample, run, model_options)
    if report is not None:
        require_replaceable(Path(report), REPORT_MARK)

    with Workspace(model, data, options, out) as work:
        if work.images.labels is None:
            raise ShakenError("There are no labels to doubt. Use class folders, or --labels FILE.")
        work.leave_out_classless()
        work.choose_precision([])
        add = work.table(BegunSuspects(identity=work.identity()), COLUMNS)
        views = _choose_views(work)
        doubts, hashes = _doubts(work, list(views.values()))
        found = _ranked(work, doubts, list(views), work.was_trained_on(hashes))
        add(found)
    if report is not None:
        write_report(Path(report), found.to_html())
    return found


def _observer(work: Workspace, rows: Rows, cells: Sequence[Cell], features: bool) -> Observe:
    assert work.targets is not None
    return Observe(settings_of(cells), cells, _SHORTLIST, features, labels=work.targets[rows])


def _choose_views(work: Workspace) -> dict[str, Cell]:
    """As a gate does: by the labels where there are many, and else by what the model agrees on."""
    pool, many = views_for(work.probed), len(work.images) >= FEWEST_TO_FIT
    count = _TRIAL_IMAGES if many else _TRIAL_IMAGES_OF_FEW
    rows = sample_rows(len(work.images), count, work.options.data.seed)
    passes = len(rows) * len(pool) + len(work.images) * (1 + _MOST_VIEWS)
    work.engine.expect(passes)
    work.announce(passes, [], at_most=True)
    observe = _observer(work, rows, list(pool.values()), features=False)
    state = work.run("Trying views", observe, rows, "trying")
    if not state or observe.labels is None:
        return {}
    tried = {name: evidence_of(state, [cell]) for name, cell in pool.items()}
    choose = order_views if many else suitable_views
    return {name: pool[name] for name in choose(tried, observe.labels[state["rows"]], _MOST_VIEWS)}


def _doubts(work: Workspace, cells: Sequence[Cell]) -> tuple[Doubts, Array]:
    """With the readable images' hashes. A sample fits the judge, so memory stays small."""
    count, targets = len(work.images), work.targets
    assert targets is not None
    found = Doubts(np.full(count, np.nan), np.full(count, -1))
    hashes = np.zeros(count, np.int64)

    def valid(state: Arrays, rows: Rows) -> tuple[Rows, Rivals, Array | None]:
        state = state | {"rows": rows[state["rows"]]}
        state = work.drop(state, evidence_of(state, cells).invalid)
        rivals, hashes[state["rows"]] = evidence_of(state, cells).rivals, state["hashes"]
        assert rivals is not None
        return state["rows"], rivals, state.get(HEAD_FEATURES)

    fitting = sample_rows(count, MOST_FITTING_IMAGES, work.options.data.seed)
    observe = _observer(work, fitting, cells, shows_features(work.probed))
    rows, rivals, features = valid(work.run("Shaking", observe, fitting, "fitting"), fitting)
    judge, own = fit_judge(rivals, targets[rows], features, hashes[rows], len(work.classes))
    found.log_odds[rows], found.suggested[rows] = own.log_odds, own.suggested
    others = np.setdiff1d(np.arange(count), fitting)
    observe = _observer(work, others, cells, judge.neighbours is not None)
    for block in work.stream("Shaking the rest", observe, others, "rest") if len(others) else ():
        if len(block.state["rows"]):
            rows, rivals, features = valid(block.state, others)
            if len(rows):
                own = judge(rivals, targets[rows], features)
                found.log_odds[rows], found.suggested[rows] = own.log_odds, own.suggested
    return found, hashes


def _ranked(work: Workspace, doubts: Doubts, views: list[str], trained_on: bool) -> Suspects:
    names, targets = work.classes.ids, work.targets
    assert targets is not None
    read = np.flatnonzero(doubts.suggested >= 0)
    work.warn_of_a_misfit(read, doubts.suggested[read])
    order = np.argsort(-doubts.log_odds, kind="stable").tolist()  # NaN comes last
    chances = expit(tamed(doubts.log_odds)).round(12).tolist()
    rows = []
    for row in order:
        suggested = None if doubts.suggested[row] < 0 else names[doubts.suggested[row]]
        chance = None if suggested is None else chances[row]
        rows.append(Suspect(work.images.ids[row], names[targets[row]], suggested, chance))
    pairs = Counter((r.label, r.suggested or "") for r in rows if (r.suspicion or 0) >= LIKELY)
    whether = "This one was trained on these very images, so" if trained_on else "If these were,"
    caution = (
        "A model remembers the labels that it was trained on, wrong ones too. "
        f"{whether} use a model that was trained on others."
    )
    warn(caution)
    summary = SuspectsSummary(
        model=work.probed.name,
        data=work.data_name,
        images=len(rows),
        suspects=pairs.total(),
        views=views,
        confusions=[Confusion(*pair, count) for pair, count in pairs.most_common(_CONFUSIONS)],
        unreadable=work.name_unreadable(),
        warnings=[caution],
        preprocessing=work.probed.preprocess.to_record(),
    )
    return Suspects(rows, summary, work.thumbnails(order[:_SHOWN]))
