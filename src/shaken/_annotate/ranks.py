"""A taxonomy over a pool's labels, and the rank at which the model answers for each image."""

import hashlib

import numpy as np
from scipy.special import expit

from shaken._annotate.selection import ErrorCurve
from shaken._arrays import Array
from shaken._data.classes import Classes
from shaken._data.taxonomy import NO_NODE, Taxonomy
from shaken._errors import ShakenError
from shaken._labels.ledger import NO_LABEL, Ledger

# As shares of the limit: the error of all fine answers, which a short check can then certify,
# and that of an answer which need not be coarser still.
_OF_THE_FINE, _SAFE = 0.5, 0.5
_LOG_ODDS = np.linspace(-5, 20, 101)


class PoolRanks:
    """Without a taxonomy it is false, and an answer is right only if it is the label."""

    def __init__(self, taxonomy: Taxonomy, nodes: Classes, ledger: Ledger) -> None:
        """The ledger must have a class for each of the taxonomy's `nodes`."""
        self.taxonomy = taxonomy
        found = [ledger.find(name, formerly=True) for name in nodes.ids]
        self._labels = np.array([*found, NO_LABEL], int)  # by node
        self._nodes = np.full(self._labels.max(initial=0) + 2, NO_NODE)  # by label
        self._nodes[self._labels[:-1]] = np.arange(len(nodes))

    def __bool__(self) -> bool:
        return bool(self.taxonomy)

    @property
    def fingerprint(self) -> str:
        """Of all that decides whether an answer is right."""
        stated = repr((self.taxonomy.above, self._labels.tolist())).encode()
        return hashlib.sha256(stated).hexdigest()[:32] if self else ""

    def refuse_a_new_class(self, name: str) -> None:
        if self:
            raise ShakenError(f"The taxonomy lacks {name!r}. Give it a row, and run this again.")

    def _node(self, labels: Array | int) -> Array:
        return np.asarray(self._nodes.take(labels, mode="clip"))

    def holds(self, answers: Array | int, labels: Array | int) -> Array:
        """Whether these answers are right for these labels."""
        answers, labels = np.broadcast_arrays(answers, labels)
        is_within = self.taxonomy.holds(self._node(answers), self._node(labels)) if self else False
        return np.asarray((answers == labels) | is_within)

    def is_coarse(self, labels: Array) -> Array:
        return self.taxonomy.is_coarse(self._node(labels))

    def names(self, labels: Array) -> Array:
        """Of their ranks."""
        return self.taxonomy.rank_names(self._node(labels))

    def placed(
        self,
        choices: Array,
        probabilities: Array,
        log_odds: Array,
        curves: tuple[ErrorCurve, ErrorCurve],
        limit: float,
    ) -> tuple[Array, Array]:
        """The choices and their log-odds, with a coarser class first where the model is unsure."""
        (fine, coarse), surest = curves, np.argsort(-log_odds, kind="stable")
        chances = fine(log_odds[surest])
        errors = np.cumsum(chances) / np.arange(1, len(surest) + 1)
        is_unsure = np.zeros(len(surest), bool)
        is_unsure[surest] = (chances > limit) | (errors > _OF_THE_FINE * limit)
        safe = _LOG_ODDS[coarse(_LOG_ODDS) <= _SAFE * limit].min(initial=_LOG_ODDS[-1])
        nodes = self._node(choices)
        shares = self.taxonomy.shares_above(nodes[:, 0], nodes, probabilities)
        coarser, raised = self.taxonomy.rolled_up(nodes[:, 0], log_odds, shares, expit(-safe))
        is_raised = is_unsure & (coarser != NO_NODE)
        first = np.where(is_raised, self._labels[coarser], choices[:, 0])
        others = np.where(is_raised[:, None], choices[:, :-1], choices[:, 1:])
        return np.column_stack([first, others]), np.where(is_raised, raised, log_odds)
