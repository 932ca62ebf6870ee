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
        split = Split(None, keeps_unlabelled=True, label_column=label_column, only_looks_up=True)
        answers = peoples_labels(open_images(images, labels=answers, split=split))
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


def peoples_labels(images: Images) -> dict[str, str]:
    """By image. Those that another pool's model gave are left out."""
    labels = zip(images.ids, images.labels.each(), strict=True) if images.labels else ()
    return {name: "" if name in images.by_model else label for name, label in labels}


def as_labels(names: Sequence[str], ledger: Ledger, stated: Sequence[str]) -> list[int]:
    """A name that is new becomes a class. `stated` are the classes that the user gave in order."""
    found, added = {"": SKIPPED}, []
    meant = {name: _meant(name, stated) for name in dict.fromkeys(filter(None, names))}
    for name, own in meant.items():
        label = ledger.find(own, formerly=True)
        if label is None:
            label = ledger.add_class(own)
            added.append(own)
        elif not stated and ledger.find(own) and ledger.name_of(label) != own:
            raise ShakenError(
                f"The labels have both {ledger.name_of(label)!r} and {own!r}. Say with --classes "
                "whether those are one class or two."
            )
        found[name] = label
    if added and stated:
        warn(f"The labels name {listed(added)}, which --classes lacks. They become classes too.")
    return [found[name] for name in names]


def _meant(name: str, stated: Sequence[str]) -> str:
    """A number is a position, unless classes are named by numbers."""
    if not name.isdecimal() or not stated or any(map(str.isdecimal, stated)):
        return name
    if int(name) >= len(stated):
        raise ShakenError(
            f"The labels have the number {name}, but the {len(stated)} classes are numbered 0 to "
            f"{len(stated) - 1}. Give the classes' names."
        )
    return stated[int(name)]
