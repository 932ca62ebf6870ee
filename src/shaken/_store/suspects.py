"""The records of a search for wrong labels."""

from msgspec import Struct

from shaken._store.identity import Preprocessing, RunIdentity
from shaken._store.manifest import Manifest

COLUMNS = ("image", "label", "suggested", "suspicion")
LIKELY = 0.99


class BegunSuspects(Manifest[RunIdentity], frozen=True, kw_only=True, tag="suspects"):
    pass


class Confusion(Struct, frozen=True):
    label: str
    suggested: str
    images: int


class SuspectsSummary(Struct, frozen=True, kw_only=True):
    model: str
    data: str
    images: int
    suspects: int  # those whose suspicion is at least `LIKELY`
    views: list[str]
    confusions: list[Confusion]
    unreadable: dict[str, str]
    warnings: list[str]
    preprocessing: Preprocessing
