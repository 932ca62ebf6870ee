"""Class names, matching the names in data to them, and `--class-map`."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shaken._data.images import UNLABELLED, Labels, Rows, natural_order
from shaken._errors import ShakenError, explained, listed
from shaken._store.files import Location
from shaken._store.tables import NONE, open_table
from shaken.stats.votes import NO_CLASS

# A list, "a,b,c", a file with one a line, or a dictionary between names and positions.
Names = Location | Sequence[str | int] | Mapping[Any, Any]

NO_LABEL = -3  # the target of an unlabelled image: no output, `NO_CLASS` or vote has this value

_OTHER_FIXES = (
    f"Label images that no class fits as {NONE!r}. If these folders aren't classes, pass "
    "--labels none."
)
ClassMap = Location | Mapping[str, str | int | Iterable[str | int]]
Members = dict[str, list[str]]  # each class's outputs, as the user spelt them
MergedOutputs = tuple[tuple[int, ...], ...]

_CLASS_COLUMNS, _OUTPUT_COLUMNS = ("class", "name", "label"), ("outputs", "output")


@dataclass(frozen=True)
class Classes:
    """One unique id an output, and the other names that each goes by."""

    ids: tuple[str, ...]
    aliases: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def named(cls, names: Sequence[str]) -> "Classes":
        """A name that several outputs share becomes an alias; their ids add the output's number."""
        counts = Counter(names)
        if len(counts) == len(names):
            return cls(tuple(names))
        ids = (name if counts[name] == 1 else f"{name} ({at})" for at, name in enumerate(names))
        return cls(tuple(ids), tuple((name,) for name in names))

    @classmethod
    def numbered(cls, count: int) -> "Classes":
        return cls(tuple(map(str, range(count))))

    def __len__(self) -> int:
        return len(self.ids)

    def fingerprint(self) -> str:
        return hashlib.sha256("\0".join(self.ids).encode()).hexdigest()[:32]

    def find(self, names: Iterable[str]) -> dict[str, int]:
        """The output for each known name: exactly first, then in any letter case."""
        spellings: tuple[Callable[[str], str], ...] = (_composed, _folded, _loosened)
        tiers = [
            (spell, _index(spell, groups))
            for spell in spellings
            for groups in ([(name,) for name in self.ids], self.aliases)
        ]
        found = {}
        for name in names:
            outputs = next(filter(None, (index.get(spell(name)) for spell, index in tiers)), set())
            if len(outputs) > 1:
                choices = listed(self.ids[output] for output in sorted(outputs))
                raise ShakenError(
                    f"The class {name!r} could be any of {choices}. Use one of those."
                )
            if outputs:
                found[name] = min(outputs)
        return found

    def require(self, names: Sequence[str], where: str) -> list[int]:
        found = self.find(names)
        unknown = [name for name in names if name not in found]
        if unknown:
            raise ShakenError(
                f"Unknown classes in {where}: {listed(unknown)}. Use the names {listed(self.ids)}."
            )
        return [found[name] for name in names]


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _folded(name: str) -> str:
    return _composed(name).casefold()


def _loosened(name: str) -> str:
    if name.isdecimal():
        return str(int(name))
    return re.sub(r"[\s_\x00-\x1f]+", " ", _folded(name)).strip()


def _index(spell: Callable[[str], str], groups: Iterable[Iterable[str]]) -> dict[str, set[int]]:
    index: dict[str, set[int]] = {}
    for output, names in enumerate(groups):
        for name in names:
            index.setdefault(spell(name), set()).add(output)
    return index


class ClassMismatch(ShakenError):
    """The labels don't fit the model's classes. A job without --classes gives other advice."""


class MatchedSample(NamedTuple):
    targets: Rows  # an output of the model, `NO_CLASS` or `NO_LABEL`
    classes: Classes
    unknown: dict[str, int]  # the number of images in each class that the model lacks


def require_known_level(labels: Labels, classes: Classes | None) -> None:
    """Top folders that hold others are the classes only if a model's classes show it."""
    if not labels.inner_folders:
        return
    levels = labels.names, labels.inner_folders
    at_top, below = (bool(classes and classes.find(names)) for names in levels)
    if below and not at_top:
        raise ShakenError(
            f"The model's classes lie a level down, within {listed(labels.names)}. Name one of "
            "those folders as the data, or pass --labels FILE."
        )
    if below or not at_top:
        raise ShakenError(
            f"Which folders are the classes, {listed(labels.names, 3)} or "
            f"{listed(labels.inner_folders, 3)} within them? Pass --labels folders for the top "
            "ones, --labels FILE for others, or --labels none."
        )


def match_labels(labels: Labels, classes: Classes | None, outputs: int) -> tuple[Rows, Classes]:
    """As `match_sample`, where the model must have every class."""
    return match_sample(labels, classes, outputs, most_unknown=0)[:2]


def match_sample(
    labels: Labels, classes: Classes | None, outputs: int, most_unknown: float = 0.1
) -> MatchedSample:
    """`most_unknown` is the share of the labelled images whose class the model may lack."""
    require_known_level(labels, classes)
    labels = _named_if_reordered(labels, classes)
    labelled = labels.codes != UNLABELLED
    counts = Counter(labels.names[code] for code in labels.codes[labelled].tolist())
    lacking = _unknown(labels, list(counts), classes, outputs) if most_unknown else []
    unknown = {name: counts[name] for name in lacking}
    if sum(unknown.values()) > most_unknown * labelled.sum():
        unknown = {}
    none = [name for name in counts if name.casefold() == NONE]
    is_numbered = classes is None and labels.numbers is not None and len(labels.names) <= outputs
    if none and (is_numbered or (classes is not None and classes.find([NONE]))):
        none = []  # it is a class like any other
    classless = [code for code, name in enumerate(labels.names) if name in unknown or name in none]
    rows = np.flatnonzero(labelled & ~np.isin(labels.codes, classless))
    targets = np.where(labelled, NO_CLASS, NO_LABEL)
    if len(rows):
        known = labels.take(rows)
        if none or (unknown and labels.numbers is None):  # the remaining names may be numbers
            known = Labels.of(np.array(labels.names)[known.codes])
        targets[rows], classes = _match(known, classes, outputs)
    return MatchedSample(targets, classes or Classes.numbered(outputs), unknown)


def _named_if_reordered(labels: Labels, classes: Classes | None) -> Labels:
    """The names in place of the numbers, if the model has any of them at another output."""
    if classes is None or not labels.meanings:
        return labels
    numbers = {name: int(number) for number, name in labels.meanings.items()}
    # A name that two outputs share, such as ImageNet's "crane", is settled by its number.
    in_place = {
        name
        for at, names in enumerate(classes.aliases)
        for name in names
        if numbers.get(name) == at
    }
    found = classes.find(name for name in numbers if name not in in_place)
    if all(output == numbers[name] for name, output in found.items()):
        return labels
    names = tuple(labels.meanings.get(number, number) for number in labels.names)
    return replace(labels, names=names, meanings={})


def _unknown(labels: Labels, used: list[str], classes: Classes | None, outputs: int) -> list[str]:
    """The classes that the model lacks, unless they look like its own under other names."""
    used = sorted((name for name in used if name.casefold() != NONE), key=natural_order)
    found = {} if classes is None else classes.find(used)
    lacking = [name for name in used if name not in found]
    if found and not labels.nameless:
        return lacking
    if len(used) == outputs:
        return []
    if classes is not None and all(map(str.isdecimal, classes.ids)):
        return lacking
    numbers = {name: int(name) for name in used if name.isdecimal()}
    if classes is None and labels.numbers is not None:
        numbers = dict(zip(labels.names, labels.numbers, strict=True))
    if all(numbers.get(name) != 0 for name in used):  # they may count from 1
        return []
    return [name for name in used if numbers.get(name, outputs) >= outputs]


def _match(labels: Labels, classes: Classes | None, outputs: int) -> tuple[Rows, Classes | None]:
    used = np.unique(labels.codes).tolist()
    names = [labels.names[code] for code in used]
    # Bare numbers are positions, unless the model's own classes are numbers: those are names.
    by_position = classes is None or (labels.nameless and not all(map(str.isdecimal, classes.ids)))
    if by_position and labels.numbers is not None:
        targets = [labels.numbers[code] for code in used]
        if max(targets) >= outputs:
            raise ClassMismatch(
                f"The data has the label {max(targets)}, but the model's {outputs} outputs are "
                f"numbered 0 to {outputs - 1}. Pass --classes with the label of each output in "
                "order, or --labels none."
            )
        if classes is None and not labels.nameless and len(labels.names) == outputs:
            classes = Classes.named(labels.names)
    elif classes is None:
        raise ClassMismatch(
            f"The data has the classes {listed(names)}, but the model doesn't name its {outputs} "
            f"outputs. Pass --classes with their names in order. {_OTHER_FIXES}"
        )
    else:
        found = classes.find(names)
        if len(found) < len(names):
            raise ClassMismatch(
                f"The model has no class named {listed(n for n in names if n not in found)}; it "
                f"has {listed(classes.ids)}. Rename them, or pass --classes with the data's name "
                f"for each output in order. {_OTHER_FIXES}"
            )
        targets = [found[name] for name in names]
    table = np.zeros(len(labels.names), np.int64)
    table[used] = targets
    return table[labels.codes], classes


def parse_class_names(given: Names) -> list[str]:
    numbered, is_explicit = names_by_number(given)
    if is_explicit and list(numbered) != list(range(len(numbered))):
        raise ShakenError(
            f"A dictionary of classes needs each position from 0 to {len(numbered) - 1}. Fix it."
        )
    return list(numbered.values())


def names_by_number(given: Names) -> tuple[dict[int, str], bool]:
    """Numbers may be left out. Also whether they are stated, or just those of lines or places."""
    # Not Path.is_file, which raises on a long list of names.
    is_file = isinstance(given, str | os.PathLike) and os.path.isfile(given)  # noqa: PTH113
    if isinstance(given, Mapping):
        lines = _stated_numbers(given)
    elif isinstance(given, Set):
        raise ShakenError("A set of classes has no order. Give a list, in the outputs' order.")
    elif not isinstance(given, str | os.PathLike):
        lines = dict(enumerate(map(str, given)))
    elif str(given).lower().endswith(".json"):
        with explained(f"Could not read {given}", "Give a JSON list or dictionary of names."):
            kinds = list[str | int] | dict[str, str | int]
            text = Path(given).read_text("utf-8-sig")
            return names_by_number(msgspec.json.decode(text, type=kinds))
    elif is_file:
        with explained(f"Could not read {given}", "Save it as UTF-8, with one class a line."):
            lines = dict(enumerate(Path(given).read_text("utf-8-sig").splitlines()))
    else:
        lines = dict(enumerate(str(given).split(",")))
    names = {number: name.strip() for number, name in sorted(lines.items()) if name.strip()}
    if len(names) < 2 or (len(names) < len(lines) and not is_file):
        raise ShakenError(
            f"--classes takes two or more names, as a,b,c or as a file with one a line; {given!r} "
            "is neither."
        )
    return names, isinstance(given, Mapping)


def _stated_numbers(given: Mapping[Any, Any]) -> dict[int, str]:
    """As `class_to_idx` has them, or `id2label`. Of two columns of numbers, text is the names."""
    keys, values = list(map(str, given)), list(map(str, given.values()))
    columns = [(keys, values), (values, keys)]
    if not all(isinstance(value, str) for value in given.values()):
        columns.reverse()
    readings = [
        dict(zip(map(int, numbers), names, strict=True))
        for numbers, names in columns
        if all(map(str.isdecimal, numbers)) and len(set(numbers)) == len(given)
    ]
    if not readings:
        raise ShakenError("A dictionary of classes needs a position for each name, once. Fix it.")
    return min(readings, key=lambda reading: max(reading, default=0) >= len(given))


SEPARATOR = "|"


def require_joinable(names: Sequence[str]) -> None:
    if clashing := [name for name in names if SEPARATOR in name]:
        raise ShakenError(
            f"{SEPARATOR} joins the names in a label set, so rename {listed(clashing)}."
        )


def read_class_map(given: ClassMap) -> Members:
    rows = given.items() if isinstance(given, Mapping) else _rows(Path(given))
    members: Members = {}
    for name, outputs in rows:
        parts = str(outputs).split(SEPARATOR) if isinstance(outputs, str | int) else outputs
        members.setdefault(str(name), []).extend(filter(None, (str(p).strip() for p in parts)))
    members = {name: outputs for name, outputs in members.items() if outputs}
    if len(members) < 2:
        raise ShakenError("--class-map needs two or more classes with outputs. Add rows.")
    return members


def _rows(path: Path) -> list[tuple[str, str]]:
    with open_table(path, _OUTPUT_COLUMNS) as table:
        name, outputs = table.require(_CLASS_COLUMNS), table.require(_OUTPUT_COLUMNS)
        rows = []
        for line, row in table.rows:
            if not row[name]:
                raise ShakenError(f"{path}, line {line} names no class. Fix or delete that row.")
            rows.append((row[name], row[outputs]))
    return rows


def merged_outputs(members: Members, classes: Classes) -> MergedOutputs:
    """A number is a position, unless a class is named by it."""
    spelt = list(dict.fromkeys(each for outputs in members.values() for each in outputs))
    places = {each: int(each) for each in spelt if each.isdecimal() and int(each) < len(classes)}
    places |= classes.find(spelt)
    if unknown := [each for each in spelt if each not in places]:
        raise ShakenError(
            f"--class-map names outputs that the model doesn't have: {listed(unknown)}. Use "
            f"positions from 0 to {len(classes) - 1}, or names such as {listed(classes.ids, 3)}, "
            f"joined by {SEPARATOR}."
        )
    return tuple(tuple(sorted({places[each] for each in own})) for own in members.values())
