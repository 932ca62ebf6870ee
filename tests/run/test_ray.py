import os
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch

import shaken
from shaken._engine.cluster import PrivatePool

ASKED = {"noise": ["weights-relative:0.3", "pixels:0.3", "views:0.3"], "draws": 3}


@pytest.fixture
def watched(tmp_path):
    """A model that notes each process it runs in, with its niceness. One may die at pass five."""
    here = os.getpid()

    class Watched(torch.nn.Module):  # local, so that it is sent by value
        passes = 0

        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.convolution, self.head = torch.nn.Conv2d(1, 4, 3), torch.nn.Linear(144, 10)

        def forward(self, pixels):
            if os.getpid() != here:
                (tmp_path / f"{os.getpid()}.pid").write_text(str(os.nice(0)))
                self.passes += 1
                if self.passes == 5 and (tmp_path / "doom").exists():
                    (tmp_path / "doom").rename(tmp_path / "died")
                    os.kill(os.getpid(), 9)
            return self.head(self.convolution(pixels).relu().flatten(1))

    return Watched()


def test_workers_give_the_votes_of_a_local_run_though_one_dies(watched, digits_file, tmp_path):
    (tmp_path / "doom").touch()
    found = shaken.audit(watched, digits_file, ray="local", **ASKED)
    assert np.array_equal(found.votes, shaken.audit(watched, digits_file, **ASKED).votes)
    assert (tmp_path / "died").exists() and len(list(tmp_path.glob("*.pid"))) >= 2
    assert {int(file.read_text()) for file in tmp_path.glob("*.pid")} == {os.nice(0)}


def test_a_worker_on_a_gpu_loads_the_model_once(watched, digits_file, tmp_path, monkeypatch):
    """Ray only counts GPUs, so two that it is told of will do."""
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2, "CPU": 2}')
    found = shaken.audit(watched, digits_file, ray="local", **ASKED)  # in six blocks
    assert np.array_equal(found.votes, shaken.audit(watched, digits_file, **ASKED).votes)
    assert len(list(tmp_path.glob("*.pid"))) <= 2


def test_gates_and_scores_are_the_same_on_ray(linear, digits_file):
    def results(**where):
        asked = {"max_error": 0.05, "score": "fusion:pixels:0.1"}
        gate = shaken.calibrate(linear, digits_file, **asked, **where)
        scores = shaken.predict(linear, digits_file, views=4, limit=50, **where)
        return shaken.triage(gate, digits_file).p_correct, scores.values

    for found, expected in zip(results(ray="local"), results(), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)


def test_the_private_cluster_stays_on_loopback_and_out_of_this_process():
    import ray

    untouched = dict(os.environ), ray._private.node.Node.start_api_server
    before = set(psutil.Process().children(recursive=True))
    with closing(PrivatePool("cpu")) as pool:
        assert pool.workers() >= 1 and not ray.is_initialized()
        assert (dict(os.environ), ray._private.node.Node.start_api_server) == untouched
        processes = set(psutil.Process().children(recursive=True)) - before
        alive = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
        sockets = [socket for process in alive for socket in process.net_connections()]
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in alive)
    listening = [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN]
    peers = [socket.raddr.ip for socket in sockets if socket.raddr]
    assert listening
    assert {ip.removeprefix("::ffff:") for ip in listening + peers} <= {"127.0.0.1", "::1"}
    _, left = psutil.wait_procs(alive, 20)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
