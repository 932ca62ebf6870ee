"""The options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from shaken._options import MEANINGS


def option(text: str, metavar: str | None = None, panel: str | None = None, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


def _model(text: str, metavar: str) -> Any:
    return option(text, metavar, "Model")


def _data(text: str, metavar: str) -> Any:
    return option(text, metavar, "Data")


def _running(text: str, metavar: str | None = None, *names: str) -> Any:
    return option(text, metavar, "Running", *names)


MODELS = "A folder that train wrote, timm:NAME, hf:REPO, torchvision:NAME or file.py:factory."

Model = Annotated[str, Argument(help=MODELS, metavar="MODEL")]
Data = Annotated[
    str,
    Argument(
        help="A folder of images, a table of paths and labels, IDX, Parquet, .npz, "
        "CIFAR's batches, or mnist, fashion-mnist or cifar10.",
        metavar="DATA",
    ),
]
ScoreTable = Annotated[
    str,
    Argument(
        help="A CSV, Parquet or .npy table, COCO results, or - for standard input.",
        metavar="SCORES",
    ),
]
Gate = Annotated[Path, Argument(help="A folder that calibrate wrote.", metavar="GATE")]
Folder = Annotated[Path, option("A new or empty folder, or one with this job's saved work.", "DIR")]
CsvFile = Annotated[Path, option("A .csv or .parquet table, or - for standard output.", "FILE")]

Text = str | None
Weights = Annotated[
    Text, _model("Safetensors, a checkpoint, or a folder that train wrote.", "PATH[:KEY]")
]
Classes = Annotated[
    Text, _model("The outputs' names in order: a,b,c or a file, one a line.", "NAMES")
]
Size = Annotated[Text, _model("The input's side, or HEIGHTxWIDTH.", "PIXELS")]
Mean = Annotated[Text, _model("With --std: the normalisation of pixels from 0 to 1.", "R,G,B")]
Std = Annotated[Text, _model("With --mean.", "R,G,B")]
Resize = Annotated[Text, _model("Keep an image's proportions, or all of it.", "crop|squash")]
Outputs = Annotated[
    Text, _model("logits, probabilities or sigmoids, where the values don't tell.", "KIND")
]
Interpolation = Annotated[Text, _model("How to resize: bilinear, bicubic, nearest, ...", "NAME")]
ScoresFrom = Annotated[Text, _model("Which of the model's several arrays is the scores.", "NAME")]
ClassMap = Annotated[Text, _model("Your own classes: a table class,outputs.", "FILE")]

Labels = Annotated[Text, _data(MEANINGS["labels"], "folders|none|FILE")]
LabelColumn = Annotated[Text, _data(MEANINGS["label_column"], "NAME")]
Split = Annotated[Text, _data(MEANINGS["split"], "NAME|all")]
Glob = Annotated[
    list[str] | None,
    _data(MEANINGS["glob"], "PATTERN"),
]
Limit = Annotated[int | None, _data(MEANINGS["limit"], "N")]
Strict = Annotated[bool, option(MEANINGS["strict"], None, "Data", "--strict")]

Noise = Annotated[
    list[str] | None,
    option(
        "weights, weights-relative, pixels, views, views-mirrored or dropout; the corruptions "
        "blur, motion, jpeg, dark, bright, contrast, low-resolution or rotate; or camera for "
        "all of those. May repeat.",
        "NAME[:0.1,0.5]",
    ),
]
Sigma = Annotated[
    Text, option("For each noise that names none. By default found on a sample.", "0.1,0.5")
]
Draws = Annotated[int | None, option("Draws for each noise and σ. By default 10.", "N")]
Layers = Annotated[
    Text, option("Shake only head, backbone, each block in turn, or glob:PATTERN.", "WHICH")
]
MaxMiss = Annotated[
    list[str] | None,
    option("The most of a class that may pass as another. May repeat.", "CLASS=RATE"),
]
Group = Annotated[Text, option(MEANINGS["group"], "HOW")]
Sets = Annotated[
    float | None, option("List candidate classes that hold the true one this often.", "SHARE")
]
Confidence = Annotated[float, option(MEANINGS["confidence"], "SHARE")]

GateModel = Annotated[
    Text, option("The gate's model, if it is your own code or has moved.", "MODEL", None, "--model")
]
Decided = Annotated[
    list[Path],
    typer.Argument(
        help="Tables that triage wrote, oldest first, or the log of serve.",
        metavar="DECISIONS.csv...",
    ),
]
Reviews = Annotated[
    list[Path] | None,
    option("An export of the queue, or a table image,label. May repeat.", "REVIEWED.csv"),
]
Foreign = Annotated[
    Text, option("Images that must be refused, to fit the OOD detector and test it.", "DATA")
]
Host = Annotated[str, option("Any other address needs a token.", "ADDRESS")]
Port = Annotated[int | None, option("By default 8765, or else a free one.", "N")]

Seed = Annotated[int | None, _running(MEANINGS["seed"], "N")]
BatchSize = Annotated[int | None, _running(MEANINGS["batch_size"], "N")]
Device = Annotated[Text, _running(MEANINGS["device"], "NAME")]
Dtype = Annotated[str, _running(MEANINGS["dtype"], "fp32|bf16|int8|auto")]
Ray = Annotated[Text, _running(MEANINGS["ray"], "ADDRESS|local")]
Progress = Annotated[bool, _running(MEANINGS["progress"])]
AsJson = Annotated[bool, _running("Print one JSON document.", None, "--json")]
Verbose = Annotated[bool, _running("Print the report's tables too.", None, "--verbose", "-v")]


@dataclass
class OfModel:
    weights: Weights = None
    classes: Classes = None
    size: Size = None
    mean: Mean = None
    std: Std = None
    resize: Resize = None
    outputs: Outputs = None
    class_map: ClassMap = None
    interpolation: Interpolation = None
    scores_from: ScoresFrom = None


@dataclass
class OfData:
    labels: Labels = None
    label_column: LabelColumn = None
    split: Split = None
    glob: Glob = None
    limit: Limit = None
    strict: Strict = False
    seed: Seed = 0


@dataclass
class OfRun:
    batch_size: BatchSize = None
    device: Device = None
    dtype: Dtype = "auto"
    ray: Ray = None
    progress: Progress = True


@dataclass
class OfOutput:
    verbose: Verbose = False
    as_json: AsJson = False
