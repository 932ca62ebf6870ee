"""What the releases are pinned on: generated images, a small network, jobs and the interface.

Each `tests/stored/*/pinned/make.py` ran these under its release. Keep their results.
"""

import inspect
from pathlib import Path

import numpy as np
import pytest
import typer.main
from PIL import Image
from torch import nn

import shaken
from shaken._cli.commands import app

CLASSES = ["ring", "bar", "cross", "dot"]
GATES = {
    "weights": {"score": "probability:weights:0.02", "draws": 4},
    "weights-relative-head": {"score": "margin:weights-relative:0.3", "draws": 4, "layers": "head"},
    "pixels": {"score": "entropy:pixels:0.05", "draws": 6},
    "views": {"score": "fusion:views:0.2", "draws": 4, "passes": 5},
    "early-stopping": {"score": "fusion:views-mirrored:0.2"},
    "free": {"score": "free-fusion"},
}
AUDIT = {
    "noise": ["weights:0.02", "weights-relative:0.2", "pixels:0.1", "views:0.3", "views-mirrored"],
    "draws": 3,
}
POSSIBLE = {"accuracy": (0, 1), "flips": (0, 1), "entropy": (0, np.log(3)), "correlation": (-1, 1)}
POSSIBLE |= {f"psi.{weight}": (-weight, 1 + weight) for weight in (0.1, 0.5, 1, 2)}


def shapes(count, seed):
    """Faint, noisy 12 × 12 colour pictures of four shapes, and their class names."""
    random, labels = np.random.RandomState(seed), np.arange(count) % 4
    down, across = (
        np.mgrid[:12, :12][axis] - random.uniform(4, 7, (count, 1, 1)) for axis in (0, 1)
    )
    distance = np.hypot(down, across)
    masks = [
        abs(distance - 3.5) < 0.8,
        abs(down) < 1.2,
        (abs(down) < 0.7) | (abs(across) < 0.7),
        distance < 2.5,
    ]
    shape = np.choose(labels[:, None, None], masks)[..., None]
    colour = random.uniform(15, 75, (count, 1, 1, 3))
    images = random.randint(30, 170, (count, 12, 12, 3)) + shape * colour
    return images.astype(np.uint8), np.array(CLASSES)[labels]


def network():
    def block(before, after):
        return nn.Sequential(
            nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()
        )

    return nn.Sequential(
        block(3, 8),
        nn.MaxPool2d(2),
        block(8, 16),
        block(16, 16),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 4),
    )


def foreign(count, seed):
    return np.random.RandomState(seed).randint(0, 256, (count, 12, 12, 3)).astype(np.uint8)


def images_seen(model):
    """A list that gets the size of each batch that the model is given."""
    sizes = []
    model.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def columns(result):
    """Its table, or about 30 rows of a long one."""
    table = result.to_arrow().to_pydict()
    return {name: cells[:: max(len(cells) // 30, 1)] for name, cells in table.items()}


def _calibrate(model, out):
    asked = {"max_error": 0.1, "fit_share": 0.5, "answer": "best", "draws": 3}
    return shaken.calibrate(model, shapes(540, 1), out=out, progress=False, **asked)


# The jobs whose interrupted work format 2's samples hold, by its name. Each spans two blocks.
UNFINISHED = {
    "gate-trying": _calibrate,
    "gate-shaking": _calibrate,
    "gate-certifying": _calibrate,
    "audit": lambda model, out: shaken.audit(
        model, shapes(270, 2), out=out, noise=["weights:0.02", "motion:3"], draws=2, progress=False
    ),
    "decisions.csv": lambda model, out: shaken.triage(
        "gate-foreign", shapes(270, 2)[0], out=out, model=model, progress=False
    ),
    "scores.csv": lambda model, out: shaken.predict(
        model, shapes(270, 2)[0], out=out, views=3, progress=False
    ),
    "suspects.csv": lambda model, out: shaken.suspects(
        model, shapes(270, 2), out=out, progress=False
    ),
}


def assert_holds(found, expected, where="result"):
    """All that was there is still there. More may have been added."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for at, value in enumerate(expected):
            assert_holds(found[at], value, f"{where}[{at}]")
    elif isinstance(expected, float):
        figure = where.partition(".intervals.")[2].partition("[")[0]
        if figure in POSSIBLE:  # the release's intervals could go past these
            low, high = POSSIBLE[figure]
            ends = (low - high, high - low) if "compare" in where else (low, high)
            expected = np.clip(expected, *ends)
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-4), where
    else:
        assert found == expected, where


def parameters(function):
    return [
        [
            each.name,
            each.kind.name,
            "required" if each.default is each.empty else repr(each.default),
        ]
        for each in inspect.signature(function).parameters.values()
        if not each.name.startswith("_")
    ]


def interface():
    """Each public name's parameters and members, and each command's arguments and flags."""
    signatures, members = {}, {}
    for name in shaken.__all__:
        thing = getattr(shaken, name)
        if inspect.isfunction(thing) or name in ("Classifier", "Decision", "Window"):
            signatures[name] = parameters(thing)
        if inspect.isclass(thing) and not issubclass(thing, Exception):
            fields = getattr(thing, "__dataclass_fields__", ())
            members[name] = sorted(key for key in {*dir(thing), *fields} if key[0] != "_")
            for member in members[name]:
                if inspect.isfunction(getattr(thing, member, None)):
                    signatures[f"{name}.{member}"] = parameters(getattr(thing, member))
    flags = {
        name: [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
        for name, command in typer.main.get_command(app).commands.items()
    }
    return {"names": shaken.__all__, "signatures": signatures, "members": members, "flags": flags}


def in_parts(folder, parts):
    """Writes two pictures of each part into class folders, and gives their labels by name."""
    (images, labels), written = shapes(400, 11), {}
    order = np.argsort(labels, kind="stable").reshape(-1, 2)
    for part in parts:
        for row in order[part * 7 % len(order)]:
            path = Path(folder, labels[row], f"part-{part}_{row}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[row]).save(path)
            written[path.relative_to(folder).as_posix()] = str(labels[row])
    return written
