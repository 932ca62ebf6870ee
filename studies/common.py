"""What all studies share: their options, their models and their output."""

import argparse
import gzip
import io
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import timm
import torch
from PIL import Image

import shaken
from shaken._data.open import DataOptions

SIZES = ("tiny", "small", "full")
VIT = "hf:google/vit-base-patch16-224"
RESNET18 = "timm:resnet18.a1_in1k"
BACKBONES = {
    "convnext-tiny": "timm:convnext_tiny.fb_in22k_ft_in1k",
    "convnext-tiny-1k": "timm:convnext_tiny.fb_in1k",
    "convnext-base": "timm:convnext_base.fb_in22k_ft_in1k",
    "vit": VIT,
}


@dataclass
class Study:
    name: str
    size: str
    data: Path
    root: Path
    only: list[str] | None

    def wants(self, part):
        return self.only is None or part in self.only

    def pick(self, tiny, small, full):
        return (tiny, small, full)[SIZES.index(self.size)]

    def work(self, name):
        """A place for a step's result. A step that finds its work there goes on from it."""
        return self.root / "work" / name

    def finished(self, name):
        """A step's result, or None. Opening an audit needs neither its model nor a GPU."""
        try:
            return shaken.load(self.work(name))
        except shaken.ShakenError:
            return None

    def pretrained(self, name):
        """A tiny run only checks the script, so a fresh little network stands in."""
        if self.size != "tiny":
            return name
        torch.manual_seed(0)
        network = timm.create_model("test_resnet", num_classes=1000)
        return shaken.Classifier(network, size=32, classes=timm.data.ImageNetInfo().label_names())

    def cct(self):
        """CCT-2 on CIFAR-10, with the model of each epoch."""
        return shaken.train(
            "cct-2",
            self.data / "cifar10",
            out=self.work("cct-2"),
            epochs=self.pick(3, 10, 10),
            limit=self.pick(200, None, None),
            keep_checkpoints=True,
        )

    def fine_tuned(self):
        """ResNet-18 on the first 5,000 of CIFAR-10's training images, at 64 pixels."""
        table = pq.read_table(next((self.data / "cifar10").glob("train*")))
        rows = table.slice(0, self.pick(64, 5000, 5000)).to_pydict()
        images = [np.asarray(Image.open(io.BytesIO(cell["bytes"]))) for cell in rows["img"]]
        return shaken.train(
            self.pretrained(RESNET18),
            (np.stack(images), rows["label"]),
            out=self.work("resnet-18-cifar10"),
            recipe="paper",
            epochs=self.pick(1, 5, 5),
            size=64,
            resize="squash",
        )

    def in_file_order(self, pattern, count):
        """The images of a Parquet file, and their classes' names."""
        table = pq.read_table(next(self.data.glob(pattern))).slice(0, count)
        names = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]["label"]
        files = [io.BytesIO(cell["bytes"]) for cell in table["image"].to_pylist()]
        images = np.stack([np.asarray(Image.open(file)) for file in files])
        return images, np.array(names["names"])[np.asarray(table["label"])]

    def blood(self):
        """ResNet-18, tuned at 64 pixels on the first 2,000 cells; and the cells after those."""
        trained, count = self.pick((100, 260), (2000, 8000), (2000, None))
        images, labels = self.in_file_order("blood/*.parquet", count)
        model = self.finished("blood") or shaken.train(
            self.pretrained(RESNET18),
            (images[:trained], labels[:trained]),
            out=self.work("blood"),
            size=64,
            epochs=self.pick(1, None, None),
        )
        known = np.flatnonzero(np.isin(labels, model.classes))
        return model, images[known[known >= trained]], labels[known[known >= trained]]

    def plankton(self):
        """ResNet-18, tuned at 64 pixels on the first 5,000 images; and the others."""
        trained, count = self.pick((100, 200), (5000, None), (5000, None))
        images = DataOptions(limit=count).open(self.data / "plankton")
        training, others = map(images.take, np.split(np.arange(len(images)), [trained]))
        model = self.finished("plankton") or shaken.train(
            self.pretrained(RESNET18),
            training,
            out=self.work("plankton"),
            size=64,
            resize="squash",
            epochs=self.pick(1, None, None),
        )
        return model, others

    def signs(self):
        """CCT-2, trained on half the tracks of 30 frames; and the other tracks of its classes."""
        images, labels = self.in_file_order("signs/train*", self.pick(1500, None, None))
        tracks = len(labels) // 30
        trained = (np.random.default_rng(0).permutation(tracks) < tracks // 2).repeat(30)
        model = self.finished("signs") or shaken.train(
            self.pick("linear", "cct-2", "cct-2"),
            (images[trained], labels[trained]),
            out=self.work("signs"),
            epochs=self.pick(1, 8, 8),
            mirror=False,
        )
        others = ~trained & np.isin(labels, model.classes)
        return model, images[others], labels[others]

    def linear(self):
        return shaken.train(
            "linear",
            self.data / "mnist",
            out=self.work("linear"),
            epochs=self.pick(2, 10, 10),
            limit=self.pick(2000, None, None),
        )

    def with_new_head(self, backbone, name=None, **changes):
        """Frozen, with a head trained on MNIST by the first paper's recipe."""
        name = name or backbone
        options = {"limit": self.pick(32, 10_000, None), "epochs": self.pick(1, 10, 10)}
        options["dtype"] = self.pick("auto", "auto", "bf16")
        if "preprocess" not in changes:  # the paper resizes the digits, and speaks of no crop
            options |= {"resize": "squash", "interpolation": "bilinear"}
        return self.finished(name) or shaken.train(
            self.pretrained(BACKBONES[backbone]),
            self.data / "mnist",
            out=self.work(name),
            head_only=True,
            split="train",
            **options | changes,
        )

    def audit_on_mnist(self, name, make_model, **options):
        """`make_model` is called only if the audit is yet to be done."""
        defaults = {"draws": self.pick(2, 10, 10), "dtype": self.pick("auto", "auto", "bf16")}
        return self.finished(name) or shaken.audit(
            make_model(), self.data / "mnist", out=self.work(name), **defaults | options
        )

    def pictures(self, name, count):
        """A seeded sample of a test set as PIL images, to be changed, and their labels."""
        folder = self.data / name
        if name == "mnist":
            images, labels = (
                np.frombuffer(
                    gzip.decompress(next(folder.glob(f"t10k-{kind}*")).read_bytes()), "u1"
                )
                for kind in ("images", "labels")
            )
            items, labels, read = images[16:].reshape(-1, 28, 28), labels[8:], Image.fromarray
        elif name == "cifar10":
            table = pq.read_table(next(folder.glob("test*"))).to_pydict()
            items, labels = [io.BytesIO(cell["bytes"]) for cell in table["img"]], table["label"]
            read = Image.open
        else:
            items, read = sorted(folder.glob("*/*")), Image.open
            wordnet = timm.data.ImageNetInfo().label_names()
            labels = [wordnet.index(path.parent.name) for path in items]
        rows = np.random.default_rng(0).permutation(len(labels))[:count]
        return [read(items[row]).copy() for row in rows], np.array(labels, int)[rows]

    def table(self, title, header, rows):
        lines = [header, ["---"] * len(header), *([cell(value) for value in row] for row in rows)]
        text = f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
        print(text, flush=True)
        with (self.root / f"{self.name}.md").open("a", encoding="utf-8") as file:
            file.write(text + "\n")

    def figure(self, name, figure):
        figure.savefig(self.root / f"{self.name}-{name}.png", dpi=110)


def start(script, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--size", choices=SIZES, default="small", help="small suits two cores")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("SHAKEN_DATA"),
        required="SHAKEN_DATA" not in os.environ,
        help="the folder that holds mnist, cifar10 and the other data sets",
    )
    parser.add_argument("--only", nargs="+", metavar="PART", help="run just these parts")
    parser.add_argument("--out", type=Path, default=Path("runs/studies"))
    given = parser.parse_args()
    study = Study(Path(script).stem, given.size, given.data, given.out / given.size, given.only)
    study.root.mkdir(parents=True, exist_ok=True)
    if not given.only:
        (study.root / f"{study.name}.md").write_text("")
    warnings.simplefilter("ignore", shaken.ShakenWarning)  # collapse is what they look for
    shaken.tune_allocator()
    return study


def cell(value):
    if value is None:
        return "–"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def spread(value, interval, digits=3):
    if value is None or interval is None:
        return cell(value)
    return f"{value:.{digits}f} ±{(interval[1] - interval[0]) / 2:.{digits}f}"


def figure_of(result, name):
    """An audit's figure with its interval. "psi" is PSI(1)."""
    if name == "psi":
        return spread(result["psi"]["1"], result["intervals"]["psi"]["1"])
    return spread(result[name], result["intervals"][name])


def bootstrap(statistic, count, digits=3, repeats=300):
    """`statistic` of an array of row numbers, with a 95% interval."""
    samples = np.random.default_rng(0).integers(count, size=(repeats, count))
    values = [statistic(rows) for rows in samples]
    return spread(statistic(np.arange(count)), np.nanpercentile(values, [2.5, 97.5]), digits)
