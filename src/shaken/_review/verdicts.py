"""Reviewers' labels, and which spot checks they answer."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from shaken._data.label_studio import read_export
from shaken._errors import ShakenError, listed
from shaken._gate.decisions import Decision
from shaken._review.batches import Batch
from shaken._store.files import Location
from shaken._store.tables import IMAGE_COLUMNS, LABEL_COLUMNS, image_key, open_table

Reviewed = Location | Mapping[str, str]
Labelled = dict[str, str]  # by image


def read_reviews(given: Reviewed | Sequence[Reviewed]) -> list[Labelled]:
    sources = [given] if isinstance(given, str | os.PathLike | Mapping) else given
    return [_read(source) for source in sources]


def _read(source: Reviewed) -> Labelled:
    if isinstance(source, Mapping):
        pairs = source.items()
        return {image_key(str(image)): str(label) for image, label in pairs if label is not None}
    path, labels = Path(source), Labelled()
    if path.suffix.lower() == ".json":
        return read_export(path)
    with open_table(path) as table:
        if table.holds_decisions:
            raise ShakenError(
                f"{path} holds a gate's decisions, so its column 'label' is the gate's own answer. "
                "Give the reviewers' labels as a table image,label."
            )
        image, label = table.require(IMAGE_COLUMNS), table.require(LABEL_COLUMNS)
        for line, row in table.rows:
            if row[label] and not row[image]:
                raise ShakenError(f"{path}, line {line} names no image. Mend or delete that row.")
            if row[label]:
                _add(labels, image_key(row[image]), row[label], f"{path}, line {line}")
    return labels


def _add(labels: Labelled, image: str, label: str, where: str) -> None:
    if labels.setdefault(image, label).casefold() != label.casefold():
        raise ShakenError(
            f"{where} labels {image!r} as {label!r}, and an earlier one as {labels[image]!r}. "
            "Keep one."
        )


def answers(
    batches: Sequence[Batch], reviews: Sequence[Labelled]
) -> list[dict[Decision, str | None]]:
    """Each batch's spot checks with their labels. An image that came again counts once."""
    distinct = {row[:3] for batch in batches for row in batch.rows}
    uses = Counter(image for image, _, _ in distinct)
    reviews = [_as_in(uses, labels) for labels in reviews]
    named = [image for labels in reviews for image in labels]
    if named and uses.keys().isdisjoint(named):
        raise ShakenError(
            f"None of the labelled images, such as {named[0]!r}, is among the decisions. Name "
            "them as the decisions do."
        )
    checks = [[row for row in batch.rows if row.accepted and row.spot_check] for batch in batches]
    names = {row.image for rows in checks for row in rows}
    shared = sorted(image for image in names.intersection(named) if uses[image] > 1)
    if not shared:
        reviews = [_pooled(reviews, names)] * len(batches)
    elif len(reviews) != len(batches):
        raise ShakenError(
            f"Several batches have images named {listed(shared, 3)}, so their labels could mean "
            "any. Give --labels once for each batch, in the same order."
        )
    found: list[dict[Decision, str | None]] = [{} for _ in batches]
    first: dict[Decision, int] = {}
    for at, (rows, labels) in enumerate(zip(checks, reviews, strict=True)):
        for row in rows:
            own = found[first.setdefault(row, at)]
            own[row] = own.get(row) or labels.get(row.image) or None
    return found


def _as_in(known: Mapping[str, int], labels: Labelled) -> Labelled:
    """With the decisions' spelling of a name that differs only in its letter case."""
    if labels.keys() <= known.keys():
        return labels
    spellings = {image.casefold(): image for image in known}
    return {
        image if image in known else spellings.get(image.casefold(), image): label
        for image, label in labels.items()
    }


def _pooled(reviews: Sequence[Labelled], wanted: set[str]) -> Labelled:
    pooled = Labelled()
    for at, labels in enumerate(reviews, 1):
        for image in labels.keys() & wanted:
            _add(pooled, image, labels[image], f"Table {at} of --labels")
    return pooled
