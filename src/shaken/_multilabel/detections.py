"""COCO results: those that `--boxes` writes, and a detector's, with what their ids stand for."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from shaken._ambiguity import settle
from shaken._arrays import Array
from shaken._data.classes import Names, names_by_number
from shaken._errors import ShakenError, explained, listed, warn
from shaken._multilabel.annotations import Annotations, PictureIndex
from shaken._store.output import replacing_own
from shaken._store.tables import image_key

_COCO_IDS = [at for at in range(1, 91) if at not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_DEVIATIONS = 3  # by which one reading must fit the truth better than another
_NEARLY_ALL = 0.9  # with fewer pictures: the share of the scores that must fall on true classes


@dataclass(frozen=True)
class Vocabulary:
    """What results leave out: names for their ids, and all that was never detected."""

    categories: Mapping[str, str] = field(default_factory=dict)  # by id, where that is settled
    annotations: Annotations | None = None
    truth: Mapping[str, frozenset[str]] = field(default_factory=dict)  # each picture's classes
    classes: Names | None = None  # as the user gave them


class PictureKey(NamedTuple):
    """How a result calls its picture."""

    id: str
    file: str | None


Found = Mapping[PictureKey, Mapping[str, float]]  # the best score of each category


class Numbering(NamedTuple):
    names: Mapping[str, str]  # by category, as the results call it
    is_usual: bool  # as the format or the option defines it


class Matching(NamedTuple):
    candidates: Mapping[PictureKey, Sequence[str]]  # the truth's pictures that each could be
    covered: Sequence[str]  # those that the detector is taken to have seen
    is_usual: bool


@dataclass
class Interpretation:
    numbering: Numbering
    matching: Matching
    found: Found
    truth: Mapping[str, frozenset[str]]

    @cached_property
    def pictures(self) -> dict[PictureKey, str]:
        return {key: own[0] for key, own in self.matching.candidates.items() if len(own) == 1}

    @cached_property
    def names(self) -> dict[str, str | None]:
        return {each: self.numbering.names.get(each) for each in _used(self.found)}

    @cached_property
    def hits(self) -> Array:
        """For each picture, the sum of its scores for classes that it holds."""
        hits = np.zeros(len(self.found))
        for row, (key, scores) in enumerate(self.found.items()):
            if key in self.pictures:
                there = {name.casefold() for name in self.truth[self.pictures[key]]}
                hits[row] = sum(
                    score
                    for each, score in scores.items()
                    if (self.names[each] or "").casefold() in there
                )
        return hits

    def clearly_beats(self, other: "Interpretation") -> bool:
        gains = self.hits - other.hits
        if gains.sum() > _DEVIATIONS * math.sqrt(gains @ gains):
            return True
        total = sum(sum(self.found[key].values()) for key in self.pictures)
        nearly_right = self.hits.sum() >= _NEARLY_ALL * total
        return bool(nearly_right and gains.min() >= 0 and (gains > 0).sum() > 1)

    def same_as(self, other: "Interpretation") -> bool:
        return self.names == other.names and self.pictures == other.pictures


def interpret(
    path: Path, found: Found, known: Vocabulary
) -> tuple[Mapping[str, str], dict[PictureKey, str], Sequence[str]]:
    """The names of the categories and of the pictures, and the truth's pictures that were seen."""
    matchings = _matchings(found, known)
    readings = {
        " and ".join(filter(None, (counted, matched))): Interpretation(
            numbering, matching, found, known.truth
        )
        for counted, numbering in _numberings(_used(found), known).items()
        for matched, matching in matchings.items()
    }

    def is_possible(reading: Interpretation) -> bool:
        return None not in reading.names.values()

    def fits_no_worse(reading: Interpretation) -> bool:
        rivals = filter(is_possible, readings.values())
        return all(reading.hits.sum() >= rival.hits.sum() for rival in rivals)

    chosen = settle(
        f"The ids in {path} can be read in several ways, and the truth doesn't tell which.",
        readings,
        'Name each category id with --classes FILE.json, as {"1": "cat", "2": "dog"}, and give '
        "each result its picture's path as file_name.",
        lambda one: not any(other.clearly_beats(one) for other in readings.values()),
        is_possible,
        lambda one: len(one.pictures) == len(found),
        lambda one: one.numbering.is_usual and (known.classes is not None or fits_no_worse(one)),
        lambda one: one.matching.is_usual and fits_no_worse(one),
        same=lambda one, other: one.same_as(other) or not (is_possible(one) or is_possible(other)),
    )
    if unknown := [each for each, name in chosen.names.items() if name is None]:
        raise ShakenError(
            f"{path} has the category ids {listed(unknown)}, which nothing names. Give COCO "
            "annotations as the truth, or --classes with the name of each id from 0 on."
        )
    return chosen.numbering.names, _picture_names(path, chosen), chosen.matching.covered


def _used(found: Found) -> list[str]:
    return sorted(set[str]().union(*found.values()), key=lambda each: (len(each), each))


def _numberings(used: Sequence[str], known: Vocabulary) -> dict[str, Numbering]:
    if known.classes is not None:
        offered = _given_numberings(known.classes)
    elif known.categories or known.annotations is None:
        in_truth = {name: name for names in known.truth.values() for name in sorted(names)}
        offered = {"": Numbering(known.categories or in_truth, True)}
    else:
        offered = _annotated_numberings(known.annotations)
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


def _annotated_numberings(annotations: Annotations) -> dict[str, Numbering]:
    categories = annotations.categories
    # YOLO's numbers are those of its label files. They say nothing of the results.
    offered = {"the truth's category ids": Numbering(categories, not annotations.splits)}
    if not all(map(str.isdecimal, categories)):
        return offered
    names = [categories[each] for each in sorted(categories, key=int)]
    offered |= _counted(names, "")
    if annotations.pictures:  # COCO's categories may include parents, which no object has
        held = frozenset[str]().union(*annotations.classes_in.values())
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


def _matchings(found: Found, known: Vocabulary) -> dict[str, Matching]:
    has_ids = known.annotations is not None and bool(known.annotations.pictures)
    has_files = any(key.file for key in found)
    by_name = _by_name(found, list(known.truth), has_files or not has_ids)
    if known.annotations is None:
        return {"": by_name}
    if has_ids:
        ids = known.annotations.pictures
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
        return _matching_most(offered) if has_files else _matching_any(offered)
    # A detector is mostly run on one split, whose file names may recur in another.
    splits = known.annotations.splits
    offered = {
        f"pictures of {name}": _by_name(found, own, name == "val") for name, own in splits.items()
    }
    met = {own[0] for own in by_name.candidates.values() if len(own) == 1}
    seen = dict.fromkeys(each for own in splits.values() if met.intersection(own) for each in own)
    whole = by_name._replace(covered=list(seen) or by_name.covered, is_usual=False)
    return _matching_most(offered | {"pictures of all splits" if splits else "": whole})


def _by_name(found: Found, pictures: Sequence[str], is_usual: bool) -> Matching:
    index = PictureIndex(pictures)
    return Matching({key: index.find(key.file or key.id) for key in found}, pictures, is_usual)


def _matched(matching: Matching) -> int:
    return len({own[0] for own in matching.candidates.values() if len(own) == 1})


def _matching_most(offered: dict[str, Matching]) -> dict[str, Matching]:
    most = max(map(_matched, offered.values()))
    return {name: each for name, each in offered.items() if _matched(each) == most}


def _matching_any(offered: dict[str, Matching]) -> dict[str, Matching]:
    return {name: each for name, each in offered.items() if _matched(each)} or offered


def _picture_names(path: Path, chosen: Interpretation) -> dict[PictureKey, str]:
    """A picture outside the truth keeps the results' own name for it."""
    mend = "Give each result its picture's whole path as file_name."
    for key, own in chosen.matching.candidates.items():
        if len(own) > 1:
            raise ShakenError(f"{key.file or key.id!r} in {path} could be {listed(own)}. {mend}")
    exact = {picture for key, picture in chosen.pictures.items() if key.file == picture}
    uses = Counter(key.id for key in chosen.found)
    names = {key: key.file if key.file and uses[key.id] > 1 else key.id for key in chosen.found}
    names |= {
        key: own for key, own in chosen.pictures.items() if own not in exact or own == key.file
    }
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        several = (key.file or key.id for key, name in names.items() if name == repeated[0])
        raise ShakenError(f"{repeated[0]!r} could be {listed(several)} in {path}. {mend}")
    return names


class Box(Struct, frozen=True):
    image: str
    category: str
    bbox: tuple[float, float, float, float]  # x, y, width, height, in the upright picture's pixels
    score: float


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


def write_boxes(path: Path, boxes: list[Box]) -> None:
    with replacing_own(path, None) as scratch:
        scratch.write_bytes(msgspec.json.encode(boxes))


def read_detections(path: Path) -> list[Detection]:
    mend = "Give a list of objects with image_id, category_id and a score from 0 to 1."
    with explained(f"{path} is missing, or holds no COCO results", mend):
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=list[Detection])


_ROWS_AT_ONCE = 512


class Detections:
    def __init__(self, path: Path, results: list[Detection], known: Vocabulary) -> None:
        if not results:
            raise ShakenError(f"{path} holds no results. Lower the detector's own threshold.")
        found: dict[PictureKey, dict[str, float]] = {}
        for result in results:
            scores, category = found.setdefault(_picture(result), {}), _category(result)
            scores[category] = max(scores.get(category, 0), result.score)
        self.categories, pictures, covered = interpret(path, found, known)
        self.classes = list(dict.fromkeys(self.categories.values()))
        self.best: dict[str, dict[str, Detection]] = {}
        for result in results:
            own = self.best.setdefault(pictures[_picture(result)], {})
            name = self.categories[_category(result)]
            if name not in own or result.score > own[name].score:
                own[name] = result
        empty = [picture for picture in covered if picture not in self.best]
        if 0 < len(empty) < len(covered):  # with all, the names don't match
            warn(
                f"{len(empty):,} labelled pictures have no results, and score 0. If the detector "
                "did not see them, take them out of the truth."
            )
            self.best |= {picture: {} for picture in empty}

    def chunks(self) -> Iterator[tuple[list[str], Array]]:
        images, column = list(self.best), {name: at for at, name in enumerate(self.classes)}
        for start in range(0, len(images), _ROWS_AT_ONCE):
            some = images[start : start + _ROWS_AT_ONCE]
            scores = np.zeros((len(some), len(column)))
            for row, image in enumerate(some):
                for name, result in self.best[image].items():
                    scores[row, column[name]] = result.score
            yield some, scores

    def boxes(self) -> list[Box]:
        return [
            Box(image, name, result.bbox, result.score)
            for image, own in self.best.items()
            for name, result in own.items()
            if result.bbox is not None
        ]


def _category(result: Detection) -> str:
    named = result.category_name or result.category
    return str(result.category_id if named is None else named)


def _picture(result: Detection) -> PictureKey:
    name = image_key(str(result.image_id if result.image is None else result.image))
    file = result.file_name or (result.image if isinstance(result.image, str) else None)
    return PictureKey(name, file and image_key(file))
