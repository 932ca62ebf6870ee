"""Classes within coarser classes, and the answer at the most specific rank that is safe."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from msgspec import Struct
from scipy.special import logit

from shaken._arrays import Array, looked_up
from shaken._data.classes import Classes
from shaken._data.images import Images, Labels
from shaken._errors import ShakenError, listed
from shaken._store.files import Location
from shaken._store.tables import LABEL_COLUMNS, NONE, InputTable, from_arrow, open_table

TaxonomySource: TypeAlias = Location | pa.Table | Any  # or a DataFrame

FINEST = "label"  # the rank of the classes themselves
NO_NODE = -1

_ROUNDING = 1e-6  # of probabilities that add up to 1


@dataclass(frozen=True)
class Taxonomy:
    """A node is a class or a coarser class. Their numbers go on from those of the classes.

    The empty taxonomy has the classes alone, so that no job needs a branch for having none.
    `export` traces the methods that take `shares` or give them.
    """

    ranks: tuple[str, ...] = ()  # the coarser ones, from fine to coarse
    coarser: tuple[str, ...] = ()
    above: tuple[tuple[int, ...], ...] = ()  # for each node, the one at each rank that holds it
    others: tuple[tuple[str, ...], ...] = ()  # in each coarser class, those that the model lacks

    def __bool__(self) -> bool:
        return bool(self.coarser)

    def nodes(self, classes: Classes) -> Classes:
        """The names that a label may have. One that the model lacks reads as what holds it."""
        if not self:
            return classes
        own = classes.aliases or ((),) * len(classes)
        return Classes((*classes.ids, *self.coarser), (*own, *self.others))

    @cached_property
    def _table(self) -> Array:
        """Its last row stands for every number that is no node."""
        return np.array([*self.above, (NO_NODE,) * len(self.ranks)], np.int64)

    def ancestors(self, nodes: Array) -> Array:
        """(nodes, ranks), with `NO_NODE` where a rank is skipped."""
        return np.asarray(self._table[nodes.clip(-1, len(self.above))])

    def holds(self, nodes: Array | int, labels: Array | int) -> Array:
        """Whether these nodes are right answers for these labels."""
        nodes, labels = np.broadcast_arrays(nodes, labels)
        within = (nodes == labels) | (self.ancestors(labels) == nodes[..., None]).any(-1)
        return np.asarray(within & (nodes >= 0))

    def would_miss(self, answers: Array, node: int) -> Array:
        """Whether they lie neither within this node nor above it."""
        every = np.arange(max(len(self.above), node + 1))
        related = every[self.holds(node, every) | self.holds(every, node)]
        return ~np.isin(answers, related.tolist())

    def is_coarse(self, nodes: Array) -> Array:
        return (len(self.above) - len(self.coarser) <= nodes) & (nodes < len(self.above))

    def rank_names(self, nodes: Array) -> Array:
        is_its_own = (self.ancestors(nodes) == nodes[:, None]) & (nodes[:, None] >= 0)
        places = is_its_own @ np.arange(1, len(self.ranks) + 1)
        return np.asarray(np.array([FINEST, *self.ranks], object)[places])

    def shares_above(self, answers: Array, shortlists: Array, probabilities: Array) -> Array:
        """(images, ranks): of the chance that an answer is wrong, the share that stays in its node.

        `shortlists` are each image's likeliest classes. Any other is taken to lie outside.
        """
        if not self:
            return np.zeros((len(answers), 0))
        others = np.where(shortlists == answers[:, None], 0, probabilities.astype(np.float64))
        unlisted = (1 - probabilities.sum(1, np.float64) - _ROUNDING).clip(0)
        doubt, shares = others.sum(1) + unlisted + 1e-30, []
        for rank in range(len(self.ranks)):
            is_inside = self._at(rank, shortlists) == self._at(rank, answers[:, None])
            shares.append(np.where(is_inside, others, 0).sum(1) / doubt)
        return np.stack(shares, 1)

    def rolled_up(
        self, answers: Array, log_odds: Array, shares: Array, max_error: float
    ) -> tuple[Array, Array]:
        """The coarser answer for each image, and the log-odds that it is right.

        That is the smallest node that errs less often than `max_error`, or else the largest. It
        depends on no threshold, so that one can be certified as for any other answer. Where there
        is none, the log-odds are −inf.
        """
        nodes = answers * 0 + NO_NODE
        found = nodes.astype(np.float64) * np.inf
        for above, raised in reversed(list(self._raised(answers, log_odds, shares))):
            is_taken = (above >= 0) & ((nodes < 0) | (raised >= logit(1 - max_error)))
            nodes, found = np.where(is_taken, above, nodes), np.where(is_taken, raised, found)
        return nodes, found

    def apart_from(self, node: int, answers: Array, log_odds: Array, shares: Array) -> Array:
        """The log-odds of the largest node that holds an answer and would miss this one."""
        for above, raised in self._raised(answers, log_odds, shares):
            log_odds = np.where((above >= 0) & self.would_miss(above, node), raised, log_odds)
        return log_odds

    def _at(self, rank: int, nodes: Array) -> Array:
        return looked_up(self._table[:, rank], nodes.astype(np.int64).clip(-1, len(self.above)))

    def _raised(
        self, answers: Array, log_odds: Array, shares: Array
    ) -> Iterator[tuple[Array, Array]]:
        """For each rank, the nodes that hold the answers, and their log-odds."""
        for rank in range(len(self.ranks)):
            share = shares[:, rank].clip(1e-12, 1 - _ROUNDING)
            raised = np.log((np.exp(log_odds.clip(-60, 60)) + share) / (1 - share))
            above = self._at(rank, answers[:, None])[:, 0]
            yield above, np.where(log_odds > -np.inf, raised, -np.inf)


class TaxonomyTable(Struct, frozen=True):
    """A taxonomy as its file states it, for any classes."""

    ranks: tuple[str, ...]
    rank_of: dict[str, int]  # of each name: 0 for a class, and from 1 for the coarser ranks
    parents: dict[str, str]

    @property
    def classes(self) -> list[str]:
        return [name for name, rank in self.rank_of.items() if rank == 0]

    def with_classes(self, names: Iterable[str]) -> "TaxonomyTable":
        """Those that it lacks lie in no coarser class."""
        names, known = list(names), Classes(tuple(self.rank_of))
        added = dict.fromkeys(set(names) - known.find(names).keys(), 0)
        return TaxonomyTable(self.ranks, self.rank_of | dict(sorted(added.items())), self.parents)

    def without_coarse_labels(self, images: Images) -> Images:
        """So that the other labels can be matched to a model's classes."""
        coarser = Classes(tuple(name for name, rank in self.rank_of.items() if rank))
        if images.labels is None or not (found := coarser.find(images.labels.names)):
            return images
        labels = ["" if label in found else label for label in images.each_label()]
        order = [name for name in images.labels.names if name not in found]
        return replace(
            images, labels=Labels.by_name(labels, (images.labels.numbers and order) or None)
        )

    def _lineage(self, name: str) -> list[str]:
        return [name, *self._lineage(self.parents[name])] if name in self.parents else [name]

    def of(self, classes: Classes) -> Taxonomy:
        """It must have each of these classes, and may have more."""
        found = classes.find(self.classes)
        names = {at: name for name, at in found.items()}
        if lacking := [name for at, name in enumerate(classes.ids) if at not in names]:
            raise ShakenError(f"The taxonomy lacks {listed(lacking)}. Give each class a row.")
        lineages = [self._lineage(names[at]) for at in range(len(classes))]
        # A class that holds all others would be an answer that says nothing.
        holders = dict.fromkeys(name for lineage in lineages for name in lineage[1:])
        coarser = [name for name in holders if not all(name in each for each in lineages)]
        if not coarser:
            raise ShakenError("The taxonomy puts no class apart from the others. Add a rank.")
        numbers = {name: at for at, name in enumerate(coarser, len(classes))}
        above, others = [], {name: list[str]() for name in coarser}
        for lineage in (*lineages, *map(self._lineage, coarser)):
            at_rank = {self.rank_of[name]: numbers[name] for name in lineage if name in numbers}
            above.append(tuple(at_rank.get(at + 1, NO_NODE) for at in range(len(self.ranks))))
        for name in (name for name in self.rank_of if name not in found and name not in numbers):
            if holder := next((each for each in self._lineage(name) if each in numbers), None):
                others[holder].append(name)
        return Taxonomy(self.ranks, (*coarser,), (*above,), (*map(tuple, others.values()),))


def read_taxonomy(given: TaxonomySource) -> TaxonomyTable:
    if isinstance(given, str | os.PathLike):
        with open_table(Path(given), LABEL_COLUMNS) as table:
            return _parsed(table)
    if not hasattr(given, "__arrow_c_stream__"):
        raise ShakenError("--taxonomy takes a table: 'label', and a column for each coarser rank.")
    return _parsed(from_arrow("the taxonomy", pa.table(given)))


def _is_unique(table: InputTable, column: int) -> bool:
    return all(cells := table.cells(column)) and len(set(cells)) == len(cells)


def _parsed(table: InputTable) -> TaxonomyTable:
    first = table.require(LABEL_COLUMNS)
    # A column with another cell in every row, such as an id or a description, is no rank.
    columns = [at for at in range(len(table.header)) if at != first and not _is_unique(table, at)]
    # Biologists list the ranks from the kingdom down.
    columns = [first, *(columns[::-1] if first == len(table.header) - 1 else columns)]
    spellings, rank_of, edges = dict[str, str](), dict[str, int](), list[tuple[str, str]]()
    for line, row in table.rows:
        if not row[first]:
            raise ShakenError(
                f"Line {line} of {table.name} names no class. Fix or delete that row."
            )
        names = [spellings.setdefault(row[at].casefold(), row[at]) for at in columns]
        # A name that a row repeats, as in good,good, is one node.
        for rank, name in enumerate(names):
            if name and (name != names[0] or not rank):
                if (rank_of.setdefault(name, rank) == 0) != (rank == 0):
                    raise ShakenError(f"{name!r} is a class, and holds others too. Rename one.")
                rank_of[name] = max(rank_of[name], rank)
        edges += pairwise(dict.fromkeys(filter(None, names)))
    parents: dict[str, str] = {}
    for child, parent in edges:
        if parents.setdefault(child, parent) != parent or rank_of[parent] <= rank_of[child]:
            raise ShakenError(
                f"In {table.name}, {child!r} has two parents or lies above its own: "
                f"{listed(dict.fromkeys([parents[child], parent]))}. Give it one, and list the "
                "ranks from fine to coarse."
            )
        if parent.casefold() == NONE:
            raise ShakenError(f"{NONE!r} says that no class fits. Leave those cells empty.")
    return TaxonomyTable(tuple(table.header[at] for at in columns[1:]), rank_of, parents)
