"""What the command prints, and how it names things."""

import shlex
import shutil
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from helpers import write_folders
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from shaken._cli.commands import app
from shaken._report.page import Page, Step, Table
from shaken._report.text import to_short_text

pytestmark = pytest.mark.usefixtures("undrawn")

OWN_CODE = """
import torch
def build():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
"""


def follow(cli, printed, **blanks):
    """Run the command that was suggested."""
    (line,) = [line for line in printed.splitlines() if line.startswith("  shaken ")]
    return cli(*(blanks.get(word, word) for word in shlex.split(line)[1:]))


@pytest.mark.parametrize("arch", ["linear", "own.py:build"])
def test_each_suggested_command_runs_from_training_to_triage(cli, digits, digits_file, arch):
    Path("own.py").write_text(OWN_CODE)
    write_folders(Path("my images"), digits[0][:500], digits[1][:500])
    np.savez("training.npz", images=digits[0][500:], labels=digits[1][500:])
    trained = cli("train", arch, "training.npz", "--out", "my model", "--learning-rate", 0.03)
    audited = follow(cli, trained, OTHER_IMAGES="my images")
    gated = follow(cli, audited)
    triaged = follow(cli, gated, NEW_IMAGES=digits_file)
    assert f"Wrote {Path('run/report.html')}" in audited and "Certified" in gated
    assert "Wrote decisions.csv, queue.html" in triaged
    assert max(text.count("\n") for text in (trained, audited, gated, triaged)) <= 20


def test_each_suggested_command_runs_from_mosaics_to_labels(cli, linear, digits_file):
    made = cli("mosaic", digits_file, "--out", "it's here", "--count", 30)
    cuts = follow(cli, follow(cli, made, MODEL=linear), TRUTH="it's here")
    assert "Wrote labels.csv" in follow(cli, cuts)


def test_jargon_waits_for_verbose(cli, linear, digits_file):
    words = "calibrate", linear, digits_file, "--out", "gate", "--max-error", 0.05, "--passes", 1
    short, whole = cli(*words), cli(*words, "--verbose")
    assert "AURC" in whole and "AURC" not in short
    assert whole.splitlines()[:3] == short.splitlines()[:3]


@given(st.integers(0, 60), st.integers(0, 40), st.integers(0, 4))
def test_any_page_fits_20_lines_and_keeps_its_next_command(rows, sentences, files):
    key = Table("", ["class", "rate"], [["a\nb", "1"]] * rows)
    decision, step = ["One sentence of some length."] * sentences, Step("go on", "shaken demo")
    page = Page("A", "b", decision=decision, key=key, steps=[step, step])
    lines = to_short_text(page, ["a-file.csv"] * files).splitlines()
    assert len(lines) <= 20 and lines[-1] == "  shaken demo"


@pytest.mark.parametrize(
    ("job", "option", "then", "now"),
    [
        ("calibrate MODEL DATA --passes 1", "--max-error", "0.1", "0.2"),
        ("calibrate MODEL DATA --passes 1 --max-error 0.1", "--confidence", "0.9", "0.8"),
        ("audit MODEL DATA --noise pixels:0.1", "--seed", "1", "2"),
        ("audit MODEL DATA --noise pixels:0.1 --std 1", "--mean", "0.1", "0.2"),
        ("train linear DATA --epochs 1", "--learning-rate", "0.01", "0.02"),
        ("mosaic DATA --count 3", "--layout", "grid", "scatter"),
        ("threshold scores.csv truth.csv --confidence 0.5", "--min-recall", "0.1", "0.2"),
    ],
)
def test_a_refusal_names_the_option_that_changed(cli, linear, digits_file, job, option, then, now):
    rows = range(40)
    Path("truth.csv").write_text("image,labels\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in rows))
    scores = (f"{n},{0.9 - n % 2 / 2 + n / 999},{0.1 + n % 2 / 2 + n / 999}\n" for n in rows)
    Path("scores.csv").write_text("image,a,b\n" + "".join(scores))
    words = [{"MODEL": linear, "DATA": digits_file}.get(word, word) for word in job.split()]
    cli(*words, "--out", "here", option, then)
    refusal = cli(*words, "--out", "here", option, now, status=2)
    assert f" {option} ({then} then, {now} now)" in refusal


def test_version(cli):
    assert cli("--version") == f"shaken {metadata.version('shaken')}\n"


def test_completion_offers_commands_and_options():
    def offered(line):
        asked = {"_SHAKEN_COMPLETE": "complete_bash", "COMP_WORDS": line}
        asked["COMP_CWORD"] = str(line.count(" "))
        return CliRunner().invoke(app, env=asked, prog_name="shaken").stdout.split()

    assert offered("shaken cal") == ["calibrate"]
    assert offered("shaken calibrate --max-") == ["--max-error", "--max-miss"]


@pytest.mark.parametrize(
    ("extra", "module", "words"),
    [
        ("hf", "transformers", ["hf:folder"]),
        ("onnx", "onnxruntime", ["model.onnx"]),
        ("ray", "ray", ["model", "--ray", "local"]),
    ],
)
def test_a_missing_extra_names_its_install(
    cli, monkeypatch, linear, digits_file, extra, module, words
):
    shutil.copytree(linear, "model")
    Path("model.onnx").touch()
    monkeypatch.setitem(sys.modules, module, None)
    refusal = cli("audit", words[0], digits_file, *words[1:], "--out", "run", status=2)
    command = shlex.split(refusal.partition("Run: ")[2])
    assert f"the extra '{extra}'" in refusal
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert any(word.startswith(f"{module}>=") for word in command) and "shaken" not in command[4]
