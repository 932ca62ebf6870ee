"""Crashes, full disks, added work and second writers."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from helpers import Wrapped

import shaken
from shaken._engine import task

# Kills its own process at the pass that the environment names.
FACTORY = """
import os, signal, torch, shaken
from shaken._engine import task

task.SECONDS_BETWEEN_SAVES = 0
passes = 0

class Mortal(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = shaken.Classifier({model!r}).module

    def forward(self, pixels):
        global passes
        passes += len(pixels) > 100
        if passes == int(os.environ.get("DIES_AT", -1)):
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
            os.kill(os.getpid(), int(os.environ["OF"]))
        return self.inner(pixels)
"""


@pytest.fixture
def counted(net):
    """A model, and the sizes of the whole blocks that it has seen."""
    sizes = []

    def count(pixels):
        sizes.extend([len(pixels)] * (len(pixels) > 16))
        return pixels

    return Wrapped(net, before=count), sizes


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_goes_on_to_the_same_result(cli, linear, digits_file, death, monkeypatch):
    monkeypatch.setattr(task, "SECONDS_BETWEEN_SAVES", 0)
    Path("mortal.py").write_text(FACTORY.format(model=str(linear)))
    words = ["audit", "mortal.py:Mortal", str(digits_file), "--noise", "pixels:0.3", "--json"]
    fate = os.environ | {"DIES_AT": "8", "OF": str(int(death))}
    died = subprocess.run([sys.executable, "-m", "shaken", *words, "--out", "run"], env=fate)
    assert died.returncode == (-9 if death == signal.SIGKILL else 130)
    assert list(Path("run/blocks").iterdir())
    assert "unfinished" in cli("report", "run", status=2)
    assert cli(*words, "--out", "run") == cli(*words, "--out", "whole")


@pytest.mark.parametrize("job", ["audit", "calibrate", "triage", "predict"])
def test_every_job_resumes_after_a_full_disk(counted, digits, tmp_path, monkeypatch, job):
    model, sizes = counted
    asked = {"max_error": 0.05, "score": "probability:pixels:0.1", "draws": 2, "progress": False}
    gate = shaken.calibrate(model, digits, **asked) if job == "triage" else None
    run = {
        "audit": lambda out: shaken.audit(model, digits, out=out, noise="pixels:0.3", draws=2),
        "calibrate": lambda out: shaken.calibrate(model, digits, out=out, **asked),
        "triage": lambda out: shaken.triage(gate, digits, out=out),
        "predict": lambda out: shaken.predict(model, digits, out=out, views=3),
    }[job]
    sizes.clear()
    whole, all_passes = run(tmp_path / "whole"), sum(sizes)
    sync, written = os.fsync, []

    def fills_up(file):
        written.append(file)
        if len(written) > 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fills_up)
        with pytest.raises(shaken.ShakenError, match="No space left"):
            run(tmp_path / "broken")
    assert not (tmp_path / "broken").is_file()
    sizes.clear()
    assert run(tmp_path / "broken").to_arrow() == whole.to_arrow()
    assert sum(sizes) <= all_passes - 3 * 256
    if job in ("triage", "predict"):
        assert (tmp_path / "broken").read_bytes() == (tmp_path / "whole").read_bytes()
        assert not list(tmp_path.glob("*.work")) + list(tmp_path.glob("*.partial"))


def test_more_sigmas_and_draws_compute_only_what_is_new(counted, few, tmp_path):
    model, sizes = counted
    options = {"noise": "pixels", "progress": False}
    shaken.audit(model, few, out=tmp_path, sigma=0.2, draws=3, **options)
    sizes.clear()
    grown = shaken.audit(model, few, out=tmp_path, sigma=[0.2, 0.4], draws=5, **options)
    assert sum(sizes) == 60 * (2 + 5)
    direct = shaken.audit(model, few, sigma=[0.2, 0.4], draws=5, **options)
    assert np.array_equal(grown.votes, direct.votes)
    with pytest.raises(shaken.ShakenError, match="which this one lacks"):
        shaken.audit(model, few, out=tmp_path, sigma=0.4, draws=5, **options)


def test_changed_weights_data_or_settings_are_never_mixed_in(net, linear, few, tmp_path):
    first = shaken.audit(net, few, out=tmp_path, noise="pixels:0.2")
    for model, data, options, message in [
        (linear, few, {}, "weights"),
        (net, (few[0], few[1][::-1]), {}, "data"),
        (net, (255 - few[0], few[1]), {}, "has changed"),
        (net, few, {"seed": 1}, "seed"),
        (net, few, {"mean": 0.5, "std": 1}, "preprocessing"),
        (net, few, {"dtype": "bf16"}, "in fp32"),
    ]:
        with pytest.raises(shaken.ShakenError, match=message):
            shaken.audit(model, data, out=tmp_path, noise="pixels:0.2", **options)
    assert np.array_equal(shaken.load(tmp_path).votes, first.votes)


def test_a_second_writer_is_refused(net, few, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(shaken.ShakenError, match="Another process"):
        shaken.audit(net, few, out=tmp_path, noise="pixels:0.2")
