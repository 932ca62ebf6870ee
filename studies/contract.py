"""Every job that states a guarantee, repeated in the worlds of tests/contract.

How often is the promise false, the input refused, and the result useful?
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import start

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/contract"))
from adapters import CELLS, JOBS, NOT_APPLICABLE, run
from worlds import WORLDS

study = start(__file__, __doc__)
REPEATS = study.pick(0, 8, 200)
CHEAP_REPEATS = study.pick(2, 1000, 10_000)  # of `certify`

saved = study.work("contract.json")
saved.parent.mkdir(exist_ok=True)
found = json.loads(saved.read_text()) if saved.exists() else {}


def repeat(job, world, folder, count):
    """Up to so many outcomes. A cell's are numbered by their seeds."""
    outcomes = found.setdefault(job, {}).setdefault(world, [])
    outcomes += [run(job, world, folder, seed) for seed in range(len(outcomes), count)]


def shares(job, world):
    if (job, world) in NOT_APPLICABLE:
        return "n/a"
    outcomes = found.get(job, {}).get(world)
    return " / ".join(f"{share:.2f}" for share in np.mean(outcomes, 0)) if outcomes else None


for count in range(REPEATS + 1):
    # Nobody looks at the reports, whose figures would take most of the time.
    with tempfile.TemporaryDirectory() as folder, patch("shaken._report.html._drawn", lambda _: ""):
        for job, world in CELLS:
            if study.wants(job):
                repeat(job, world, folder, CHEAP_REPEATS if job == "certify" else count)
    saved.with_suffix(".new").write_text(json.dumps(found))
    saved.with_suffix(".new").replace(saved)

study.table(
    f"False / refused / useful, in {REPEATS} repeats ({CHEAP_REPEATS:,} of certify)",
    ["world", *JOBS],
    [[world, *(shares(job, world) for job in JOBS)] for world in WORLDS],
)
study.table(
    "Cells that don't apply",
    ["job", "world", "reason"],
    [[*cell, reason] for cell, reason in NOT_APPLICABLE.items()],
)
