"""What a report is made of. Every string in it is plain text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from msgspec import Struct

from shaken._report.queue import Queue


class ShownBox(Struct, frozen=True):
    name: str
    place: tuple[float, ...]  # x, y, width and height, in shares of the picture's


if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Table:
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Plot:
    name: str
    note: str  # how to read it
    draw: "Callable[[], Figure]"


@dataclass(frozen=True)
class Tile:
    jpeg: bytes | None
    name: str
    lines: Sequence[str]
    boxes: Sequence[ShownBox] = ()


@dataclass(frozen=True)
class Gallery:
    note: str
    strips: Sequence[tuple[str, Sequence[Tile]]]
    large: bool = False


Part = Table | Plot | Gallery


@dataclass(frozen=True)
class Panel:
    """Parts that are shown while the two switches stand at `noise` and `sigma`."""

    noise: str
    sigma: str
    parts: Sequence[Part]
    first: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Part] = ()
    panels: Sequence[Panel] = ()


@dataclass(frozen=True)
class Step:
    """What to do next. A terminal fills in the capitals that it knows, such as MODEL."""

    purpose: str
    command: str | None = None


GOOD, BAD, DOUBTFUL, NEUTRAL = "good", "bad", "doubtful", "neutral"


@dataclass(frozen=True)
class Badge:
    """The verdict in a word or two."""

    words: str
    tone: str  # its colour


@dataclass(frozen=True)
class KeyFigure:
    value: str
    meaning: str


@dataclass(frozen=True)
class Page:
    """A terminal shows `decision`, `key` and `steps` unasked, and the sections' tables if asked.

    A report's first screen has `badge`, `figures`, `decision`, `lead` and `steps`.
    """

    title: str
    subtitle: str
    _: KW_ONLY
    sections: Sequence[Section] = ()
    cautions: Sequence[str] = ()
    preprocessing: str | None = None
    decision: Sequence[str] = ()  # two or three plain sentences
    key: Table | None = None  # the few figures behind it
    steps: Sequence[Step] = ()
    badge: Badge | None = None
    figures: Sequence[KeyFigure] = ()
    lead: Sequence[Part] = ()  # the one chart or row of pictures beside the decision
    source: str | None = None  # tells it from other results in one report
    queue: Queue | None = None
    opens_with_queue: bool = True  # if not, the queue follows the report

    def plots(self) -> Iterator[Plot]:
        for section in (Section("", self.lead), *self.sections):
            for part in (*section.parts, *(p for panel in section.panels for p in panel.parts)):
                if isinstance(part, Plot):
                    yield part
