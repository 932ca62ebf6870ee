"""Which verdict speaks of which decision: by the picture, or else by an unambiguous name."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from shaken._data.images import Labels
from shaken._data.verdicts import IN_A_GRID, Review, Verdict
from shaken._errors import ShakenError, listed
from shaken._gate.gate import as_targets
from shaken._gate.records import GateModel
from shaken._review.batches import Batch
from shaken._store.tables import NONE
from shaken.stats.votes import NO_CLASS

Place = tuple[int, int]  # a batch, and a row of it

_FEWEST_STRANGE_LABELS = 5


class _Index:
    def __init__(self, batches: Sequence[Batch]) -> None:
        self.batches = batches
        self.by_name: dict[str, list[Place]] = defaultdict(list)
        self.by_picture: dict[str, list[Place]] = defaultdict(list)
        self.by_both: dict[tuple[str, str], list[Place]] = defaultdict(list)
        self.in_batch: dict[tuple[int, str], list[Place]] = defaultdict(list)
        for at, batch in enumerate(batches):
            for number, row in enumerate(batch.rows):
                place, name = (at, number), row.image.casefold()
                self.by_name[name].append(place)
                self.in_batch[at, name].append(place)
                self.by_picture[row.picture].append(place)
                self.by_both[row.picture, name].append(place)

    def of_picture(self, verdict: Verdict) -> list[Place]:
        """Copies may have verdicts of their own. Otherwise a name may have changed on the way."""
        named = self.by_both.get((verdict.picture, verdict.image.casefold()))
        return named or self.by_picture.get(verdict.picture, [])

    def named(self, image: str, batch: int | None = None) -> list[Place]:
        """In any letter case, unless that tells images apart."""
        name = image.casefold()
        found = (
            self.by_name.get(name, []) if batch is None else self.in_batch.get((batch, name), [])
        )
        return [
            (at, row) for at, row in found if self.batches[at].rows[row].image == image
        ] or found

    def are_one_picture(self, places: list[Place]) -> bool:
        return len({self.batches[at].rows[row].picture for at, row in places}) <= 1


def matched_labels(
    batches: Sequence[Batch], reviews: Sequence[Review], model: GateModel
) -> dict[Place, Verdict]:
    """What reviewers said of each row, with the label as the model spells it, or "none"."""
    index = _Index(batches)
    shared = _shared_names(index, reviews)
    if shared and len(reviews) != len(batches):
        raise ShakenError(
            f"Different pictures are named {listed(shared, 3)}, so their labels could mean any. "
            "Give --labels once for each batch, in the same order, or give the review page's "
            "exports, which name each picture by its content."
        )
    matches = [
        list(_matches(index, review, at if shared else None)) for at, review in enumerate(reviews)
    ]
    labelled = [each for review in reviews for each in review.verdicts if each.label]
    if labelled and not any(matches):
        if labelled[0].picture and not all(batch.id for batch in batches):
            raise ShakenError(
                "The labels name their pictures by content, and the decisions have lost their "
                "column 'picture'. Give the tables as triage wrote them."
            )
        raise ShakenError(
            f"None of the labelled images, such as {labelled[0].image!r}, is among the decisions"
            + (", though other pictures may have those names." if labelled[0].picture else ".")
            + " Give the labels of these very batches, named as the decisions name them."
        )
    labels = [verdict.label for own in matches for _, verdict in own]
    outputs = as_targets(Labels.of(labels), model).tolist() if labels else []
    targets = dict(zip(labels, outputs, strict=True))
    of_checks = {v.label for own in matches for (at, n), v in own if batches[at].rows[n].is_check}
    unknown = [name for name in of_checks if targets[name] == NO_CLASS and name.casefold() != NONE]
    if unknown:
        raise ShakenError(
            f"Spot checks are labelled {listed(sorted(unknown))}, which the gate has no class for. "
            f"Label images that no class fits as {NONE!r}, and leave undecided ones empty."
        )
    found: dict[Place, Verdict] = {}
    for review, own in zip(reviews, matches, strict=True):
        by_name = {place: targets[each.label] for place, each in own if not each.picture}
        _require_of_these_batches(batches, review, by_name)
        for (at, number), given in own:
            target = targets[given.label]
            verdict = given._replace(label=NONE if target == NO_CLASS else model.classes[target])
            earlier = found.setdefault((at, number), verdict)
            if verdict.judged == IN_A_GRID and earlier.judged != IN_A_GRID:
                continue  # a look of its own counts for more
            is_disputed = earlier.judged != IN_A_GRID and earlier.label != verdict.label
            if is_disputed and batches[at].rows[number].is_check:
                raise ShakenError(
                    f"{review.name} labels {given.image!r} as {given.label!r}, and an earlier "
                    "row or file as something else. Keep one."
                )
            found[at, number] = verdict
    return found


def _shared_names(index: _Index, reviews: Sequence[Review]) -> list[str]:
    names = {each.image for review in reviews for each in review.verdicts if not each.picture}
    return sorted(name for name in names if not index.are_one_picture(index.named(name)))


def _matches(index: _Index, review: Review, batch: int | None) -> Iterator[tuple[Place, Verdict]]:
    for verdict in review.verdicts:
        if verdict.label:
            found = (
                index.of_picture(verdict) if verdict.picture else index.named(verdict.image, batch)
            )
            yield from ((place, verdict) for place in found)


def _require_of_these_batches(
    batches: Sequence[Batch], review: Review, targets: dict[Place, int]
) -> None:
    """Another batch's review misses many checks, and contradicts answers that nobody asked for."""
    by_batch: dict[int, dict[int, int]] = defaultdict(dict)
    for (at, number), target in targets.items():
        by_batch[at][number] = target
    for at, own in by_batch.items():
        rows = batches[at].rows
        checks = [number in own for number, row in enumerate(rows) if row.is_check]
        unasked = [rows[n].answer != target for n, target in own.items() if not rows[n].asked]
        is_strange = sum(unasked) >= max(_FEWEST_STRANGE_LABELS, len(unasked) / 5)
        if is_strange and len(unasked) > len(own) / 4 and sum(checks) < 0.8 * len(checks):
            raise ShakenError(
                f"{review.name} seems to be about other pictures with the same names: it labels "
                f"{len(unasked):,} images of {batches[at].name} that were not in its queue, and "
                f"only {sum(checks):,} of its {len(checks):,} spot checks. Give that batch's own "
                "review."
            )
