"""A policy is a function of evidence, whether that is stored or comes from a runtime."""

import io
import subprocess
import sys
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from helpers import ROOT, colour_reader
from PIL import Image
from pinned import shapes

import shaken
from shaken._gate.fitting.fit import fit_policy
from shaken._gate.fitting.search import Search
from shaken._gate.passes.reducers import add_evidence, read_evidence
from shaken._gate.policy.evidence import CleanPass, Evidence, LabelledEvidence

DRAWS = 7


@dataclass
class NoisyLogits:
    """A runtime without a model. It counts each image's passes."""

    labels: np.ndarray
    independent = False
    matmul = staticmethod(np.matmul)
    passes: np.ndarray = field(init=False)

    def __post_init__(self):
        random, count = np.random.default_rng(len(self.labels)), len(self.labels)
        self.features = 2.5 * np.eye(4)[self.labels] + random.normal(size=(count, 4))
        self.logits = self.features[:, None] + random.normal(size=(count, 1 + DRAWS, 4))
        self.passes = np.zeros(count, int)

    def clean(self, features, layers):
        self.passes += 1
        hashes = np.arange(len(self.labels))
        return CleanPass(hashes, self.logits[:, 0], self.features if features else None, ())

    def shaken(self, draws, rows):
        for draw in draws:
            self.passes[rows] += 1
            yield draw, self.logits[rows, 1 + draw]


def whole_evidence(runtime):
    evidence = Evidence.begun(runtime.clean(True, None), False, DRAWS, 4)
    list(evidence.complete(DRAWS, np.arange(len(evidence)), runtime))
    return evidence


@pytest.fixture(scope="module")
def policy():
    labels = np.arange(1500) % 4
    evidence = whole_evidence(NoisyLogits(labels))
    observed = LabelledEvidence(evidence, labels, 4, {"views": range(DRAWS)})
    return fit_policy(observed, np.arange(1500) % 5, Search("pooled-refit", answer="best")).policy


def test_stored_evidence_and_a_runtime_give_the_same_and_no_pass_is_wasted(policy):
    labels = np.arange(600) % 4
    stored, runtime = policy(whole_evidence(NoisyLogits(labels))), NoisyLogits(labels)
    live = policy(policy.begin(runtime), runtime)
    assert np.array_equal(live.log_odds, stored.log_odds)
    assert np.array_equal(live.answers, stored.answers)
    assert np.array_equal(runtime.passes, stored.passes) and set(stored.passes) == {1, 2, 4, 8}


def test_a_policy_goes_on_from_any_step_that_was_saved(policy):
    labels, names = np.arange(200) % 4, [f"view {at}" for at in range(DRAWS)]
    expected = policy(whole_evidence(NoisyLogits(labels)))
    for last_step in range(DRAWS):
        runtime, saved = NoisyLogits(labels), {"hashes": np.arange(200)}
        evidence = policy.begin(runtime)
        for _ in zip(range(last_step), policy.steps(evidence, runtime), strict=False):
            pass
        add_evidence(saved, evidence, names)
        assert np.array_equal(
            policy(read_evidence(saved, names), runtime).log_odds, expected.log_odds
        )
        assert np.array_equal(runtime.passes, expected.passes)


def test_a_pass_that_never_ran_is_not_read(policy):
    runtime = NoisyLogits(np.arange(200) % 4)
    evidence = policy.begin(runtime)
    policy(evidence, runtime)
    every_draw = replace(policy, stages=policy.stages[-1:])
    with pytest.raises(ValueError, match="lacks"):
        every_draw(evidence)


def test_a_stored_gate_is_certified_again_without_torch():
    code = f"""
import sys, shaken
from shaken._gate.gate import live_gate
gate = shaken.recalibrate({str(ROOT / "tests/stored/format-2/gate-fitted")!r}, max_error=0.2)
assert live_gate(gate).stored.policy.neighbours and gate.certified
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("passes", [1, 1.5, 2])
@pytest.mark.parametrize("score", ["pooled", None])
def test_few_labels_keep_the_budget_of_passes(shapes_model, score, passes):
    gate = shaken.calibrate(shapes_model, shapes(200, 3), max_error=0.1, score=score, passes=passes)
    assert gate(shapes(20, 4)[0]).passes.max() == gate.to_dict()["passes_per_image"] <= passes


def test_a_large_jpeg_gets_one_answer_in_any_form(tmp_path):
    random, files = np.random.default_rng(0), []
    for _ in range(12):
        Image.fromarray(random.integers(256, size=(192, 256, 3), dtype=np.uint8)).save(
            file := io.BytesIO(), "JPEG"
        )
        files.append(file.getvalue())
    model = shaken.Classifier(colour_reader(3000), size=8)
    gate = shaken.calibrate(model, (files, np.arange(12) % 3), max_error=0.5, passes=1)
    (path := tmp_path / "large.jpg").write_bytes(files[0])
    forms = [path, files[0], Image.open(path), np.asarray(Image.open(path))]
    assert len({gate(form)[0].p_correct for form in forms}) == 1


def test_a_decision_compares_by_all_its_fields(shapes_gate):
    decision = shapes_gate(shapes(1, 4)[0], spot_check=0)[0]
    assert decision._asdict().keys() >= {"reason", "spot_check", "candidates"}
    assert decision != decision._replace(reason="drift")
