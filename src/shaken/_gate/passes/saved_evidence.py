"""Evidence <-> the named arrays of saved work. Each draw has arrays of its own, under its name."""

from collections.abc import Sequence

import numpy as np

from shaken._arrays import Array
from shaken._gate.policy.evidence import (
    ANSWER_FIELDS,
    CLEAN_FIELDS,
    Evidence,
    Shortlists,
    shortlist_fields,
    unobserved,
)
from shaken._gate.policy.screen import Screening
from shaken._store.files import Arrays

_CLEAN = "clean"
_SHORTLIST, _NEARNESS, _FEATURES = "clean/shortlist", "clean/nearness", "clean/features"
_DESCRIPTORS, _SIGNS, _FOREIGN = "clean/traits/{}", "clean/signs", "clean/foreign"
_OF_SHORTLIST = "{}/glance"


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
