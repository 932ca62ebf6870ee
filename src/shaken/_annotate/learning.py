"""The models that learn from a pool's labels. Only this part of `annotate` needs torch."""

from pathlib import Path

import numpy as np

from shaken._annotate.answers import Answers, SavedAnswers
from shaken._annotate.planner import CHOSEN_WITHOUT_A_MODEL, PoolPlanner
from shaken._arrays import Array
from shaken._data.images import Rows
from shaken._engine.options import RunOptions
from shaken._models.classifier import Classifier
from shaken._progress import say
from shaken._train.inputs import Predicted
from shaken._train.learners import Examples, Learner, ModelSelection, discard_model

_SECONDS_FOR_FIRST_ANSWERS = 15


class _SavedLearner(Learner):
    """Saved predictions, as they take part in the choice of a learner."""

    name = SavedAnswers.name

    def __init__(self, saved: SavedAnswers, planner: PoolPlanner) -> None:
        self._saved, self._state = saved, planner.state

    def fit(self, examples: Examples) -> None:
        found = [self._state.ledger.find(name, formerly=True) for name in examples.names]
        self._classes = np.array(found)

    def predict(self, rows: Rows) -> Predicted:
        probabilities = self._saved.probabilities(rows, self._classes)
        return Predicted(probabilities, probabilities)

    def trained(self) -> None:
        return None


class PoolLearning:
    def __init__(
        self,
        planner: PoolPlanner,
        start: Classifier | SavedAnswers | None,
        folder: Path,
        run: RunOptions,
    ) -> None:
        self._planner, self._state, self._folder, self._run = planner, planner.state, folder, run
        self._saved = start if isinstance(start, SavedAnswers) else None
        self._start = _SavedLearner(start, planner) if isinstance(start, SavedAnswers) else start
        self._made: ModelSelection | None = None
        self._latest: tuple[Learner, Rows] | None = None

    @property
    def selection(self) -> ModelSelection:
        """Made only when it is needed, so that a finished pool opens without a download."""
        planner = self._planner
        if self._made is None:
            self._made = ModelSelection(self._start, planner.pool.images, self._run, planner.seed)
        return self._made

    def prepare(self, seconds: float) -> Array:
        state = self._state
        with state.ledger.lock:
            known, rows = state.usable, np.flatnonzero(state.is_open)
            if state.attempt.is_open:
                return rows[:0]
        # In a random order, so that those which the frozen model has seen stand for all.
        rows = np.append(known, np.random.default_rng(self._planner.seed).permutation(rows))
        return np.asarray(rows[self.selection.prepare(rows, seconds)])

    def answer(self) -> Answers:
        state, self._latest = self._state, None
        with state.ledger.lock:
            rows, (examples, classes) = np.flatnonzero(state.is_open), self._examples()
            is_fair = np.isin(state.why[examples.rows], CHOSEN_WITHOUT_A_MODEL)
            is_few = len(examples.rows) < min(2 * self._planner.first_size, len(rows))
            is_first = state.ranking is None and is_few
        say(f"Learning from {len(examples.rows):,} labels.", self._run.progress)
        if len(classes) == 1 and self._saved is None:
            sure = np.full((len(rows), 1), 1 - 1 / (1 + len(examples.rows)))
            return Answers.of("the only class", classes, rows, sure)
        if len(classes) > 1:
            self._latest = self.selection.fit(examples, is_fair, tunes=not is_first)
        if self._latest is None or isinstance(learner := self._latest[0], _SavedLearner):
            assert self._saved is not None
            return self._saved.of(rows)  # also with classes that nobody has given yet
        # People are waiting for the first model, so it answers for as many as time allows.
        lacking = self.prepare(_SECONDS_FOR_FIRST_ANSWERS) if is_first else rows[:0]
        if not len(rows := np.setdiff1d(rows, lacking)):
            return Answers.of(learner.name, classes, rows, np.zeros((0, len(classes))))
        found = learner.predict(rows)
        answers = Answers.of(learner.name, classes, rows, found.probabilities)
        return answers._replace(features=found.features, is_partial=len(lacking) > 0)

    def _examples(self) -> tuple[Examples, Array]:
        """Also the class of each of their codes."""
        state = self._state
        classes, codes = np.unique(state.labels[state.usable], return_inverse=True)
        names = tuple(map(state.ledger.name_of, classes.tolist()))
        return Examples(state.pool.images, state.usable, codes, names), classes

    def save(self) -> None:
        sketches = self._state.pool.sketches
        if self._latest is None or sketches is None:
            discard_model(self._folder)
        else:
            learner, rows = self._latest
            learner.save(self._folder, rows, sketches)

    def require_peoples_judgement(self) -> None:
        """The labels may repeat the models that were learnt, or else the one that was given."""
        state, saved = self._state, self._saved
        with state.ledger.lock:
            assert state.ranking is not None
            examples, classes = self._examples()
            # Other margins than those between two classes don't show near ties.
            if not state.ranks and (saved is None or saved.has_all_scores):
                rows, _, answers, margins = state.suggestions(state.questions)
                state.refuse_copies(rows, answers, margins, np.median(state.ranking.margins))
        if saved is not None:
            saved.require_peoples_judgement()
        elif self._start is not None and (given := self.selection.given) and len(classes) > 1:
            given.fit(examples)
            rows = examples.rows
            found = Answers.of(given.name, classes, rows, given.predict(rows).probabilities)
            with state.ledger.lock:
                usual = np.median(found.margins[np.isin(state.why[rows], CHOSEN_WITHOUT_A_MODEL)])
                state.refuse_copies(rows, found.choices[:, 0], found.margins, usual)
