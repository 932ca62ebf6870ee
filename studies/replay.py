"""Calibrations on saved passes, so that hundreds of them cost no more passes than one.

It takes the steps of `shaken.calibrate` with that function's own parts.
"""

from dataclasses import dataclass, replace

import numpy as np

from shaken._engine.engine import Cell
from shaken._engine.task import Reducer
from shaken._gate.certificate.certify import CalibrationSet, accepted_at, certify
from shaken._gate.certificate.promise import Promise
from shaken._gate.fitting.fit import fit_policy, unfitted_policy
from shaken._gate.fitting.search import CHOSEN_VIEWS
from shaken._gate.fitting.split import split
from shaken._gate.fitting.view_selection import choose_views, trial_share
from shaken._gate.policy.evidence import Evidence, LabelledEvidence
from shaken._gate.policy.runtime import CleanPass
from shaken._noise.fixed_views import FIXED_VIEWS
from shaken._noise.keys import GATE_SAMPLER
from shaken._noise.settings import Setting
from shaken._run.inputs import open_inputs
from shaken._run.options import DataOptions, RunOptions
from shaken._run.runner import Runner, start_engine


class AllViews(Reducer):
    settings = tuple(Setting(view, 1.0) for view in FIXED_VIEWS.values())

    def __call__(self, engine, block, saved):
        clean = engine.inspect(block, Cell(), ["features"])
        views = [logits for _, logits in engine.run(block, list(map(Cell, self.settings)))]
        saved["features"] = clean["features"].cpu().numpy()
        saved["logits"] = np.stack([each.cpu() for each in (clean["logits"], *views)], 1)
        yield 1.0

    def read(self, saved):
        return {name: saved[name] for name in ("logits", "features")}


def save_passes(model, data, path):
    if not path.exists():
        inputs = open_inputs(model, DataOptions().open(data), {}, GATE_SAMPLER, progress=True)
        options = RunOptions(progress=True)
        runner = Runner(start_engine(inputs.probed, 0, options), options)
        read = runner.run("All views", inputs.images, AllViews())
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **read.found, labels=inputs.targets[read.rows])
    return Passes(**np.load(path))


@dataclass
class SavedLogits:
    """A runtime without a model."""

    logits: np.ndarray  # (images, the clean pass and the views, classes)
    independent = False

    def shaken(self, draws, rows):
        return ((draw, self.logits[rows, 1 + draw]) for draw in draws)


class Passes:
    def __init__(self, logits, features, labels, shortlist=20):
        self.logits, self.features, self.labels = logits, features, labels
        self.names, everything = list(FIXED_VIEWS), np.arange(len(labels))
        clean = CleanPass(everything, logits[:, 0], None, ())
        self.all = Evidence.begun(clean, False, len(self.names), shortlist)
        list(self.all.complete(len(self.names), everything, SavedLogits(logits)))

    def labelled(self, rows, sources):
        """`sources` gives each one's views."""
        draws = {name: list(map(self.names.index, views)) for name, views in sources.items()}
        return LabelledEvidence(self.all[rows], self.labels[rows], self.logits.shape[2], draws)

    def evidence(self, rows, views):
        evidence = self.labelled(rows, {CHOSEN_VIEWS: views}).under(CHOSEN_VIEWS)
        return replace(evidence, features=self.features[rows])

    def fit(self, rows, search, seed):
        """A policy from these labelled rows, each of which counts as an image of its own."""
        parts = split(np.arange(len(rows)), None, search, seed)
        fitting, certifying, views = rows[parts.fitting], rows[parts.certifying], []
        if search.chooses_views:
            each_view = {view: [view] for view in self.names}
            tried = self.labelled(fitting[trial_share(len(fitting))], each_view)
            views = choose_views(tried, search, parts.fits_a_score)
        if not parts.fits_a_score:
            used = rows[parts.used]
            policy = unfitted_policy(self.evidence(used, views), self.labels[used], search.best)
            return Replayed(self, policy, views, None, certifying)
        observed = self.labelled(fitting, {CHOSEN_VIEWS: views} if views else {})
        evidence = replace(observed.evidence, features=self.features[fitting])
        selection = fit_policy(replace(observed, evidence=evidence), parts.folds, search)
        predictions = selection.policy(selection.held_out.evidence)
        fitted = CalibrationSet.of(predictions, observed.labels)
        return Replayed(self, selection.policy, views, fitted, certifying)


@dataclass
class Replayed:
    passes: Passes
    policy: object
    views: list
    fitted: object
    certifying: np.ndarray

    def predict(self, rows):
        return self.policy(self.passes.evidence(rows, self.views))

    def scored(self, rows):
        return CalibrationSet.of(self.predict(rows), self.passes.labels[rows])

    def accepts(self, tested, new, limit):
        """Which of the `new` scored images a cut that `tested` certifies accepts."""
        return accepted_at(new.log_odds, certify(self.fitted, tested, Promise(limit, 0.95)))
