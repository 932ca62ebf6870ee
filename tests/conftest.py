import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, SmallNet
from hypothesis import settings
from pinned import network, shapes
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits
from typer.testing import CliRunner

import shaken
from shaken._cli.commands import app
from shaken._report import html

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import ONNX Runtime themselves
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if "gpu" in item.keywords and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has the data and the browser, so there a skip is a failure. It has no GPU."""
    report = yield
    if report.skipped and os.environ.get("SHAKEN_NO_SKIPS") and "gpu" not in item.keywords:
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def public_data():
    if "SHAKEN_DATA" not in os.environ:
        pytest.skip("SHAKEN_DATA doesn't name the folder with mnist, cifar10 and imagenet-500")
    return Path(os.environ["SHAKEN_DATA"]).resolve()


@pytest.fixture(scope="session")
def all_digits():
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return (digits.images[order] * 255 / 16).round().astype(np.uint8), digits.target[order]


@pytest.fixture(scope="session")
def digits(all_digits):
    """Those that no model here was trained on."""
    return all_digits[0][400:], all_digits[1][400:]


@pytest.fixture(scope="session")
def few(digits):
    return digits[0][:60], digits[1][:60]


@pytest.fixture(scope="session")
def digits_file(digits, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    np.savez(path, images=digits[0], labels=digits[1])
    return path


@pytest.fixture(scope="session")
def linear(all_digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "linear"
    training = all_digits[0][:400], all_digits[1][:400]
    shaken.train("linear", training, out=folder, learning_rate=0.03, progress=False)
    return folder


@pytest.fixture(scope="session")
def net(all_digits):
    torch.manual_seed(0)
    module = SmallNet()
    pixels, labels = torch.tensor(all_digits[0][:400, None] / 255).float(), all_digits[1][:400]
    adam = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(60):
        adam.zero_grad()
        torch.nn.functional.cross_entropy(module(pixels), torch.tensor(labels[:400])).backward()
        adam.step()
    return module.eval()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="session")
def shapes_model():
    return shaken.Classifier(network(), weights=ROOT / "tests/stored/format-1/pinned/model")


@pytest.fixture(scope="session")
def shapes_gate(shapes_model):
    """Read it only. Its drift state belongs to `fresh_gate`."""
    return shaken.calibrate(shapes_model, shapes(1500, 1), max_error=0.05, passes=1, progress=False)


@pytest.fixture
def fresh_gate(shapes_gate):
    return shaken.recalibrate(shapes_gate)


@pytest.fixture(autouse=True)
def seeded():
    """So that a test's fresh layers and random pixels don't depend on the tests before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def unpainted(request, monkeypatch):
    """A report's figures are built, but the slow part is left to tests that look at them."""
    if "browser" not in request.fixturenames and "painted" not in request.keywords:
        monkeypatch.setattr(html, "_drawn", lambda plot: plot.draw() and "")


@pytest.fixture
def undrawn(unpainted, monkeypatch):
    """Reports without their figures."""
    monkeypatch.setattr(html, "_drawn", lambda plot: "")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0, stdin=None):
        result = CliRunner().invoke(app, list(map(str, words)), stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        if status == 2:
            assert result.stderr.count("Error") == 1 and not result.stdout
            return result.stderr
        return json.loads(result.stdout) if "--json" in words else result.stdout

    return run
