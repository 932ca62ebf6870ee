"""What the review page asks of its server, for a pool and for a service's log alike."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Annotated, Literal, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct, structs
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from shaken._arrays import Array
from shaken._data.images import Picture
from shaken._data.reviews import ALONE, IN_A_GRID
from shaken._data.sketches import thumbnail
from shaken._errors import ShakenError
from shaken._labels.ledger import NO_LABEL, SKIPPED, Ledger
from shaken._report.html import served_review
from shaken._report.page import Badge
from shaken._report.queue import EXAMPLE_SIDE, Queue, Queued, side_by_side, suit_a_grid
from shaken._review.server import json_response

FEWEST_IN_A_TAB = 3  # below it, a tab gets more pictures

_LARGE_SIDE = 1024
_ROWS = r"^(\d{1,12}(,\d{1,12}){0,99})?$"
_MOST_BYTES = 2**20
_SECONDS_UNSEEN = 7  # after which a tab counts as closed, and loses its pictures to the others

Sent = TypeVar("Sent")


class LiveQueue(Queue, frozen=True, kw_only=True):
    done: int
    left: int
    left_in_words: str  # which say how sure that number is
    badge: Badge
    situation: str
    by_model: int = 0  # so many of a model's labels can be browsed
    has_report: bool = False
    finished: bool = False


class Tab(Struct, frozen=True):
    """What a browser tab says of itself."""

    reviewer: str = ""
    showing: Annotated[str, Meta(pattern=_ROWS)] = ""  # the rows on its screen
    grid: bool = False  # whether they are a sheet
    idle: bool = False  # if nobody works in it, it keeps no picture from the others


class SentLabel(Struct, frozen=True):
    image: str
    picture: str
    label: str | None  # "" skips the picture, and None takes a label back
    judged: Literal["alone", "grid"] = "alone"
    replaces: str | None = None  # the label that its sender has seen, if any


class Replaced(Struct, frozen=True):
    """What an undo has to restore."""

    label: str | None
    judged: str


class ClassChange(Struct, frozen=True):
    name: str
    old: str | None = None  # without it, the class is added
    confirmed: bool = False  # after a warning


class _Listing(Struct, frozen=True):
    label: str = ""
    count: Annotated[int, Meta(ge=0, le=10**9)] = 0
    by_model: bool = False


class ReviewItem(NamedTuple):
    row: int
    image: str
    picture: str
    choices: list[str]  # the model's answer first
    p_correct: float
    is_check: bool
    label: int  # as it stands
    review: int  # the latest from a person. In a pool, a file may have given the label.
    judged: str

    def may_be_replaced(self, seen: int, judged: str) -> bool:
        """Only by somebody who has seen its label, but a check outranks a look in the grid."""
        gets_its_own_look = self.is_check and (self.judged, judged) == (IN_A_GRID, ALONE)
        return seen in (self.label, self.review) or (seen == NO_LABEL and gets_its_own_look)


class ReviewSource(Protocol):
    """A pool or a log. All but `picture` and `report` is called under its ledger's lock."""

    ledger: Ledger

    def overview(self) -> LiveQueue:
        """Without pictures."""

    def waiting(self, rows: Collection[int], shown: Collection[int]) -> list[ReviewItem]:
        """Those of the rows that are still asked about, or are `shown` and lack a label."""

    def deal(self, held: int, taken: Collection[int]) -> list[ReviewItem]:
        """More for a tab that has so many, if it should have more."""

    def sketches(self, items: Sequence[ReviewItem]) -> Sequence[Array]:
        """Tiny versions of their pictures, by which like ones are put side by side."""

    def counts(self, by_model: bool) -> Iterable[tuple[int, int]]:
        """Each label, and how many pictures have it."""

    def labelled(self, label: int, most: int, by_model: bool) -> list[ReviewItem]:
        """People's latest first, or the model's least sure."""

    def named(self, sent: Sequence[SentLabel]) -> list[ReviewItem]:
        """The pictures that these labels are for."""

    def cost_of_a_new_class(self) -> str:
        """A warning, if it has any."""

    def record(self, items: list[ReviewItem], labels: list[int], judged: list[str]) -> None: ...
    def change_class(self, old: str | None, name: str) -> None: ...
    def picture(self, row: int, picture: str, side: int) -> Picture | None: ...
    def report(self) -> str | None: ...


@dataclass
class _Assignment:
    seen: float = 0.0
    showing: list[int] = field(default_factory=list)
    in_grid: dict[int, bool] = field(default_factory=dict)  # all its rows, the next ones first


class Assignments:
    """Which browser tab has which pictures, so that two people don't judge the same one.

    Each tab says what it shows, so this also holds after a restart, an undo or a new model.
    """

    def __init__(self) -> None:
        self._tabs: dict[str, _Assignment] = {}

    def renewed(self, tab: Tab) -> _Assignment:
        """It keeps what it shows, unless another tab shows that too."""
        now, own = time.monotonic(), self._tabs.pop(tab.reviewer, _Assignment())
        self._tabs = {name: t for name, t in self._tabs.items() if now - t.seen < _SECONDS_UNSEEN}
        showing = [int(row) for row in tab.showing.split(",") if row]
        blocked = {row for other in self._tabs.values() for row in other.showing}
        if tab.idle:
            own, blocked = _Assignment(), self.taken()
        own.seen, own.showing = now, [row for row in showing if row not in blocked]
        later = {row: grid for row, grid in own.in_grid.items() if row not in own.showing}
        own.in_grid = dict.fromkeys(own.showing, tab.grid) | later
        if not tab.idle:
            for other in self._tabs.values():
                other.in_grid = {r: g for r, g in other.in_grid.items() if r not in own.showing}
            self._tabs[tab.reviewer] = own
        return own

    def taken(self) -> set[int]:
        return {row for each in self._tabs.values() for row in each.in_grid}

    def share_with(self, own: _Assignment) -> None:
        """The later half of what the fullest tab has, apart from the pictures on its screen."""
        fullest = max(self._tabs.values(), key=lambda each: len(each.in_grid) - len(each.showing))
        spare = [row for row in fullest.in_grid if row not in fullest.showing]
        count = min(len(spare), len(fullest.in_grid) // 2)
        own.in_grid = {row: fullest.in_grid.pop(row) for row in spare[len(spare) - count :]}


class ReviewQueue:
    """Any thread may call it."""

    def __init__(self, source: ReviewSource) -> None:
        self._source, self._ledger, self._assignments = source, source.ledger, Assignments()
        self.changed = threading.Event()  # by a label, or by a change of the classes
        self.last_seen = 0.0  # by any tab

    def of(self, tab: Tab) -> LiveQueue:
        with self._ledger.lock:
            images = self.pictures_for(tab)
            return structs.replace(self._source.overview(), images=images)

    def pictures_for(self, tab: Tab) -> list[Queued]:
        with self._ledger.lock:
            own = self._assignments.renewed(tab)
            self.last_seen, items = own.seen, self._still_waiting(own)
            if not tab.idle and (dealt := self._source.deal(len(items), self._assignments.taken())):
                own.in_grid |= self._sorted_into_views(dealt)
                items |= {item.row: item for item in dealt}
            if not tab.idle and not items:
                self._assignments.share_with(own)
                items = self._still_waiting(own)
            return [_queued(items[row], grid) for row, grid in own.in_grid.items()]

    def _still_waiting(self, own: _Assignment) -> dict[int, ReviewItem]:
        """It drops the others, and takes out of the grid what has been drawn as a check."""
        items = {item.row: item for item in self._source.waiting(own.in_grid, own.showing)}
        own.in_grid = {
            row: grid and not items[row].is_check
            for row, grid in own.in_grid.items()
            if row in items
        }
        return items

    def _sorted_into_views(self, items: Sequence[ReviewItem]) -> dict[int, bool]:
        rows, p_correct, checks = (
            np.array([getattr(item, name) for item in items])
            for name in ("row", "p_correct", "is_check")
        )
        answers = np.array([next(iter(item.choices), "") for item in items])
        grid = suit_a_grid(answers, p_correct, checks)
        sketches = self._source.sketches(list(compress(items, grid)))
        sheets = rows[grid][side_by_side(answers[grid], np.array(sketches, np.float32))]
        return dict.fromkeys(rows[~grid].tolist(), False) | dict.fromkeys(sheets.tolist(), True)

    def record(self, sent: Sequence[SentLabel]) -> list[Replaced | None]:
        """None for each label that is refused, since the one that it replaces has changed."""
        with self._ledger.lock:
            items = self._source.named(sent)
            labels = [self._label_for(each.label) for each in sent]
            is_saved = [
                item.may_be_replaced(self._label_for(each.replaces), each.judged)
                for item, each in zip(items, sent, strict=True)
            ]
            judged: list[str] = [each.judged for each in sent]
            self._source.record(
                list(compress(items, is_saved)),
                list(compress(labels, is_saved)),
                list(compress(judged, is_saved)),
            )
            replaced = [
                Replaced(self._name_of(item.review), item.judged or ALONE) if saved else None
                for item, saved in zip(items, is_saved, strict=True)
            ]
        self.changed.set()
        return replaced

    def _name_of(self, label: int) -> str | None:
        return None if label == NO_LABEL else self._ledger.name_of(label)

    def _label_for(self, name: str | None) -> int:
        if not name:
            return NO_LABEL if name is None else SKIPPED
        if (label := self._ledger.find(name, formerly=True)) is None:
            raise ShakenError(f"There is no class {name!r}. Add it under Classes.")
        return label

    def _listed(self, asked: _Listing) -> dict[str, object]:
        """How often each label was given, and the first pictures with this one."""
        with self._ledger.lock:
            counts = Counter[str]()
            for each, pictures in self._source.counts(asked.by_model):
                counts[self._ledger.name_of(each)] += pictures
            label = self._ledger.find(asked.label) if asked.label else SKIPPED
            items = (
                [] if label is None else self._source.labelled(label, asked.count, asked.by_model)
            )
        return {"counts": list(counts.items()), "images": list(map(_queued, items))}

    def change_class(self, change: ClassChange) -> str:
        """A change that can't be taken back is made only once this warning has been confirmed."""
        old, name = change.old, change.name
        with self._ledger.lock:
            if old is None and self._ledger.find(name.strip()) is not None:
                raise ShakenError(f"There is a class like {name!r} already.")
            warning = self._source.cost_of_a_new_class() if old is None else ""
            if old is not None and (other := self._ledger.merges_into(old, name)) is not None:
                warning = f"This merges “{old}” into “{self._ledger.name_of(other)}” for good."
            if warning and not change.confirmed:
                return warning
            self._source.change_class(old, name)
        self.changed.set()
        return ""

    def routes(self) -> list[Route]:
        html = served_review()

        def picture(request: Request) -> Response:
            side = EXAMPLE_SIDE if "small" in request.query_params else _LARGE_SIDE
            if (found := self._source.picture(**request.path_params, side=side)) is None:
                return PlainTextResponse("There is no such picture.", 404)
            headers = {"Cache-Control": "private, max-age=3600"}
            return Response(thumbnail(found, side), headers=headers, media_type="image/jpeg")

        def report(_: Request) -> Response:
            page = self._source.report()
            return HTMLResponse(page) if page else PlainTextResponse("There is no report yet.", 404)

        async def labels(request: Request) -> Response:
            sent = await _body(request, list[SentLabel])
            return json_response(await run_in_threadpool(self.record, sent))

        async def classes(request: Request) -> Response:
            change = await _body(request, ClassChange)
            return json_response({"warning": await run_in_threadpool(self.change_class, change)})

        return [
            Route("/", lambda _: HTMLResponse(html)),
            Route("/queue", lambda request: json_response(self.of(_query(request, Tab)))),
            Route("/labelled", lambda asked: json_response(self._listed(_query(asked, _Listing)))),
            Route("/pictures/{row:int}/{picture}", picture),
            Route("/report", report),
            Route("/verdicts", labels, methods=["POST"]),
            Route("/classes", classes, methods=["POST"]),
        ]


def picture_address(row: int, picture: str) -> str:
    return f"pictures/{row}/{picture or 'unreadable'}"


def _queued(item: ReviewItem, in_grid: bool = False) -> Queued:
    address = picture_address(item.row, item.picture)
    return Queued(item.image, item.picture, item.choices, in_grid, url=address)


def _query(request: Request, form: type[Sent]) -> Sent:
    return msgspec.convert(dict(request.query_params), form, strict=False)


async def _body(request: Request, form: type[Sent]) -> Sent:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MOST_BYTES:
            raise ShakenError(f"A request may hold up to {_MOST_BYTES:,} bytes.")
    return msgspec.json.decode(body, type=form)
