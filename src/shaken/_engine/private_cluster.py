"""`--ray local`: a cluster on loopback, driven by a child process.

Ray's public settings can't stop it from asking the cloud providers' metadata addresses where it
runs. That takes a change to its code, which is made in the child and not in the user's process.
"""

import logging
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import cast

from shaken._engine.ray_pool import RayPool, import_ray
from shaken._engine.task import Work
from shaken._errors import ShakenError, as_written, explained

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds its own address by opening a socket towards a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # At Ray's own 15, any other busy process all but stops the job.
    "RAY_worker_niceness": "0",
}
_SECONDS_TO_STOP = 30


class PrivatePool:
    """Passes each call on to the child's `RayPool`."""

    def __init__(self, device: str | None) -> None:
        paths = os.pathsep.join(map(os.path.abspath, sys.path))  # for the model's code
        self._child = subprocess.Popen(
            [sys.executable, "-m", __name__, device or "auto"],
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
    ray = import_ray()
    # This server does the asking, even with the dashboard and the statistics off. Tasks don't
    # need it. If a Ray has it under another name, fail here instead of letting it run.
    node = ray._private.node.Node
    del node.start_api_server
    node.start_api_server = lambda *_, **__: None
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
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


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        _serve(sys.argv[1])
    import_ray().shutdown()
