"""The same blocks on a Ray cluster."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from shaken._engine.engine import Engine
from shaken._engine.task import Task, Work
from shaken._errors import explained
from shaken._workspace.private_cluster import PrivatePool
from shaken._workspace.ray_pool import RayPool, import_ray, packed_job
from shaken._workspace.runner import Report, Saved, Workers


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
    spans: Sequence[range],
    saved: Saved,
    report: Report,
) -> Generator[Work, None, None]:
    pool.start(packed_job(engine, task))
    finished: dict[range, Work] = {}
    submitted = 0
    try:
        for at, span in enumerate(spans):
            # Twice the workers keeps them busy, and lets a cluster that scales see the demand.
            ahead = at + 2 * pool.workers()
            for each in spans[submitted:ahead]:
                pool.submit(saved.open(each))
            submitted = max(submitted, ahead)
            while span not in finished:
                work = pool.next_back()
                saved.write(work)
                report(work)
                if work.finished:
                    finished[work.span] = work
                else:
                    pool.submit(work)
            yield finished.pop(span)
    finally:
        pool.cancel()
