"""The demo, the manual's examples, the studies and the benchmarks keep working."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, as_pixels

import shaken

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    return shaken.demo(out=tmp_path_factory.mktemp("demo"), progress=False).report.parent


def test_the_demo_tells_its_story_also_where_the_released_one_has_been(cli, undrawn):
    old = Path("shaken-demo")
    shutil.copytree(ROOT / "tests/stored/format-1/gate-views", old / "gate")
    manifest = {"format": 1, "kind": "demo", "finished": True, "identity": {}}
    (old / "shaken.json").write_text(json.dumps(manifest))
    found = cli("demo", "--json")
    assert found["audit"]["clean_accuracy"] > 0.9 and found["gate"]["certified"]
    assert found["triage"]["coverage"] > 0.7 and found["check"]["failures"]
    assert found["triage"]["error"] < 1 - found["triage"]["accuracy"]
    assert found["label"]["f1"] > found["label"]["baselines"]["all_classes"]["f1"] + 0.1
    assert Path(found["report"]).read_text("utf-8").count("<article>") == 4
    assert shaken.load(old / "files/steps/gate").coverage == found["gate"]["coverage"]

    lines = cli("demo").splitlines()
    assert len(lines) <= 20 and "turned away 2 of 2 photographs" in " ".join(lines)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(cli, page, demo_folder, undrawn):
    """In the demo's folder. A line's comment says if its exit status is 3."""
    shutil.copytree(demo_folder, ".", dirs_exist_ok=True)
    names = {}
    for language, code in examples(page):
        if language == "python":
            exec(code, names)
        for line in code.splitlines():
            if line.startswith("printf "):  # writes a small input
                subprocess.run(line, shell=True, check=True)
            if line.startswith("shaken "):
                words = shlex.split(line, comments=True)[1:]
                printed = cli(*words, status=3 if "# exits with 3" in line else 0)
                assert {"--json", "--verbose"} & set(words) or printed.count("\n") <= 20, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_example_with_an_own_noise(capsys):
    runpy.run_path(str(ROOT / "examples/own_model_and_noise.py"), run_name="__main__")
    assert re.search(r"brightness +0\.5 ", capsys.readouterr().out)


QUICK_STUDIES = ("contract", "paper_tables", "real_data", "release_check", "threshold_test")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=() if path.stem in QUICK_STUDIES else pytest.mark.slow)
        for path in sorted(ROOT.glob("studies/*.py"))
        if path.stem not in ("common", "replay", "architectures")  # tests/export covers the last
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_studies_run_at_a_tiny_size(public_data, tmp_path_factory, monkeypatch, undrawn, name):
    out = tmp_path_factory.getbasetemp() / "studies"  # shared, so that each model is trained once
    monkeypatch.syspath_prepend(ROOT / "studies")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setattr(sys, "argv", ["", "--size", "tiny", "--out", str(out)])
    runpy.run_path(str(ROOT / f"studies/{name}.py"), run_name="__main__")
    assert re.search(r"\| -?\d\.\d+", (out / f"tiny/{name}.md").read_text("utf-8"))


def test_the_benchmarks_plain_loop_does_the_same_job(linear, few):
    module = shaken.Classifier(linear).module
    torch.manual_seed(0)
    for noise in ("weights", "pixels"):
        loop = runpy.run_path(str(ROOT / "benchmarks/loops.py"))["plain_votes"]
        votes = loop(module, as_pixels(few[0]), noise, 0.5, 200, list(module.parameters()))
        ours = shaken.audit(linear, few, noise=noise, sigma=0.5, draws=200).results[0]
        assert (votes.numpy() == few[1][:, None]).mean() == pytest.approx(
            ours["accuracy"], abs=0.04
        )
