"""A detector's COCO results, and which classes and pictures their ids stand for."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from shaken._data.classes import Names, names_by_number
from shaken._data.score_tables import ROWS_AT_ONCE, Chunk
from shaken._errors import ShakenError, explained, listed, settle
from shaken._multilabel.truth import PictureIndex, Truth
from shaken._store.tables import image_key

_COCO_IDS = [at for at in range(1, 91) if at not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_DEVIATIONS = 3  # by which one reading must fit the truth better than another
_NEARLY_ALL = 0.9  # with fewer pictures: the share of the scores that must fall on true classes


class Box(Struct, frozen=True):
    image: str
    category: str
    bbox: tuple[float, float, float, float]  # x, y, width, height, in the upright picture's pixels
    score: float


class PictureKey(NamedTuple):
    """How a result calls its picture."""

    id: str
    file: str | None


Found = Mapping[PictureKey, Mapping[str, float]]  # the best score of each category


class Detection(Struct, frozen=True):
    """With names, as ours have, or with ids."""

    score: Annotated[float, Meta(ge=0, le=1.001)]
    bbox: tuple[float, float, float, float] | None = None
    image: str | int | None = None
    image_id: str | int | None = None
    file_name: str | None = None
    category: str | int | None = None
    category_id: str | int | None = None
    category_name: str | None = None

    def __post_init__(self) -> None:
        if (self.image, self.image_id) == (None, None):
            raise ValueError("A result has no image_id")
        if (self.category, self.category_id) == (None, None):
            raise ValueError("A result has no category_id")

    def picture(self) -> PictureKey:
        name = image_key(str(self.image_id if self.image is None else self.image))
        file = self.file_name or (self.image if isinstance(self.image, str) else None)
        return PictureKey(name, file and image_key(file))

    def kind(self) -> str:
        named = self.category_name or self.category
        return str(self.category_id if named is None else named)


class Detections:
    """Each class's best result in each picture.

    The ids are named by `classes`, or else by the `categories` of stored thresholds or the `truth`.
    """

    def __init__(
        self, path: Path, classes: Names | None, categories: Mapping[str, str], truth: Truth
    ) -> None:
        hint = "Give a list of objects with image_id, category_id and a score from 0 to 1."
        with explained(f"{path} is missing, or holds no COCO results", hint):
            results = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[Detection])
        if not results:
            raise ShakenError(f"{path} holds no results. Lower the detector's own threshold.")
        found: dict[PictureKey, dict[str, float]] = {}
        for result in results:
            scores, kind = found.setdefault(result.picture(), {}), result.kind()
            scores[kind] = max(scores.get(kind, 0), result.score)
        chosen = _interpret(path, found, classes, categories, truth)
        self.categories, pictures = dict(chosen.numbering.names), _picture_names(path, chosen)
        self.classes = list(dict.fromkeys(self.categories.values()))
        self._best: dict[str, dict[str, Detection]] = {}
        for result in results:
            own = self._best.setdefault(pictures[result.picture()], {})
            name = self.categories[result.kind()]
            if name not in own or result.score > own[name].score:
                own[name] = result
        covered = chosen.matching.covered
        empty = [picture for picture in covered if picture not in self._best]
        self.empty = empty if len(empty) < len(covered) else []  # with all, the names don't match

    def chunks(self) -> Iterator[Chunk]:
        images, column = [*self._best, *self.empty], {n: at for at, n in enumerate(self.classes)}
        for start in range(0, len(images), ROWS_AT_ONCE):
            some = images[start : start + ROWS_AT_ONCE]
            scores = np.zeros((len(some), len(column)))
            for row, image in enumerate(some):
                for name, result in self._best.get(image, {}).items():
                    scores[row, column[name]] = result.score
            yield some, scores

    def boxes(self) -> list[Box]:
        return [
            Box(image, name, result.bbox, result.score)
            for image, own in self._best.items()
            for name, result in own.items()
            if result.bbox is not None
        ]


class Numbering(NamedTuple):
    names: Mapping[str, str]  # by category, as the results call it
    is_usual: bool  # as the format or the option defines it


class Matching(NamedTuple):
    candidates: Mapping[PictureKey, Sequence[str]]  # the truth's pictures that each could be
    covered: Sequence[str]  # those that the detector is taken to have seen
    is_usual: bool

    def pictures(self) -> dict[PictureKey, str]:
        return {key: own[0] for key, own in self.candidates.items() if len(own) == 1}

    def matched(self) -> int:
        return len(set(self.pictures().values()))


class Interpretation:
    def __init__(
        self, numbering: Numbering, matching: Matching, found: Found, truth: Truth
    ) -> None:
        self.numbering, self.matching, self.pictures = numbering, matching, matching.pictures()
        self.names = {each: numbering.names.get(each) for each in _used(found)}
        self.is_possible = None not in self.names.values()
        self.total = sum(sum(found[key].values()) for key in self.pictures)
        self.hits = np.zeros(len(found))  # each picture's summed scores for classes that it holds
        folded = {each: (name or "").casefold() for each, name in self.names.items()}
        for row, (key, scores) in enumerate(found.items()):
            if key in self.pictures:
                there = {name.casefold() for name in truth.classes_in[self.pictures[key]]}
                self.hits[row] = sum(scores[each] for each in scores if folded[each] in there)

    def clearly_beats(self, other: "Interpretation") -> bool:
        gains = self.hits - other.hits
        if gains.sum() > _DEVIATIONS * math.sqrt(gains @ gains):
            return True
        nearly_right = self.hits.sum() >= _NEARLY_ALL * self.total
        return bool(nearly_right and gains.min() >= 0 and (gains > 0).sum() > 1)

    def same_as(self, other: "Interpretation") -> bool:
        both_fail = not (self.is_possible or other.is_possible)
        return both_fail or (self.names == other.names and self.pictures == other.pictures)


def _interpret(
    path: Path, found: Found, classes: Names | None, categories: Mapping[str, str], truth: Truth
) -> Interpretation:
    matchings, readings = _matchings(found, truth), {}
    for counted, numbering in _numberings(_used(found), classes, categories, truth).items():
        for matched, matching in matchings.items():
            how = " and ".join(filter(None, (counted, matched)))
            readings[how] = Interpretation(numbering, matching, found, truth)
    best_fit = max((each.hits.sum() for each in readings.values() if each.is_possible), default=0)
    chosen = settle(
        f"The ids in {path} can be read in several ways, and the truth doesn't tell which.",
        readings,
        'Name each category id with --classes FILE.json, as {"1": "cat", "2": "dog"}, and give '
        "each result its picture's path as file_name.",
        lambda one: not any(other.clearly_beats(one) for other in readings.values()),
        lambda one: one.is_possible,
        lambda one: len(one.pictures) == len(found),
        lambda one: one.numbering.is_usual and (classes is not None or one.hits.sum() >= best_fit),
        lambda one: one.matching.is_usual and one.hits.sum() >= best_fit,
        same=Interpretation.same_as,
    )
    if unknown := [each for each, name in chosen.names.items() if name is None]:
        raise ShakenError(
            f"{path} has the category ids {listed(unknown)}, which nothing names. Give COCO "
            "annotations as the truth, or --classes with the name of each id from 0 on."
        )
    return chosen


def _used(found: Found) -> list[str]:
    return sorted(set[str]().union(*found.values()), key=lambda each: (len(each), each))


def _numberings(
    used: Sequence[str], classes: Names | None, categories: Mapping[str, str], truth: Truth
) -> dict[str, Numbering]:
    if classes is not None:
        offered = _given_numberings(classes)
    elif categories or not truth.categories:
        in_truth = {name: name for names in truth.classes_in.values() for name in sorted(names)}
        offered = {"": Numbering(categories or in_truth, True)}
    else:
        offered = _annotated_numberings(truth)
    own = next(iter(offered.values())).names
    if own and all(map(str.isdecimal, used)):
        return offered
    spelt = {name.casefold(): name for name in own.values()}
    named = {name: name for name in spelt.values()}
    return {"": Numbering(named | {name: spelt.get(name.casefold(), name) for name in used}, True)}


def _given_numberings(classes: Names) -> dict[str, Numbering]:
    numbered, is_explicit = names_by_number(classes)
    names = list(numbered.values())
    as_given = {str(number): name for number, name in numbered.items()}
    if is_explicit:
        return {"": Numbering(as_given, True)}
    if max(numbered) < len(names):
        return {"categories from 0": Numbering(as_given, True)} | _counted(names, "", starts=[1])
    from_one = {str(number + 1): name for number, name in numbered.items()}
    return {
        "blank lines as unused category ids, from 0": Numbering(as_given, False),
        "blank lines as unused category ids, from 1": Numbering(from_one, False),
    } | _counted(names, ", without the blank lines")


def _annotated_numberings(truth: Truth) -> dict[str, Numbering]:
    categories = truth.categories
    # YOLO's numbers are those of its label files. They say nothing of the results.
    offered = {"the truth's category ids": Numbering(categories, not truth.splits)}
    if not all(map(str.isdecimal, categories)):
        return offered
    names = [categories[each] for each in sorted(categories, key=int)]
    offered |= _counted(names, "")
    if truth.pictures:  # COCO's categories may include parents, which no object has
        held = frozenset[str]().union(*truth.classes_in.values())
        if names and names[0] not in held:
            offered |= _counted(names[1:], ", without the first")
        offered |= _counted([name for name in names if name in held], ", without the empty ones")
    distinct: dict[str, Numbering] = {}
    for how, numbering in offered.items():
        if all(numbering.names != other.names for other in distinct.values()):
            distinct[how] = numbering
    return distinct


def _counted(names: list[str], note: str, starts: Collection[int] = (0, 1)) -> dict[str, Numbering]:
    ids: dict[str, Sequence[int]] = {f"from {at}": range(at, at + len(names)) for at in starts}
    if len(names) == len(_COCO_IDS):
        ids["as in COCO"] = _COCO_IDS
    return {
        f"categories {how}{note}": Numbering(dict(zip(map(str, own), names, strict=True)), False)
        for how, own in ids.items()
    }


def _matchings(found: Found, truth: Truth) -> dict[str, Matching]:
    has_files, ids = any(key.file for key in found), truth.pictures
    by_name = _by_name(found, list(truth.classes_in), has_files or not ids)
    if ids:
        candidates = {key: [ids[key.id]] if key.id in ids else [] for key in found}
        for key in found:
            if key.file is not None and key.file != key.id:  # an id mustn't belie the file's name
                alike = PictureIndex(candidates[key]).find(PurePosixPath(key.file).name)
                named = by_name.candidates[key] or alike
                candidates[key] = [own for own in candidates[key] if own in named]
        offered = {
            "the truth's image ids": Matching(candidates, by_name.covered, not has_files),
            "pictures by their file names": by_name,
        }
    else:
        # A detector is mostly run on one split, whose file names may recur in another.
        splits, met = truth.splits, set(by_name.pictures().values())
        offered = {
            f"pictures of {n}": _by_name(found, own, n == "val") for n, own in splits.items()
        }
        seen = [each for own in splits.values() if met.intersection(own) for each in own]
        whole = Matching(by_name.candidates, list(dict.fromkeys(seen)) or by_name.covered, False)
        offered["pictures of all splits" if splits else ""] = whole
    most = max(each.matched() for each in offered.values())
    # A bare number may be an id or a file's name, however few pictures it matches.
    least = min(most, 1) if ids and not has_files else most
    return {name: each for name, each in offered.items() if each.matched() >= least}


def _by_name(found: Found, pictures: Sequence[str], is_usual: bool) -> Matching:
    index = PictureIndex(pictures)
    return Matching({key: index.find(key.file or key.id) for key in found}, pictures, is_usual)


def _picture_names(path: Path, chosen: Interpretation) -> dict[PictureKey, str]:
    """A picture outside the truth keeps the results' own name for it."""
    hint = "Give each result its picture's whole path as file_name."
    candidates = chosen.matching.candidates
    for key, own in candidates.items():
        if len(own) > 1:
            raise ShakenError(f"{key.file or key.id!r} in {path} could be {listed(own)}. {hint}")
    exact = {picture for key, picture in chosen.pictures.items() if key.file == picture}
    uses = Counter(key.id for key in candidates)
    names = {key: key.file if key.file and uses[key.id] > 1 else key.id for key in candidates}
    names |= {
        key: own for key, own in chosen.pictures.items() if own not in exact or own == key.file
    }
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        several = (key.file or key.id for key, name in names.items() if name == repeated[0])
        raise ShakenError(f"{repeated[0]!r} could be {listed(several)} in {path}. {hint}")
    return names
