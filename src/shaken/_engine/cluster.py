"""The same blocks as tasks on a Ray cluster. Ray places them, assigns GPUs and retries."""

import logging
import os
import pickle
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import cast

import torch

from shaken._engine.allocator import allocator_is_tuned, tune_allocator
from shaken._engine.engine import Engine
from shaken._engine.hardware import choose_device, device_that_runs
from shaken._engine.network import trial_inputs
from shaken._engine.task import SECONDS_BETWEEN_SAVES, Report, Saved, Task, Work, Workers, span_from
from shaken._errors import ShakenError, as_written, cause, explained, needs_extra
from shaken._models.local import MODULE_PREFIX

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds its own address by opening a socket towards a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # At Ray's own 15, any other busy process all but stops the job.
    "RAY_worker_niceness": "0",
}
_SECONDS_TO_STOP = 30
_RETRIES = 5
_MOST_THREADS = 16

_loaded: dict[str, tuple[Engine, Task]] = {}  # in each worker: the job that it ran last


def _import_ray() -> ModuleType:
    try:
        import ray
    except ImportError:
        raise ShakenError(f"--ray {needs_extra('ray')}") from None
    module: ModuleType = ray
    return module


def _packed_job(engine: Engine, task: Task) -> bytes:
    cloudpickle = _import_ray().cloudpickle
    # Workers can't import a factory's file.
    factories = [each for name, each in list(sys.modules.items()) if name.startswith(MODULE_PREFIX)]
    for module in factories:
        cloudpickle.register_pickle_by_value(module)
    hint = "Everything in them must be picklable."
    try:
        with explained("Could not send the model and data to Ray's workers", hint):
            return bytes(cloudpickle.dumps((engine.blueprint, task, allocator_is_tuned())))
    finally:
        for module in factories:
            cloudpickle.unregister_pickle_by_value(module)


class RayPool:
    """On the cluster that this process has joined."""

    _submit: Callable[[Work], object]

    def __init__(self, device: str | None) -> None:
        self._ray = _import_ray()
        self._on_gpus = device != "cpu" and self._ray.cluster_resources().get("GPU", 0) > 0
        if str(device).startswith("cuda") and not self._on_gpus:
            raise ShakenError("The Ray cluster has no GPU. Add one, or drop --device.")
        # Each worker sees its own GPU alone, whatever number was asked for.
        self._device = (
            "cuda" if str(device).startswith("cuda") else "auto" if self._on_gpus else "cpu"
        )
        self._running: list[object] = []

    def start(self, job: bytes) -> None:
        cpus = int(self._ray.cluster_resources().get("CPU", 1))
        threads = min(max(cpus // self.workers(), 1), _MOST_THREADS)  # to decode for a GPU
        # Ray would end a worker after each task on a GPU, and the next would load the model again.
        needs = self._ray.remote(
            num_cpus=1, num_gpus=int(self._on_gpus), max_retries=_RETRIES, max_calls=0
        )
        stored = [self._ray.put(job)]  # in a list, so that Ray doesn't fetch it for every task
        work_a_while = needs(_work_a_while).remote
        self._submit = partial(work_a_while, uuid.uuid4().hex, stored, self._device, threads)

    def workers(self) -> int:
        return max(int(self._ray.cluster_resources().get("GPU" if self._on_gpus else "CPU", 1)), 1)

    def submit(self, work: Work) -> None:
        self._running.append(self._submit(work))

    def next_back(self) -> Work:
        (ready,), self._running = self._ray.wait(self._running)
        try:
            work: Work = self._ray.get(ready)
        except self._ray.exceptions.RayError as error:
            inner = getattr(error, "cause", None) or error
            if isinstance(inner, ShakenError):
                raise inner from None
            raise ShakenError(
                f"A Ray worker failed ({cause(inner)}). Workers need shaken, the model's code and "
                "the data at the same paths. Run the same command again; saved work is kept."
            ) from error
        return work

    def cancel(self) -> None:
        while self._running and self._ray.is_initialized():
            self._ray.cancel(self._running.pop())


def _work_a_while(token: str, job: list[object], device: str, threads: int, work: Work) -> Work:
    """Returns before the block is finished if that takes long, so that its state gets saved."""
    if token not in _loaded:
        blueprint, task, tuned = pickle.loads(_import_ray().get(job[0]))
        _loaded.clear()
        torch.set_num_threads(threads)
        if tuned:
            tune_allocator()
        probed, here = blueprint.probed, choose_device(device)
        if blueprint.quantised is None:
            here = device_that_runs(probed.module, trial_inputs(probed), here)
        _loaded[token] = Engine(blueprint, here), task
    engine, task = _loaded[token]
    started, known = time.monotonic(), set(work.saved) | {"rows", "hashes"}
    block, work = task.read(engine, work)
    if not len(block) and all("No such file" in reason for reason in block.unreadable.values()):
        raise ShakenError(
            "A Ray worker can't find the images. Put them at the same path on every node."
        )
    for _ in task.steps(engine, block, work):
        if time.monotonic() - started > SECONDS_BETWEEN_SAVES and set(work.saved) - known:
            break
    return work


@contextmanager
def cluster(address: str, device: str | None) -> Iterator[Workers]:
    """Workers on the cluster that this process has joined, or else on the one at `address`."""
    ray = _import_ray()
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
    pool: "RayPool | PrivatePool",
    engine: Engine,
    task: Task,
    saved: Saved,
    report: Report,
) -> Generator[Work, None, None]:
    pool.start(_packed_job(engine, task))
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


class PrivatePool:
    """`--ray local`: a cluster on loopback. It passes each call on to a child's `RayPool`.

    Ray's public settings can't stop it from asking the cloud providers' metadata addresses where it
    runs. That takes a change to its code, which is made in the child and not in the user's process.
    """

    def __init__(self, device: str | None) -> None:
        paths = os.pathsep.join(map(os.path.abspath, sys.path))  # for the model's code
        self._child = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__}; {__name__}.serve_pool()", device or "auto"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": paths},
        )
        self._waiting = False

    def _call(self, method: str, *arguments: object) -> object:
        assert self._child.stdin is not None and self._child.stdout is not None
        self._waiting = True
        with explained("The private Ray cluster stopped", "Run the same command again."):
            pickle.dump((method, arguments), self._child.stdin)
            self._child.stdin.flush()
            answer = pickle.load(self._child.stdout)
        self._waiting = False
        if isinstance(answer, ShakenError):
            raise answer
        return answer

    def start(self, job: bytes) -> None:
        self._call("start", job)

    def workers(self) -> int:
        return cast(int, self._call("workers"))

    def submit(self, work: Work) -> None:
        self._call("submit", work)

    def next_back(self) -> Work:
        return cast(Work, self._call("next_back"))

    def cancel(self) -> None:
        if not self._waiting:  # else the call was interrupted, and `close` follows
            self._call("cancel")

    def close(self) -> None:
        if self._waiting:
            self._child.terminate()
        try:
            self._child.communicate(timeout=_SECONDS_TO_STOP)  # the end of its input stops it
        except subprocess.TimeoutExpired:
            self._child.kill()


def _start_cluster() -> None:
    ray = _import_ray()
    # This server does the asking, even with the dashboard and the statistics off. Tasks don't
    # need it. If a Ray has it under another name, fail here instead of letting it run.
    node = ray._private.node.Node  # noqa: SLF001
    del node.start_api_server
    node.start_api_server = lambda *_, **__: None
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER  # noqa: SLF001
    ray.init(
        "local",
        include_dashboard=False,
        logging_level=logging.ERROR,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
    )


def _serve(device: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever Ray prints must stay out of the answers
    pool = None
    while True:
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            if pool is None:
                with explained("Could not start a private Ray cluster", "Drop --ray."):
                    _start_cluster()
                pool = RayPool(device)
            answer = getattr(pool, method)(*arguments)
        except ShakenError as error:
            answer = ShakenError(as_written(error))
        pickle.dump(answer, answers)
        answers.flush()


def serve_pool() -> None:
    """The child process of a `PrivatePool`."""
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        _serve(sys.argv[1])
    _import_ray().shutdown()
