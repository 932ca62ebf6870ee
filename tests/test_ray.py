import os
import sys

import numpy as np
import psutil
import pytest
import torch

import shaken
from shaken._engine.cluster import start_private_cluster

ASKED = {"noise": ["weights-relative:0.3", "pixels:0.3", "views:0.3"], "draws": 3}


@pytest.fixture(scope="module")
def ray():
    import ray

    start_private_cluster(workers=2)
    yield ray
    ray.shutdown()


@pytest.fixture
def watched(tmp_path):
    """A model that notes the processes it runs in. One dies at its fifth pass, if asked to."""
    here = os.getpid()

    class Watched(torch.nn.Module):  # local, so that it is sent by value
        passes = 0

        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.convolution, self.head = torch.nn.Conv2d(1, 4, 3), torch.nn.Linear(144, 10)

        def forward(self, pixels):
            if os.getpid() != here:
                (tmp_path / f"{os.getpid()}.pid").touch()
                self.passes += 1
                if self.passes == 5 and (tmp_path / "doom").exists():
                    (tmp_path / "doom").rename(tmp_path / "died")
                    os.kill(os.getpid(), 9)
            return self.head(self.convolution(pixels).relu().flatten(1))

    return Watched()


@pytest.mark.parametrize("killed", [False, True])
def test_two_workers_give_the_votes_of_a_local_run(ray, watched, digits_file, tmp_path, killed):
    if killed:
        (tmp_path / "doom").touch()
    found = shaken.audit(watched, digits_file, ray="local", **ASKED)
    assert np.array_equal(found.votes, shaken.audit(watched, digits_file, **ASKED).votes)
    assert (tmp_path / "died").exists() == killed
    assert len(list(tmp_path.glob("*.pid"))) >= 2


def test_gates_and_scores_are_the_same_on_ray(ray, linear, digits_file):
    def results(**where):
        asked = {"max_error": 0.05, "score": "fusion:pixels:0.1"}
        gate = shaken.calibrate(linear, digits_file, **asked, **where)
        scores = shaken.predict(linear, digits_file, views=4, limit=50, **where)
        return shaken.triage(gate, digits_file, **where).p_correct, scores.values

    for found, expected in zip(results(ray="local"), results(), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)


def test_the_private_cluster_stays_on_loopback_and_has_no_dashboard(ray):
    processes = psutil.Process().children(recursive=True)
    listening = [
        socket.laddr.ip
        for process in processes
        if process.status() != psutil.STATUS_ZOMBIE
        for socket in process.net_connections()
        if socket.status == psutil.CONN_LISTEN
    ]
    assert listening and {ip.removeprefix("::ffff:") for ip in listening} <= {"127.0.0.1", "::1"}
    assert not any("dashboard.py" in " ".join(p.cmdline()) for p in processes if p.is_running())


def test_a_missing_extra_is_named(net, few, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(shaken.ShakenError, match="extra 'ray'"):
        shaken.audit(net, few, noise="pixels:0.1", ray="local")
