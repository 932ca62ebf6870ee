"""The same blocks as Ray tasks. Ray places them, assigns GPUs and retries."""

import logging
import os
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from shaken._engine.engine import Engine
from shaken._engine.hardware import choose_device
from shaken._engine.runner import SECONDS_BETWEEN_SAVES, Report, Saved, Task, Work, Workers
from shaken._errors import ShakenError, cause, explained
from shaken._models.sources.from_factory import MODULE_PREFIX

_LOOPBACK = "127.0.0.1"
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds its own address by opening a socket towards a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_RETRIES = 5

_loaded: dict[str, tuple[Engine, Task]] = {}  # in each worker: the job that it ran last


def _ray() -> Any:
    try:
        import ray
    except ImportError:
        raise ShakenError(
            "--ray needs the extra 'ray'. In shaken's folder, run: pip install '.[ray]'"
        ) from None
    return ray


@contextmanager
def cluster(address: str, device: str | None) -> Iterator[Workers]:
    """Workers on the cluster that this process has joined, or else on the one at `address`."""
    ray = _ray()
    ours = not ray.is_initialized()
    if ours:
        with explained(f"Could not reach Ray at {address}", "Check the address, or use 'local'."):
            if address == "local":
                start_private_cluster()
            else:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    try:
        on_gpus = device != "cpu" and ray.cluster_resources().get("GPU", 0) > 0
        if str(device).startswith("cuda") and not on_gpus:
            raise ShakenError("The Ray cluster has no GPU. Add one, or drop --device.")
        yield partial(_run_on_ray, on_gpus)
    finally:
        if ours:
            ray.shutdown()


def start_private_cluster(workers: int | None = None) -> None:
    """On loopback only, with no dashboard, no usage statistics and no look at the outside."""
    ray = _ray()
    with (
        mock.patch.dict(os.environ, _PRIVATE),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and the statistics off, this server asks the cloud providers'
        # metadata addresses where it runs, and no setting stops that. Tasks don't need it.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",
            num_cpus=workers,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _node_ip_address=_LOOPBACK,
        )


def _run_on_ray(
    on_gpus: bool, engine: Engine, task: Task, spans: Sequence[range], saved: Saved, report: Report
) -> Iterator[Work]:
    ray = _ray()
    for name, module in list(sys.modules.items()):
        if name.startswith(MODULE_PREFIX):  # workers can't import a factory's file
            ray.cloudpickle.register_pickle_by_value(module)
    mend = "Everything in them must be picklable."
    with explained("Could not send the model and data to Ray's workers", mend):
        # In a list, so that Ray doesn't unpack it again for every task.
        job = [ray.put((engine.blueprint, task))]
    remote = ray.remote(num_cpus=1, num_gpus=int(on_gpus), max_retries=_RETRIES)(_work_a_while)
    submit = partial(remote.remote, uuid.uuid4().hex, job, "cuda" if on_gpus else "cpu")
    running: list[Any] = []
    finished: dict[range, Work] = {}
    submitted = 0
    try:
        for at, span in enumerate(spans):
            # Twice the workers keeps them busy, and lets a cluster that scales see the demand.
            ahead = 2 * max(int(ray.cluster_resources().get("GPU" if on_gpus else "CPU", 1)), 1)
            running += [submit(saved.open(each)) for each in spans[submitted : at + ahead]]
            submitted = max(submitted, at + ahead)
            while span not in finished:
                (ready,), running = ray.wait(running)
                work = _result(ray, ready)
                saved.write(work)
                report(work)
                if work.finished:
                    finished[work.span] = work
                else:
                    running.append(submit(work))
            yield finished.pop(span)
    finally:
        for reference in running if ray.is_initialized() else ():
            ray.cancel(reference)


def _result(ray: Any, reference: Any) -> Work:
    try:
        work: Work = ray.get(reference)
    except ray.exceptions.RayError as error:
        inner = getattr(error, "cause", None) or error
        if isinstance(inner, ShakenError):
            raise inner from None
        raise ShakenError(
            f"A Ray worker failed ({cause(inner)}). Workers need shaken, the model's code and the "
            "data at the same paths. Run the same command again; saved work is kept."
        ) from error
    return work


def _work_a_while(token: str, job: list[Any], device: str, work: Work) -> Work:
    """Returns before the block is finished if that takes long, so that its state gets saved."""
    if token not in _loaded:
        blueprint, task = _ray().get(job[0])
        _loaded.clear()
        torch.set_num_threads(1)
        _loaded[token] = Engine(blueprint, choose_device(device)), task
    engine, task = _loaded[token]
    started, known = time.monotonic(), set(work.state) | {"rows", "hashes"}
    block = task.read(engine, work.span)
    if not len(block) and all("No such file" in reason for reason in block.unreadable.values()):
        raise ShakenError(
            "A Ray worker can't find the images. Put them at the same path on every node."
        )
    for _ in task.steps(engine, block, work):
        if time.monotonic() - started > SECONDS_BETWEEN_SAVES and set(work.state) - known:
            break
    return work
