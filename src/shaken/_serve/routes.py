"""What programs ask the service."""

import asyncio
import time
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from shaken._gate.provenance import gate_id
from shaken._review.server import HEALTH, json_response
from shaken._serve.decider import Decider, served
from shaken._serve.desk import LogDesk
from shaken._serve.metrics import ServiceMetrics
from shaken._serve.openapi import openapi
from shaken._serve.records import DriftStatus, Health, Problem, Refusal
from shaken._serve.uploads import Load, read_uploads

_LARGEST_ID = 2**62


def service_routes(decider: Decider, desk: LogDesk, metrics: ServiceMetrics) -> list[Route]:
    load = Load()

    async def decide(many: bool, request: Request) -> Response:
        started = time.perf_counter()
        try:
            with load.share() as share:
                uploads = await read_uploads(request, share)
                if len(uploads) > 1 and not many:
                    raise Refusal(400, "Send one file here, or several to /decide/batch.")
                decisions = await asyncio.wrap_future(decider.submit(uploads))
        except Refusal as refusal:
            metrics.refused(refusal.status)
            response = json_response(Problem(str(refusal)), refusal.status)
            response.headers.update({"Retry-After": "1"} if refusal.status == 503 else {})
            return response
        metrics.decided(decisions, time.perf_counter() - started)
        return json_response(decisions if many else decisions[0])

    def decision(request: Request) -> Response:
        number = request.path_params["id"]
        with desk.lock:
            found = desk.log.decision(min(number, _LARGEST_ID))
        if found is None:
            return json_response(Problem("The log has no such decision."), 404)
        return json_response(served(number, found[0], reviewed_as=found[1]))

    def health(_: Request) -> Response:
        # No uploads come to a service that is marked as sick, so it must find out for itself.
        if decider.problem is not None:
            with desk.lock:
                decider.problem = None if desk.log.can_be_written() else decider.problem
        gate, problem = decider.gate, decider.problem
        found = Health(
            not problem, gate_id(gate._record), gate.certified, gate.drift.lapsed, problem
        )
        return json_response(found, 503 if problem else 200)

    def drift(_: Request) -> Response:
        state = decider.gate.drift
        return json_response(DriftStatus(state.lapsed, state.images, state.message))

    def figures(_: Request) -> Response:
        return Response(metrics.text(decider.gate), media_type=CONTENT_TYPE_LATEST)

    return [
        Route("/decide", partial(decide, False), methods=["POST"]),
        Route("/decide/batch", partial(decide, True), methods=["POST"]),
        Route("/decisions/{id:int}", decision),
        Route(HEALTH, health),
        Route("/drift", drift),
        Route("/metrics", figures),
        Route("/openapi.json", lambda _: json_response(openapi())),
    ]
