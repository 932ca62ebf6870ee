"""What the review page asks of its server, for a pool and for a service's log alike."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np
from msgspec import Struct, structs
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from shaken._arrays import Array
from shaken._data.images import Picture
from shaken._data.thumbnails import thumbnail
from shaken._data.verdicts import ALONE, IN_A_GRID
from shaken._errors import ShakenError
from shaken._labels.ledger import NO_LABEL, SKIPPED, Ledger
from shaken._report.html import served_review
from shaken._report.queue import EXAMPLE_SIDE, Queue, Queued, side_by_side, suit_a_grid
from shaken._review.server import json_response

FEWEST_IN_A_TAB = 3  # below it, a tab gets more pictures

_LARGE_SIDE = 1024
_MOST_BYTES = 2**20
# After these, a tab that is closed or that nobody works in loses its pictures to the others.
_SECONDS_UNSEEN, _SECONDS_IDLE = 7, 90

Sent = TypeVar("Sent")


class LiveQueue(Queue, frozen=True, kw_only=True):
    done: int
    left: int  # about so many, or 0 if that is not known
    situation: str
    finished: bool = False


class SentLabel(Struct, frozen=True):
    image: str
    picture: str
    label: str | None  # "" skips the picture, and None takes a label back
    judged: str = ALONE


class _ClassChange(Struct, frozen=True):
    name: str
    old: str | None = None


class ReviewItem(NamedTuple):
    row: int
    image: str
    picture: str
    choices: list[str]
    is_check: bool
    answer: int | str  # the grid's sheets come in its order
    p_correct: float  # only of an item that is dealt


class ReviewSource(Protocol):
    """A pool or a log. All but `picture` is called under its ledger's lock."""

    ledger: Ledger

    def overview(self) -> LiveQueue:
        """Without pictures."""

    def waiting(self, rows: Collection[int]) -> list[ReviewItem]:
        """Those of them that still need a label."""

    def deal(self, held: int, taken: Collection[int]) -> list[ReviewItem]:
        """More for a tab that has so many, if it should have more."""

    def looks(self, items: Sequence[ReviewItem]) -> Sequence[Array]:
        """Tiny versions of their pictures, by which like ones are put side by side."""

    def counts(self) -> Iterable[tuple[int, int]]:
        """Each label, and how many pictures have it."""

    def labelled(self, label: int, most: int) -> list[ReviewItem]:
        """The latest first."""

    def record(self, sent: Sequence[SentLabel], labels: list[int], judged: list[str]) -> None: ...
    def change_class(self, old: str | None, name: str) -> None: ...
    def picture(self, row: int, picture: str, side: int) -> Picture | None: ...


@dataclass
class _Tab:
    active: float
    seen: float = 0.0
    in_grid: dict[int, bool] = field(default_factory=dict)  # by row


class Assignments:
    """Which browser tab has which pictures, so that two people don't judge the same one."""

    def __init__(self) -> None:
        self._tabs: dict[str, _Tab] = {}

    def of(self, reviewer: str) -> _Tab:
        now = time.monotonic()
        self._tabs = {name: t for name, t in self._tabs.items() if now - t.seen < _SECONDS_UNSEEN}
        tab = self._tabs.setdefault(reviewer, _Tab(active=now))
        tab.seen = now
        return tab

    def taken(self, own: _Tab) -> set[int]:
        busy = [t for t in self._tabs.values() if t is own or own.seen - t.active < _SECONDS_IDLE]
        return {row for each in busy for row in each.in_grid}


class ReviewQueue:
    """Any thread may call it."""

    def __init__(self, source: ReviewSource) -> None:
        self._source, self._ledger, self._assignments = source, source.ledger, Assignments()
        self.changed = threading.Event()  # by a label, or by a change of the classes
        self.last_seen = 0.0  # by any tab

    @property
    def seconds_unseen(self) -> float:
        return time.monotonic() - self.last_seen

    def of(self, reviewer: str) -> LiveQueue:
        with self._ledger.lock:
            queue, tab = self._source.overview(), self._assignments.of(reviewer)
            self.last_seen = tab.seen
            waiting = [] if queue.finished else self._source.waiting(tab.in_grid)
            held = {item.row: item for item in waiting}
            if len(held) < len(tab.in_grid):
                tab.active = tab.seen
            tab.in_grid = {
                row: grid and not held[row].is_check
                for row, grid in tab.in_grid.items()
                if row in held
            }
            taken = self._assignments.taken(tab)
            if not queue.finished and (dealt := self._source.deal(len(held), taken)):
                tab.in_grid |= self._sorted_into_views(dealt)
                held |= {item.row: item for item in dealt}
            images = [_queued(held[row], grid) for row, grid in tab.in_grid.items()]
        idle = "No picture is waiting."
        if queue.left:
            idle = "Other reviewers have the pictures that are left."
        situation = queue.situation or ("" if images else idle)
        return structs.replace(queue, images=images, situation=situation)

    def _sorted_into_views(self, items: Sequence[ReviewItem]) -> dict[int, bool]:
        rows, answers, p_correct, checks = (
            np.array([getattr(item, name) for item in items])
            for name in ("row", "answer", "p_correct", "is_check")
        )
        grid = suit_a_grid(answers, p_correct, checks)
        looks = self._source.looks(list(compress(items, grid)))
        sheets = rows[grid][side_by_side(answers[grid], np.array(looks, np.float32))]
        return dict.fromkeys(rows[~grid].tolist(), False) | dict.fromkeys(sheets.tolist(), True)

    def record(self, sent: Sequence[SentLabel]) -> None:
        judged = [IN_A_GRID if each.judged == IN_A_GRID else ALONE for each in sent]
        with self._ledger.lock:
            self._source.record(sent, [self._label_for(each.label) for each in sent], judged)
        self.changed.set()

    def _label_for(self, name: str | None) -> int:
        if not name:
            return NO_LABEL if name is None else SKIPPED
        if (label := self._ledger.find(name, formerly=True)) is None:
            raise ShakenError(f"There is no class {name!r}. Add it under Classes.")
        return label

    def reviewed(self, name: str, most: int) -> dict[str, object]:
        """How often each label was given, and the latest pictures with this one."""
        with self._ledger.lock:
            counts = Counter[str]()
            for each, pictures in self._source.counts():
                counts[self._ledger.name_of(each)] += pictures
            label = self._ledger.find(name) if name else SKIPPED
            latest = [] if label is None else self._source.labelled(label, max(most, 0))
        return {"counts": list(counts.items()), "images": [_queued(each) for each in latest]}

    def change_class(self, old: str | None, name: str) -> None:
        with self._ledger.lock:
            if old is None and self._ledger.find(name.strip()) is not None:
                raise ShakenError(f"There is a class like {name!r} already.")
            self._source.change_class(old, name)
        self.changed.set()

    def routes(self) -> list[Route]:
        html = served_review()

        def queue(request: Request) -> Response:
            return json_response(self.of(request.query_params.get("reviewer", "")))

        def reviewed(request: Request) -> Response:
            asked = request.query_params
            count = msgspec.convert(asked.get("count", 0), int, strict=False)
            return json_response(self.reviewed(asked.get("label", ""), count))

        def picture(request: Request) -> Response:
            side = EXAMPLE_SIDE if "small" in request.query_params else _LARGE_SIDE
            if (found := self._source.picture(**request.path_params, side=side)) is None:
                return PlainTextResponse("There is no such picture.", 404)
            headers = {"Cache-Control": "private, max-age=3600"}
            return Response(thumbnail(found, side), headers=headers, media_type="image/jpeg")

        async def labels(request: Request) -> Response:
            await run_in_threadpool(self.record, await _body(request, list[SentLabel]))
            return json_response({})

        async def classes(request: Request) -> Response:
            change = await _body(request, _ClassChange)
            await run_in_threadpool(self.change_class, change.old, change.name)
            return json_response({})

        return [
            Route("/", lambda _: HTMLResponse(html)),
            Route("/queue", queue),
            Route("/reviewed", reviewed),
            Route("/pictures/{row:int}/{picture}", picture),
            Route("/verdicts", labels, methods=["POST"]),
            Route("/classes", classes, methods=["POST"]),
        ]


def picture_address(row: int, picture: str) -> str:
    return f"pictures/{row}/{picture or 'unreadable'}"


def _queued(item: ReviewItem, in_grid: bool = False) -> Queued:
    address = picture_address(item.row, item.picture)
    return Queued(item.image, item.picture, item.choices, in_grid, url=address)


async def _body(request: Request, form: type[Sent]) -> Sent:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MOST_BYTES:
            raise ShakenError(f"A request may hold up to {_MOST_BYTES:,} bytes.")
    return msgspec.json.decode(body, type=form)
