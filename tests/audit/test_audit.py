import json
import pickle
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from helpers import as_pixels

import shaken

QUICK = {"noise": ["weights-relative:0.3", "pixels:0.2,0.6"], "progress": False}


def test_the_linear_model_matches_the_papers_table_2(public_data, cli):
    cli("train", "linear", public_data / "mnist", "--out", "linear")
    asked = {"noise": ["weights", "pixels"], "sigma": [0.1, 0.5, 1, 10], "group": "none"}
    runs = [shaken.audit("linear", public_data / "mnist", seed=s, **asked) for s in range(5)]
    pi, psi = np.mean([[(r["pi"], r["psi"]["1"]) for r in run.results] for run in runs], 0).T
    assert pi == pytest.approx([0.021, 0.31, 0.588, 0.783, 0.024, 0.614, 0.741, 0.819], abs=0.08)
    assert psi == pytest.approx([1.551, 1.458, 1.072, 0.197, 1.351, 0.722, 0.412, 0.119], abs=0.15)


def test_resnet_18_is_accurate_and_breaks_gradually(public_data):
    found = shaken.audit(
        "timm:resnet18.a1_in1k",
        public_data / "imagenet-500",
        noise="weights-relative:0.03,0.15,1",
        draws=2,
        limit=60,
    )
    light, middle, heavy = (result["accuracy"] for result in found.results)
    assert found.clean_accuracy == pytest.approx(0.8, abs=0.12)
    assert light > 0.65 and light > middle + 0.03 and middle > heavy + 0.1 and heavy < 0.05


def test_the_command_writes_json_parquet_and_a_report(cli, linear, digits_file, tmp_path):
    words = "audit", linear, digits_file, "--out", "run", "--noise", "weights", "--sigma", "0.2"
    printed = cli(*words, "--noise", "pixels:0.5", "--limit", 90, "--json")
    assert printed["images"] == 90
    assert [(r["noise"], r["sigma"]) for r in printed["results"]] == [
        ("weights", 0.2),
        ("pixels", 0.5),
    ]
    assert list(printed["results"][0]["psi"]) == ["0.1", "0.5", "1", "2"]
    assert json.loads(json.dumps(shaken.load("run").to_dict())) == printed
    table = pq.read_table("run/images.parquet").to_pandas()
    assert table[table.noise == "pixels"].accuracy.mean() == pytest.approx(
        printed["results"][1]["accuracy"]
    )
    assert "EAC graph" in (tmp_path / "run/report.html").read_text("utf-8")


def test_no_noise_gives_no_entropy_and_no_loss(net, few):
    found = shaken.audit(
        net, few, noise=["weights", "weights-relative", "pixels", "views"], sigma=0
    )
    assert [(r["entropy"], r["pi"], r["correlation"]) for r in found.results] == [(0, 0, None)] * 4
    assert found.results[0]["psi"]["1"] == found.clean_accuracy


def test_certainty_is_the_probability_of_the_label(net, few):
    expected = net(as_pixels(few[0])).softmax(1)[np.arange(60), few[1]].detach()
    found = shaken.audit(net, few, noise="pixels:0").to_pandas()
    assert found.certainty.to_numpy() == pytest.approx(expected, abs=1e-5)


def test_the_default_ladder_runs_from_barely_felt_to_near_collapse(net, digits):
    results = shaken.audit(net, digits, limit=300).results
    for noise in ("weights-relative", "pixels"):
        flips = [result["flips"] for result in results if result["noise"] == noise]
        assert len(flips) == 5 and flips == sorted(flips)
        assert flips[0] < 0.1 and flips[-1] > 0.6


def test_without_labels_there_are_entropy_and_flips(net, few):
    bare, labelled = (shaken.audit(net, data, **QUICK).results[2] for data in (few[0], few))
    assert bare["pi"] is None and bare["psi"]["1"] is None
    assert (bare["entropy"], bare["flips"]) == (labelled["entropy"], labelled["flips"])


def test_each_block_is_ranked_by_fragility(net, few):
    blocks = shaken.audit(net, few, layers="each", sigma=1).to_dict()["fragility"]
    assert {"stem", "inner", "head"} <= {block["layers"].partition(".")[0] for block in blocks}
    assert [b["flips"] for b in blocks] == sorted((b["flips"] for b in blocks), reverse=True)


def test_outputs_that_are_not_finite_are_wrong_votes_for_no_class(net, few):
    zeros = few[0][few[1] == 0]
    with pytest.warns(shaken.ShakenWarning, match="NaN or infinite"):
        found = shaken.audit(net, (zeros, [0] * len(zeros)), noise="weights:1e20", draws=3)
    assert (found.votes == -1).all()
    assert found.results[0]["accuracy"] == 0
    assert found.results[0]["invalid_votes"] == 3 * len(zeros)


def test_collapse_onto_a_fallback_class_is_reported(net, few):
    class Blank(shaken.PixelNoise):
        def shake(self, pixels, normal, sigma):
            return pixels * (1 - sigma)

    with pytest.warns(shaken.ShakenWarning, match="collapse"):
        result = shaken.audit(net, few, noise=Blank(), sigma=1).results[0]
    assert result["fallback_classes"] == [str(net(torch.zeros(1, 1, 8, 8)).argmax().item())]


def test_like_repeats_the_draws_and_compare_pairs_them(net, linear, digits, tmp_path):
    first = shaken.audit(net, digits, limit=200, seed=3, draws=6, **QUICK).save(tmp_path / "a")
    again = shaken.audit(net, digits, like=tmp_path / "a")
    assert np.array_equal(again.votes, first.votes)
    assert shaken.compare(first, again).to_dict()["results"][0]["intervals"]["pi"] == [0, 0]
    other = shaken.audit(linear, digits, like=first)
    difference = shaken.compare(first, other).to_dict()["results"][2]
    assert difference["pi"] == pytest.approx(other.results[2]["pi"] - first.results[2]["pi"])
    assert difference["intervals"]["pi"][0] < difference["pi"] < difference["intervals"]["pi"][1]
    with pytest.raises(shaken.ShakenError, match="6 and 7 draws"):
        shaken.compare(first, shaken.audit(net, digits, like=first, draws=7))


@pytest.mark.parametrize(("criterion", "status"), [("pi>0.05", 3), ("pi > 0.99", 0)])
def test_fail_if_sets_the_exit_status(cli, linear, digits_file, criterion, status):
    words = "audit", linear, digits_file, "--out", "run", "--noise", "pixels:1", "--limit", 50
    printed = cli(*words, "--fail-if", criterion, "--json", status=status)
    assert len(printed["failures"]) == (status == 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sigma -0.1", "σ must be 0 or more"),
        ("--sigma nan", "finite numbers"),
        ("--draws 0", "--draws must be"),
        ("--layers glob:nothing*", "matches no layer"),
        ("--noise fog", "no noise 'fog'"),
        ("--noise camera:2", "its own strengths"),
        ("--noise jpeg:20", "at most 1 for jpeg"),
        ("--fail-if accuracy_drop>0.1", "Pass --baseline"),
        ("--within 2", "between 0 and 1"),
        ("--noise pixels --layers head", "--layers applies"),
        ("--fail-if pi", "--fail-if takes"),
        ("--device toaster", "can't be used"),
        ("--split test", "no splits"),
    ],
)
def test_bad_options_get_one_message(cli, linear, digits_file, tmp_path, options, message):
    assert message in cli("audit", linear, digits_file, "--out", "run", *options.split(), status=2)
    assert not (tmp_path / "run").exists()


def test_a_folder_that_holds_something_else_is_left_alone(cli, linear, digits_file, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "other files" in cli("audit", linear, digits_file, "--out", tmp_path, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    assert "kind 'model'" in cli("audit", linear, digits_file, "--out", linear, status=2)


def test_chance_accuracy_draws_a_warning(net, digits):
    with pytest.warns(shaken.ShakenWarning, match="at chance"):
        shaken.audit(net, (digits[0], np.random.default_rng(0).permutation(digits[1])), **QUICK)


def test_progress_names_the_expected_time_and_can_be_switched_off(net, few, capsys):
    shaken.audit(net, few, noise="pixels:0.2")
    out, err = capsys.readouterr()
    assert not out and re.search(r"660 passes on .*about \d+ s", err)
    shaken.audit(net, few, **QUICK)
    assert capsys.readouterr() == ("", "")


def test_results_show_in_a_terminal_and_a_notebook(net, few):
    found = shaken.audit(net, few, **QUICK)
    assert f"{found.results[0]['pi']:.3f} ±" in repr(found)
    assert found._repr_html_().startswith("<iframe")
    assert found.figures()["against sigma"].axes[0].get_ylabel().startswith("PI")


def test_results_have_attributes_and_stay_dictionaries(net, few):
    found = shaken.audit(net, few, **QUICK)
    result = pickle.loads(pickle.dumps(found.results[1]))
    assert (result.noise, result.sigma) == ("pixels", 0.2)
    assert result.accuracy == result["accuracy"] == np.mean(found.votes[1] == few[1][:, None])
    assert list(result.intervals.pi) == result["intervals"]["pi"]
    assert result.classes[0].name == result["classes"][0]["class"] == "0"
    assert json.loads(json.dumps(found.results)) == found.to_dict()["results"]
