"""The gate's passes as jobs that resume: all of them for a fit, or those that a policy asks for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shaken._arrays import Array
from shaken._engine.blocks import Block
from shaken._engine.engine import Cell, Engine
from shaken._engine.noise.settings import Setting
from shaken._engine.task import Reducer
from shaken._gate.passes.engine_runtime import EngineRuntime
from shaken._gate.policy.evidence import (
    ANSWER_FIELDS,
    CLEAN_FIELDS,
    Evidence,
    Shortlists,
    shortlist_fields,
    unobserved,
)
from shaken._gate.policy.policy import Policy
from shaken._gate.policy.screen import Screening
from shaken._models.taps import FEATURES
from shaken._store.files import Arrays

Sources = Mapping[str, Sequence[Cell]]  # the ways of shaking, each with its draws in order
_CLEAN = "clean"
_SHORTLIST, _NEARNESS, _FEATURES = "clean/shortlist", "clean/nearness", "clean/features"
_DESCRIPTORS, _SIGNS, _FOREIGN = "clean/traits/{}", "clean/signs", "clean/foreign"
_OF_SHORTLIST = "{}/glance"


def in_turn(settings: Sequence[Setting], draws: int) -> list[Cell]:
    """The draws of one noise, or one of each fixed view."""
    return [Cell(settings[at % len(settings)], at // len(settings)) for at in range(draws)]


def settings_of(cells: Sequence[Cell]) -> list[Setting]:
    return list(dict.fromkeys(cell.setting for cell in cells if cell.setting is not None))


class _Gathers(Reducer[Evidence]):
    cells: Sequence[Cell]  # the evidence's draws

    @property
    def settings(self) -> list[Setting]:  # type: ignore[override]
        return settings_of(self.cells)

    @property
    def _names(self) -> list[str]:
        return [cell.name for cell in self.cells]

    def read(self, saved: Arrays) -> Evidence:
        evidence = read_evidence(saved, self._names)
        assert evidence is not None
        return evidence


@dataclass(frozen=True)
class Observe(_Gathers):
    """All these cells on every image."""

    cells: Sequence[Cell] = ()
    shortlist: int = 0
    features: bool = False
    layers: Sequence[str] | None = None  # whose descriptors are kept
    labels: Array | None = None  # to be on each shortlist, however unlikely

    def bytes_an_image(self, classes: int) -> int:
        return 8 * (self.shortlist + 3) * len(self.cells)

    def __call__(self, engine: Engine, block: Block, saved: Arrays) -> Iterator[float]:
        runtime, names = EngineRuntime(engine, block, self.cells), self._names
        evidence = read_evidence(saved, names)
        if evidence is None or self._lacks_a_column(evidence):
            clean = runtime.clean(self.features, self.layers)
            labels = None if self.labels is None else self.labels[block.rows]
            begun = Evidence.begun(clean, runtime.independent, len(names), self.shortlist, labels)
            add_evidence(saved, begun, names)
            yield 0.0
            evidence = self.read(saved)  # with the draws that were saved before
        for _ in evidence.complete(len(names), np.arange(len(block)), runtime):
            add_evidence(saved, evidence, names)
            yield float(evidence.observed.mean())

    def _lacks_a_column(self, evidence: Evidence) -> bool:
        return (
            (self.shortlist > 0 and evidence.shortlists is None)
            or (self.features and evidence.features is None)
            or (self.layers is not None and len(evidence.descriptors) < len(self.layers) + 2)
        )


@dataclass(frozen=True)
class FollowPolicy(_Gathers):
    """Only the passes that the policy asks for."""

    policy: Policy
    cells: Sequence[Cell]
    # The screen's layers as the model's library spells them now, where that has changed.
    renamed: Mapping[str, str] = field(default_factory=dict)

    @property
    def taps(self) -> set[str]:
        """The outputs that it needs of the model, besides logits."""
        layers = () if self.policy.screen is None else self.policy.screen.layers
        taps = {self.renamed.get(name, name) for name in layers}
        return taps if self.policy.neighbours is None else taps | {FEATURES}

    def runtime(self, engine: Engine, block: Block) -> EngineRuntime:
        return EngineRuntime(engine, block, self.cells, self.renamed)

    def __call__(self, engine: Engine, block: Block, saved: Arrays) -> Iterator[float]:
        runtime, names = self.runtime(engine, block), self._names
        evidence = read_evidence(saved, names)
        if evidence is None:
            evidence = self.policy.begin(runtime)
            add_evidence(saved, evidence, names)
            yield 0.0
        for _ in self.policy.steps(evidence, runtime):
            add_evidence(saved, evidence, names)
            yield float(evidence.observed.any(0).sum() / max(len(names), 1))


def add_evidence(saved: Arrays, evidence: Evidence, draws: Sequence[str]) -> None:
    """Add what `saved` lacks. `draws` names the evidence's."""
    shortlists, screening = evidence.shortlists, evidence.screening
    saved[_CLEAN] = _as_matrix(evidence.clean)
    columns = {_FEATURES: evidence.features}
    columns |= {_DESCRIPTORS.format(at): each for at, each in enumerate(evidence.descriptors)}
    if shortlists is not None:
        columns |= {_SHORTLIST: shortlists.classes, _NEARNESS: shortlists.nearness}
    if screening is not None:
        columns |= {_SIGNS: screening.signs, _FOREIGN: screening.foreign}
    saved |= {name: values for name, values in columns.items() if values is not None}

    def add(name: str, by_pass: Array, at: int) -> None:
        if name not in saved:
            saved[name] = _as_matrix(by_pass[:, at])

    observed = np.flatnonzero(evidence.observed.any(0)).tolist()
    for at in observed:
        add(draws[at], evidence.shaken, at)
    if shortlists is not None:
        add(_OF_SHORTLIST.format(_CLEAN), shortlists.passes, 0)
        for at in observed:
            add(_OF_SHORTLIST.format(draws[at]), shortlists.passes, 1 + at)


def read_evidence(saved: Arrays, draws: Sequence[str]) -> Evidence | None:
    """None if not even the clean pass was saved."""
    if _CLEAN not in saved:
        return None
    clean = _from_matrix(saved[_CLEAN], CLEAN_FIELDS)

    def side_by_side(names: Sequence[str], fields: np.dtype[np.void]) -> Array:
        found = unobserved(len(clean), len(names), fields)
        for at, name in enumerate(names):
            if name in saved:
                found[:, at] = _from_matrix(saved[name], fields)
        return found

    shaken, shortlists, descriptors = side_by_side(draws, ANSWER_FIELDS), None, list[Array]()
    if _SHORTLIST in saved:
        names = [_OF_SHORTLIST.format(name) for name in (_CLEAN, *draws)]
        passes = side_by_side(names, shortlist_fields(saved[_SHORTLIST].shape[1]))
        shortlists = Shortlists(saved[_SHORTLIST], passes, saved.get(_NEARNESS))
        # A draw counts only if it was saved with its shortlist's numbers.
        shaken["vote"][np.isnan(passes["log_p_of_the_rest"][:, 1:])] = np.nan
    while (name := _DESCRIPTORS.format(len(descriptors))) in saved:
        descriptors.append(saved[name])
    screening = Screening(saved[_SIGNS], saved[_FOREIGN]) if _SIGNS in saved else None
    return Evidence(
        saved["hashes"],
        clean,
        shaken,
        shortlists,
        saved.get(_FEATURES),
        tuple(descriptors),
        screening,
    )


def _as_matrix(fields: Array) -> Array:
    return np.ascontiguousarray(fields).view(np.float32).reshape(len(fields), -1)


def _from_matrix(matrix: Array, fields: np.dtype[np.void]) -> Array:
    return np.ascontiguousarray(matrix).view(fields)[:, 0]
