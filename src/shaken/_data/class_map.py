"""`--class-map`: the user's own classes, each made of some of the model's."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from shaken._data.classes import SEPARATOR, Classes
from shaken._errors import ShakenError, listed
from shaken._store.files import Location
from shaken._store.tables import open_table

ClassMap = Location | Mapping[str, str | int | Iterable[str | int]]
Members = dict[str, list[str]]  # each class's outputs, as the user spelt them
Groups = tuple[tuple[int, ...], ...]

_CLASS_COLUMNS, _OUTPUT_COLUMNS = ("class", "name", "label"), ("outputs", "output")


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


def groups_of(members: Members, classes: Classes) -> Groups:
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
