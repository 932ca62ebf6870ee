"""Two audits compare only if a name stands for the same image, and a label for the same class."""

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from shaken._ambiguity import settle
from shaken._arrays import Array
from shaken._audit.run import Run
from shaken._audit.stability import NO_ANSWER
from shaken._errors import ShakenError, listed

Names = tuple[Array, Array]  # of each model's classes, and last of an invalid answer

_AUDIT_AGAIN = "audit the old model again on this data, and compare with that."


def require_none_lost(first: Run, second: Run) -> None:
    """Else a model would be spared the images that its preprocessing fails on."""
    if lost := [name for name in first.votes.ids if name in second.record.unreadable]:
        raise ShakenError(
            f"The second audit could not use {len(lost):,} of the first one's images: "
            f"{listed(lost, 3)}. Restore them, or {_AUDIT_AGAIN}"
        )


def verify_pixels(first: Run, second: Run) -> bool:
    """Refuse other pixels under the same names. False if too little was recorded to tell."""
    before, after = first.votes.hashes, second.votes.hashes
    if before is None or after is None:
        return _verify_all_pixels_at_once(first, second)
    # Another preprocessing changes one of an image's hashes, and saving it again the other.
    other = np.array(first.votes.ids)[(before != after).all(1)]
    if len(other):
        raise ShakenError(
            f"{len(other):,} images have other pixels in the two audits, under the same names: "
            f"{listed(other, 3)}. Use the same images for both, or {_AUDIT_AGAIN}"
        )
    return True


def _verify_all_pixels_at_once(first: Run, second: Run) -> bool:
    """By the one hash of all that a model saw and had an answer for."""

    def what_the_hash_depends_on(run: Run) -> tuple[object, ...]:
        identity, record = run.manifest.identity, run.record
        resizing = replace(identity.preprocessing, mean=None, std=None)
        return identity.data, identity.sampler, resizing, record.seed, list(record.unreadable)

    hashes = first.manifest.identity.pixels, second.manifest.identity.pixels
    if UNSET in hashes or first.votes.invalid_answers or second.votes.invalid_answers:
        return False
    if what_the_hash_depends_on(first) != what_the_hash_depends_on(second):
        return False
    if hashes[0] != hashes[1]:
        raise ShakenError(
            "The two audits have other pixels under the same names. Use the same images for both, "
            f"or {_AUDIT_AGAIN}"
        )
    return True


def shared_class_names(first: Run, second: Run) -> Names:
    """Names that mean the same for both models. Refuses other labels for the same images."""
    before, after = first.votes.labels, second.votes.labels
    ours, theirs = (np.array([*run.record.classes, NO_ANSWER], object) for run in (first, second))

    def relabelled(names: Names) -> Array:
        if before is None or after is None:
            return np.array([])
        return np.asarray(np.array(first.votes.ids)[names[0][before] != names[1][after]])

    readings = {"by their names": (ours, theirs)}
    numbers = [*map(str, range(len(ours) - 1)), NO_ANSWER]
    # An export often has only numbers for the classes that its original names.
    if len(ours) == len(theirs) and numbers in (list(ours), list(theirs)):
        named = theirs if list(ours) == numbers else ours
        readings["by their order"] = named, named
    ours, theirs = settle(
        "How do the two models' classes match?",
        readings,
        "Pass --classes for the model that only numbers them.",
        lambda names: not len(relabelled(names)),
        lambda names: set(names[0]) == set(names[1]),
        same=lambda one, other: all(map(np.array_equal, one, other)),
    )
    if before is not None and first.manifest.identity.data == second.manifest.identity.data:
        theirs = theirs.copy()
        theirs[after] = ours[before]  # the labels are the same, however each model spells them
    if len(other := relabelled((ours, theirs))):
        raise ShakenError(
            f"{len(other):,} images have other labels in the two audits: {listed(other, 3)}. Use "
            f"the same labels and --classes for both, or {_AUDIT_AGAIN}"
        )
    return ours, theirs
