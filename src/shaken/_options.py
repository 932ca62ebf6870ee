"""The options that several jobs share: their choices, and what they mean."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Literal, TypeVar

Answer = Literal["model", "best"]
Dtype = Literal["fp32", "bf16", "int8", "auto"]
OnDrift = Literal["review", "warn"]

Job = TypeVar("Job", bound=Callable[..., object])

# Both `--help` and the jobs' docstrings show these.
MEANINGS = {
    "labels": 'Where the labels come from: "folders", "none" or a table.',
    "label_column": "The column with the labels, where several could be.",
    "split": 'A split, or "all". By default train for training, all for a pool, and else test.',
    "glob": "Take only such files: '*.jpg', or '!masks/' for all others.",
    "limit": "Take a seeded sample of this many images.",
    "strict": "Stop at an unreadable image.",
    "seed": "Decides samples and draws.",
    "group": (
        "Related images: folder, regex:PATTERN, a column of the label table, a table image,group, "
        "none, or auto to find bursts. By default as in the step before, or else auto."
    ),
    "confidence": "The chance that the guarantee holds.",
    "batch_size": "By default as many images as fit the cache.",
    "device": "By default cuda or mps if present, else cpu.",
    "dtype": "auto takes bf16 where it is fast and harmless. int8 is for calibrate.",
    "ray": 'Run on the Ray cluster at this address, or with "local" on a private one.',
    "progress": "Show progress on standard error.",
    "model_options": "The keywords of `Classifier`, such as `weights`, `classes` and `size`.",
}


def documented(job: Job) -> Job:
    """Add the shared options to the `Args:` with which a job's docstring ends."""
    lines = [text := inspect.getdoc(job) or ""]
    for name in inspect.signature(job).parameters:
        if name in MEANINGS and f"\n    {name}: " not in text:
            entry = f"{name}: {MEANINGS[name]}"
            lines += textwrap.wrap(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    job.__doc__ = "\n".join(lines)
    return job
