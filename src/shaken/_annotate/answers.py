"""Labels that come from a table or a function, in place of a person at the page."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shaken._data.images import Images, Labels, Split
from shaken._data.open import open_images
from shaken._errors import ShakenError, listed, warn
from shaken._review.ledger import SKIPPED, Ledger
from shaken._store.files import Location

Answers = Location | Mapping[str, Any] | Callable[[list[str]], Sequence[Any] | Mapping[str, Any]]
Reviewer = Callable[[list[str]], list[str]]  # images' names -> their labels, or "" for a skip


def reviewer_for(answers: Answers, images: Images, label_column: str | None) -> Reviewer:
    if isinstance(answers, str | os.PathLike):
        split = Split(None, keeps_unlabelled=True, label_column=label_column)
        answers = names_and_labels(open_images(images, labels=answers, split=split))
    source = answers

    def review(names: list[str]) -> list[str]:
        given = source(list(names)) if callable(source) else source
        labels = [given.get(name) for name in names] if isinstance(given, Mapping) else list(given)
        if len(labels) != len(names):
            raise ShakenError(
                f"The function `answers` gave {len(labels)} labels for {len(names)} images. Return "
                "one for each, and None for a skipped image."
            )
        return Labels.of(["" if label is None else str(label) for label in labels]).each()

    return review


def names_and_labels(images: Images) -> dict[str, str]:
    return {} if images.labels is None else dict(zip(images.ids, images.labels.each(), strict=True))


def as_labels(names: Sequence[str], ledger: Ledger, stated: Sequence[str]) -> list[int]:
    """A name that is new becomes a class. `stated` are the classes that the user gave in order."""
    found, added = {"": SKIPPED}, []
    are_positions = stated and not any(map(str.isdecimal, stated))
    for name in dict.fromkeys(filter(None, names)):
        meant = (
            stated[int(name)]
            if are_positions and name.isdecimal() and int(name) < len(stated)
            else name
        )
        added += [meant] if ledger.find(meant, formerly=True) is None else []
        found[name] = ledger.add_class(meant, formerly=True)
    if added and stated:
        warn(f"The labels name {listed(added)}, which --classes lacks. They become classes too.")
    return [found[name] for name in names]
