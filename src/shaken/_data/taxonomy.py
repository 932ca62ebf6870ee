"""Classes within coarser classes, and the answer at the most specific rank that is safe."""

import os
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from msgspec import Struct

from shaken._arrays import Array
from shaken._data.classes import Classes
from shaken._errors import ShakenError, listed
from shaken._store.files import Location
from shaken._store.tables import LABEL_COLUMNS, NONE, InputTable, from_arrow, open_table

TaxonomySource: TypeAlias = Location | pa.Table | Any  # or a DataFrame

FINEST = "label"  # the rank of the classes themselves
NO_NODE = -1


class Taxonomy(Struct, frozen=True):
    """A node is a class or a coarser class. Their numbers go on from those of the classes.

    The empty taxonomy has the classes alone, so that no job needs a branch for having none.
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

    def ancestors(self, nodes: Array) -> Array:
        """(nodes, ranks). `NO_NODE` where a rank is skipped, and for a number that is no node."""
        table = np.array([*self.above, (NO_NODE,) * len(self.ranks)], np.int32)
        return np.asarray(table[np.where((nodes >= 0) & (nodes < len(self.above)), nodes, -1)])

    def holds(self, nodes: Array | int, labels: Array) -> Array:
        """Whether these nodes are right answers for these labels."""
        nodes = np.broadcast_to(nodes, labels.shape)
        within = (nodes == labels) | (self.ancestors(labels) == nodes[..., None]).any(-1)
        return np.asarray(within & (nodes >= 0))

    def is_coarse(self, nodes: Array) -> Array:
        return (len(self.above) - len(self.coarser) <= nodes) & (nodes < len(self.above))

    def rank_names(self, nodes: Array) -> Array:
        is_its_own = self.ancestors(nodes) == nodes[:, None]
        places = (is_its_own & (nodes[:, None] >= 0)) @ np.arange(1, len(self.ranks) + 1)
        return np.asarray(np.array([FINEST, *self.ranks])[places])

    def shares_above(self, answers: Array, shortlists: Array, probabilities: Array) -> Array:
        """(images, ranks): of the chance that an answer is wrong, the share that stays in its node.

        `shortlists` are each image's likeliest classes. Any other is taken to lie outside.
        """
        is_the_answer = shortlists == answers[:, None]
        others = np.where(is_the_answer, 0, probabilities)
        unlisted = (1 - probabilities.sum(1, np.float64)).clip(0)
        inside = self.ancestors(shortlists) == self.ancestors(answers)[:, None]
        within = np.einsum("ik,ikr->ir", others, inside)
        return np.asarray(within / (others.sum(1) + unlisted + 1e-30)[:, None])

    def rolled_up(
        self, answers: Array, log_odds: Array, shares: Array, max_error: float
    ) -> tuple[Array, Array]:
        """The coarser answer for each image, and the log-odds that it is right.

        That is the smallest node that errs less often than `max_error`, or else the largest. It
        depends on no threshold, so that one can be certified as for any other answer. Where there
        is none, the log-odds are −inf.
        """
        ancestors = self.ancestors(answers)
        nodes, found = np.full(len(answers), NO_NODE), np.full(len(answers), -np.inf)
        safe = np.log((1 - max_error) / max_error)
        for rank in reversed(range(len(self.ranks))):
            share = shares[:, rank].clip(1e-12, 1 - 1e-6)
            raised = np.logaddexp(log_odds, np.log(share)) - np.log1p(-share)
            is_taken = (ancestors[:, rank] != NO_NODE) & ((nodes == NO_NODE) | (raised >= safe))
            nodes = np.where(is_taken, ancestors[:, rank], nodes)
            found = np.where(is_taken, raised, found)
        return nodes, np.where(log_odds > -np.inf, found, -np.inf)


@dataclass(frozen=True)
class TaxonomyTable:
    """A taxonomy as its file states it, for any classes."""

    ranks: tuple[str, ...]
    rank_of: dict[str, int]  # of each name: 0 for a class, and from 1 for the coarser ranks
    parents: dict[str, str]

    @property
    def classes(self) -> list[str]:
        return [name for name, rank in self.rank_of.items() if rank == 0]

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
    return _parsed(from_arrow("The taxonomy", pa.table(given)))


def _parsed(table: InputTable) -> TaxonomyTable:
    first = table.require(LABEL_COLUMNS)
    # A spreadsheet's index has no name. Biologists list the ranks from the kingdom down.
    columns = [at for at, name in enumerate(table.header) if name and at != first]
    columns = [first, *(columns[::-1] if first == len(table.header) - 1 else columns)]
    spellings, rank_of, edges = dict[str, str](), dict[str, int](), list[tuple[str, str]]()
    for line, row in table.rows:
        if not row[first]:
            raise ShakenError(f"{table.name}, line {line} names no class. Fix or delete that row.")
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
