"""A model's answers for a pool's open images, and those of a table of saved predictions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import expit, logit, softmax

from shaken._annotate.state import PoolState
from shaken._arrays import Array
from shaken._data.classes import Classes
from shaken._data.images import Images
from shaken._data.predictions import PredictionTable, SavedPredictions, pictures_of

_SHORTLIST = 20
_SUREST = 40  # log-odds, past those of any float below 1
_NEARLY_ALL, _BARELY = 0.99, 1e-3


class Answers(NamedTuple):
    learner: str
    classes: Array  # of its outputs
    rows: Array
    choices: Array  # the likeliest classes of each row
    probabilities: Array  # of those
    features: Array | None = None
    is_partial: bool = False

    @classmethod
    def of(cls, learner: str, classes: Array, rows: Array, probabilities: Array) -> "Answers":
        likeliest = np.argsort(-probabilities, 1, kind="stable")[:, :_SHORTLIST]
        shares = np.take_along_axis(probabilities, likeliest, 1).astype(np.float64)
        return cls(learner, classes, rows, classes[likeliest], shares)

    @property
    def log_odds(self) -> Array:
        return np.asarray(logit(self.probabilities[:, 0].clip(0, 1)).clip(-_SUREST, _SUREST))

    @property
    def margins(self) -> Array:
        """Where the runner-up is unknown, it is taken to hold all that the answer doesn't."""
        if self.choices.shape[1] == 1:
            return self.log_odds
        first, second = np.log(self.probabilities[:, :2] + 1e-30).T
        return np.asarray(first - second)


class Answerer(Protocol):
    """It takes the ledger's lock itself, and only for moments."""

    def prepare(self, seconds: float) -> Array:
        """Work ahead while people label. Returns the rows for which there is still some to do."""

    def answer(self) -> Answers:
        """For the open rows, after learning from the labels."""

    def save(self) -> None:
        """The model of the latest answers."""

    def require_peoples_judgement(self) -> None:
        """Refuse labels that only repeat a model's answers."""


def without_pictures(table: PredictionTable) -> Images:
    """Its rows, known by their names alone, so that a label outlasts new scores."""
    names = table.images.ids
    return replace(
        table.images,
        pictures=SavedPredictions(names, np.zeros((len(names), 0)), Classes(())),
        labels=None,
    )


def class_names_in(saved: SavedPredictions) -> Sequence[str]:
    return saved.answers or saved.columns.ids


class SavedAnswers:
    """They never change, so this needs neither pictures nor torch."""

    name = "the saved predictions"

    def __init__(self, table: PredictionTable, labels: Sequence[int], state: PoolState) -> None:
        """`labels` are those of the `class_names_in` it."""
        saved, self._state, self._labels = table.saved, state, np.array(labels)
        self.has_all_scores = not saved.answers
        self._probabilities = saved.values / (100 if saved.units == "per cent" else 1)
        if saved.units == "logits":
            logits = saved.values.clip(-1e30, 1e30)
            self._probabilities = softmax(logits, 1) if self.has_all_scores else expit(logits)
        places = pictures_of(table.images, state.pool.images)
        is_answered = (places >= 0) & ~np.isnan(saved.values[:, 0])
        self._places = np.full(len(state.pool), -1)  # of each image in the table
        self._places[places[is_answered]] = np.flatnonzero(is_answered)

    def of(self, rows: Array) -> Answers:
        """Of those rows that the table has."""
        rows = rows[self._places[rows] >= 0]
        places, labels = self._places[rows], self._state.merged(self._labels)
        if self.has_all_scores:
            return Answers.of(self.name, labels, rows, self._probabilities[places])
        choices = labels[places, None]
        return Answers(self.name, np.unique(choices), rows, choices, self._probabilities[places])

    def probabilities(self, rows: Array, classes: Array) -> Array:
        """Of these classes. What the table leaves open is spread evenly."""
        found, stated = self.of(rows), np.zeros((len(rows), len(classes)))
        is_its = found.choices[:, :, None] == classes
        stated[self._places[rows] >= 0] = np.einsum("ik,ikc->ic", found.probabilities, is_its)
        return np.asarray(stated + (1 - stated.sum(1, keepdims=True)).clip(1e-9) / len(classes))

    def prepare(self, seconds: float) -> Array:
        return np.zeros(0, int)

    def answer(self) -> Answers:
        with self._state.ledger.lock:
            return self.of(np.flatnonzero(self._state.is_open))

    def save(self) -> None:
        pass

    def require_peoples_judgement(self) -> None:
        state = self._state
        with state.ledger.lock:
            found, margins = self.of(state.usable), self.of(np.arange(len(state.pool))).margins
            answers = found.choices[:, 0]
            # A low confidence need not be a near tie, so it counts as one only in a plain case.
            is_plain = np.sum(answers == state.reviews[found.rows]) >= _NEARLY_ALL * len(answers)
            if self.has_all_scores or is_plain:
                leads = found.margins if self.has_all_scores else found.margins.clip(_BARELY)
                state.refuse_copies(found.rows, answers, leads, float(np.median(margins)))
