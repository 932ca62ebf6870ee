"""Reviews -> the pictures that are new to a gate, and which of them are a fair sample."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import distance_transform_cdt

from shaken._arrays import Array
from shaken._data.reviews import ALONE
from shaken._errors import ShakenError, listed, warn
from shaken._gate.learn.fairness import equally_likely, lasting_drift
from shaken._gate.learn.memory import MOST_LOST, KnownPictures, Located, PictureFinder
from shaken._gate.monitor.batches import Batch
from shaken._gate.monitor.reading import ReviewedDecisions
from shaken._labels.table import RANDOM
from shaken._store.model import without_folder
from shaken._store.tables import NONE

# The unlabelled images around the labelled ones show which of those belong to one burst.
_NEIGHBOURS_OF_A_LABEL, _NEIGHBOURS_OF_A_BATCH = 5, 2000
_FEWEST_FOR_A_SYNONYM = 5
_MOST_MET_BEFORE = 0.05  # of a batch's distinct pictures


@dataclass(frozen=True)
class NewPictures:
    pictures: KnownPictures
    answers: Array  # the gate's, or "" where it accepted none
    batches: Array
    has_drifted: bool


def require_usable(reviewed: ReviewedDecisions, classes: Sequence[str]) -> None:
    if unsealed := [batch.name for batch in reviewed.batches if not batch.id]:
        raise ShakenError(
            f"{unsealed[0]} lacks the columns from 'picture' on, which say what may certify. Give "
            "the table as triage wrote it. If an earlier release did, run triage again."
        )
    labels = reviewed.table.label
    if not labels.any():
        raise ShakenError("None of these decisions has been reviewed. Give the reviewers' labels.")
    # A new name that has taken all of an old class's images is that class, spelt otherwise.
    rows = _are_own(reviewed) & (labels != "")
    pairs = Counter(zip(reviewed["suggested"][rows].tolist(), labels[rows], strict=True))
    for (answer, label), count in pairs.items():
        is_renamed = answer not in labels and label not in (*classes, NONE)
        if is_renamed and count >= max(_FEWEST_FOR_A_SYNONYM, np.sum(labels[rows] == label) / 3):
            raise ShakenError(
                f"The reviews never say {answer!r}, and say {label!r} where the gate does. If that "
                "is one class, give it the gate's name in the labels. If it is not, add a review "
                f"of a true {answer!r}."
            )


def _are_own(reviewed: ReviewedDecisions) -> Array:
    """A mask of this gate's decisions, as against those of other versions."""
    return np.asarray(np.array([batch.is_own for batch in reviewed.batches])[reviewed.batch])


def new_pictures(
    reviewed: ReviewedDecisions,
    known: Array,
    finder: PictureFinder,
    version: int,
    random: np.random.Generator,
) -> NewPictures:
    """`known` are the pictures that the gate remembers."""
    table, suggested = reviewed.table, reviewed["suggested"]
    # Where nobody was asked, a label that agrees may be the gate's own answer, copied.
    is_copied = (table.asked == "") & (table.label == suggested)
    table = replace(table, label=np.where(is_copied, "", table.label))
    # Drift is measured against one gate, so another version's marks say nothing of this one.
    of_today = _are_own(reviewed)
    drifted = reviewed["drifted"][of_today]
    start = lasting_drift(drifted)
    of_today[of_today.copy()] = ~drifted if start is None else np.arange(len(drifted)) >= start

    remembered = set(known)
    is_new = np.array([picture not in remembered for picture in table.picture], bool)
    is_read, drawn = table.asked != "unreadable", np.zeros(len(table), bool)
    labelled = (table.label != "") & is_new & is_read
    alone = (table.asked != "") & (table.label != "") & (table.judged == ALONE)
    stands_for_its_group = reviewed["images"] > 0
    places, names, lost = dict[int, Located](), table.image.copy(), list[int]()
    for at, batch in enumerate(reviewed.batches):
        rows = np.flatnonzero(reviewed.batch == at)
        if not labelled[rows].any() or batch.id in (each.id for each in reviewed.batches[:at]):
            continue
        if _is_fresh(batch, remembered):
            among = rows[: batch.backlog][(of_today & is_read)[rows[: batch.backlog]]]
            lots, is_stream = table.asked[among] == RANDOM, batch.backlog is not None
            drawn[among] = equally_likely(
                lots, table.chance[among], alone[among], random, is_stream
            )
        drawn[rows] &= stands_for_its_group[rows]
        needed = labelled[rows] | drawn[rows]
        found = _located(batch, needed, (is_new & is_read)[rows] | needed, finder)
        places |= {int(rows[number]): place for number, place in found.items()}
        missing = [row for row in rows[needed].tolist() if row not in places]
        drawn[rows] &= drawn[missing].sum() <= MOST_LOST * drawn[rows].sum()
        lost += missing
        names[rows] = [
            f"batch {version}.{at + 1}/{name}" for name in without_folder(names[rows].tolist())
        ]

    rows = np.array(list(places), int)
    if lost:
        which = f"{len(lost):,} reviewed pictures, such as {listed(table.image[lost], 2)}"
        if not labelled[rows].any():
            raise ShakenError(f"Could not find {which}. Name their folder with --data.")
        warn(f"Could not find {which}. To use them, name their folder with --data.")
    table = replace(table, image=names, asked=np.where(drawn, RANDOM, table.asked))[rows]
    outdated = ~of_today[rows] & (start is not None)
    pictures = KnownPictures(table, list(places.values()), np.full(len(rows), version), outdated)
    answers = np.where(reviewed["accepted"] & of_today, suggested, "")[rows]
    return NewPictures(
        pictures.outside_the_sample(~drawn[rows]), answers, reviewed.batch[rows], start is not None
    )


def _is_fresh(batch: Batch, known: set[str]) -> bool:
    """Of images that were triaged before, only the easy ones would be new."""
    pictures = {row.picture for row in batch.rows}
    if len(pictures & known) <= _MOST_MET_BEFORE * len(pictures):
        return True
    if batch.is_own:
        warn(f"The gate knows many pictures of {batch.name} already, so it only trains on it.")
    return False


def _located(
    batch: Batch, needed: Array, usable: Array, finder: PictureFinder
) -> dict[int, Located]:
    nearest_first = np.argsort(distance_transform_cdt(~needed), kind="stable")
    most = (1 + _NEIGHBOURS_OF_A_LABEL) * needed.sum() + _NEIGHBOURS_OF_A_BATCH
    places = {}
    for number in np.sort(nearest_first[usable[nearest_first]][:most]).tolist():
        row = batch.rows[number]
        if place := finder.find(row.image, row.picture, batch.data):
            places[number] = place
    return places
