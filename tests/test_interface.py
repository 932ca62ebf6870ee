"""The command and the manual mirror the library, which leaves its process alone."""

import inspect
import random
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
import torch
import typer.main
from helpers import ROOT

import shaken
from shaken._cli.commands import app

COMMANDS = typer.main.get_command(app).commands
ONLY_OBJECTS = {
    "preprocess",
    "triage noise",
    "learn noise",
    "serve noise",
}  # which no command line can spell


@pytest.mark.parametrize("name", COMMANDS)
def test_every_keyword_has_its_flag_and_the_same_default(name):
    parameters = dict(inspect.signature(getattr(shaken, name)).parameters)
    if parameters.pop("model_options", None):
        parameters |= list(inspect.signature(shaken.Classifier).parameters.items())[1:]
    options = {option.name: option for option in COMMANDS[name].params}
    assert options.pop("as_json").opts == ["--json"]
    assert options.pop("verbose").opts == ["--verbose", "-v"]
    spellable = {key for key in parameters if not {key, f"{name} {key}"} & ONLY_OBJECTS}
    assert set(options) == spellable
    for key, option in options.items():
        if parameters[key].kind is inspect.Parameter.KEYWORD_ONLY:
            assert option.opts == ["--" + key.replace("_", "-")]
            if option.required:  # a command has nowhere else to put its result
                assert key == "out" or parameters[key].default is inspect.Parameter.empty
            else:
                assert str(option.default) == str(parameters[key].default), key


def test_the_reference_is_what_the_docstrings_say():
    generator = runpy.run_path(str(ROOT / "docs/reference.py"))
    page = generator["PAGE"].read_text("utf-8")
    assert page == generator["reference"](), "Run: python docs/reference.py"
    assert all(f"`{name}" in page for name in {*shaken.__all__, *shaken.stats.__all__} - {"stats"})
    assert "- `lapsed`: Whether" in page and "- `when_drifted(callback)`: " in page


def test_only_the_command_tunes_the_allocator(linear, digits_file):
    code = f"""
import contextlib, sys, shaken
from shaken._cli import main
from shaken._engine.allocator import allocator_is_tuned
shaken.predict({str(linear)!r}, {str(digits_file)!r}, limit=5)
assert not allocator_is_tuned()
sys.argv = ["shaken", "--help"]
with contextlib.suppress(SystemExit):
    main()
assert allocator_is_tuned()
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize("form", ["dataset", "stream", "loader"])
def test_another_thread_keeps_its_randomness_during_a_job(net, few, form):
    drawn = []

    def draw_elsewhere(*_):
        def draw():
            drawn.append((random.random(), np.random.random(), torch.rand((), dtype=float).item()))

        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(draw)

    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, row):
            draw_elsewhere()
            return few[0][row], few[1][row]

    def model(pixels):
        draw_elsewhere()
        return net(pixels)

    data = {
        "dataset": Slow,
        "stream": lambda: (Slow()[row] for row in range(20)),
        "loader": lambda: torch.utils.data.DataLoader(Slow(), 4, sampler=range(10)),
    }[form]
    for _ in range(2):
        shaken.audit(model, data(), noise="pixels:0.1", draws=1)
    assert [len(set(values)) for values in zip(*drawn, strict=True)] == [len(drawn)] * 3


@pytest.mark.parametrize("name", [*COMMANDS, "load", "Classifier"])
def test_every_parameter_is_documented_and_has_a_real_type(name):
    job = getattr(shaken, name)
    for parameter in inspect.signature(job).parameters.values():
        assert re.search(rf"\b{parameter.name}\b", job.__doc__), parameter.name
        assert parameter.annotation not in (object, Any, parameter.empty), parameter.name


def test_an_error_names_the_keyword_in_python_and_the_flag_in_a_command(cli, linear, digits_file):
    with pytest.raises(shaken.ShakenError, match=r"^`max_error` must lie"):
        shaken.calibrate(linear, digits_file, max_error=5)
    words = "calibrate", linear, digits_file, "--max-error", 5, "--out", "gate"
    assert "--max-error must lie" in cli(*words, status=2)
    message = shaken.ShakenError("'a --size.png' is odd. Pass --dtype fp32 or --no-mirror.")
    assert str(message) == "'a --size.png' is odd. Pass dtype='fp32' or mirror=False."
