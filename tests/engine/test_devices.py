"""Every job and every kind of model under default options, on a machine with a simulated GPU."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from pinned import CLASSES, shapes
from simulated_cuda import CUDA, is_on_gpu, simulated_cuda
from sklearn.linear_model import LogisticRegression
from torch import nn

import shaken

pytestmark = pytest.mark.usefixtures("cli", "undrawn")
FEW, MANY, QUIET = shapes(12, 1), shapes(200, 2), {"progress": False}


@pytest.fixture
def gpu(monkeypatch):
    with simulated_cuda(monkeypatch):
        yield


@pytest.fixture
def module(shapes_model):
    return copy.deepcopy(shapes_model.module).eval()


def test_the_stand_in_keeps_cudas_rules(gpu):
    there = torch.ones(3, device="cuda")
    assert (there * 2)[1:].device == CUDA and there.cpu().is_cpu
    with pytest.raises(RuntimeError):
        there + torch.ones(3)
    with pytest.raises(TypeError):
        there.numpy()


class WithTensors(nn.Module):
    def __init__(self, inner, where):
        super().__init__()
        self.inner, self.where = inner, where
        self.attribute, self.listed = torch.ones(3, 1, 1), [torch.ones(3, 1, 1)]

    def forward(self, pixels):
        if self.where == "attribute":
            return self.inner(pixels * self.attribute)
        return self.inner(
            pixels * (self.listed[0] if self.where == "list" else torch.ones(3, 1, 1))
        )


def as_onnx(module):
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(module, (torch.rand(2, 3, 12, 12),), "model.onnx", dynamo=False, **axes)
    return "model.onnx"


def fitted(module):
    rows = MANY[0].transpose(0, 3, 1, 2).reshape(200, -1) / 255
    return LogisticRegression(max_iter=1000).fit(rows, np.arange(200) % 4)


# These are made before the GPU appears, and the others on it.
ON_THE_CPU = {
    "module": lambda module: module,
    "tensor attribute": lambda module: WithTensors(module, "attribute"),
    "tensor in a list": lambda module: WithTensors(module, "list"),
    "tensor made in forward": lambda module: WithTensors(module, "forward"),
    "dynamically quantised": lambda module: torch.ao.quantization.quantize_dynamic(module),
    "function": lambda module: lambda pixels: module(pixels),
    "onnx": as_onnx,
    "scikit-learn": fitted,
}
ON_THE_GPU = {
    "module on the GPU": lambda module: module,
    "function on the GPU": lambda module: lambda pixels: module(pixels),
    "function that moves": lambda module: lambda pixels: module(pixels.cuda()),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", [*ON_THE_CPU, *ON_THE_GPU])
def test_every_kind_of_model_answers_as_on_the_cpu(kind, module, monkeypatch):
    def jobs(model):
        named = shaken.Classifier(model, classes=sorted(CLASSES))
        audit = shaken.audit(named, FEW, noise=["pixels:0.1", "views:0.2"], draws=2, **QUIET)
        gate = shaken.calibrate(named, MANY, max_error=0.5, **QUIET)
        return audit.to_arrow()["entropy"].to_pylist(), gate(FEW[0]).p_correct

    model = (ON_THE_CPU | ON_THE_GPU | {"function that moves": lambda module: module})[kind](module)
    entropy, p_correct = jobs(model)
    with simulated_cuda(monkeypatch):
        found = jobs(ON_THE_GPU[kind](module.to("cuda")) if kind in ON_THE_GPU else model)
    assert found[0] == pytest.approx(entropy) and found[1] == pytest.approx(p_correct, abs=0.02)


def wide():
    """Large enough for --dtype auto to take bf16."""
    layers = nn.Conv2d(3, 96, 3, padding=1), nn.ReLU(), nn.Conv2d(96, 96, 3, padding=1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 4))


def audit(model, **options):
    return shaken.audit(model, FEW, draws=2, classes=sorted(CLASSES), **QUIET, **options)


def gate(model, **options):
    return shaken.calibrate(model, MANY, max_error=0.5, classes=sorted(CLASSES), **QUIET, **options)


def learn(model):
    old, (images, labels) = gate(model), shapes(160, 3)
    decisions = shaken.triage(old, images, spot_check=1, **QUIET)
    return shaken.learn(old, decisions, labels=dict(enumerate(labels)), out="new", **QUIET)


def annotate(model):
    images, labels = shapes(220, 3)
    answers = {str(at): label for at, label in enumerate(labels)}
    model = shaken.Classifier(model, classes=sorted(CLASSES))
    return shaken.annotate(images, model=model, max_error=0.4, answers=answers, out="pool", **QUIET)


JOBS = {
    "audit": audit,
    "corruptions and dropout": lambda model: audit(
        model, noise=["camera", "dropout:0.2", "views:0.2"]
    ),
    "head": lambda model: audit(model, layers="head", sigma=0.1),
    "stacked": lambda _: audit(nn.Sequential(nn.Flatten(), nn.Linear(432, 4)), noise="weights:0.1"),
    "auto precision": lambda _: audit(
        wide(), outputs="logits", noise=["pixels:0.3", "blur:1", "views:0.4", "weights:0.3"]
    ),
    "windows": lambda model: [
        shaken.predict(model, FEW[0][:3], views=v, **QUIET) for v in (6, "auto")
    ],
    "suspects": lambda model: shaken.suspects(model, FEW, classes=sorted(CLASSES), **QUIET),
    "triage": lambda model: shaken.triage(
        gate(model, answer="best", sets=0.9), FEW, report="q.html", **QUIET
    ),
    "noisy gate": lambda model: gate(model, noise="views:0.2", draws=2)(FEW[0][0]),
    "int8": lambda model: gate(model, dtype="int8")(FEW[0]),
    "export": lambda model: shaken.export(gate(model), out="gate.onnx"),
    "train": lambda model: shaken.train(model, FEW, out="model", epochs=1, **QUIET),
    "train a head": lambda model: shaken.train(model, FEW, out="model", head_only=True, **QUIET),
    "train on the CPU": lambda model: shaken.train(
        WithTensors(model, "list"), FEW, out="model", epochs=1, **QUIET
    ),
    "learn": learn,
    "annotate": annotate,
}


@pytest.mark.parametrize("job", JOBS)
def test_every_job_runs(job, module, gpu, monkeypatch):
    monkeypatch.setattr("shaken._train.learners._OF_A_GPU", 1e7)
    places = []
    hook = nn.modules.module.register_module_forward_pre_hook(
        lambda _, inputs: places.append(is_on_gpu(inputs[0]))
    )
    with hook:
        JOBS[job](module)
    assert any(places) and not any(map(is_on_gpu, module.parameters()))


SWITCHES = """
import pytest, torch
from shaken._models.modules import whole_fp32
backends = torch.backends
parts = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul

def state():
    found = [part.fp32_precision for part in parts]
    for read in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found

for setting in [
    "",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest'); backends.cudnn.allow_tf32 = False",
    "backends.cudnn.conv.fp32_precision = 'tf32'",
    "backends.cudnn.allow_tf32 = True; backends.fp32_precision = 'tf32'",
]:
    exec(setting)
    before = state()
    with pytest.raises(ZeroDivisionError), whole_fp32(torch.device("cuda")):
        with whole_fp32(torch.device("cuda")):
            pass
        assert "tf32" not in state(), setting
        if "mixed" not in before:  # or it raises without us too
            with backends.cudnn.flags(enabled=False):
                pass
        1 / 0
    assert state() == before, setting
"""


def test_tf32_is_off_during_a_pass_and_the_users_setting_comes_back():
    subprocess.run([sys.executable, "-c", SWITCHES], check=True)  # torch can't reset its switches
