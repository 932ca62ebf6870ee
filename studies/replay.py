"""Calibrations on saved passes, so that hundreds of them cost no more passes than one.

It takes the steps of `shaken.calibrate` with that function's own parts.
"""

from dataclasses import dataclass, replace

import numpy as np

import shaken
from shaken._data.open import DataOptions
from shaken._engine.engine import Cell
from shaken._engine.job import open_inputs
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._engine.noise.keys import GATE_SAMPLER
from shaken._engine.noise.settings import Setting
from shaken._engine.options import RunOptions
from shaken._engine.runner import Runner, start_engine
from shaken._engine.task import Reducer
from shaken._gate.certificate import CalibrationSet, Promise, accepted_at
from shaken._gate.fitting.fit import fit_policy, unfitted_policy
from shaken._gate.fitting.search import CHOSEN_VIEWS, split
from shaken._gate.fitting.view_selection import choose_views, trial_share
from shaken._gate.policy.evidence import CleanPass, Evidence, LabelledEvidence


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

    def labelled(self, rows, sources, groups=None):
        """`sources` gives each one's views."""
        draws = {name: list(map(self.names.index, views)) for name, views in sources.items()}
        return LabelledEvidence(
            self.all[rows], self.labels[rows], self.logits.shape[2], draws, groups
        )

    def evidence(self, rows, views):
        evidence = self.labelled(rows, {CHOSEN_VIEWS: views}).under(CHOSEN_VIEWS)
        return replace(evidence, features=self.features[rows])

    def fit(self, rows, search, seed, groups=None):
        """A policy from these labelled rows. Without `groups`, each is a scene of its own."""
        units = np.arange(len(rows)) if groups is None else groups
        search = search.for_sample(len(set(units)))
        parts = split(np.arange(len(rows)), units, search, seed)

        def labelled(places, views):
            return self.labelled(rows[places], views, units[places])

        views, certifying = [], rows[parts.certifying]
        if search.chooses_views:
            trying = parts.fitting[trial_share(len(parts.fitting))]
            tried = labelled(trying, {view: [view] for view in self.names})
            views = choose_views(tried, search, parts.fits_a_score)
        if not parts.fits_a_score:
            evidence = self.evidence(rows[parts.used], views)
            observed = replace(labelled(parts.used, {}), evidence=evidence)
            policy = unfitted_policy(
                observed, len(parts.fitting), search.best, search.limit_for_views
            )
            return Replayed(self, policy, views, False, certifying, parts.repeated)
        observed = labelled(parts.fitting, {CHOSEN_VIEWS: views} if views else {})
        evidence = replace(observed.evidence, features=self.features[rows[parts.fitting]])
        selection = fit_policy(replace(observed, evidence=evidence), parts.folds, search)
        return Replayed(self, selection.policy, views, True, certifying, parts.repeated)


@dataclass
class Replayed:
    passes: Passes
    policy: object
    views: list
    fitted: bool
    certifying: np.ndarray
    repeated: np.ndarray  # a mask of those

    def predict(self, rows):
        return self.policy(self.passes.evidence(rows, self.views))

    def scored(self, rows):
        found, labels = self.predict(rows), self.passes.labels[rows]
        return CalibrationSet(found.scores, found.answers != labels, labels)

    def accepts(self, tested, new, limit):
        """Which of the `new` scored images a cut that `tested` certifies accepts."""
        return accepted_at(new.log_odds, tested.threshold(Promise(limit, 0.95)))


def plain_cut(scores, wrong, limit):
    """The baseline: max softmax on every label, under the same test."""
    found = shaken.certify(scores, ~wrong, limit)
    return found.threshold if found.certified else np.inf
