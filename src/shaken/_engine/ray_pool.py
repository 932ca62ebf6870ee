"""Blocks as Ray tasks. Ray places them, assigns GPUs and retries."""

import pickle
import sys
import time
import uuid
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch

from shaken._engine.allocator import allocator_is_tuned, tune_allocator
from shaken._engine.engine import Engine
from shaken._engine.hardware import choose_device, device_that_runs
from shaken._engine.shortcuts import trial_inputs
from shaken._engine.task import Task, Work
from shaken._engine.workers import SECONDS_BETWEEN_SAVES
from shaken._errors import ShakenError, cause, explained, needs_extra
from shaken._models.sources.from_factory import MODULE_PREFIX

_RETRIES = 5
_MOST_THREADS = 16

_loaded: dict[str, tuple[Engine, Task]] = {}  # in each worker: the job that it ran last


def import_ray() -> ModuleType:
    try:
        import ray
    except ImportError:
        raise ShakenError(f"--ray {needs_extra('ray')}") from None
    module: ModuleType = ray
    return module


def packed_job(engine: Engine, task: Task) -> bytes:
    cloudpickle = import_ray().cloudpickle
    # Workers can't import a factory's file.
    factories = [each for name, each in list(sys.modules.items()) if name.startswith(MODULE_PREFIX)]
    for module in factories:
        cloudpickle.register_pickle_by_value(module)
    mend = "Everything in them must be picklable."
    try:
        with explained("Could not send the model and data to Ray's workers", mend):
            return bytes(cloudpickle.dumps((engine.blueprint, task, allocator_is_tuned())))
    finally:
        for module in factories:
            cloudpickle.unregister_pickle_by_value(module)


class RayPool:
    """On the cluster that this process has joined."""

    _submit: Callable[[Work], object]

    def __init__(self, device: str | None) -> None:
        self._ray = import_ray()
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
        blueprint, task, tuned = pickle.loads(import_ray().get(job[0]))
        _loaded.clear()
        torch.set_num_threads(threads)
        if tuned:
            tune_allocator()
        probed = blueprint.probed
        here = device_that_runs(probed.module, trial_inputs(probed), choose_device(device))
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
