"""Calibrations on saved passes, so that hundreds of them cost no more passes than one.

It takes the steps of `shaken.calibrate` with that function's own parts.
"""

from dataclasses import dataclass, replace

import numpy as np

from shaken._engine.engine import Cell
from shaken._engine.task import Reducer
from shaken._gate.certify import Promise, accepted_at, certify
from shaken._gate.evidence import Evidence, Rivals, glance, shortlist_of, sight
from shaken._gate.fit import fit_gate, unfitted_procedure
from shaken._gate.observe import MOST_VIEWS
from shaken._gate.score_selection import CHOSEN_VIEWS, Observed
from shaken._gate.split import Needs, split
from shaken._gate.summary import Decided
from shaken._gate.view_selection import order_views, suitable_views, trial_share
from shaken._noise.fixed_views import FIXED_VIEWS
from shaken._noise.settings import Setting
from shaken._run.options import DataOptions, RunOptions
from shaken._run.workspace import Options, Workspace


class AllViews(Reducer):
    settings = tuple(Setting(view, 1.0) for view in FIXED_VIEWS.values())

    def __call__(self, engine, block, state):
        if "logits" not in state:
            clean = engine.inspect(block, Cell(), ["features"])
            views = [logits for _, logits in engine.run(block, list(map(Cell, self.settings)))]
            state["features"] = clean["features"].cpu().numpy()
            state["logits"] = np.stack([each.cpu() for each in (clean["logits"], *views)], 1)
            yield 1.0


def save_passes(model, data, path):
    if not path.exists():
        options = Options(DataOptions(), RunOptions(dtype="fp32", progress=True), {})
        with Workspace(model, data, options) as work:
            state = work.run("All views", AllViews())
            labels = work.targets[state["rows"]]
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, logits=state["logits"], features=state["features"], labels=labels)
    return Passes(**np.load(path))


class Passes:
    def __init__(self, logits, features, labels, names=tuple(FIXED_VIEWS), shortlist=20):
        self.logits, self.features, self.labels, self.names = logits, features, labels, list(names)
        clean = sight(logits[:, 0], None, False)
        answers, classes = logits[:, 0].argmax(1), shortlist_of(logits[:, 0], shortlist)
        by_pass = logits.swapaxes(0, 1)
        shaken = np.stack([sight(each, answers, False) for each in by_pass[1:]], 1)
        glances = np.stack([glance(each, classes) for each in by_pass], 1)
        self.all = Evidence(clean, shaken, Rivals(classes, glances))

    def evidence(self, rows, views):
        places = np.array([self.names.index(view) for view in views], int)
        rivals = self.all.rivals
        glances = rivals.glances[rows[:, None], np.append(0, places + 1)]
        shaken = self.all.shaken[rows[:, None], places]
        return Evidence(self.all.clean[rows], shaken, Rivals(rivals.classes[rows], glances))

    def fit(self, rows, wish, seed):
        """A procedure from these labelled rows, each of which counts as an image of its own."""
        shakes = wish.passes != 1
        parts = split(np.arange(len(rows)), None, Needs(None, shakes), seed)
        fitting, views = rows[parts.fitting], []
        if shakes:
            trying = fitting[trial_share(len(fitting))]
            tried = {view: self.evidence(trying, [view]) for view in self.names}
            choose = order_views if parts.fits_a_score else suitable_views
            most = MOST_VIEWS if parts.fits_a_score else wish.views_for_all
            views = choose(tried, self.labels[trying], most)
        if not parts.fits_a_score:
            used = rows[parts.used]
            procedure = unfitted_procedure(self.evidence(used, views), self.labels[used], wish)
            return Replayed(self, procedure, views, None, None, rows[parts.certifying])
        observed = Observed(
            self.evidence(fitting, []),
            {CHOSEN_VIEWS: self.evidence(fitting, views)} if views else {},
            self.labels[fitting],
            self.logits.shape[2],
            self.features[fitting],
        )
        fit = fit_gate(observed, parts.folds, wish)
        fitted = Decided.by(fit.procedure, fit.evidence, observed.labels, None).judged
        return Replayed(self, fit.procedure, views, fit.neighbours, fitted, rows[parts.certifying])


@dataclass
class Replayed:
    passes: Passes
    procedure: object
    views: list
    neighbours: object
    fitted: object
    certifying: np.ndarray

    def decide(self, rows):
        evidence = self.passes.evidence(rows, self.views)
        if self.neighbours is not None:
            near = self.neighbours.nearness(self.passes.features[rows], evidence.rivals.classes)
            evidence = replace(evidence, rivals=replace(evidence.rivals, nearness=near))
        return Decided.by(self.procedure, evidence, self.passes.labels[rows], None)

    def accepts(self, tested, new, limit):
        """Which of the `new` judged images a cut that `tested` certifies accepts."""
        return accepted_at(new.log_odds, certify(self.fitted, tested, Promise(limit, 0.95)))
