"""Decide uploads over HTTP, and keep all that `monitor` and `learn` need."""

import asyncio
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import pyarrow as pa
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from shaken._engine.noise.settings import Noises
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, ShakenWarning, cause, printable, require_count
from shaken._gate.acceptance import ReviewOptions
from shaken._gate.gate import LiveGate
from shaken._gate.monitor.log import COUNT_WAITING, LOG_TABLES, LogIdentity, LogManifest
from shaken._gate.passes.open_model import open_model
from shaken._gate.stored import read_gate
from shaken._labels.ledger import LEDGER, Ledger, open_to_write
from shaken._models.classifier import Model, ModelOptions
from shaken._options import OnDrift, documented
from shaken._report.page import Page, Step
from shaken._report.result import Result
from shaken._review.queue import ReviewQueue
from shaken._review.server import HEALTH, LOOPBACK, json_response, serving
from shaken._review.service.api import DriftStatus, Health, Problem, ServiceMetrics, openapi
from shaken._review.service.decider import Decider, restore_drift, served
from shaken._review.service.review import LogReview
from shaken._review.service.uploads import Refusal, received
from shaken._store.files import Location, as_dict
from shaken._store.manifest import MANIFEST, claim, earlier_work, write_manifest

_SECONDS_BETWEEN_LOOKS = 1
_LARGEST_ID = 2**62


class ServiceSummary(Struct, frozen=True):
    """Of one run."""

    images: int
    accepted: int
    waiting: int  # for a reviewer


@dataclass(repr=False)
class _Served(Result):
    _figures: ServiceSummary

    @property
    def _summary(self) -> ServiceSummary:
        return self._figures

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist([as_dict(self._figures)])

    def _page(self) -> Page:
        found = self._figures
        said = f"{found.accepted:,} were accepted. {found.waiting:,} pictures wait for a person."
        step = Step("learn from the reviews", "shaken learn GATE LOG --out new-gate")
        return Page("Service", f"{found.images:,} images", decision=[said], steps=[step])


@documented
def serve(
    gate: Location,
    *,
    log: Location,
    host: str = LOOPBACK,
    port: int | None = None,
    spot_check: float = 0.05,
    on_drift: OnDrift = "review",
    model: "Model | None" = None,
    noise: Noises | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Serve the gate in this folder until Ctrl-C or SIGTERM.

    When another gate comes to lie at that path, as through a link that is changed, it takes over.

    Args:
        gate: The folder of a gate, or a link to one.
        log: The folder for the decisions, the pictures that need a person, and their labels.
        host: Any address but this machine's own needs a token, which the printed address holds.
        port: By default 8765, or else a free one.
        spot_check: The share of all images, accepted or not, that are drawn for a check.
        on_drift: Once the images have drifted, send all of them to "review", or only "warn".
        model: The gate's model, where its folder can't name it.
        noise: The gate's noise, if that is one of your own.
    """
    require_count("--port", port, least=0, most=65535)
    rate = ReviewOptions(on_drift, spot_check).share_checked(0) or 0.0
    path, folder, run = Path(gate), Path(log), RunOptions(batch_size, device)
    earlier_work(folder, LogManifest)

    def opened() -> LiveGate:
        stored = read_gate(path.resolve() if path.is_symlink() else path)
        runner = open_model(stored, model, noise, model_options, run)
        return _warmed(LiveGate.of(stored, runner, on_drift))

    version, first = _version(path), opened()
    with ExitStack() as stack:
        stack.enter_context(claim(folder, LogManifest, LogIdentity()))
        if not (folder / MANIFEST).exists():
            write_manifest(folder, LogManifest(identity=LogIdentity(), finished=True))
        # Each answer says what a warning would.
        stack.enter_context(warnings.catch_warnings(action="ignore", category=ShakenWarning))
        ledger = stack.enter_context(open_to_write(folder / LEDGER, LOG_TABLES))
        for_uploads = stack.enter_context(open_to_write(folder / LEDGER, LOG_TABLES))
        review = LogReview(ledger, folder, first)
        restore_drift(first, ledger)
        decider = stack.enter_context(closing(Decider(first, for_uploads, rate)))
        del first  # or it would outlive its successor's arrival
        metrics, stopped = ServiceMetrics(), stack.enter_context(_until_terminated())
        routes = _routes(decider, review, metrics) + ReviewQueue(review).routes()
        with serving(routes, host, port) as address, suppress(KeyboardInterrupt):
            _tell(f"Serving {decider.gate.stored.id}. The review page is at {address}")
            while not stopped.wait(_SECONDS_BETWEEN_LOOKS):
                if (now := _version(path)) not in (None, version):
                    version = now
                    _hand_over(opened, decider, review)
                review.judge()
        waiting = ledger.value(COUNT_WAITING)
    return _Served(ServiceSummary(metrics.images, metrics.accepted, waiting))


def _routes(decider: Decider, review: LogReview, metrics: ServiceMetrics) -> list[Route]:
    ledger = review.ledger
    load = Counter[str]()  # only the server's own thread counts

    async def decide(many: bool, request: Request) -> Response:
        started = time.perf_counter()
        try:
            async with received(request, load) as uploads:
                if len(uploads) > 1 and not many and not decider.gate.stored.per_group:
                    raise Refusal(400, "Send one file here, or several to /decide/batch.")
                decisions = await asyncio.wrap_future(decider.submit(uploads))
        except Refusal as refusal:
            metrics.refused(refusal.status)
            response = json_response(Problem(str(refusal)), refusal.status)
            response.headers.update({"Retry-After": "1"} if refusal.status == 503 else {})
            return response
        metrics.decided(
            list({each.id: each for each in decisions}.values()), time.perf_counter() - started
        )
        return json_response(decisions if many else decisions[0])

    def decision(request: Request) -> Response:
        number = min(request.path_params["id"], _LARGEST_ID)
        if not (found := ledger.rows("SELECT * FROM decisions WHERE id = ?", number)):
            return json_response(Problem("The log has no such decision."), 404)
        label = ledger.value("SELECT label FROM queue WHERE picture = ?", found[0]["picture"])
        name = None if label is None else ledger.name_of(label)
        gate = decider.gate.stored
        (rank,) = gate.taxonomy.rank_names(gate.numbers(np.array([found[0]["label"] or ""])))
        return json_response(served(dict(found[0], reviewed_as=name or None, rank=rank)))

    def health(_: Request) -> Response:
        # No uploads come to a service that is marked as sick, so it must find out for itself.
        if decider.problem is not None and _can_be_written(ledger):
            decider.problem = None
        gate, problem = decider.gate, decider.problem
        found = Health(
            not problem,
            gate.stored.id,
            gate.stored.threshold is not None,
            gate.detector.state.lapsed,
            problem,
        )
        return json_response(found, 503 if problem else 200)

    def drift(_: Request) -> Response:
        state = decider.gate.detector.state
        return json_response(DriftStatus(state.lapsed, state.images, state.message))

    def figures(_: Request) -> Response:
        return Response(metrics.text(review), media_type=CONTENT_TYPE_LATEST)

    return [
        Route("/decide", partial(decide, False), methods=["POST"]),
        Route("/decide/batch", partial(decide, True), methods=["POST"]),
        Route("/decisions/{id:int}", decision),
        Route(HEALTH, health),
        Route("/drift", drift),
        Route("/metrics", figures),
        Route("/openapi.json", lambda _: json_response(openapi())),
    ]


def _can_be_written(ledger: Ledger) -> bool:
    """Tried with about the room that a decision and its picture take."""
    with suppress(ShakenError), ledger.lock:
        with ledger.writing() as database:
            database.execute("REPLACE INTO files VALUES ('', zeroblob(1e5))")
        with ledger.writing() as database:
            database.execute("DELETE FROM files WHERE picture = ''")
        return True
    return False


def _tell(text: str) -> None:
    with suppress(OSError):  # the disk may be full
        print(printable(text), file=sys.stderr, flush=True)


def _version(folder: Path) -> tuple[tuple[str, int], ...] | None:
    """It changes with any of the files, so that a gate that was half copied is tried again."""
    with suppress(OSError):
        files = [*folder.resolve().iterdir(), *folder.resolve().glob("model/*")]
        return tuple(sorted((str(file), file.stat().st_ctime_ns) for file in files))
    return None


def _warmed(gate: LiveGate) -> LiveGate:
    """The first pass may take seconds, to choose a runtime. No caller should wait for that."""
    runner = gate.model_runner
    runner.predict(runner.open([np.zeros(runner.engine.probed.input_shape, np.uint8)]))
    gate.detector.callbacks.append(lambda drift: _tell(drift.message or ""))
    if gate.stored.threshold is None:
        _tell("The gate is not certified, so every image goes to review.")
    return gate


def _hand_over(opened: Callable[[], LiveGate], decider: Decider, review: LogReview) -> None:
    try:
        new = opened()
        review.show(new)
    except Exception as error:  # whatever is wrong with it, the old one can go on
        _tell(f"The new gate can't be opened, so the old one goes on: {cause(error)}")
        return
    restore_drift(new, review.ledger)
    decider.gate = new
    _tell(f"The gate {new.stored.id} has taken over.")


@contextmanager
def _until_terminated() -> Iterator[threading.Event]:
    stopped = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stopped
        return
    before = signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    try:
        yield stopped
    finally:
        signal.signal(signal.SIGTERM, before)
