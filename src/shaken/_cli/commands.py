"""The commands. Each option is a keyword of the function of the same name."""

import inspect
from collections.abc import Callable, Collection
from copy import copy
from importlib import metadata
from pathlib import Path
from typing import Annotated, get_args

import typer
from typer.core import TyperCommand

from shaken._cli import options as o
from shaken._cli.options import option
from shaken._cli.run import Met, WithSeveralLabels, run

_JOBS = {
    "Start here": ["demo"],
    "Gate: which answers may I accept unseen?": [
        "calibrate", "recalibrate", "triage", "monitor", "learn", "export", "serve",
    ],
    "Annotate: label a folder with the least work": ["annotate"],
    "Audit: where is my model fragile?": ["audit", "suspects"],
    "Label: which classes are in a picture?": ["predict", "threshold", "label", "mosaic"],
    "Models and reports": ["train", "report"],
}  # fmt: skip

app = typer.Typer(
    help="Know when to trust an image classifier, with a guarantee on its errors.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shaken {metadata.version('shaken')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def command(
    *shared: type, met: Met | None = None, rare: Collection[str] = ()
) -> Callable[[Callable[..., None]], None]:
    """Make a command of a function's name, help and options, and the `shared` groups' options.

    It exits with 3 unless its result has `met` what was asked. Its `rare` options stand apart.
    """

    def register(declared: Callable[..., None]) -> None:
        parameters = dict(inspect.signature(declared).parameters)
        for group in (*shared, o.OfOutput):
            for name, parameter in inspect.signature(group).parameters.items():
                parameters.setdefault(name, parameter)

        for name in rare:
            kind, described = get_args(parameters[name].annotation)
            described = copy(described)
            described.rich_help_panel = "Seldom needed"
            parameters[name] = parameters[name].replace(annotation=Annotated[kind, described])

        def call(**given: object) -> None:
            run(declared.__name__, given, met)

        vars(call)["__signature__"] = inspect.Signature(list(parameters.values()))
        call.__annotations__ = {name: each.annotation for name, each in parameters.items()}
        name = declared.__name__
        job = next(job for job, names in _JOBS.items() if name in names)
        kind = WithSeveralLabels if "decisions" in parameters else TyperCommand
        app.command(name, cls=kind, help=declared.__doc__, rich_help_panel=job)(call)

    return register


@command()
def demo(
    out: o.Folder = Path("shaken-demo"),
    progress: o.Progress = True,
) -> None:
    """See a gate and a release check at work on bundled digits, offline."""


@command(
    o.OfModel,
    o.OfData,
    o.OfRun,
    met=lambda gate: gate.certified,
    rare=["confidence", "score", "passes", "fit_share", "noise", "sigma", "draws", "layers"],
)
def calibrate(
    model: Annotated[
        str, typer.Argument(help=f"{o.MODELS} Or a table of its predictions.", metavar="MODEL")
    ],
    out: o.Folder,
    data: Annotated[
        str | None,
        typer.Argument(
            help="Labelled images. After predictions: their labels, unless a column has them.",
            metavar="[DATA]",
        ),
    ] = None,
    max_error: Annotated[
        float | None, option("The most errors among accepted answers, as 0.02.", "SHARE")
    ] = None,
    max_miss: o.MaxMiss = None,
    confidence: o.Confidence = 0.95,
    taxonomy: Annotated[
        Path | None, option("Coarser classes, to answer with where the class is unsure.", "FILE")
    ] = None,
    per_group: Annotated[
        bool, option("One decision for each --group of pictures.", None, None, "--per-group")
    ] = False,
    answer: Annotated[
        str, option("The model's own class, or the likeliest after shaking.", "model|best")
    ] = "model",
    sets: o.Sets = None,
    foreign: o.Foreign = None,
    score: Annotated[
        str | None,
        option(
            "Force one: max-softmax, max-logit-pnorm, free-fusion or refit; or pooled, "
            "pooled-refit, entropy, probability, margin or fusion, perhaps with :NOISE:SIGMA.",
            "NAME",
        ),
    ] = None,
    passes: Annotated[
        float | None, option("The most passes an image on average. By default 3.", "N")
    ] = None,
    mirror: Annotated[bool, option("Whether mirrored views may be tried.")] = True,
    group: o.Group = None,
    fit_share: Annotated[
        float | None,
        option("The images that fit the score. By default 0.4, of 1,200 or more.", "SHARE"),
    ] = None,
    noise: o.Noise = None,
    sigma: o.Sigma = None,
    draws: o.Draws = 10,
    layers: o.Layers = None,
) -> None:
    """Make a gate that accepts answers at a guaranteed error rate."""


@command(met=lambda gate: gate.certified)
def recalibrate(
    gate: o.Gate,
    out: o.Folder,
    max_error: Annotated[float | None, option("By default the gate's own.", "SHARE")] = None,
    max_miss: o.MaxMiss = None,
    confidence: Annotated[float | None, option("By default the gate's own.", "SHARE")] = None,
    sets: o.Sets = None,
) -> None:
    """Make a gate for another promise from a stored one, without model or images."""


@command(o.OfModel, o.OfData, o.OfRun, met=lambda found: not found.to_dict()["held_for_drift"])
def triage(
    gate: o.Gate,
    source: Annotated[
        str,
        typer.Argument(help="New images, or predictions if the gate takes those.", metavar="DATA"),
    ],
    out: o.CsvFile,
    data: Annotated[
        str | None, option("The pictures of those predictions, for a queue.", "IMAGES")
    ] = None,
    model: o.GateModel = None,
    report: Annotated[
        Path | None, option("Also write a page in which the queue is reviewed.", "FILE.html")
    ] = None,
    tasks: Annotated[
        Path | None, option("Also write the queue for Label Studio.", "FILE.json")
    ] = None,
    explain: Annotated[
        bool, option("Add why each image goes to review.", None, None, "--explain")
    ] = False,
    spot_check: Annotated[
        float | None,
        option("The share of accepted images that join the queue (default: up to 100).", "SHARE"),
    ] = None,
    on_drift: Annotated[
        str | None,
        option("Review drifted images and exit 3 (the default), or only warn.", "review|warn"),
    ] = None,
    group: Annotated[
        str | None, option("For a gate made with --per-group. By default as for that.", "HOW")
    ] = None,
) -> None:
    """Accept each new image's answer, or send it to review."""


@command(met=lambda found: found.status != "broken")
def monitor(
    gate: o.Gate,
    decisions: o.Decided,
    labels: o.Reviews = None,
    label_column: o.LabelColumn = None,
    report: Annotated[Path | None, option("Also write a page.", "FILE.html")] = None,
) -> None:
    """Say from spot checks whether a gate's promise still holds."""


@command(o.OfModel, met=lambda gate: gate.certified)
def learn(
    gate: o.Gate,
    decisions: o.Decided,
    out: Annotated[Path, option("A new or empty folder.", "DIR")],
    labels: o.Reviews = None,
    label_column: o.LabelColumn = None,
    data: Annotated[
        list[str] | None, option("Where the pictures lie, if they have moved. May repeat.", "DATA")
    ] = None,
    model: o.GateModel = None,
    foreign: o.Foreign = None,
    group: o.Group = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    progress: o.Progress = True,
) -> None:
    """Make a better gate from the reviews of a gate's decisions."""


@command(o.OfModel)
def export(
    gate: o.Gate,
    out: Annotated[Path, option("The file to write.", "FILE.onnx")],
    model: o.GateModel = None,
) -> None:
    """Write a gate as one ONNX file, which runs without torch or shaken."""


@command(o.OfModel)
def serve(
    gate: o.Gate,
    log: Annotated[Path, option("The folder for decisions, queue and reviews.", "DIR")],
    host: o.Host = "127.0.0.1",
    port: o.Port = None,
    spot_check: Annotated[
        float, option("The share of all images that people check.", "SHARE")
    ] = 0.05,
    on_drift: Annotated[
        str, option("Send drifted images to review, or only warn.", "review|warn")
    ] = "review",
    model: o.GateModel = None,
    batch_size: o.BatchSize = None,
    device: o.Device = None,
) -> None:
    """Decide uploads over HTTP, and serve the review page for those that need a person."""


@command(o.OfModel, o.OfData)
def annotate(
    data: o.Data,
    out: o.Folder,
    max_error: Annotated[
        float, option("The most errors among the model's labels, as 0.02.", "SHARE")
    ],
    classes: Annotated[
        str | None, option("The classes: a,b,c or a file. The page can add more.", "NAMES")
    ] = None,
    model: Annotated[
        str | None,
        option("Start from your own model, or its predictions.", "MODEL", None, "--model"),
    ] = None,
    taxonomy: Annotated[
        Path | None, option("Coarser classes, for where the model is unsure.", "FILE")
    ] = None,
    labels: Annotated[str | None, option("Start from labels that exist.", "folders|FILE")] = None,
    answers: Annotated[
        Path | None, option("A table image,label that stands in for the reviewer.", "FILE")
    ] = None,
    folders: Annotated[
        Path | None, option("Also copy the images into a folder for each class.", "DIR")
    ] = None,
    host: o.Host = "127.0.0.1",
    port: o.Port = None,
    device: o.Device = None,
    dtype: o.Dtype = "auto",
    progress: o.Progress = True,
) -> None:
    """Label a whole folder at a guaranteed error rate, with the least human work."""


@command(
    o.OfModel,
    o.OfData,
    o.OfRun,
    met=lambda result: not result.failures,
    rare=["sigma", "draws", "layers", "like", "within"],
)
def audit(
    model: o.Model,
    data: o.Data,
    out: o.Folder,
    noise: o.Noise = None,
    sigma: o.Sigma = None,
    draws: o.Draws = None,
    layers: o.Layers = None,
    like: Annotated[Path | None, option("Repeat that audit's settings and draws.", "RUN")] = None,
    baseline: Annotated[Path | None, option("As --like, and compare with it.", "RUN")] = None,
    fail_if: Annotated[
        list[str] | None,
        option("Exit 3 if, say, 'accuracy_drop>0.02', or undecided. May repeat.", "TEST"),
    ] = None,
    within: Annotated[
        float | None, option("Stop once every accuracy is known this well, as 0.02.", "SHARE")
    ] = None,
    group: o.Group = None,
    seed: o.Seed = None,  # so that --like can fill it in
) -> None:
    """Measure how stable a model is, and where it is fragile."""


@command(o.OfModel, o.OfData, o.OfRun)
def suspects(
    model: o.Model,
    data: o.Data,
    out: o.CsvFile,
    report: Annotated[
        Path | None, option("Also write a page with their pictures.", "FILE.html")
    ] = None,
) -> None:
    """Rank the images by the evidence against their labels."""


@command(o.OfModel, o.OfData, o.OfRun)
def predict(
    model: o.Model,
    data: o.Data,
    out: o.CsvFile,
    views: Annotated[
        str, option("Find several objects: by a search, or in this many crops.", "auto|N")
    ] = "1",
    boxes: Annotated[
        Path | None, option("Write roughly where each class was seen, as COCO results.", "FILE")
    ] = None,
) -> None:
    """Write a model's score for each image and class."""


@command(met=lambda found: found.certified)
def threshold(
    scores: o.ScoreTable,
    truth: Annotated[
        str,
        typer.Argument(
            help="A table image,labels or one-hot; a YOLO or VOC folder; or COCO JSON.",
            metavar="TRUTH",
        ),
    ],
    out: o.Folder,
    min_recall: Annotated[float | None, option("Guarantee this recall.", "R")] = None,
    min_precision: Annotated[float | None, option("Guarantee this precision.", "P")] = None,
    confidence: o.Confidence = 0.95,
    cut: Annotated[
        str, option("One threshold, or one for each class.", "auto|shared|per-class")
    ] = "auto",
    group: o.Group = None,
    images: Annotated[
        Path | None, option("The pictures, for the report. By default beside TRUTH.", "DIR")
    ] = None,
    classes: o.Classes = None,
) -> None:
    """Choose thresholds on the scores: by ROC, and tuned for F1 or a guarantee."""


@command()
def label(
    scores: o.ScoreTable,
    rule: Annotated[str, option("Which classes to name.", "knee|roc|hybrid|tuned|NUMBER")],
    out: o.CsvFile,
    thresholds: Annotated[Path | None, option("A folder that threshold wrote.", "DIR")] = None,
    truth: Annotated[str | None, option("Score the sets against this TRUTH.", "FILE")] = None,
    adapt: Annotated[
        bool,
        option(
            "Move the tuned threshold to suit these scores' class frequencies.",
            None,
            None,
            "--adapt",
        ),
    ] = False,
    classes: o.Classes = None,
) -> None:
    """Name the classes in each picture."""


@command(o.OfData)
def mosaic(
    data: o.Data,
    out: o.Folder,
    count: Annotated[int, option("Pictures to make.", "N")] = 500,
    layout: Annotated[
        str, option("Four in a square, or one to four anywhere.", "grid|scatter")
    ] = "grid",
    skew: Annotated[float, option("Draw the k-th class in proportion to k^-S.", "S")] = 0.0,
    part: Annotated[str | None, option("1/2 and 2/2 use disjoint source images.", "K/N")] = None,
    tile: Annotated[
        int | None, option("A source's side. By default its own, up to 224.", "PIXELS")
    ] = None,
    progress: o.Progress = True,
) -> None:
    """Make pictures of several classes from pictures of one."""


@command(o.OfModel, o.OfData, rare=["recipe", "learning_rate", "batch_size", "keep_checkpoints"])
def train(
    arch: Annotated[str, typer.Argument(help="linear, cct-2, cct-7, or a MODEL.", metavar="ARCH")],
    data: o.Data,
    out: o.Folder,
    recipe: Annotated[
        str | None, option("By default views for a MODEL, or else the paper's.", "views|paper")
    ] = None,
    epochs: Annotated[
        int | None, option("Passes over the data. By default 10, or more of few images.", "N")
    ] = None,
    head_only: Annotated[
        bool, option("Freeze the backbone and fit a new head.", None, None, "--head-only")
    ] = False,
    learning_rate: Annotated[float | None, option("By default the recipe's.", "RATE")] = None,
    batch_size: Annotated[int | None, option("By default the recipe's.", "N")] = None,
    mirror: Annotated[
        bool | None, option("Train on mirrored images too. By default where that suits them.")
    ] = None,
    keep_checkpoints: Annotated[
        bool, option("Keep each epoch in DIR/epoch-N.", None, None, "--keep-checkpoints")
    ] = False,
    hold_out: Annotated[
        float | None, option("Keep this share aside for calibrate, in whole groups.", "SHARE")
    ] = None,
    group: o.Group = None,
    device: o.Device = None,
    dtype: o.Dtype = "auto",
    progress: o.Progress = True,
) -> None:
    """Train one of the papers' models, fine-tune another, or give it a new head."""


@command()
def report(
    runs: Annotated[
        list[Path], typer.Argument(help="Audits, gates or thresholds.", metavar="DIR...")
    ],
    out: Annotated[
        Path | None, option("By default DIR/report.html, or report.html here.", "FILE.html")
    ] = None,
) -> None:
    """Write one HTML page for some results, and compare audits."""
