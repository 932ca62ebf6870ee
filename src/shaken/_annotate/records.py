"""What a pool's folder holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import safetensors.numpy
from msgspec import Struct

from shaken._annotate.pool import Key
from shaken._arrays import Array
from shaken._review.ledger import Ledger
from shaken._store.files import encoded
from shaken._store.manifest import Manifest

# Why an image is asked about. A check is asked at `RANDOM`.
KNOWN, DIVERSE, EXPLORING, UNCERTAIN, UNRANKED = "known", "diverse", "exploring", "uncertain", "new"
IMPORTED = "imported"  # how a label from --labels was judged

_TABLES = """
CREATE TABLE IF NOT EXISTS questions (
    id INTEGER PRIMARY KEY, image TEXT, picture TEXT, asked TEXT, chance REAL,
    round INTEGER, attempt INTEGER, answer INTEGER, margin REAL
);
CREATE TABLE IF NOT EXISTS state (name TEXT PRIMARY KEY, value BLOB);
"""


class PoolIdentity(Struct, frozen=True):
    """Nothing has to stay the same. Verdicts follow their pictures, and any limit can be tested."""


class PoolManifest(Manifest[PoolIdentity], frozen=True, kw_only=True, tag="pool"):
    pass


class Asked(NamedTuple):
    image: str
    picture: str
    asked: str
    chance: float
    round: int  # of the model that had an answer for it, or 0
    attempt: int  # the certificate that it counts towards, or 0
    answer: int
    margin: float


class Round(Struct, frozen=True):
    number: int
    learner: str
    trained: int  # on so many labels
    verdicts: int  # so many had been given
    classes: list[int]  # of the model's outputs
    keys: list[Key]  # of the images that it answered for, in the order in which to ask


@dataclass(frozen=True)
class Ranking:
    """A model's answers for the images that had no label."""

    round: Round
    choices: Array  # the likeliest classes of each
    margins: Array  # the log of the first one's probability over the second's


class Attempt(Struct, frozen=True):
    """At a certificate. While it is open, the model is frozen."""

    number: int = 0
    is_open: bool = False
    seed: int = 0
    labelled_before: list[int] = []  # places in the ranking that it doesn't speak of


class PoolLedger(Ledger):
    """With the questions, the latest model's answers and the latest attempt."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, _TABLES)

    def questions(self) -> list[Asked]:
        return [
            Asked(*row[1:])
            for row in self._connection.execute("SELECT * FROM questions ORDER BY id")
        ]

    def add_questions(self, questions: list[Asked]) -> None:
        with self._writing() as database:
            database.executemany("INSERT INTO questions VALUES (NULL,?,?,?,?,?,?,?,?)", questions)

    def ranking(self) -> Ranking | None:
        if (stored := self._get("round")) is None:
            return None
        arrays = safetensors.numpy.load(self._get("answers") or b"")
        return Ranking(msgspec.json.decode(stored, type=Round), **arrays)

    def set_ranking(self, ranking: Ranking) -> None:
        arrays = {"choices": ranking.choices, "margins": ranking.margins}
        answers = safetensors.numpy.save({n: np.ascontiguousarray(v) for n, v in arrays.items()})
        self._set(round=encoded(ranking.round), answers=answers)

    def attempt(self) -> Attempt:
        return msgspec.json.decode(self._get("attempt") or b"{}", type=Attempt)

    def set_attempt(self, attempt: Attempt) -> None:
        self._set(attempt=encoded(attempt))

    def _get(self, name: str) -> bytes | None:
        row = self._connection.execute("SELECT value FROM state WHERE name = ?", [name]).fetchone()
        return None if row is None else bytes(row[0])

    def _set(self, **values: bytes) -> None:
        with self._writing() as database:
            database.executemany("INSERT OR REPLACE INTO state VALUES (?, ?)", values.items())


class ClassCount(Struct, frozen=True):
    label: str
    by_person: int
    by_model: int
    interval: tuple[int, int]  # for the true number of its images in the pool
    may_be_missed: bool  # whether half of them or more may carry another label


class AnnotationSummary(Struct, frozen=True, kw_only=True):
    data: str
    images: int
    by_person: int
    by_model: int
    certified: bool  # false where people labelled everything
    max_error: float
    most_errors: int  # among the model's labels, with 95% confidence
    skipped: int  # by a person, and left without a label
    checks: int  # of the attempt that certified
    wrong_checks: int
    attempts: int
    rounds: int
    learner: str | None
    classes: list[ClassCount]
    unreadable: dict[str, str]
