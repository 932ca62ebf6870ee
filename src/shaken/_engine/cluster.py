"""The same blocks on a Ray cluster."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial

from shaken._engine.engine import Engine
from shaken._engine.private_cluster import PrivatePool
from shaken._engine.ray_pool import RayPool, import_ray, packed_job
from shaken._engine.task import Task, Work
from shaken._engine.workers import Report, Saved, Workers, span_from
from shaken._errors import explained


@contextmanager
def cluster(address: str, device: str | None) -> Iterator[Workers]:
    """Workers on the cluster that this process has joined, or else on the one at `address`."""
    ray = import_ray()
    if ray.is_initialized():
        yield partial(_run_on, RayPool(device))
    elif address == "local":
        with closing(PrivatePool(device)) as pool:
            yield partial(_run_on, pool)
    else:
        with explained(f"Could not reach Ray at {address}", "Check the address, or use 'local'."):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        try:
            yield partial(_run_on, RayPool(device))
        finally:
            ray.shutdown()


def _run_on(
    pool: RayPool | PrivatePool,
    engine: Engine,
    task: Task,
    saved: Saved,
    report: Report,
) -> Generator[Work, None, None]:
    pool.start(packed_job(engine, task))
    out: dict[int, range] = {}  # what was sent, by its first row
    finished: dict[int, Work] = {}
    sent_to = given_to = 0

    def send(work: Work) -> int:
        pool.submit(work)
        out[work.span.start] = work.span
        return work.span.stop

    try:
        while given_to < len(task.images):
            # Twice the workers keeps them busy, and lets a cluster that scales see the demand.
            while sent_to < len(task.images) and len(out) + len(finished) < 2 * pool.workers():
                sent_to = send(saved.open(span_from(sent_to, engine, task)))
            work = pool.next_back()
            rest = out.pop(work.span.start)[len(work.span) :]  # what the worker had no room for
            while rest:
                rest = range(send(saved.open(rest)), rest.stop)
            saved.write(work)
            report(work)
            if work.finished:
                finished[work.span.start] = work
            else:
                send(work)
            while given_to in finished:
                work = finished.pop(given_to)
                given_to = work.span.stop
                yield work
    finally:
        pool.cancel()
